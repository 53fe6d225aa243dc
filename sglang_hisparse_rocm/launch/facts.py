"""What the launch rules look at: plain values, read from SGLang by `hooks.server_args`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Family = Literal["dsa", "v4", "minimax", "dense"]
EAGLE_FAMILY = ("EAGLE", "EAGLE3", "STANDALONE")
SKIP_COPIES = "SGLANG_DEBUG_HISPARSE_SKIP_IO"
DEFERRED_RELEASE = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE"


@dataclass(frozen=True)
class Stock:
    """What the installed SGLang can do. A rule refuses only what this says is missing."""

    backends: tuple[str, ...]  # DSA backends for this platform and KV dtype, the default first
    aiter_reads_fp8: bool
    has_elastic_buffers: bool
    speculates: bool  # the coordinator has a speculative swap
    speculates_v4: bool
    algorithms: tuple[str, ...]  # the ones whose draft tokens get HiSparse slots
    max_draft_tokens: int
    max_draft_positions: int  # draft tokens times top-k
    unstaged_algorithms: frozenset[str]  # accepted, but the staging queue raises on them
    receives_v4: bool  # a decode server tells the sender both its host and its GPU pages
    v4_needs_mooncake: bool
    holds_failed_transfers: bool  # with the plugin, and unless the deferred release is off
    draft_needs_mooncake: bool
    unified_kv_misfits: Callable[[], list[str]]  # slow: it imports the attention backend
    gpu_only_transfer_backends: frozenset[str]  # they register the host pool as GPU memory
    checksums_host_pool: bool
    offloads_from_host_pool: bool
    frees_deferred_host_pages: bool  # though it holds the rest of an aborted transfer's KV
    prefill_role_translates_slots: bool
    drops_pooled_index_tail: bool
    swaps_in_later_stages: bool  # of a DSA model's pipeline
    rebinds_v4_selection: bool  # in prefill, where a graph needs it written in place


@dataclass(frozen=True)
class MiniMax:
    """What limits MiniMax M3, whose swap-in is SGLang's own kernel."""

    kv_heads: int  # of the whole model
    tp: int
    attention_tp: int  # the ranks that share those heads
    dp: int
    dp_flag: str  # the flag that gave `dp`
    lanes: int  # in a wave
    shared_memory: int | None  # bytes for one workgroup


@dataclass(frozen=True)
class Launch:
    """A server started with --enable-hisparse. None: not chosen, or not known yet."""

    rocm: bool
    architecture: str
    family: Family
    minimax: MiniMax | None
    index_topk: int | None  # the entries that the model selects in each step
    index_kpool: int
    has_recurrent_state: bool
    context_length: int
    page_size: int | None
    kv_cache_dtype: str
    has_scaled_rows: bool  # of a DSA model
    attention_backends: tuple[str | None, str | None]  # for prefill and decode
    prefill_backend: str | None  # within the DSA backend
    decode_backend: str | None
    unified_kv: bool
    unified_kv_fp8: bool
    radix_cache: bool
    radix_users: tuple[str, ...]  # the flags given that SGLang refuses without the radix cache
    other_caches: tuple[str, ...]  # the flags given that add a tier to that cache, or replace it
    mixed_chunk: bool
    streaming_sessions: bool
    prefill_graph: bool
    dcp_size: int
    pp_size: int
    cp_size: int
    attention_tp: int  # the ranks that run one batch
    pads_ranks_alike: str | None  # the setting that gives all DP ranks one kind of batch
    elastic_ep: bool
    pins_in_gtt: bool  # host pools are the driver's memory, not the process's
    skips_copies: bool
    role: str  # "null" (colocated), "prefill" or "decode"
    transfer_backend: str
    mooncake_uses_tcp: bool
    mooncake_avoids_hip: bool
    kv_checksum: bool
    offloads_decoded_kv: bool
    defers_kv_release: bool
    speculative_algorithm: str | None
    has_draft_kv: bool
    draft_tokens: int | None
    draft_branches: int
    requests_per_rank: int | None
    stock: Stock

    @property
    def compress_ratio(self) -> int:
        """Tokens per entry of the sparse KV."""
        return 4 if self.family == "v4" else 1

    @property
    def page_entries(self) -> int:
        """The entries of the sparse KV in a page; 1 while the page size is not known."""
        return max(1, (self.page_size or 1) // self.compress_ratio)

    @property
    def transfers_by_rdma(self) -> bool:
        if self.transfer_backend.startswith("mooncake"):
            return not self.mooncake_uses_tcp
        return self.transfer_backend != "fake"

    @property
    def drafts_in_steps(self) -> bool:
        """Whether --speculative-num-steps sets the number of draft tokens."""
        return self.speculative_algorithm in EAGLE_FAMILY
