"""Speaks the part of SGLang's HTTP interface that the benchmark and the loads use.

It stands in for a GPU server, so that their own logic can be tested. It imports no SGLang.
"""

import argparse
import gc
import json
import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HITS, FETCHED = 7, 1  # rows counted in a step
GPU_STEP_S = 0.002

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--port", "--max-total-tokens", "--stream-interval"):
    parser.add_argument(flag, type=int)
parser.add_argument("--host")
parser.add_argument("--speculative-algorithm")
parser.add_argument("--enable-hisparse", action="store_true")
parser.add_argument("--disable-radix-cache", action="store_true")
parser.add_argument("--fault", default="")
args, _ = parser.parse_known_args()
has_plugin = os.environ.get("HISPARSE_ROCM") == "on"
fault = args.fault if has_plugin else ""

lock, unpaused = threading.Lock(), threading.Event()
unpaused.set()
state = {"held": 0, "aborts": 0, "steps": 0}
histories = []


def answer(body):
    """Its cache forgets nothing, unless it is flushed."""
    tokens, prompt = body["sampling_params"]["max_new_tokens"], body["input_ids"]
    reply = event(body, tokens, "length") | {"output_ids": list(range(tokens))}
    if not args.disable_radix_cache and "cache_salt" not in body:
        found = (len(os.path.commonprefix([prompt, each])) for each in histories)  # noqa: RUF071
        reply["meta_info"]["cached_tokens"] = max(found, default=0)
        histories.append(prompt + reply["output_ids"])
    return reply


def event(body, tokens, finish=None):
    meta = {"completion_tokens": tokens, "finish_reason": finish and {"type": finish}}
    meta |= {"prompt_tokens": len(body["input_ids"]), "num_retractions": 0, "cached_tokens": 0}
    if body.get("return_logprob"):
        meta["output_token_logprobs"] = [[-1.0, n, None] for n in range(tokens)]
    return {"meta_info": meta}


def decode(body):
    """Without HiSparse, a request that the pool cannot hold waits. All go on until aborted,
    but for those that ask for an event a token."""
    wanted, aborts = body["sampling_params"]["max_new_tokens"], state["aborts"]
    size, tokens = len(body["input_ids"]) + wanted, 0
    with lock:
        runs = args.enable_hisparse or state["held"] + size <= args.max_total_tokens
        state["held"] += size * runs
    yield  # admitted or queued
    if "stream_interval" in body["sampling_params"]:
        os.write(1, f"short request {size} {wanted} {sum(body['input_ids'])}\n".encode())
        with lock:
            state["held"] -= size * runs
        yield from (event(body, count) for count in range(1, wanted))
        yield event(body, wanted, "abort" if fault == "stream" else "length")
        return
    while (tokens < 40 or fault != "short") and state["aborts"] == aborts:
        time.sleep(0.004)
        if runs and unpaused.wait(0.004):
            tokens += args.stream_interval if tokens else 1
            state["steps"] += 1
            if fault == "crash" and tokens > 40:
                print("Scheduler hit an exception:\nValueError: planted", flush=True)
                os._exit(1)
            yield event(body, tokens)
    with lock:
        state["held"] -= size * runs
    yield event(body, tokens, "length" if fault == "short" else "abort")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        rows = {"hit": HITS, "fetched": FETCHED}
        steps = state["steps"]
        counters = {
            f'hisparse_rocm_{kind}_rows_total{{tp_rank="0",layer="0"}}': count
            for kind, count in rows.items()
        }
        counters['sglang:cuda_graph_passes_total{mode="decode_cuda_graph"}'] = 1
        counters['sglang:cuda_graph_passes_total{mode="prefill_none"}'] = 3
        if os.environ.get("SGLANG_ENABLE_METRICS_DEVICE_TIMER"):
            seconds = "sglang:forward_execution_seconds_total"
            speculating = ("eagle_draft", "target_verify", "eagle_draft_extend")
            for kind in speculating if args.speculative_algorithm else ("decode",):
                counters[f'{seconds}{{category="{kind}"}}'] = GPU_STEP_S * (
                    1 + args.enable_hisparse
                )
            counters[seconds + '{category="extend"}'] = 1
        return self.reply(f"{name} {count * steps}\n" for name, count in counters.items())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/generate" and body.get("stream"):
            next(events := decode(body))
            return self.reply(f"data: {json.dumps(each)}\n\n" for each in events)
        if self.path == "/generate":
            return self.reply([json.dumps(answer(body))])
        if self.headers["authorization"] != f"Bearer {os.environ['SGLANG_ADMIN_API_KEY']}":
            return self.send_error(401)
        {
            "/pause_generation": unpaused.clear,
            "/continue_generation": unpaused.set,
            "/abort_request": lambda: state.update(aborts=state["aborts"] + 1),
            "/freeze_gc": gc.freeze,
            "/flush_cache": histories.clear,
        }[self.path.partition("?")[0]]()
        return self.reply([])

    def reply(self, pieces):
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer((args.host, args.port), Handler)
scheduler = subprocess.Popen(["sglang::scheduler", "600"], executable="sleep")
print("scheduler", scheduler.pid, "of", os.getpid())
if has_plugin and fault != "no-plugin":
    print("sglang-hisparse-rocm serves HiSparse")
pool = (args.max_total_tokens or 0) - (fault == "small-pool")
print(f"max_total_num_tokens={pool}, chunked_prefill_size=8192")
print("The server is fired up. Uvicorn running on", args.host, flush=True)
server.serve_forever()
