"""Fixes that later SGLang releases made at HiSparse's call sites, for those that lack them."""

from sglang_hisparse_rocm.hooks.backports import aborts, fused_kv_write, indexer_budget, retraction

PATCHES = (*fused_kv_write.PATCHES, *indexer_budget.PATCHES, *aborts.PATCHES, *retraction.PATCHES)
