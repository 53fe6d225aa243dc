"""The step of requests that speculate: room for a chain of draft tokens, and their way to the host.

Only the device knows a request's length, because the step in flight may accept any number of
drafts. So the ledger holds the most that it can reach, which is `Sizes.lead` past what is certain.
"""

from __future__ import annotations

import numpy as np
import torch

from sglang_hisparse_rocm.cache.allocator import Allocator
from sglang_hisparse_rocm.cache.elastic_buffers import ElasticBuffers
from sglang_hisparse_rocm.cache.ledger import Ledger
from sglang_hisparse_rocm.cache.streams import Streams
from sglang_hisparse_rocm.ops.upload import Indices
from sglang_hisparse_rocm.ops.verify import DraftRows


class Verification:
    """reserve -> bind -> the forward -> back_up. Nothing here reads from the device."""

    def __init__(
        self, ledger: Ledger, streams: Streams, buffers: ElasticBuffers, allocator: Allocator
    ) -> None:
        self._ledger, self._streams, self._buffers = ledger, streams, buffers
        self.rows = DraftRows(buffers.paged, ledger.sizes.drafts, allocator.mapping)
        self._allocator = allocator

    def reserve(self, rows: Indices, committed: Indices) -> None:
        """On the scheduler's stream. `committed` has the lengths that the host is certain of."""
        if np.count_nonzero(self._ledger.lengths[rows]) < len(rows):
            raise RuntimeError("A request was to be verified before it was given a buffer.")
        self._allocator.expect_decode(0)  # drafts took no slots there, so a prefill comes next
        self._buffers.before_step()
        self._ledger.lengths[rows] = committed + self._ledger.sizes.lead
        self._buffers.catch_up(rows)

    def bind(self, rows: torch.Tensor, lengths: torch.Tensor, logical_slots: torch.Tensor) -> None:
        """On the forward's stream, or one that it waits for. The last drafts must have left."""
        current = self._streams.schedule()
        self._streams.backed_up.wait(current)
        self.rows.bind(current, rows, lengths, logical_slots)

    def back_up(self) -> None:
        """On the forward's stream. Copies every draft, beside the draft model's next forwards.

        A rejected one is never read. Its position is a draft's again in the next step, and stays
        one until a token there is accepted and copied over it.
        """
        self._streams.back_up_behind(self._streams.schedule(), self.rows.back_up)
