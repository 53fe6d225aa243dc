"""The benchmark of whole servers: its launches on real SGLang, the rest on a mock server."""

import collections
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from click.testing import CliRunner
from launching import check_argv, resolved, write_model
from safetensors.torch import load_file
from support import MODELS

from sglang_hisparse_rocm.bench import parts
from sglang_hisparse_rocm.bench.server import (
    batch,
    model,
    process,
    random_model,
    regimes,
    run,
    trial,
)
from sglang_hisparse_rocm.bench.server.figures import Figures
from sglang_hisparse_rocm.cli import main

MOCK = (sys.executable, str(Path(__file__).parents[1] / "gpu/mock_server.py"))


def setups_of(stages):
    return dict.fromkeys(setup for stage in stages for regime in stage for setup in regime.setups)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on mock servers, with short prompts. Its logs land under `tmp_path`."""
    folder = write_model(tmp_path / "model", "glm5", index_topk=256)
    monkeypatch.setattr(model, "LAUNCHER", MOCK)
    monkeypatch.setattr(
        model.Model, "write_random", lambda _, flags, **__: model.Model(folder, flags, 1)
    )
    monkeypatch.setattr(run, "_has_room_for", lambda gib: gib == run._ONE_STAGE)
    monkeypatch.setattr(run, "ROUNDS", 2)
    monkeypatch.setattr(run, "STREAM_ROUNDS", 2)
    monkeypatch.setattr(regimes, "BATCHES", (1, 4))
    monkeypatch.setattr(parts, "torch_device", lambda **_: contextlib.nullcontext("cuda"))
    monkeypatch.setattr(parts, "describe", lambda device: "a mock")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def invoke(*arguments):
        result = CliRunner().invoke(main, ["bench", "--only", "server", *map(str, arguments)])
        assert not alive(tmp_path)
        return result

    return invoke


def alive(folder):
    """The mock servers that logged under `folder`, and their children."""
    logs = "".join(path.read_text() for path in folder.glob("**/*.log"))
    pids = {int(pid) for pair in re.findall(r"scheduler (\d+) of (\d+)", logs) for pid in pair}
    assert pids
    return [
        each.pid
        for each in psutil.process_iter(["status"])
        if each.pid in pids and each.info["status"] != psutil.STATUS_ZOMBIE
    ]


def test_every_server_is_measured_in_every_regime_without_prefixes(bench, tmp_path):
    chosen = (f"--regime={name}" for name in ("fits", "stream", "half", "smallest"))
    result = bench("--json", *chosen, "--plot", tmp_path / "plot.png")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    rows = {(row["regime"], row["batch"], row["server"]): row for row in report["server"]}
    streams = [rows.pop(("stream", 8, kind)) for kind in ("off", "stock", "plugin")]
    assert [row["rounds"] for row in streams] == [2, 2, 2]
    assert set(streams[2]["over_off"]) == {"stream_s", "second_token_ms"}
    assert rows["fits", 4, "plugin"]["gpu_step_ms"]["median"] == 4
    assert rows["fits", 4, "plugin"]["over_off"]["gpu_step_ms"]["median"] == 2
    assert rows["half", 4, "plugin"]["over_off"] is None
    cases = [("fits", 1), ("fits", 4), ("half", 4), ("smallest", 4)]
    assert {(*case, kind) for case in cases for kind in ("off", "stock", "plugin")} <= set(rows)
    assert {("half", 4, "plugin-fixed"), ("smallest", 4, "plugin-fixed")} <= set(rows)
    for (regime, sent, kind), row in rows.items():
        is_queued = kind == "off" and regime != "fits"
        assert (row["running"] < sent) == (row["ttft_ms"] is None) == is_queued
        assert row["rounds"] == 2
        counted = (0.875, 32) if kind.startswith("plugin") else (None, None)
        assert (row["hit_rate"], row["rows_fetched"]) == counted
    assert rows["half", 4, "plugin"]["pool_tokens"] * 2 == rows["fits", 4, "off"]["pool_tokens"]
    (kept,) = tmp_path.glob("hisparse-bench-*/server.json")
    assert json.loads(kept.read_text())["server"] == report["server"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_roomy_machine_starts_each_server_once(bench, monkeypatch):
    monkeypatch.setattr(run, "_has_room_for", lambda gib: True)
    result = bench("--json", "--regime", "fits", "--regime", "half")
    rows = json.loads(result.stdout)["server"]
    stock = [row for row in rows if (row["server"], row["batch"]) == ("stock", 4)]
    assert [row["regime"] for row in stock] == ["fits", "half"]
    assert stock[0]["step_ms"] == stock[1]["step_ms"] and result.stderr.count("starting") == 1


def test_each_scheduler_has_its_turn_on_the_same_core(bench, monkeypatch):
    placed, in_turn, take_turn = {}, [], run.Trial.take_turn

    def watched(self):
        (own,) = self.server.schedulers()
        in_turn.append((placed[own], [cores for pid, cores in placed.items() if pid != own]))
        take_turn(self)

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(os, "sched_setaffinity", placed.__setitem__)
    monkeypatch.setattr(run.Trial, "take_turn", watched)
    assert bench("--regime", "fits").exit_code == 0
    assert in_turn == [({4}, [{15}, {15}])] * 12


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no-plugin", "the plugin did not run"),
        ("small-pool", "has room for"),
        ("crash", ""),
        ("short", "ended a request"),
    ],
)
def test_a_server_that_fails_is_named_and_the_rest_are_reported(bench, fault, cause):
    result = bench("--regime", "fits", "--", "--fault", fault)
    assert result.exit_code == 1
    assert re.search(rf"incomplete.\nplugin-\d+: {cause}", result.stderr)
    assert "stock" in result.stdout and "plugin" not in result.stdout


def test_the_stream_alone_is_the_same_for_every_server(bench, tmp_path):
    result = bench("--regime", "stream", "--plot", tmp_path / "plot.png")
    assert result.exit_code == 0, result.output
    assert "Second token" in result.stdout and "Tokens/s" not in result.stdout
    logs = [log.read_text() for log in tmp_path.glob("hisparse-bench-*/*.log")]
    off, stock, plugin = (sorted(re.findall(r"request \d+ \d+ \d+", log)) for log in logs)
    assert len(set(off)) > 10 and set(off) == set(stock) == set(plugin)


def test_a_failure_in_the_stream_leaves_the_other_regimes_whole(bench):
    chosen = ("--regime", "fits", "--regime", "stream", "--regime", "smallest")
    result = bench("--json", *chosen, "--", "--fault", "stream")
    assert result.exit_code == 1 and "abort" in result.stderr
    measured = {(row["regime"], row["server"]) for row in json.loads(result.stdout)["server"]}
    assert {regime for regime, kind in measured if kind == "plugin"} == {"fits", "smallest"}
    assert ("stream", "stock") in measured


def test_conversations_report_what_each_server_reused(bench, tmp_path):
    chosen = (f"--regime={name}" for name in ("hit", "turns", "unshared"))
    result = bench(*chosen, "--plot", tmp_path / "plot.png")
    assert result.exit_code == 0, result.output
    assert "Turns/s" in result.stdout and "Tokens/s" in result.stdout
    (kept,) = tmp_path.glob("hisparse-bench-*/server.json")
    rows = {(row["regime"], row["server"]): row for row in json.loads(kept.read_text())["server"]}
    for regime in ("hit", "turns"):
        reused = [rows[regime, kind]["reused"] for kind in ("off-cached", "stock", "plugin-cached")]
        assert reused == pytest.approx([1, 0, 1], abs=0.001)
        assert set(rows[regime, "stock"]["over_off"]) == {"turn_ms", "turns_per_s"}
    turns = rows["turns", "plugin-cached"]
    assert turns["conversations"] * turns["prompt_tokens"] >= 3 * turns["pool_tokens"]
    assert rows["unshared", "plugin"]["over_off"] is None
    assert rows["unshared", "plugin-cached"]["over_off"]["step_ms"]


def test_the_cache_is_timed_over_several_batches_that_share_nothing(bench, monkeypatch):
    sent = collections.defaultdict(list)

    def watched(url, prompts, *rest):
        sent[url] += map(tuple, prompts)
        return batch.Batch(url, prompts, *rest)

    monkeypatch.setattr(trial, "Batch", watched)
    _, cached = json.loads(bench("--json", "--regime", "unshared").stdout)["server"]
    assert cached["rounds"] == cached["batches"] * run.ROUNDS > run.ROUNDS
    without_cache, with_cache = sent.values()
    assert without_cache == with_cache
    assert len(set(with_cache)) == len(with_cache) > cached["batches"] * cached["batch"]


def test_a_speculating_step_is_timed_with_all_its_forwards_and_tokens(bench, tmp_path):
    result = bench("--json", "--regime", "eagle", "--plot", tmp_path / "plot.png")
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["server"]
    assert [row["gpu_step_ms"]["median"] for row in rows] == [6, 12, 12] * 2
    for row in rows:
        assert row["running"] == row["batch"] and row["rounds"] == row["batches"] * run.ROUNDS
        longest = row["prompt_tokens"] + regimes.ACCEPTED * regimes.MOST_STEPS
        assert row["batch"] * longest <= row["pool_tokens"]


def test_two_runs_never_choose_the_same_port(monkeypatch):
    monkeypatch.setattr(process, "_ports", itertools.cycle(process._PORTS))  # as in a new run
    script = f"from {process.__name__} import free_port; print(*(free_port() for _ in range(20)))"
    ours = {process.free_port() for _ in range(20)}
    theirs = set(map(int, subprocess.check_output([sys.executable, "-c", script]).split()))
    assert len(ours | theirs) == 40


def test_ratios_are_taken_round_by_round():
    off, plugin = (Figures({"step_ms": ms}, {}) for ms in ([4, 8, 5], [5, 10, 6.25, 99]))
    assert plugin.row(off)["over_off"] == {"step_ms": {"median": 1.25, "q1": 1.25, "q3": 1.25}}


def test_an_operators_servers_run_one_at_a_time_until_sigterm(bench, tmp_path, monkeypatch):
    start, others = process.ServerProcess.__init__, []

    def start_alone(self, *arguments):
        if list(tmp_path.glob("**/*.log")):
            others.append(alive(tmp_path))
        if len(others) == 2:
            signal.raise_signal(signal.SIGTERM)
        start(self, *arguments)

    monkeypatch.setattr(process.ServerProcess, "__init__", start_alone)
    result = bench("--json", "--model-path", tmp_path / "model", "--", "--tp-size", "8")
    assert others == [[], []]
    assert result.exit_code == 1 and "interrupted" in result.stderr
    assert {row["server"] for row in json.loads(result.stdout)["server"]} == {"off", "stock"}


def test_a_server_ends_when_its_owner_is_killed(tmp_path):
    owner = f"""
