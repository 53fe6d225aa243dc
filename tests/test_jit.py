import pytest
import torch
from support import run_python

from sglang_hisparse_rocm.errors import HiSparseError
from sglang_hisparse_rocm.ops import jit, shapes


@pytest.mark.parametrize(
    ("platform", "variable", "advice"),
    [
        ("hip", "ROCM_HOME", "hipcc"),
        ("cuda", "CUDA_HOME", "CUDA toolkit"),
        ("cpu", "CXX", r"g\+\+"),
    ],
)
def test_a_missing_compiler_is_named(platform, variable, advice, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    with pytest.raises(HiSparseError, match=f"Install.*{advice}.*{variable}"):
        jit.load("host_memory.cu", jit.Target(platform, "none"))


def test_a_failed_build_shows_the_compilers_words():
    with pytest.raises(HiSparseError, match=r"(?s)Building fetch\.cu.*static assert"):
        jit.load("fetch.cu", jit.Target(), HS_ROW_BYTES=7, HS_PACKED=0)


def test_nothing_compiles_under_graph_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="during graph capture"):
        jit.load("host_memory.cu", jit.Target("hip", "none"))


def test_parameters_of_another_size_are_refused():
    library = jit.load("fetch.cu", jit.Target(), HS_ROW_BYTES=576, HS_PACKED=0)
    with pytest.raises(RuntimeError, match="do not match"):
        library.launch("fetch", torch.device("cpu"), 0, 0)


def test_eight_ranks_share_one_build(tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    run = run_python(
        """
        import multiprocessing
        from sglang_hisparse_rocm.ops import jit

        def rank(_):
            together.wait()
            return jit.load("host_memory.cu", jit.Target()).explain(-1)

        together = multiprocessing.Barrier(8)
        print(*multiprocessing.get_context("fork").Pool(8).map(rank, range(8), 1), sep="\\n")
        """,
        env={"CXX": str(compiler), "TVM_FFI_CACHE_DIR": str(tmp_path)},
    )
    assert run.stdout.count("do not match") == 8, run.stderr
    assert (tmp_path / "calls").read_text().count(" -c ") == 1


@pytest.mark.parametrize(
    "target", [jit.Target("hip", "gfx942", 64, 304), jit.Target("cuda", "9.0", 32, 132)]
)
def test_launch_shapes_fit_the_device(target):
    for batch in range(1, 1025):
        assert shapes.copying_groups(target, batch) * batch <= target.compute_units
        for shape, share in ((shapes.foreground_fetch, 1), (shapes.background_fetch, 32)):
            groups, requests, threads = shape(target, batch)
            assert 1 <= groups * requests <= target.compute_units // share
            assert threads % target.lanes == 0
    assert shapes.copying_groups(target, 1) == target.compute_units // 4
