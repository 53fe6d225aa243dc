"""The host pool's size check, around SGLang's real pools and coordinator."""

import re
from unittest import mock

import psutil
import pytest
from launching import find

from sglang_hisparse_rocm.errors import HiSparseError
from sglang_hisparse_rocm.hooks import host_pool
from sglang_hisparse_rocm.node_memory import RESERVE_BYTES, NodeMemory, read_node_memory

ROW, INDEX, LAYERS, RANKS = 576, 132, 2, 8


@pytest.fixture
def rig(sglang_loaded, device):
    from sglang_hisparse_rocm.replay.rig import Rig

    return lambda **shape: Rig(device, layers=LAYERS, **shape)


def pinned_bytes(rig):
    return sum(layer.nbytes for layer in rig.coordinator.mem_pool_host.kv_buffer)


def node_with_room(monkeypatch, room):
    memory = NodeMemory(RANKS * room, RANKS * room + RESERVE_BYTES, 0, 0)
    monkeypatch.setattr(host_pool, "read_node_memory", lambda: memory)
    monkeypatch.setattr(host_pool, "_ranks_on_node", lambda: RANKS)


@pytest.mark.parametrize("shape", [{"page_size": 1}, {"row_bytes": 1152}, {"kind": "v4"}])
def test_the_size_is_what_sglang_then_pins(rig, shape):
    with rig(pool_size=8192, logical_ratio=3, **shape) as built:
        size = host_pool.host_pool_bytes(built.allocator)
        assert size == pytest.approx(pinned_bytes(built), rel=0.01)


def test_the_advice_fits_and_the_next_ratio_does_not(rig, monkeypatch):
    def at_ratio(ratio, cap=1 << 30):
        """From one GPU budget, as a server sizes its pool."""
        tokens = (16 << 20) // (LAYERS * (ROW + ratio * INDEX)) // 64 * 64
        return rig(pool_size=min(tokens, cap), logical_ratio=ratio)

    from sglang.srt.managers import hisparse_coordinator

    node_with_room(monkeypatch, room := 37_000_000)
    with (
        mock.patch.object(hisparse_coordinator, "MLATokenToKVPoolHost") as pin,
        pytest.raises(HiSparseError, match=r"ratio 10 takes .* 8 rank") as refused,
    ):
        at_ratio(10)
    pin.assert_not_called()
    ratio, cap = map(int, re.search(r'": (\d+) in .*tokens (\d+)', str(refused.value)).groups())
    for fixed in ((ratio,), (10, cap)):
        with at_ratio(*fixed) as built:
            assert 0.85 * room < pinned_bytes(built) <= room
    with pytest.raises(HiSparseError):
        at_ratio(ratio + 1)


def test_v4_is_told_to_cap_its_tokens(rig, monkeypatch):
    node_with_room(monkeypatch, room := 2_000_000)
    with pytest.raises(HiSparseError, match="No lower ratio fits") as refused:
        rig(kind="v4", pool_size=4096)
    cap = int(re.search(r"--max-total-tokens (\d+)", str(refused.value))[1])
    with rig(kind="v4", pool_size=cap // 8) as built:
        assert 0.85 * room < pinned_bytes(built) <= room


def test_memory_that_other_ranks_have_pinned_is_no_reason_to_refuse(rig, monkeypatch):
    monkeypatch.setattr(host_pool, "read_node_memory", lambda: NodeMemory(1 << 40, 1, 0, 0))
    with rig() as built:
        assert pinned_bytes(built)


def test_sglangs_own_shortage_gets_advice_about_hisparse(rig, monkeypatch):
    free = RESERVE_BYTES + 3 * 10**7
    if find("mem_cache.pool_host.base", name := "available_host_memory_bytes"):
        monkeypatch.setattr(f"sglang.srt.mem_cache.pool_host.base.{name}", lambda **_: free)
    else:
        memory = psutil.virtual_memory()._replace(available=free)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(HiSparseError, match=r'room for 0\.03 GB.*"host_to_device_ratio": \d'):
        rig(pool_size=4096, logical_ratio=10)


def test_a_containers_limit_and_the_hugepages_beside_it(tmp_path):
    files = {
        "fs/cgroup/memory.max": 1 << 28,
        "kernel/mm/hugepages/hugepages-2048kB/nr_hugepages": 64,
        "kernel/mm/hugepages/hugepages-2048kB/free_hugepages": 32,
    }
    for name, number in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{number}\n")
    assert read_node_memory(tmp_path) == (384 << 20, 256 << 20, 128 << 20, 64 << 20)
