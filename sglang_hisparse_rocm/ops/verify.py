"""The kernels that verify a chain of draft tokens in the paged tables."""

from __future__ import annotations

from dataclasses import replace

import torch

from sglang_hisparse_rocm.layout import limits
from sglang_hisparse_rocm.layout.rows import RowLayout
from sglang_hisparse_rocm.ops import jit, shapes, swap_in
from sglang_hisparse_rocm.ops.decode import StepKernel, Stream
from sglang_hisparse_rocm.ops.library import Library
from sglang_hisparse_rocm.ops.paged import PagedFields, PagedTables
from sglang_hisparse_rocm.ops.structs import Address, Indices, Struct, Table
from sglang_hisparse_rocm.ops.swap_in import Outputs, Pools, Selection, StepFields
from sglang_hisparse_rocm.ops.transfer import TransferParams


class HandoverFields(Struct):
    misses: Address
    sizes: Address
    worths: Table
    pins: Table


class VerifyParams(Struct):
    step: StepFields
    tables: PagedFields
    handover: HandoverFields


class BindDraftsParams(Struct):
    sizes: Address
    slot_rows: Table
    host_rows: Table
    mapping: Address
    requests: Indices
    lengths: Indices
    logical_slots: Indices
    bound_device_rows: Address
    bound_host_rows: Address
    batch: int
    drafts: int


def load(target: jit.Target, layout: RowLayout, top_k: int, drafts: int, window: int) -> Library:
    limits.check_drafts(top_k, drafts)
    return jit.load(
        "verify.cu",
        target,
        HS_TOP_K=top_k,
        HS_DRAFTS=drafts,
        HS_SLOTS=window,
        HS_CONTEXT=limits.MAX_CONTEXT,
        HS_THREADS=shapes.swap_in_threads(target, window),
        **layout.defines(),
    )


class DraftSwapIn:
    """Every cache in `tables` needs `window` slots or more, and `drafts` more after it.

    It is no longer than the sequence before its drafts, all of which is on the host.
    """

    def __init__(self, tables: PagedTables, drafts: int, most_requests: int) -> None:
        self.tables, self.drafts = tables, drafts
        self.window = max(tables.window, drafts * tables.top_k)
        library = load(tables.target, tables.layers.layout, tables.top_k, drafts, self.window)
        self._entry = library.entry("verify", VerifyParams)
        self._misses, self._sizes = tables.sizes.new_zeros(2, most_requests)
        padded = -(-self.window // 4) * 4  # the second launch reads whole words
        self._by_slot = tables.sizes.new_zeros((2, most_requests, padded), dtype=torch.uint8)
        worths, pins = (Table.of(each, torch.uint8) for each in self._by_slot)
        self._handover = HandoverFields(
            misses=self._misses.data_ptr(), sizes=self._sizes.data_ptr(), worths=worths, pins=pins
        )

    def __call__(
        self, layer: int, selection: Selection, pools: Pools, outputs: Outputs, all_whole: bool
    ) -> None:
        """As `PagedTables.swap_in`, with a selection and a length for each request and draft.

        The positions and the selected rows are [batch, drafts, top_k], and a plan holds all of a
        request's. With `all_whole` there is one launch, and no plan.
        """
        tables, (batch, *shape) = self.tables, selection.positions.shape
        if shape != [self.drafts, tables.top_k] or len(selection.lengths) < batch * self.drafts:
            raise ValueError(
                f"Each request needs {self.drafts} lengths and selections of {tables.top_k}"
            )
        if batch > len(self._misses) or pools.layout != tables.layers.layout:
            raise ValueError(f"Built for {len(self._misses)} requests and {tables.layers.layout}")
        fields, handover = tables.fields(layer), HandoverFields() if all_whole else self._handover

        def launch(step: StepFields) -> None:
            params = VerifyParams(step=step, tables=fields, handover=handover)
            self._entry.launch(params, tables.layers.device)

        columns = self.drafts * tables.top_k
        selection = replace(selection, top_k=columns, positions=selection.positions.flatten(1))
        outputs = replace(outputs, selected_rows=outputs.selected_rows.view(-1, columns))
        copy = not all_whole
        swap_in.serve(launch, selection, tables.host_rows, pools, outputs, copy, tables.target)


class DraftRows:
    """Where one step's drafts are written."""

    def __init__(self, tables: PagedTables, drafts: int, mapping: torch.Tensor) -> None:
        layers, self._drafts, self._most = tables.layers, drafts, len(tables.sizes) * drafts
        device_rows, host_rows = mapping.new_zeros(2, self._most)
        binding = BindDraftsParams(
            sizes=tables.sizes.data_ptr(),
            slot_rows=Table.of(tables.slot_rows, torch.int32),
            host_rows=Table.of(tables.host_rows, torch.int64),
            mapping=mapping.data_ptr(),
            bound_device_rows=device_rows.data_ptr(),
            bound_host_rows=host_rows.data_ptr(),
            drafts=drafts,
        )
        library = jit.load("bind_drafts.cu", jit.target_of(mapping.device))
        self._bind = StepKernel(library, "bind_drafts", binding, layers.device)
        copying = TransferParams(
            sources=layers.on_device.data_ptr(),
            destinations=layers.on_host.data_ptr(),
            source_rows=Indices.of(device_rows),
            destination_rows=Indices.of(host_rows),
            layer_count=layers.count,
        )
        self._copy = StepKernel(layers.library("transfer.cu"), "transfer", copying, layers.device)
        self._kept_alive = tables, mapping, device_rows, host_rows

    def bind(
        self,
        stream: Stream,
        requests: torch.Tensor,
        lengths: torch.Tensor,
        logical_slots: torch.Tensor,
    ) -> None:
        """`lengths` are without the drafts, and `logical_slots` has each request's in turn."""
        batch, count, params = requests.numel(), logical_slots.numel(), self._bind.params
        if not count == batch * self._drafts <= self._most:
            raise ValueError(f"{batch} requests need {self._drafts} slots each, not {count} in all")
        params.batch, self._copy.params.row_count = batch, count
        params.requests.point_at(requests)
        params.lengths.point_at(lengths)
        params.logical_slots.point_at(logical_slots)
        if batch:
            self._bind.enqueue(stream)

    def back_up(self, stream: Stream) -> None:
        """Copy the drafts that were bound last, in every layer, to the host."""
        if self._copy.params.row_count:
            self._copy.enqueue(stream)