import os, pathlib, time
from sglang_hisparse_rocm.bench.server.process import ServerProcess
server = ServerProcess({MOCK}, {{}}, pathlib.Path("server.log"))
while not server.is_ready():
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""
    killed = subprocess.run([sys.executable, "-c", owner], cwd=tmp_path, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 20
    while alive(tmp_path):
        assert time.monotonic() < deadline


def test_a_turn_is_timed_from_its_first_event_and_without_the_pause_before_it():
    requests = batch.Batch("", [], temperature=1)
    times = [0.0, *(10.01 + 0.064 * n for n in range(batch.EVENTS_A_TURN))]
    events = [batch.Event(at, 1 + 16 * n) for n, at in enumerate(times)]
    requests._streams = [batch._Stream(events), batch._Stream(events), batch._Stream()]
    assert requests.has_had_a_turn(10) and not requests.has_had_a_turn(10.05)
    assert requests.pace(10) == pytest.approx((4, 500))


@pytest.mark.parametrize("name", ["random", "random v4", "glm5", "dsv4"])
def test_sglang_accepts_every_launch(sglang_loaded, tmp_path, monkeypatch, name):
    monkeypatch.setattr(model, "_RANDOM_LAYERS", 3 if name == "random v4" else 1)
    if name == "random":
        served = model.Model.write_random(tmp_path / "model", (), with_draft=True)
    elif name == "random v4":
        served = model.Model.write_random_v4(tmp_path / "model", ())
    else:
        served = model.Model(MODELS / name, ["--tp-size", "2", "--random-seed", "7"])
    speculating = regimes.stages(served.geometry, ["eagle"])
    assert bool(speculating) != served.geometry.is_v4
    for setup in setups_of(regimes.stages(served.geometry) + speculating):
        arguments = resolved(check_argv(served.arguments(setup), served.env(setup)))
        assert (arguments.speculative_algorithm == "EAGLE") == setup.speculates
        assert arguments.stream_interval == batch.STEPS_AN_EVENT * (3 if setup.speculates else 1)
        assert arguments.enable_hisparse == setup.has_hisparse
        assert arguments.disable_radix_cache != setup.caches_prefixes
        assert arguments.random_seed == (0 if served.is_random else 7)
        if arguments.enable_hisparse:
            ratio = json.loads(arguments.hisparse_config)["host_to_device_ratio"]
            assert ratio * setup.pool >= setup.all_kv


def test_a_model_with_a_tokenizer_is_given_text(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "def": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = write_model(tmp_path, "glm5")
    tokenizer.save(str(folder / "tokenizer.json"))
    first, second = model.Model(folder).prompts(regimes.Workload(2, 16000))
    assert len(first) == 16000 and set(first) == {0, 1} and first != second


@pytest.mark.parametrize(("steady", "low", "high"), [(True, 0.5, 0.9), (False, 0.1, 0.3)])
def test_only_the_steady_models_selections_overlap(tmp_path, steady, low, high):
    """The first layer's indexer, less its rotation, selects an eighth of the vocabulary."""
    random_model.write_checkpoint(tmp_path / "model", layers=1, steady=steady)
    weights = load_file(tmp_path / "model/model.safetensors")
    norm = torch.nn.functional.normalize

    def through(name, rows):
        return rows @ weights[f"model.layers.0.self_attn.{name}.weight"].float().T

    tokens = weights["model.embed_tokens.weight"].float()
    keys = norm(through("indexer.wk", tokens))
    queries = through("indexer.wq_b", through("q_a_proj", tokens[:32])).unflatten(1, (32, 128))
    scores = through("indexer.weights_proj", tokens[:32])[..., None] * (queries @ keys.T).relu()
    chosen = [set(row.tolist()) for row in scores.sum(1).topk(128).indices]
    overlap = sum(len(a & b) for a, b in itertools.pairwise(chosen)) / (31 * 128)
    assert low < overlap < high


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--", "--tp-size", "2"], "Add --only server"),
        (["--regime", "fits"], "Add --only server"),
        (["--model-path", os.curdir], "Add --only server"),
        (["--random-model", "deepseek-v4"], "Add --only server"),
        (["--only", "server", "--random-model", "glm-5", "--model-path", os.curdir], "one model"),
        (["--only", "server", "--only", "swap-in"], "separately"),
        (["--only", "server", "--", "--port=1", "--enable-hisparse"], "--enable-hisparse, --port"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(arguments, advice):
    result = CliRunner().invoke(main, ["bench", *arguments])
    assert result.exit_code == 1 and advice in result.stderr
