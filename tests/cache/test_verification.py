"""Speculation in elastic buffers: any accept lengths, across page, buffer and shrink boundaries."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from traffic import DraftingTraffic

from sglang_hisparse_rocm.cache.elastic_buffers import PATIENCE
from sglang_hisparse_rocm.cache.ledger import Sizes
from sglang_hisparse_rocm.ops.paged import WHOLE

pytest_plugins = ["rigs"]

# Four drafts of 16 fill the buffer, whose ends are among the lengths of `Traffic`.
SHAPE = {"elastic": True, "draft_tokens": 4, "top_k": 16, "logical_ratio": 6}
both_pages = pytest.mark.parametrize("page_size", [1, 64])


def drafting_on(rig):
    import late_streams

    return late_streams.drafting_on(rig)


def accept_all(drafting, batch, steps, select=None):
    for _ in range(steps):
        assert drafting.step(batch, np.full(len(batch), drafting.drafts), select)


def size_of(rig, req):
    return int(rig.coordinator.cache.ledger.cache_sizes[req.kv.req_pool_idx])


def counted(rig):
    return rig.coordinator.swap_in_counters.sum(0).tolist()


def churn(rig, seed, turns, after_turn):
    traffic, rng = DraftingTraffic(drafting_on(rig), seed), random.Random(seed)
    for turn in range(turns):
        traffic.turn(rng, arrivals=turn % 2 == 0)
        after_turn(traffic, rng)
        traffic.end_some(rng, 0.05)
    traffic.end_some(rng, 1)
    return traffic


@both_pages
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 30))]
)
def test_random_lives_keep_every_row_and_page(new_rig, page_size, seed):
    shared = {"layers": 3, "shared_index_layers": (False, True, False)}
    rig = new_rig(**SHAPE, **shared, page_size=page_size, pool_size=704)
    traffic = churn(rig, seed, 120, lambda traffic, _: traffic.assert_every_slot_has_one_owner())
    assert traffic.drafting.wrong == 0 and not any(rig.leaked())
    census = rig.coordinator.census()
    assert census.shrinks and (census.grows or seed)  # a few other seeds never leave room for it
    hits, misses, bad = counted(rig)
    assert (hits + misses, bad) == (traffic.drafting.checked * 2 // 3, 0) and misses > 0


def nothing(*args):
    pass


# What is left out, as (its holder, its name, what takes its place).
OMISSIONS = {
    "nothing": None,
    "the drafts are copied": lambda c: (c.spec_swap.step.rows, "back_up", nothing),
    "the next step waits for that copy": lambda c: (c.cache.streams, "backed_up", mock.Mock()),
    "that copy waits for the forward": lambda c: (c.cache.streams, "back_up_behind", eagerly(c)),
}


def eagerly(coordinator):
    streams = coordinator.cache.streams

    def back_up_behind(stream, copy):
        copy(streams.backup)
        streams.backed_up.record(streams.backup)

    return back_up_behind


@pytest.mark.parametrize(
    ("omitted", "page_size"), [("nothing", 1), *((name, 64) for name in OMISSIONS)]
)
def test_each_ordering_is_needed(new_late_rig, device, omitted, page_size):
    if device != "cpu":
        pytest.skip("real streams are not late on demand")
    rig = new_late_rig(**SHAPE, page_size=page_size, pool_size=640, layers=1)
    if omission := OMISSIONS[omitted]:
        setattr(*omission(rig.coordinator))

    def run_a_stream(traffic, rng):
        if rng.random() < 0.5:
            rng.choice(rig.streams).synchronize()

    traffic = churn(rig, 2, 100, run_a_stream)
    rig.synchronize()
    assert (traffic.drafting.wrong == 0) == (omission is None)
    assert not any(rig.leaked())


@pytest.mark.parametrize("covers_the_lead", [True, False])
def test_a_request_shrinks_only_to_slots_that_it_has_certainly_filled(
    new_rig, monkeypatch, covers_the_lead
):
    """With a shorter tail, it would be a cache while its slots still held rejected drafts."""
    if not covers_the_lead:
        monkeypatch.setattr(Sizes, "tail", 4)
    rig = new_rig(**SHAPE, page_size=1, max_buffer=65, layers=1)
    drafting, req = drafting_on(rig), rig.admit(50)
    while size_of(rig, req) == WHOLE:
        assert drafting.step([req], np.ones(1, np.int64))
    assert (req.kv.kv_committed_len >= size_of(rig, req)) == covers_the_lead


@both_pages
def test_drafts_that_select_wholly_different_rows_all_find_theirs(new_rig, page_size):
    rig = new_rig(**SHAPE | {"top_k": 32}, page_size=page_size, max_buffer=65 + page_size, layers=1)
    drafting, req = drafting_on(rig), rig.admit(900, direct=True)
    assert size_of(rig, req) == 4 * 32 > rig.shape.buffer

    accept_all(drafting, [req], 4, lambda layer, index, at: (at - 900) * 32 + np.arange(32))
    assert (drafting.wrong, counted(rig)) == (0, [0, 4 * 4 * 32, 0])


def test_a_row_that_all_drafts_select_is_fetched_once(new_rig):
    rig = new_rig(**SHAPE, max_buffer=128, layers=1)
    drafting, req = drafting_on(rig), rig.admit(900, direct=True)
    accept_all(drafting, [req], 2, lambda *_: np.arange(16))
    assert (drafting.wrong, counted(rig)) == (0, [7 * 16, 16, 0])


def test_a_draft_is_given_no_later_draft(new_rig):
    rig = new_rig(**SHAPE, max_buffer=128, layers=1)
    drafting, batch = drafting_on(rig), [rig.admit(900, direct=True), rig.admit(40)]
    accept_all(drafting, batch, 1, lambda layer, index, at: np.array([at, at + 1]))
    assert (drafting.wrong, counted(rig)) == (8, [8, 0, 8])


@both_pages
def test_requests_shrink_for_a_prompt_and_fetch_nothing_once_whole_again(new_rig, page_size):
    rig = new_rig(**SHAPE, page_size=page_size, pool_size=1536, context=4096)
    drafting, batch = drafting_on(rig), [rig.admit(500), rig.admit(500, direct=True)]
    accept_all(drafting, batch, 4)
    assert counted(rig)[1] == 0

    prompt = rig.new_request(1000)
    rig.prefill(prompt, 1000)
    accept_all(drafting, batch, 4)
    assert WHOLE not in [size_of(rig, req) for req in batch] and counted(rig)[1] > 0

    rig.release(prompt)
    accept_all(drafting, batch, PATIENCE + 2)
    before = counted(rig)[1]
    accept_all(drafting, batch, 4)
    assert [size_of(rig, req) for req in batch] == [WHOLE, WHOLE]
    assert (drafting.wrong, counted(rig)[1]) == (0, before)


def test_a_shrink_leaves_the_mapping_of_the_last_logical_page(new_rig):
    """A page that the drafts have yet to reach has no host row, and -1 would name the last."""
    rig = new_rig(**SHAPE, pool_size=512)
    drafting, req = drafting_on(rig), rig.admit(314)
    assert drafting.step([req], np.ones(1, np.int64))
    last_page = rig.allocator.full_to_hisparse_device_index_mapping[-65:-1].fill_(7)
    rig.admit(256)
    assert size_of(rig, req) != WHOLE and (last_page == 7).all()


def test_a_prompt_as_long_as_the_last_steps_drafts_gets_its_device_slots(new_rig):
    """At page size 1 the allocator tells a decode step from a prefill by its size."""
    rig = new_rig(**SHAPE, page_size=1, pool_size=512)
    drafting, batch = drafting_on(rig), [rig.admit(504)]
    accept_all(drafting, batch, 1)
    batch.append(rig.admit(2 * drafting.drafts))
    accept_all(drafting, batch, 2)
    assert drafting.wrong == 0


def test_the_map_keeps_ahead_of_drafts_that_are_all_accepted(new_rig):
    rig = new_rig(**SHAPE, max_buffer=128, context=4096, layers=1)
    drafting, req, maps = drafting_on(rig), rig.admit(1000), rig.coordinator.elastic._map_pages
    drafting.run_model = nothing
    for _ in range(400):
        accept_all(drafting, [req], 1)
        assert len(maps._held[req.kv.req_pool_idx]) * 1024 >= req.kv.kv_committed_len


def test_none_of_stocks_speculative_state_is_allocated(new_rig):
    shape = {"top_k": 1024, "buffer": 1024, "draft_tokens": 2, "pool_size": 4096, "layers": 1}
    fixed, elastic = (new_rig(**shape, elastic=elastic) for elastic in (False, True))
    assert hasattr(fixed.coordinator.spec_swap, "states")
    assert not hasattr(elastic.coordinator.spec_swap, "states")
    for rig, taken in ((fixed, 1024 + 64 + 1024), (elastic, 128)):
        rig.admit(100)
        assert rig.coordinator.get_token_stats().device_tokens == taken


@pytest.mark.gpu
@both_pages
def test_a_step_never_syncs(new_rig, page_size):
    rig = new_rig(**SHAPE, page_size=page_size, pool_size=768)
    drafting, batch = drafting_on(rig), [rig.admit(length) for length in (3, 60, 200, 300)]
    accept_all(drafting, batch, 2)
    step, strict = rig.coordinator.spec_swap.step, torch.cuda.set_sync_debug_mode

    def without_syncs(part):
        def run(*arguments):
            strict("error")
            try:
                part(*arguments)
            finally:
                strict("default")

        return run

    for name in ("reserve", "bind", "back_up"):
        setattr(step, name, without_syncs(getattr(step, name)))
    accept_all(drafting, batch, 30)
    assert drafting.wrong == 0 < rig.coordinator.census().shrinks
