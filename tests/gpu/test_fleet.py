"""The fleet gets few tries on a GPU, so its supervision is proven here on small scripts."""

import json
import sys
import time

import psutil

from sglang_hisparse_rocm.bench.server.process import CRASHED, READY

from .fleet import Part, Server, run_side_by_side

# Starts a child, as SGLang does, prints its own arguments and a message, then waits.
SCRIPT = """
import subprocess, sys, time
child = subprocess.Popen(["sleep", "600"])
print(child.pid, *sys.argv[1:], flush=True)
time.sleep(600)
"""
UP = " ".join(READY)


def scripted(name, message, load=None, **options):
    return Server(name, [Part([sys.executable, "-c", SCRIPT, message], {})], load, **options)


def test_each_outcome_is_recorded_and_every_process_ends(tmp_path, capsys):
    def wait_until_killed(results, url):
        results["begun"] = True
        while stuck.done_s is None:
            time.sleep(0.01)

    stuck = scripted("stuck", UP, wait_until_killed, load_limit_s=0.2)
    servers = [
        scripted("good", UP, lambda results, url: results.update(url=url)),
        scripted("crash", f"Scheduler {CRASHED}:\nValueError: the cause" + "\nnoise" * 600),
        scripted("bad-load", UP, lambda results, url: 1 / 0),
        scripted("silent", READY[0]),
        stuck,
    ]
    run_side_by_side(servers, deadline_s=4, scratch=tmp_path, results_stem=tmp_path / "out/servers")

    saved = json.loads((tmp_path / "out" / "servers.json").read_text())
    assert {name: outcome["failure"] for name, outcome in saved.items()} == {
        "good": None,
        "crash": "crashed",
        "bad-load": "its load failed: ZeroDivisionError('division by zero')",
        "silent": "hit the deadline",
        "stuck": "did not finish its load in 0 s",
    }
    assert saved["stuck"]["results"] == {"begun": True}
    assert f"--port {saved['good']['results']['url'].rpartition(':')[2]} " in servers[0].log
    assert len({server.log.partition("--port")[2] for server in servers}) == len(servers)
    assert "the cause" in capsys.readouterr().out
    assert "the cause" in (tmp_path / "out" / "servers.log").read_text()
    children = {int(server.log.split()[0]) for server in servers}
    assert not [
        process
        for process in psutil.process_iter(["status"])
        if process.pid in children and process.info["status"] in ("sleeping", "running")
    ]


def test_servers_wait_for_room_and_one_that_is_too_large_runs_alone(tmp_path):
    def count_the_others(results, *urls):
        results["ended"] = [server.name for server in servers if server.done_s is not None]

    servers = [scripted(name, UP, count_the_others) for name in "abc"]
    servers[1].parts *= 3
    run_side_by_side(servers, 60, tmp_path, tmp_path / "servers", parts_at_once=2)
    assert [server.results["ended"] for server in servers] == [[], ["a"], ["a", "b"]]
