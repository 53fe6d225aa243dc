"""The decode step: no sync, no work per request, and the right order between streams."""

import tracemalloc
from unittest import mock

import pytest
import torch
from rigs import decode_and_check, every_kind_and_residency
from torch.utils._python_dispatch import TorchDispatchMode

pytest_plugins = ["rigs"]


READS_THE_DEVICE = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "is_nonzero"}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def operators_of_a_step(rig, size):
    """Half the requests grow their buffers, and all open a logical page."""
    ratio = rig.shape.compress_ratio
    batch = [rig.admit((65 + i % 2 * 128) * ratio - 2) for i in range(size)]
    assert rig.decode(batch)
    step = rig.next_step(batch)
    with Operators() as operators:
        assert rig.can_decode(batch)
        rig.allocate_and_remap(step)
    return operators.names


@every_kind_and_residency
def test_a_step_has_no_tensor_work_per_request_and_reads_nothing_back(new_rig, kind):
    def few_and_many(stock):
        shape = {**kind, "pool_size": 4096, "layers": 1, "max_requests": 12}
        shape |= {"stock": True, "elastic": False} if stock else {}
        return [operators_of_a_step(new_rig(**shape), size) for size in (2, 12)]

    few, many = few_and_many(stock=True)
    assert len(many) > len(few) + 10
    assert READS_THE_DEVICE & set(many)
    few, many = few_and_many(stock=False)
    assert few == many
    assert not READS_THE_DEVICE & set(many)


def test_a_steps_memory_does_not_grow_with_the_pool(new_rig):
    rig = new_rig(page_size=1, pool_size=1 << 16, layers=1)
    batch = [rig.admit(10), rig.admit(100)]
    assert rig.decode(batch)
    tracemalloc.start()
    try:
        assert rig.decode(batch)
        assert tracemalloc.get_traced_memory()[1] < 1 << 15
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("page", [1, 64])
def test_a_batch_too_large_for_one_launch(new_rig, page):
    rig = new_rig(page_size=page, pool_size=300 * 128, max_requests=300, layers=1, context=128)
    batch = [rig.admit(62 + i % 5) for i in range(270)]
    for _ in range(3):
        assert rig.decode(batch)
    assert decode_and_check(rig, batch[250:], steps=1) == 0


def test_a_request_that_was_never_admitted_cannot_decode(new_rig):
    rig = new_rig()
    req = rig.new_request(100)
    rig.prefill(req, 100)
    with pytest.raises(RuntimeError, match="never admitted"):
        rig.decode([req])


@pytest.fixture
def watched(new_rig, device, cleanup, request):
    """A rig whose streams and host pool write down what they are asked to do."""
    if device != "cpu":
        pytest.skip("on a GPU, real streams are tested instead")
    rig, log = new_rig(**getattr(request, "param", {})), mock.Mock()
    cache, logical = rig.coordinator.cache, rig.allocator.logical_attn_allocator
    streams = cache.streams
    streams.backup, streams.staging = log.backup, log.staging
    streams.backed_up = rig.coordinator._backup_done_event = log.backup_done
    streams._scheduled, streams._forwarded = log.scheduled, log.forwarded
    rig.coordinator.set_decode_producer_stream(log.forward)
    log.free_host.side_effect = logical.free
    cache.step._back_up, logical.free = log.copy, log.free_host
    cleanup.enter_context(mock.patch.object(torch.cuda, "current_stream", lambda: log.schedule))
    return rig, log


def calls_during(log, action):
    log.reset_mock()
    action()
    return [name for name, _, _ in log.mock_calls]


def test_a_backup_runs_between_the_two_forwards(watched):
    rig, log = watched
    batch = [rig.admit(100)]
    rig.decode(batch)
    assert calls_during(log, lambda: rig.decode(batch)) == [
        *["forwarded.record", "forwarded.wait", "scheduled.record", "scheduled.wait"],
        *["copy", "backup_done.record", "backup_done.wait"],
    ]
    for event, stream in ((log.scheduled, log.schedule), (log.forwarded, log.forward)):
        assert event.mock_calls == [mock.call.record(stream), mock.call.wait(log.backup)]
    assert log.copy.call_args.args[0] is log.backup
    log.backup_done.record.assert_called_once_with(log.backup)


@pytest.mark.parametrize("watched", [{"elastic": True, "max_buffer": 128}], indirect=True)
@pytest.mark.parametrize(("length", "last"), [(100, "record"), (300, "wait")])
def test_a_forward_waits_for_the_backup_only_beside_a_cached_request(watched, length, last):
    rig, log = watched
    batch = [rig.admit(100), rig.admit(length)]
    rig.decode(batch)
    assert calls_during(log, lambda: rig.decode(batch))[-1] == f"backup_done.{last}"


@pytest.mark.parametrize("writer", ["backup", "staging"])
def test_host_pages_are_freed_only_after_their_writer_has_finished(watched, writer):
    rig, log = watched
    if writer == "backup":
        req = rig.admit(100)
    else:
        req = rig.new_request(100)
        rig.prefill(req, 100)
        rig.coordinator.admit_request_into_staging(req)
    calls = calls_during(log, lambda: rig.release(req))
    assert calls == [*["schedule.wait_stream"] * 2, f"{writer}.synchronize", "free_host"]


@pytest.mark.gpu
@every_kind_and_residency
def test_a_decode_step_never_syncs(new_rig, kind):
    rig = new_rig(**kind, pool_size=4096, max_requests=16)
    ratio = rig.shape.compress_ratio
    rig.coordinator.set_decode_producer_stream(torch.cuda.current_stream())
    batch = [rig.admit(entries * ratio + i) for entries in (3, 50, 110, 180) for i in range(4)]
    assert decode_and_check(rig, batch, steps=5) == 0  # compiles the kernels
    for _ in range(20 * ratio):
        step = rig.next_step(batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert rig.can_decode(batch)
            locs = rig.allocate_and_remap(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        rig.forward(step, locs)
    assert decode_and_check(rig, batch, steps=5) == 0


@pytest.mark.gpu
@every_kind_and_residency
def test_rows_are_exact_when_the_forward_lags_on_its_own_stream(new_rig, kind):
    rig, forward = new_rig(**kind, top_k=32), torch.cuda.Stream()
    rig.coordinator.set_decode_producer_stream(forward)
    batch = [rig.admit(entries * rig.shape.compress_ratio) for entries in (60, 70, 126)]
    assert decode_and_check(rig, batch, steps=5) == 0
    in_flight = []  # the scheduler, too, keeps a step's tensors alive
    for _ in range(24):
        step = rig.next_step(batch)
        locs = rig.allocate_and_remap(step)
        rig.record_token(step, locs)
        forward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(forward):
            torch.cuda._sleep(10_000_000)  # some milliseconds, so the host runs steps ahead
            rig.write_token(step, locs)
        in_flight.append((step, locs))
    torch.cuda.synchronize()
    assert sum(rig.check() for _ in range(8)) == 0
