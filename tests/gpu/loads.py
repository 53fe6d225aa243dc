"""What the tests ask of a running server. Each load fills a JSON-ready dict as it goes."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import requests
from prometheus_client.parser import text_string_to_metric_families

BUFFER = 4096
# One prompt stays inside the hot buffer, one outgrows it while decoding, two start beyond it.
PROMPT_LENGTHS = (300, BUFFER - 36, 6000, 12000)
NEW_TOKENS = 96
REQUESTED_IDS = [3, 5, 900]
OVERLOAD_REQUESTS = 200
SETTLE_S = 3  # for the scheduler to go idle and publish its last figures
TIMEOUT_S = 600  # a backstop: the fleet's deadline kills the server first


def greedy(url, results, requested_ids=REQUESTED_IDS):
    """Decodes each prompt alone, then all at once."""
    prompts = [_prompt(length, seed=length) for length in PROMPT_LENGTHS]
    results["alone"] = [_decode(url, [prompt], requested_ids)[0] for prompt in prompts]
    results["batched"] = _decode(url, prompts, requested_ids)
    results["metrics"] = _idle_metrics(url)


def overload(url, results):
    """Sends far more than the pool holds, aborts a fifth of it, then sends one more request."""
    plans = overload_plan()
    results["requests"] = outcomes = [dict(plan, finish="unanswered") for plan in plans]
    with ThreadPoolExecutor(64) as clients:
        list(clients.map(lambda outcome: _serve(url, outcome), outcomes))
    results["afterwards"] = _decode(url, [_prompt(6000, seed=6000)])[0]
    results["metrics"] = _idle_metrics(url)


def overload_plan():
    rng = random.Random(0)
    lengths = [(1, 3), (4, 400), (4, 400), (BUFFER - 130, BUFFER + 2), (BUFFER + 100, 7000)]
    plans = []
    for number in range(OVERLOAD_REQUESTS):
        plan = {
            "rid": f"overload-{number:03}",  # one width: SGLang aborts by prefix
            "prompt_tokens": rng.randint(*rng.choice(lengths)),
            "max_new_tokens": rng.choice([1, 2, 30, 70, 140]),
            "ignore_eos": rng.random() < 0.5,  # SGLang admits the two kinds by different rules
        }
        if number >= OVERLOAD_REQUESTS - 50:  # a crowd that fits, then outgrows the pool
            plan |= {"prompt_tokens": rng.randint(200, 300), "max_new_tokens": 300}
            plan["ignore_eos"] = False
        if number % 10 == 3:  # catches requests in the queue, in prefill and in staging
            plan |= {"abort_after_s": rng.uniform(0.05, 3), "max_new_tokens": 400}
        elif number % 10 == 8:
            plan |= {"abort_after_tokens": rng.choice([1, 2, 20]), "max_new_tokens": 400}
        plans.append(plan)
    return plans


def is_aborted(plan):
    return "abort_after_s" in plan or "abort_after_tokens" in plan


def _serve(url, outcome):
    def abort():
        try:
            _request("POST", f"{url}/abort_request", json={"rid": outcome["rid"]})
        except requests.RequestException as error:
            outcome["error"] = repr(error)

    body = {
        "rid": outcome["rid"],
        "input_ids": _prompt(outcome["prompt_tokens"], seed=outcome["rid"]),
        "sampling_params": _greedy_sampling(outcome["max_new_tokens"], outcome["ignore_eos"]),
        "stream": True,
    }
    timer = threading.Timer(outcome.get("abort_after_s", 0), abort)
    if "abort_after_s" in outcome:
        timer.start()
    abort_at = outcome.get("abort_after_tokens")
    outcome.update(tokens=0, error=None)
    try:
        for line in _request("POST", f"{url}/generate", json=body, stream=True).iter_lines():
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "meta_info" not in chunk:
                outcome["error"] = str(chunk)
                continue
            outcome["tokens"] = chunk["meta_info"].get("completion_tokens", 0)
            if reason := chunk["meta_info"].get("finish_reason"):
                outcome["finish"] = reason["type"]
            elif abort_at is not None and outcome["tokens"] >= abort_at:
                abort_at = None
                abort()
    except requests.RequestException as error:
        outcome["error"] = repr(error)
    finally:
        timer.cancel()


def _decode(url, prompts, requested_ids=None):
    body = {
        "input_ids": prompts,
        "sampling_params": _greedy_sampling(NEW_TOKENS, ignore_eos=True),
        "return_logprob": True,
        "token_ids_logprob": requested_ids,
    }
    answers = _request("POST", f"{url}/generate", json=body).json()
    return [_digest(answer["meta_info"]) for answer in answers]


def _digest(meta):
    steps = meta["output_token_logprobs"]
    # Stock answers with a logprob for every prompt token; one too many is enough to show it.
    keep = len(REQUESTED_IDS) + 1
    requested = meta.get("output_token_ids_logprobs") or []
    return {
        "tokens": [step[1] for step in steps],
        "logprobs": [step[0] for step in steps],
        "requested": [[entry[:2] for entry in (step or [])[:keep]] for step in requested],
        "verify_steps": meta.get("spec_verify_ct"),
    }


def _idle_metrics(url):
    """{metric: {its layer or pool, else "": value}}"""
    time.sleep(SETTLE_S)
    metrics = {}
    for family in text_string_to_metric_families(_request("GET", f"{url}/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("hisparse_rocm_"):
                key = sample.labels.get("layer") or sample.labels.get("pool") or ""
                metrics.setdefault(sample.name, {})[key] = sample.value
    return metrics


def _greedy_sampling(max_new_tokens, ignore_eos):
    return {"temperature": 0, "max_new_tokens": max_new_tokens, "ignore_eos": ignore_eos}


def _prompt(length, seed):
    rng = random.Random(seed)
    return [rng.randrange(2, 1024) for _ in range(length)]


def _request(method, url, **options):
    session = requests.Session()
    session.trust_env = False  # never through a proxy
    response = session.request(method, url, timeout=TIMEOUT_S, **options)
    if not response.ok:
        raise requests.HTTPError(f"{response.status_code} from {url}: {response.text[:300]}")
    return response
