"""`hisparse-rocm selftest`, in this process and as users install it."""

import json
import os
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
from click.testing import CliRunner
from rigs import skip_without
from support import ROOT, require

from sglang_hisparse_rocm.cli import main
from sglang_hisparse_rocm.harness import runtime
from sglang_hisparse_rocm.ops import decode, swap_in


def run_here():
    result = CliRunner().invoke(main, ["selftest", "--json"])
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture
def one_scenario(sglang_loaded, monkeypatch):
    from sglang_hisparse_rocm.selftest import scenarios

    monkeypatch.setattr(scenarios, "available", lambda: {"DSA": {"page_size": 1}})
    monkeypatch.setattr(scenarios, "with_prefixes", dict)
    monkeypatch.setattr(scenarios, "with_drafts", dict)
    monkeypatch.setattr(scenarios, "_STEPS", 2)


def test_it_passes_through_sglang(sglang_loaded, device):
    status, report = run_here()
    assert (status, report["rows_wrong"], report["slots_leaked"]) == (0, 0, 0)
    assert report["rows_checked"] > 100_000 and 0.8 < report["hit_rate"] < 1
    assert report["sglang"] and report["gpu"] == (device == "cuda")


def test_a_wrong_row_fails_it(one_scenario, monkeypatch):
    real = swap_in.swap_in
    monkeypatch.setattr(swap_in, "swap_in", lambda *arguments: real(*arguments[:-1], copy=False))
    status, report = run_here()
    assert status == 1 and report["rows_wrong"] > 0


def test_a_prefix_that_is_not_loaded_fails_its_scenario(sglang_loaded, device, monkeypatch):
    skip_without("elastic buffers")
    from sglang_hisparse_rocm.selftest import shared_prefix

    monkeypatch.setattr(decode.Load, "__call__", lambda *rows: None)
    assert shared_prefix.run("DSA", {}, device).rows_wrong > 1000


def test_drafts_that_do_not_reach_the_host_fail_their_scenario(sglang_loaded, device, monkeypatch):
    skip_without("elastic buffers")
    from sglang_hisparse_rocm.ops.verify import DraftRows
    from sglang_hisparse_rocm.selftest import speculation

    monkeypatch.setattr(DraftRows, "back_up", lambda self, stream: None)
    assert speculation.run("drafts", {}, device).rows_wrong > 0


def test_a_leak_fails_it(one_scenario, monkeypatch):
    from sglang_hisparse_rocm.harness.rig import Rig

    monkeypatch.setattr(Rig, "release", lambda self, request: None)
    status, report = run_here()
    assert (status, report["rows_wrong"]) == (1, 0) and report["slots_leaked"] > 0


def test_without_sglang_it_checks_the_kernel_and_says_so(monkeypatch):
    monkeypatch.setattr("sglang_hisparse_rocm.selftest.report.package_dir", lambda name: None)
    result = CliRunner().invoke(main, ["selftest"])
    assert result.exit_code == 0
    assert (
        "SGLang is not installed" in result.stdout
        and "163,840 rows checked, 0 wrong, leaks not checked" in result.stdout
    )
    status, report = run_here()
    assert status == 0
    assert {part["slots_leaked"] for part in (report, *report["scenarios"])} == {None}


def test_without_torch_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(runtime, "package_dir", lambda name: None)
    result = CliRunner().invoke(main, ["selftest"])
    assert result.exit_code == 1 and "PyTorch is not installed" in result.stderr


def pip(*arguments):
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *flags], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_installing_pulls_in_neither_torch_nor_sglang(wheel):
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/METADATA"))
        requirements = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    always = " ".join(line for line in requirements if "extra ==" not in line)
    assert "pydantic" in always
    assert not any(name in always for name in ("torch", "sglang", "aiter", "tilelang", "triton"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_passes_outside_the_checkout(source, wheel, tmp_path):
    require(source == "wheel" or (ROOT / ".git").exists(), "The git history")
    site = tmp_path / "site"
    pip("install", "--target", site, wheel if source == "wheel" else f"git+file://{ROOT}")
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def run(*command):
        env = {**os.environ, "PYTHONPATH": paths}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    where = "from sglang_hisparse_rocm.system.resources import data_dir; print(data_dir('kernels'))"
    assert run(sys.executable, "-c", where).startswith(str(site))
    assert json.loads(run(site / "bin" / "hisparse-rocm", "launch", "--list", "--json"))
    report = json.loads(run(site / "bin" / "hisparse-rocm", "selftest", "--json"))
    assert report["passed"] and report["sglang"] and report["rows_checked"] > 100_000
