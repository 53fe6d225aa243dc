"""The decode step's kernels. Each takes a few integers a request among its arguments."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Annotated, Generic, NamedTuple, Protocol, TypeAlias

import torch

from sglang_hisparse_rocm.layout.rows import RowLayout
from sglang_hisparse_rocm.ops import host_memory, jit
from sglang_hisparse_rocm.ops.bookkeeping import PerRequest
from sglang_hisparse_rocm.ops.library import Library, Params
from sglang_hisparse_rocm.ops.structs import Address, Indices, Struct, Table
from sglang_hisparse_rocm.ops.transfer import Transfer

_REQUESTS_PER_LAUNCH = 256
_OneEach: TypeAlias = Annotated[object, ctypes.c_int32 * _REQUESTS_PER_LAUNCH]
_TwoEach: TypeAlias = Annotated[object, ctypes.c_int32 * (2 * _REQUESTS_PER_LAUNCH)]


class Stream(Protocol):
    @property
    def cuda_stream(self) -> int:
        """The runtime's handle. Read only on a GPU."""


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """As torch's, which builds a new object each time and takes as long as a launch."""
    return _stream_with(device, torch._C._cuda_getCurrentRawStream(device.index))


@functools.cache
def _stream_with(device: torch.device, handle: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(device)


class Tables(NamedTuple):
    """By request row."""

    host_slots: torch.Tensor  # int64 [rows, entries]
    buffer_slots: torch.Tensor  # int32 [copies, rows, columns]: SGLang keeps one for each layer
    newest_columns: torch.Tensor  # int32 [rows]: where a long request keeps its newest entry


class Layers:
    """Every layer's rows on the device and on the host, as kernels address them."""

    def __init__(
        self, pools: Sequence[tuple[torch.Tensor, torch.Tensor]], layout: RowLayout
    ) -> None:
        """`pools` pairs each device pool with its host pool, which the device must reach."""
        self.layout, self.device, self.count = layout, pools[0][0].device, len(pools)
        addresses = (
            [on_device.data_ptr() for on_device, _ in pools],
            [host_memory.device_address(on_host, self.device) for _, on_host in pools],
        )
        self.on_device, self.on_host = torch.tensor(addresses, device=self.device)

    def library(self, source: str) -> Library:
        return jit.load(source, jit.target_of(self.device), **self.layout.defines())


class StepKernel(Generic[Params]):
    """On the path of every step, so it keeps its params, and a call sets only what changes."""

    def __init__(self, library: Library, entry: str, params: Params, device: torch.device) -> None:
        self._entry, self.params = library.entry(entry, type(params)), params
        self._device, self._on_gpu = device, device.type != "cpu"

    def enqueue(self, stream: Stream | None) -> None:
        """`stream` belongs to the current device."""
        handle = stream.cuda_stream if self._on_gpu and stream is not None else None
        self._entry.launch_on(self.params, handle)


class _Kernel(StepKernel[Params]):
    """The params end with `first`, `count`, and an array for that part of the batch."""

    def __init__(self, library: Library, entry: str, params: Params, device: torch.device) -> None:
        super().__init__(library, entry, params, device)
        self._array = memoryview(getattr(params, params._fields_[-1][0])).cast("B").cast("i")
        self._ints_per_request = len(self._array) // _REQUESTS_PER_LAUNCH

    def _launch(self, stream: Stream | None, per_request: PerRequest) -> None:
        params, width = self.params, self._ints_per_request
        for first in range(0, len(per_request) // width, _REQUESTS_PER_LAUNCH):
            part = per_request[first * width : (first + _REQUESTS_PER_LAUNCH) * width]
            self._array[: len(part)] = part
            params.first, params.count = first, len(part) // width
            self.enqueue(stream)


class Appending(NamedTuple):
    """The engine's table of logical slots, in which to find the last ones and enter the new."""

    table: torch.Tensor  # int32 [request rows, tokens]
    rows: torch.Tensor
    lengths: torch.Tensor  # with the new token


LastSlots: TypeAlias = torch.Tensor | Appending


class Tails(Struct):
    last_slots: Indices
    table: Table
    rows: Indices
    lengths: Indices

    def point_at(self, last: LastSlots) -> None:
        if isinstance(last, Appending):
            self.table = Table.of(last.table, torch.int32)
            self.rows.point_at(last.rows)
            self.lengths.point_at(last.lengths)
        else:
            self.table.data = 0
            self.last_slots.point_at(last)


class NextSlotsParams(Struct):
    slots: Address
    tails: Tails
    page_size: int
    first: int
    count: int
    pages: _OneEach


class NextSlots(_Kernel[NextSlotsParams]):
    def __init__(self, device: torch.device, page_size: int) -> None:
        params = NextSlotsParams(page_size=page_size)
        super().__init__(jit.load("bind.cu", jit.target_of(device)), "next_slots", params, device)

    def __call__(self, last_slots: LastSlots, pages: PerRequest) -> torch.Tensor:
        """The slot after each request's last, or the first of its new page if it has one."""
        slots = torch.empty(len(pages), dtype=torch.int64, device=self._device)
        self.params.slots = slots.data_ptr()
        self.params.tails.point_at(last_slots)
        self._launch(current_stream(slots.device) if self._on_gpu else None, pages)
        return slots


class NextWindowedSlotsParams(Struct):
    slots: Address
    tails: Tails
    free_pages: Indices
    free_window_pages: Indices
    window_slots: Address
    page_size: int
    first: int
    count: int
    picks: _OneEach


class NextWindowedSlots(_Kernel[NextWindowedSlotsParams]):
    def __init__(self, device: torch.device, page_size: int, window: torch.Tensor | None) -> None:
        """`window` maps slots to those of a second pool, if there is one."""
        params = NextWindowedSlotsParams(
            window_slots=0 if window is None else window.data_ptr(), page_size=page_size
        )
        library = jit.load("bind.cu", jit.target_of(device))
        super().__init__(library, "next_windowed_slots", params, device)
        self._kept_alive = window

    def __call__(
        self, last_slots: LastSlots, free_lists: Sequence[torch.Tensor], picks: PerRequest
    ) -> torch.Tensor:
        """As `NextSlots`, but a request's new pages are item `picks[request]` of each list."""
        slots = torch.empty(len(picks), dtype=torch.int64, device=self._device)
        params = self.params
        params.slots = slots.data_ptr()
        params.tails.point_at(last_slots)
        params.free_pages.point_at(free_lists[0])
        params.free_window_pages.point_at(free_lists[-1])
        self._launch(current_stream(slots.device) if self._on_gpu else None, picks)
        return slots


class BindParams(Struct):
    host_slots: Table
    buffer_slots: Table
    copy_stride: int
    copies: int
    mapping: Address
    page_size: int
    compress_ratio: int
    newest_columns: Address
    rows: Indices
    lengths: Indices
    logical_slots: Indices
    first: int
    count: int
    pages: _OneEach


class Bind(_Kernel[BindParams]):
    def __init__(
        self, tables: Tables, mapping: torch.Tensor, page_size: int, compress_ratio: int
    ) -> None:
        device = mapping.device
        params = BindParams(
            host_slots=Table.of(tables.host_slots, torch.int64),
            buffer_slots=Table.of(tables.buffer_slots[0], torch.int32),
            copy_stride=tables.buffer_slots.stride(0),
            copies=len(tables.buffer_slots),
            mapping=mapping.data_ptr(),
            page_size=page_size,
            compress_ratio=compress_ratio,
            newest_columns=tables.newest_columns.data_ptr(),
        )
        super().__init__(jit.load("bind.cu", jit.target_of(device)), "bind_slots", params, device)
        self._kept_alive = tables, mapping

    def __call__(
        self,
        stream: Stream,
        rows: torch.Tensor,
        lengths: torch.Tensor,
        logical_slots: torch.Tensor,
        new_pages: PerRequest,
    ) -> None:
        """Append each request's new page, and give each new entry its device and host rows."""
        params = self.params
        params.rows.point_at(rows)
        params.lengths.point_at(lengths)
        params.logical_slots.point_at(logical_slots)
        self._launch(stream, new_pages)


class BackupParams(Struct):
    host_slots: Table
    buffer_slots: Table
    device_layers: Address
    host_layers: Address
    layer_count: int
    newest_columns: Address
    first: int
    count: int
    entries: _TwoEach


class BackUp(_Kernel[BackupParams]):
    def __init__(self, tables: Tables, layers: Layers) -> None:
        params = BackupParams(
            host_slots=Table.of(tables.host_slots, torch.int64),
            buffer_slots=Table.of(tables.buffer_slots[0], torch.int32),
            device_layers=layers.on_device.data_ptr(),
            host_layers=layers.on_host.data_ptr(),
            layer_count=layers.count,
            newest_columns=tables.newest_columns.data_ptr(),
        )
        super().__init__(layers.library("backup.cu"), "back_up", params, layers.device)
        self._kept_alive = tables, layers

    def __call__(self, stream: Stream, entries: PerRequest) -> None:
        """Copy each (row, position) of every layer to the host."""
        self._launch(stream, entries)


class Load:
    def __init__(self, layers: Layers) -> None:
        self._layers, self._transfer = layers, Transfer(layers.layout, layers.device)

    def __call__(self, host_rows: torch.Tensor, device_rows: torch.Tensor) -> None:
        """Copy rows of every layer from the host, on the current stream."""
        self._transfer(self._layers.on_host, self._layers.on_device, host_rows, device_rows)
