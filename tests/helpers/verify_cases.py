"""Random lives of speculating requests in the paged tables, on the kernels and their reference."""

from dataclasses import replace

import numpy as np
import torch
from kernel_cases import POISON, moved, whole
from paged_cases import ANCHORS, AT_FLOOR, OWNERS, REQUESTS, PagedCase

from sglang_hisparse_rocm.ops import jit, reference, swap_in
from sglang_hisparse_rocm.ops.paged import WHOLE
from sglang_hisparse_rocm.ops.swap_in import Outputs, Plan, Selection
from sglang_hisparse_rocm.ops.verify import DraftSwapIn


class VerifyCase(PagedCase):
    """`lengths` are without the drafts, whose slots follow a request's cache or its entries."""

    def __init__(self, shape, drafts, seed, target, device, floors):
        self.drafts = drafts
        super().__init__(shape, seed, target, device, floors)
        for maps in (self.expected["maps"], self.tables.maps):
            maps &= (1 << 31) - 1  # a stale entry can be any slot, but no slot is negative
        self.swap_in = DraftSwapIn(self.tables, drafts, REQUESTS + 1)

    def layer(self, layer):
        return super().layer(layer)._replace(window=self.swap_in.window)

    def resize(self, request, size, slots):
        super().resize(request, size, slots if size == WHOLE else size + self.drafts)

    def cache_size(self, request):
        """It may be as long as the sequence."""
        floor, most = self.shape.slots, int(min(self.most - self.drafts, self.lengths[request]))
        return int(self.random.choice([floor, most, *self.random.integers(floor, most + 1, 2)]))

    def arrive(self, request, cached, at_floor=False):
        self.swap_in = getattr(self, "swap_in", None) or self.tables  # `layer` needs a window
        super().arrive(request, cached, at_floor)
        self.lengths[request] = min(self.lengths[request], self.shape.context - self.drafts)

    def next_step(self):
        for request in range(REQUESTS):
            if self.seen or request != AT_FLOOR:
                self.change(request)
            length = int(self.lengths[request])
            if self.sizes[request] == WHOLE and length + self.drafts > self.most:
                size = self.cache_size(request)
                self.resize(request, size, size)
                self.adopt(request, 0, size, in_order=True)
            size = self.sizes[request]
            window = self.swap_in.window
            self.seen["whole" if size == WHOLE else "larger" if size > window else "window"] += 1
            if size == WHOLE:
                self.resize(request, WHOLE, length + self.drafts)
                for draft in range(self.drafts):
                    self._put(request, length + draft)

    def accept(self):
        accepted = self.random.integers(1, self.drafts + 1, REQUESTS)
        self.lengths = (self.lengths + accepted).clip(max=self.shape.context - self.drafts)

    def drafts_select(self, apart):
        """Much the same for every draft, with bad positions now and then; or `apart`."""
        order = self.random.permutation(REQUESTS)
        padding, settled = self.random.integers(0, 2), self.lengths.copy()
        positions = np.empty((REQUESTS + padding, self.drafts, self.shape.top_k), np.int32)
        for draft in range(self.drafts):
            self.lengths = self.lengths + 1
            positions[:, draft] = [self._positions(r) for r in [*order, *order[:padding]]]
        self.lengths = settled
        for own, length in zip(positions, settled[order], strict=False):
            if apart and length >= own.size:
                own[:] = self.random.choice(length, own.shape, replace=False)
        lengths = np.append(settled[order], [7] * padding)[:, None] + np.arange(1, self.drafts + 1)
        return Selection(
            self.shape.top_k,
            torch.from_numpy(positions),
            torch.tensor([*order, *[1 << 30] * padding]),  # never to be followed
            torch.from_numpy(lengths.ravel()).int(),
            torch.tensor([REQUESTS], dtype=torch.int32),
        )

    def assert_rows_hold_their_positions(self, selection, rows, layer):
        """Whatever the reference says: once all drafts are served, each row has its bytes."""
        pools, offsets = self.pools[layer], self.shape.layout.byte_offsets
        on_device, rows = pools.device.cpu().numpy(), rows.cpu()
        for index in range(REQUESTS):
            request, positions = int(selection.requests[index]), selection.positions[index]
            given = (rows[index] >= 0) & (positions < self.lengths[request])
            sources = self.host_rows[request, positions[given]].numpy()
            found = on_device[offsets(rows[index][given].numpy()[sources >= 0])]
            assert np.array_equal(found, pools.host.numpy()[offsets(sources[sources >= 0])])


def check_verify(shape, drafts, seed, target=None, device="cpu", steps=6, floors=4):
    """Steps take turns: with the copy or before it, and with drafts that agree or do not.

    Returns how often a request was whole, a cache of one window, or a larger one.
    """
    target = target or jit.target_of(torch.device(device))
    case = VerifyCase(shape, drafts, seed, target, device, floors)
    tables, counters = case.tables, moved(case.counters, device)
    for step in range(steps):
        card = tables.target = replace(target, compute_units=[target.compute_units, 3][step % 2])
        case.next_step()
        for anchor in OWNERS:
            selection = case.drafts_select(apart=(step + anchor) % 3 == 0)
            batch = len(selection.positions)
            expected_rows = torch.full_like(selection.positions, POISON)
            expected_plan = Plan.empty(batch, drafts * shape.top_k, "cpu")
            expected_plan.counts.fill_(POISON)
            given, rows, plan = (
                moved(x, device) for x in (selection, expected_rows, expected_plan)
            )
            tickets = torch.zeros(batch, dtype=torch.int32, device=device)

            outputs = Outputs(rows, plan, counters, tickets)
            case.swap_in(anchor, given, case.pools[anchor], outputs, all_whole=False)
            tenants = tables.tenants[OWNERS.index(anchor)].cpu()
            listed = [
                (tenants[taken[:count]] >> 1).tolist()
                for taken, count in zip(plan.device_rows.cpu(), plan.counts.tolist(), strict=True)
            ]
            outputs = Outputs(expected_rows, expected_plan, case.counters, tickets)
            pools = case.expected_pools[anchor]
            reference.verify(selection, case.layer(anchor), pools, outputs, listed)
            for layer in (layer for layer, own in enumerate(ANCHORS) if own == anchor):
                if layer != anchor:
                    swap_in.replay(plan, case.pools[layer], given.real_batch, card)
                    reference.replay(expected_plan, case.expected_pools[layer])

            assert not tickets.any(), f"tickets were left drawn in step {step}"
            pairs = zip(case.pools, case.expected_pools, strict=True)
            for name, got, expected in [
                ("selected rows", rows, expected_rows),
                *((name, getattr(tables, name), case.expected[name]) for name in case.expected),
                *zip(plan._fields, plan, expected_plan, strict=True),
                ("counters", counters, case.counters),
                *(("device pools", got.device, expected.device) for got, expected in pairs),
            ]:
                same = torch.equal(whole(got).cpu(), whole(expected))
                assert same, f"{name} differ in step {step}"
            for layer in (layer for layer, own in enumerate(ANCHORS) if own == anchor):
                case.assert_rows_hold_their_positions(selection, rows, layer)
        case.accept()
    assert case.counters[1] > 0
    return case.seen
