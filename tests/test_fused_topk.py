"""Hook 5, on SGLang's own gate."""

import itertools
from types import FunctionType, SimpleNamespace

import pytest
import torch

from sglang_hisparse_rocm.hooks.fused_topk import PATCHES, admit_hip
from sglang_hisparse_rocm.hooks.patch import stock


@pytest.fixture
def gate(sglang_loaded):
    if (found := PATCHES[0].find()) is None:
        pytest.skip("this release has no such gate")
    assert found is not stock(found)
    return stock(found)


def in_server(gate, knows_hip, platform, fuse, role, hisparse, dcp):
    """The gate's code in a server with these settings. Older gates ask for CUDA alone."""
    names = ["is_cuda" if n == "is_hip" and not knows_hip else n for n in gate.__code__.co_names]
    server = {
        "is_cuda": lambda: platform == "cuda",
        "is_hip": lambda: platform == "hip",
        "envs": SimpleNamespace(SGLANG_DSA_FUSE_TOPK=SimpleNamespace(get=lambda: fuse)),
        "get_disagg": lambda: SimpleNamespace(disaggregation_mode=role),
        "get_memory": lambda: SimpleNamespace(enable_hisparse=hisparse),
        "get_parallel": lambda: SimpleNamespace(dcp_enabled=dcp),
    }
    return FunctionType(gate.__code__.replace(co_names=tuple(names)), server)


@pytest.mark.parametrize("knows_hip", [False, True])
@pytest.mark.parametrize("platform", ["hip", "cuda", "npu"])
def test_hip_is_admitted_and_every_other_veto_stays(gate, knows_hip, platform, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2.0" if platform == "hip" else None)
    both = (True, False)
    servers = itertools.product(both, ("decode", "prefill", "null"), both, both)
    admitted = [s for s in servers if admit_hip(in_server(gate, knows_hip, platform, *s))]
    assert admitted == ([] if platform == "npu" else [(True, "decode", False, False)])


def test_an_older_gate_turns_hip_away_by_itself(gate):
    assert not in_server(gate, False, "hip", True, "decode", False, False)()
