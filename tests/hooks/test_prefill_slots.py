"""A prefill's selected slots, through SGLang's pools."""

import pytest
import torch
from support import require

from sglang_hisparse_rocm.hooks import prefill_slots


@pytest.fixture(params=["dsa", "v4"])
def pool(sglang_loaded, device, request):
    from sglang_hisparse_rocm.harness.rig import Rig

    require(prefill_slots.PATCHES, "one pass over a prefill's selections")
    with Rig(device, kind=request.param, row_bytes=1152, layers=2) as rig:
        pool = rig.coordinator.mem_pool_device
        pool.full_to_hisparse_device_index_mapping[:100] = torch.arange(300, 200, -1)
        yield pool


@pytest.mark.parametrize("shape", [(0, 2048), (1, 1), (3, 341), (9, 2048)])
def test_selections_get_stocks_slots_from_our_kernel(pool, device, shape):
    wide = torch.randint(-1, 100, (shape[0], shape[1] + 5), generator=torch.manual_seed(0))
    slots = wide.int().to(device)[:, 5:]
    expected = pool.full_to_hisparse_device_index_mapping[slots].int()
    pool._translate_loc_to_hisparse_device = None  # stock's way
    translated = pool.translate_loc_to_hisparse_device(slots)
    assert translated.dtype == torch.int32 and torch.equal(translated, expected)


def test_a_slot_outside_the_mapping_reads_as_padding(pool, device):
    size = len(pool.full_to_hisparse_device_index_mapping)
    slots = torch.tensor([[size, -2, (1 << 31) - 1, 1]], dtype=torch.int32, device=device)
    assert pool.translate_loc_to_hisparse_device(slots).tolist() == [[-1, -1, -1, 299]]


def test_other_slots_go_stocks_way(pool, device):
    pool.translate_selections = None
    for slots in (torch.tensor([1, 2]).int(), torch.tensor([[1, 2]])):
        translated = pool.translate_loc_to_hisparse_device(slots.to(device))
        assert translated.flatten().tolist() == [299, 298]
