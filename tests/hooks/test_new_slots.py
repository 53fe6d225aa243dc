"""New KV's slots, through SGLang's forward context and pools."""

from types import SimpleNamespace

import pytest
import torch
from support import require

from sglang_hisparse_rocm.compat.backports.fused_kv_write import write_to_device_slots
from sglang_hisparse_rocm.hooks import new_slots

LAYERS = 3


@pytest.fixture
def pool(sglang_loaded, device, request):
    """Logical slot n is in device slot 100 + n."""
    from sglang_hisparse_rocm.harness.rig import Rig

    require(new_slots.PATCHES, "one translation a step")
    with Rig(device, kind=getattr(request, "param", "dsa"), row_bytes=1152, layers=LAYERS) as rig:
        pool = rig.coordinator.mem_pool_device
        pool.full_to_hisparse_device_index_mapping[:100] = torch.arange(100, 200)
        yield pool


@pytest.fixture
def slots(device):
    return torch.tensor([70, 5, 0], device=device)


def batch_of(slots, mode="DECODE", halves=None):
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    batch = object.__new__(ForwardBatch)
    batch.forward_mode, batch.out_cache_loc, batch.tbo_children = ForwardMode[mode], slots, halves
    return batch


def forward(pool, batch=None, **backend):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    context = ForwardContext(attn_backend=SimpleNamespace(token_to_kv_pool=pool, **backend))
    return forward_context(context, forward_batch=batch)


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND", "TARGET_VERIFY"])
def test_every_layer_writes_to_the_device_slots_after_one_translation(
    pool, slots, monkeypatch, mode
):
    from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, KVWriteLoc

    given, batch = [], batch_of(slots, mode)
    monkeypatch.setattr(
        DSATokenToKVPool, "set_mla_kv_buffer", lambda _, layer, loc, *k, **o: given.append(loc)
    )
    with forward(pool, batch):
        for layer in range(LAYERS):
            attention = SimpleNamespace(layer_id=layer, is_cross_attention=False)
            pool.set_mla_kv_buffer(attention, KVWriteLoc.for_layer(batch, attention), None, None)
            write_to_device_slots(lambda *args: given.append(args[5]), *[None] * 5, slots)
    assert len(given) == 2 * LAYERS
    assert all(each is given[0] for each in given)
    assert given[0].tolist() == [170, 105, 100]


def test_each_run_of_the_model_translates_afresh(pool, slots):
    """As in capture: the runs share one batch, whose slots change in place, and a context."""
    batch, translate = batch_of(slots), pool.translate_loc_to_hisparse_device
    with forward(pool, batch):
        for first in (70, 71):
            slots[0] = first
            with forward(pool, batch):
                assert translate(slots)[0] == 100 + first
    pool.full_to_hisparse_device_index_mapping[71] = 9
    assert translate(slots)[0] == 9


def test_a_capture_does_not_use_a_translation_from_before_it(pool, slots, monkeypatch):
    translate = pool.translate_loc_to_hisparse_device
    with forward(pool, batch_of(slots)):
        before = translate(slots)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert translate(slots) is translate(slots) is not before


def test_a_prefills_capture_keeps_none(pool, slots, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with forward(pool, batch_of(slots, "EXTEND")):
        translate = pool.translate_loc_to_hisparse_device
        assert translate(slots) is not translate(slots)


def test_each_half_of_an_overlapped_batch_keeps_its_own(pool, slots):
    halves, given = [batch_of(slots[:2]), batch_of(slots[2:])], []
    with forward(pool, batch_of(slots, halves=halves)):
        for half in halves * 2:
            with forward(pool):
                given.append(pool.translate_loc_to_hisparse_device(half.out_cache_loc))
    assert [each.tolist() for each in given[:2]] == [[170, 105], [100]]
    assert given[0] is given[2]
    assert given[1] is given[3]


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND", "TARGET_VERIFY"])
def test_nothing_else_is_kept(pool, slots, mode):
    other = slots.clone()
    with forward(pool, batch_of(slots)), forward(pool, batch_of(slots, mode)):
        for first in (70, 71):
            other[0] = first
            assert pool.translate_loc_to_hisparse_device(other)[0] == 100 + first


@pytest.mark.parametrize("pool", ["v4"], indirect=True)
def test_v4_keeps_only_the_slots_of_its_new_entries(pool, slots):
    metadata = SimpleNamespace(core_metadata=SimpleNamespace(c4_out_loc=slots))
    translate, tokens = pool._translate_loc_to_hisparse_device, slots + 1
    for first in (70, 71):
        slots[0] = first
        with forward(pool, batch_of(tokens), forward_metadata=metadata):
            assert translate(slots) is translate(slots)
            assert translate(slots).tolist() == [100 + first, 105, 100]
            assert translate(tokens) is not translate(tokens)


@pytest.mark.gpu
def test_a_graph_translates_the_slots_of_each_replay(pool, slots):
    batch, graph = batch_of(slots), torch.cuda.CUDAGraph()

    def run():
        with forward(pool, batch):
            return [pool.translate_loc_to_hisparse_device(slots) for _ in range(LAYERS)][-1]

    run()
    with torch.cuda.graph(graph):
        translated = run()
    slots[0], pool.full_to_hisparse_device_index_mapping[5] = 71, 9
    graph.replay()
    assert translated.tolist() == [171, 9, 100]
