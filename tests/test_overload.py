"""SGLang's real admission, retraction and idle code, on pools that are too small."""

import logging
import random

import pytest
from rigs import every_kind, leave_free

pytest_plugins = ["rigs"]

TIGHT = {
    "dsa-1": ({"page_size": 1, "pool_size": 256, "context": 512}, 50),
    "dsa-64": ({"page_size": 64, "pool_size": 448, "context": 512}, 64),
    "v4": ({"kind": "v4", "pool_size": 320, "context": 2048}, 256),
}


@pytest.fixture
def serve(new_rig, cleanup):
    from mini_server import MiniServer

    def start(shape, stock=False, **options):
        return cleanup.enter_context(MiniServer(new_rig(stock=stock, layers=1, **shape), **options))

    return start


def holds_kv(req):
    from sglang_hisparse_rocm.hooks.release import row_of

    return req.to_finish is None and getattr(req, "kv", ...) is not None and row_of(req) is not None


def overload(server, seed, count=24):
    """Mixed lengths, many about to outgrow a page, with an abort now and then."""
    rng, buffer = random.Random(seed), server.rig.shape.buffer * server.rig.shape.compress_ratio
    for _ in range(count):
        prompt = rng.choice([1, buffer // 8, buffer - 9, buffer - 2, buffer, 2 * buffer + 5])
        server.submit(prompt, rng.choice([1, 2, 25, 50]), ignore_eos=rng.random() < 0.1)
    cancelled = []
    for _ in range(4):
        for _ in range(rng.randint(1, 15)):
            server.iterate()
        if started := [req for req in server.live_requests() if holds_kv(req)]:
            cancelled.append(rng.choice(started))
            server.abort(cancelled[-1])
    return cancelled


@pytest.mark.parametrize(("shape", "chunk"), TIGHT.values(), ids=TIGHT)
def test_an_overloaded_server_answers_every_request(serve, shape, chunk):
    server = serve(shape, chunk=chunk, staging_steps=2)
    cancelled = overload(server, seed=1)
    assert server.drain(2000)
    assert set(server.aborted) == set(cancelled)
    assert len(server.finished) == 24 - len(cancelled)
    assert all(len(r.output_ids) == r.sampling_params.max_new_tokens for r in server.finished)
    assert server.wrong_rows == 0
    assert not any(server.rig.leaked())


@every_kind
def test_growing_buffers_retract_and_resume(serve, kind):
    server = serve({**kind, "pool_size": 384}, staging_steps=1)
    prompt = 20 if kind.get("page_size") == 1 else 64 * server.rig.shape.compress_ratio - 20
    sent = [server.submit(prompt, 50) for _ in range(8)]
    assert server.drain(1000)
    assert server.retractions > 0
    assert sorted(server.finished, key=sent.index) == sent
    assert server.wrong_rows == 0
    assert not any(server.rig.leaked())


@every_kind
def test_the_scheduler_decodes_on_a_full_device_without_reading_it(serve, kind, monkeypatch):
    server = serve(kind)
    allocator = server.rig.allocator
    sent = [server.submit(127 * server.rig.shape.compress_ratio, 20) for _ in range(3)]
    for _ in range(4):
        server.iterate()
    monkeypatch.setattr(allocator, "mapped_pages", None)  # the step's only way to a sync
    for free_pages in (8, 0):
        leave_free(allocator.hisparse_attn_allocator, free_pages * allocator.hisparse_page_size)
        for _ in range(5):
            server.iterate()
    assert (server.retractions, server.wrong_rows) == (0, 0)
    assert all(len(req.output_ids) > 10 for req in sent)


def test_a_lone_request_outlives_a_long_staging_copy(serve):
    def run():
        server = serve({"page_size": 1, "pool_size": 256})
        server.short = server.submit(4, 40)
        for _ in range(4):
            server.iterate()
        server.staging_steps = 30
        server.submit(server.rig.allocator.available_size() - 6, 2)
        assert server.drain(300)
        return server

    ours = run()
    with ours.without_requeueing():
        unpatched = run()
    assert unpatched.aborted == [unpatched.short]
    assert (ours.aborted, ours.retractions, len(ours.short.output_ids)) == ([], 1, 40)
    assert ours.wrong_rows == 0


def test_a_prompt_that_can_never_be_prefilled_is_refused(serve):
    def run(stock):
        server = serve({"kind": "v4", "pool_size": 256}, stock=stock, chunk=256)
        server.submit(1200, 4)  # fits the logical pool, but not the device
        server.submit(10, 4)
        server.drain(50)
        return len(server.refused), len(server.finished)

    assert run(stock=True) == (0, 0)
    assert run(stock=False) == (1, 1)


@every_kind
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_the_longest_request_survives_retraction_at_its_last_token(serve, kind, ignore_eos):
    server = serve({**kind, "pool_size": 256}, chunk=256)
    longest = server.rig.allocator.longest_request()
    req = server.submit(longest - 5, 1000, ignore_eos=ignore_eos)
    assert req.sampling_params.max_new_tokens == 5
    for _ in range(30):
        if len(req.output_ids) < 4:
            server.iterate()
    server.retract_the_only_request()
    server.running_batch.filter_batch(keep_indices=[])
    server._add_request_to_queue(req, is_retracted=True)
    assert server.drain(30)
    assert (server.finished, server.wrong_rows) == ([req], 0)


@pytest.mark.parametrize("pool", ["logical", "device", "host"])
def test_an_idle_server_reports_a_leak_in_any_pool(serve, pool):
    server = serve({"page_size": 64})
    server.iterate()
    {
        "logical": server.rig.allocator.logical_attn_allocator,
        "device": server.rig.allocator.hisparse_attn_allocator,
        "host": server.rig.coordinator.mem_pool_host,
    }[pool].alloc(64)
    with pytest.raises(RuntimeError, match=f"idle, but 64 {pool} slots are not free"):
        server.iterate()


def test_a_lenient_idle_check_warns_once(serve, monkeypatch, caplog):
    monkeypatch.setenv("SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE", "0")
    server = serve({"page_size": 1})
    server.rig.allocator.alloc(3)
    with caplog.at_level(logging.WARNING):
        server.iterate()
        server.iterate()
    assert caplog.text.count("3 logical slots are not free; 3 device slots") == 1


def test_the_idle_check_leaves_other_allocators_alone(serve):
    server = serve({"page_size": 64}, stock=True)
    server.rig.allocator.logical_attn_allocator.alloc(64)
    server.iterate()
    assert server.is_fully_idle()
