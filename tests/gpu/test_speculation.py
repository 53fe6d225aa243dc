"""EAGLE servers that verify on the plugin's kernels. "dense" means HiSparse is off."""

import re

import pytest

from . import loads
from .checks import (
    assert_pools_whole,
    assert_ran_as_on_rocm,
    assert_same,
    case,
    comparing,
    on,
    results,
)
from .launches import LAYERS

pytestmark = pytest.mark.gpu

ALONE, CROWDED = ("often", "seldom"), ("churn", "prefix", "pair")
VERIFIES = "draft tokens on the plugin's kernels"


def each(*kinds):
    return on(*(case(kind, "drafts-{}") for kind in kinds))


def each_beside_dense(*kinds):
    return comparing(*(case(kind, "drafts-{}", "drafts-{}-dense") for kind in kinds))


def steps_of(answers):
    return [answer["verify_steps"] for answer in answers]


@each_beside_dense(*ALONE)
def test_tokens_logprobs_and_accept_lengths_are_unchanged(servers, name, reference):
    ours, dense = results(servers[name]), results(servers[reference])
    assert_same(ours["alone"], dense["alone"], ["tokens", "logprobs"])
    assert steps_of(ours["alone"]) == steps_of(dense["alone"])


@each(*ALONE)
def test_drafts_were_accepted_as_often_as_the_name_says(servers, name, capsys):
    steps = steps_of(results(servers[name])["alone"])
    accepted = (loads.NEW_TOKENS - 1) * len(steps) / sum(steps)
    with capsys.disabled():
        print(f"\n{name}: {accepted:.2f} tokens a step")
    assert accepted > 1.5 if name.endswith("often") else 1 < accepted < 1.15


@each_beside_dense(*CROWDED)
def test_nothing_changes_while_sizes_do(servers, name, reference):
    answers, expected = (results(servers[server])["answers"] for server in (name, reference))
    assert not any(answer["retractions"] for answer in answers + expected), "it changes rounding"
    assert_same(answers, expected, ["tokens", "logprobs"])
    assert sum(steps_of(answers)) < sum(answer["new_tokens"] - 1 for answer in answers)
    assert results(servers[name])["metrics"]["resizes_total"]["shrink"] >= 2


@each_beside_dense(*CROWDED)
def test_accept_lengths_and_cached_prefixes_are_unchanged_too(servers, name, reference):
    answers, expected = (results(servers[server])["answers"] for server in (name, reference))
    assert steps_of(answers) == steps_of(expected)
    cached = [answer["cached_tokens"] for answer in answers]
    assert cached == [answer["cached_tokens"] for answer in expected]
    assert any(cached) == name.endswith("prefix")


@each(*ALONE, *CROWDED)
def test_our_kernels_fetched_the_rows_under_graph_replay(servers, name):
    metrics, log = results(servers[name])["metrics"], servers[name].logs[-1]
    assert VERIFIES in log and "captures graphs without replays" in log
    assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", log)) == {"True"}
    assert len(metrics["fetched_rows_total"]) == LAYERS
    assert min(metrics["fetched_rows_total"].values()) > 1000
    assert metrics["skipped_positions_total"] == {"": 0}
    assert_ran_as_on_rocm(servers[name])
    if not name.endswith("prefix"):  # whose host pool keeps the tree's pages
        assert_pools_whole(metrics)
