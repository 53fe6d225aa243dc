"""A CPU model of GPU streams, on which every operation runs as late as its ordering allows.

Kernels, copies and writes to the tables are queued. A queue runs only when the host waits for it,
when a stream that waits for it runs, or when the test says so. There is no barrier between the
forward and the schedule stream, as on ROCm.
"""

import contextlib
from collections import deque
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from sglang_hisparse_rocm.harness.drafting import Drafting
from sglang_hisparse_rocm.harness.rig import Rig
from sglang_hisparse_rocm.ops import decode
from sglang_hisparse_rocm.ops.library import EntryPoint


class Stream:
    def __init__(self, device):
        self._device, self._queue, self.issued = device, deque(), 0

    def enqueue(self, operation):
        self._queue.append(operation)
        self.issued += 1

    def has_run(self, count):
        return self.issued - len(self._queue) >= count

    def run_to(self, count):
        with self._device.running():
            while not self.has_run(count):
                self._queue.popleft()()

    def synchronize(self):
        self.run_to(self.issued)

    def wait_stream(self, other):
        count = other.issued
        self.enqueue(lambda: other.run_to(count))


class Event:
    def __init__(self, device):
        self._device, self._stream, self._count = device, None, 0

    def record(self, stream=None):
        self._stream = stream or self._device.current
        self._count = self._stream.issued

    def wait(self, stream):
        if (recorded := self._stream) is not None:
            count = self._count
            stream.enqueue(lambda: recorded.run_to(count))

    def synchronize(self):
        self._stream.run_to(self._count)

    def query(self):
        return self._stream.has_run(self._count)


class Device(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.current, self.is_running = Stream(self), False
        self._tables = set()
        self.in_use = []  # queued kernels have only the addresses of these

    def holds(self, *tables):
        self._tables |= {table.untyped_storage().data_ptr() for table in tables}

    @contextlib.contextmanager
    def on(self, stream):
        with mock.patch.object(self, "current", stream or self.current):
            yield

    @contextlib.contextmanager
    def running(self):
        with mock.patch.object(self, "is_running", True), _disable_current_modes():
            yield

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not func.is_view and any(map(self._is_table, tree_leaves((args, kwargs)))):
            if func._schema.is_mutable and self._is_table(args[0]):
                given = tree_map_only(torch.Tensor, self._as_sent, args)
                self.current.enqueue(lambda: func(*given, **kwargs))
                return args[0]
            self.current.synchronize()  # its result is not modelled, so it cannot wait
        self.in_use.append(result := func(*args, **kwargs))
        return result

    def _is_table(self, value):
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and value.untyped_storage().data_ptr() in self._tables

    def _as_sent(self, tensor):
        return tensor if self._is_table(tensor) else tensor.clone()

    def patches(self):
        launch_on, launch = EntryPoint.launch_on, decode.StepKernel.enqueue

        def queue_kernel(entry, params, handle):
            if self.is_running:
                return launch_on(entry, params, handle)
            sent = type(params).from_buffer_copy(params)
            self.current.enqueue(lambda: launch_on(entry, sent, handle))
            if entry._name.startswith("next_"):  # its result is no table
                self.current.synchronize()

        def on_its_stream(kernel, stream):
            with self.on(stream):
                launch(kernel, stream)

        def to_host(tensor):
            if not self.is_running:
                self.current.synchronize()
            return tensor

        yield mock.patch.object(EntryPoint, "launch_on", queue_kernel)
        yield mock.patch.object(decode.StepKernel, "enqueue", on_its_stream)
        yield mock.patch.object(torch.Tensor, "cpu", to_host)
        yield mock.patch.multiple(
            torch.cuda,
            Stream=lambda: Stream(self),
            Event=lambda: Event(self),
            current_stream=lambda: self.current,
            stream=self.on,
        )


class LateRig(Rig):
    """Forwards run on a stream of their own, and each checks its rows when it runs."""

    def __init__(self, **shape):
        self.gpu, self.wrong, self._patched = Device(), 0, contextlib.ExitStack()
        for patch in self.gpu.patches():
            self._patched.enter_context(patch)
        super().__init__("cpu", **shape)
        coordinator, self.forwards = self.coordinator, Stream(self.gpu)
        coordinator.set_decode_producer_stream(self.forwards)
        copies = coordinator.write_staging_stream, coordinator.decode_backup_stream
        self.streams = self.gpu.current, self.forwards, *copies

        host, cache = coordinator.mem_pool_host, coordinator.cache
        host.backup_from_device_all_layer = self._queued(host.backup_from_device_all_layer)
        cache._copy_to_host = self._queued(cache._copy_to_host)
        self.gpu.holds(self._table, cache.allocator.mapping, *cache.buffers.tables)
        if coordinator.elastic:
            self.gpu.holds(coordinator.elastic.paged.map_pages)
        else:
            self.gpu.holds(coordinator.req_device_buffer_tokens, coordinator.lru_slots)
        self._patched.enter_context(self.gpu)

    def close(self):
        self._patched.close()
        super().close()

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()
        self.gpu.in_use.clear()

    def write_entries(self, ids, entries, locs):
        self.launch(lambda: self.write_now(ids, entries, locs))

    write_now = Rig.write_entries

    def prefill(self, req, tokens):
        super().prefill(req, tokens)
        if req.kv.kv_allocated_len == len(req.origin_input_ids) and not self.shape.elastic:
            self.forwards.synchronize()  # the scheduler has the first token before it stages

    def write_token(self, step, locs):
        with self.gpu.on(self.forwards):
            self.coordinator.wait_for_pending_backup()
        ratio = self.shape.compress_ratio

        def forward():
            self.step = step
            self.coordinator.num_real_reqs.fill_(len(step.requests))
            written = locs * (step.lengths % ratio == 0)
            self.write_now(step.ids, step.lengths // ratio - 1, written)
            self.wrong += Rig.check(self)

        self.launch(forward)

    def check(self):
        """The wrong rows of the forwards that have run."""
        return self.wrong

    def _queued(self, copy):
        return lambda *args, **kwargs: self.gpu.current.enqueue(lambda: copy(*args, **kwargs))

    def launch(self, forward):
        self.forwards.wait_stream(self.gpu.current)
        self.forwards.enqueue(forward)


class LateDrafting(Drafting):
    """For a `LateRig`. As in SGLang, drafts are bound and committed on the forward's stream."""

    def forward(self, step, accepted, select=None):
        self.rig.forwards.wait_stream(self.rig.gpu.current)
        with self.rig.gpu.on(self.rig.forwards):
            super().forward(step, accepted, select)

    def logical_slots(self, rows, positions):
        with self.rig.gpu.on(self.rig.streams[0]):  # a read of a table runs its stream
            return super().logical_slots(rows, positions)

    def run_model(self, *step):
        def forward():
            before = self.wrong
            Drafting.run_model(self, *step)
            self.rig.wrong += self.wrong - before

        self.rig.forwards.enqueue(forward)


def drafting_on(rig):
    return (LateDrafting if isinstance(rig, LateRig) else Drafting)(rig)
