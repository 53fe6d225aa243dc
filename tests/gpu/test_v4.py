"""Whole DeepSeek-V4 servers, alone and behind a prefill server. "dense" means HiSparse is off."""

import pytest

from sglang_hisparse_rocm.bench.server.process import PLUGIN_SERVES

from .checks import assert_pools_whole, assert_same, case, comparing, on, results

pytestmark = pytest.mark.gpu


@comparing(("v4", "v4-dense"), ("v4-roomy", "v4-dense"), case("pair", "v4-{}", "v4-{}-dense"))
def test_hisparse_changes_no_token_and_no_logprob(servers, name, reference):
    answers = results(servers[name])["alone"]
    assert_same(answers, results(servers[reference])["alone"], ["tokens", "logprobs"])
    assert len({token for answer in answers for token in answer["tokens"]}) > 20
    assert PLUGIN_SERVES in servers[name].log and PLUGIN_SERVES not in servers[reference].log


@on("v4", "v4-roomy", case("pair", "v4-{}"))
def test_only_fixed_buffers_fetch_and_every_page_comes_back(servers, name):
    metrics = results(servers[name])["metrics"]
    assert (sum(metrics["fetched_rows_total"].values()) > 1000) == (name != "v4-roomy")
    assert_pools_whole(metrics)


@comparing(*(case(kind, "v4-{}", "v4-{}-dense") for kind in ("crowded", "paged")))
def test_nothing_changes_once_device_pages_are_reused(servers, name, reference):
    """With CUDA's sparse prefill, and with the paged one that ROCm has."""
    ours, dense = results(servers[name]), results(servers[reference])
    assert_same(ours["answers"], dense["answers"], ["tokens", "logprobs"])
    assert ours["metrics"]["resizes_total"]["shrink"] >= 2
    assert min(ours["metrics"]["fetched_rows_total"].values()) > 1000
    assert_pools_whole(ours["metrics"])
