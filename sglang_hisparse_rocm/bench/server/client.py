"""SGLang's HTTP interface, as far as the benchmark and the GPU tests use it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families

from sglang_hisparse_rocm.bench.server.process import ADMIN_KEY
from sglang_hisparse_rocm.errors import HiSparseError

_TIMEOUT_S = 3600  # a backstop: callers watch the server, and kill one that hangs
_OWN_LABELS = ("layer", "pool", "direction")
_IN_A_STEP = ("decode", "eagle_draft", "target_verify", "eagle_draft_extend")  # kinds of forward


def call(url: str, body: Any = None, stream: bool = False) -> requests.Response:
    """POST `body`, or GET without one."""
    session = requests.Session()
    session.trust_env = False  # never through a proxy
    session.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    method = "GET" if body is None else "POST"
    response = session.request(method, url, json=body, stream=stream, timeout=_TIMEOUT_S)
    if not response.ok:
        raise requests.HTTPError(f"{response.status_code} from {url}: {response.text[:300]}")
    return response


def generate_events(url: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Returns once the server has the request. An event without `meta_info` is an error."""
    lines = call(f"{url}/generate", body | {"stream": True}, stream=True).iter_lines(1 << 16)
    return (json.loads(line[len(b"data:") :]) for line in lines if line.startswith(b"data: {"))


def tokens_so_far(event: dict[str, Any]) -> int:
    meta = event.get("meta_info", {})
    if not meta or (meta["finish_reason"] or {}).get("type") == "abort":
        raise HiSparseError(str(meta.get("finish_reason") or event))
    return int(meta["completion_tokens"])


def decode_work(url: str) -> tuple[float, float]:
    """(steps, the seconds that SGLang's device timer gives them), summed over the ranks"""
    steps = seconds = 0.0
    for name, labels, value in _samples(url):
        if name == "sglang:cuda_graph_passes_total" and labels["mode"].startswith("decode"):
            steps += value
        elif name == "sglang:forward_execution_seconds_total" and labels["category"] in _IN_A_STEP:
            seconds += value
    return steps, seconds


def plugin_metrics(url: str) -> dict[str, dict[str, float]]:
    """{metric, less its prefix: {the value of its own label, or "": the sum over the ranks}}"""
    metrics: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, labels, value in _samples(url):
        if name.startswith("hisparse_rocm_"):
            own = next((labels[label] for label in _OWN_LABELS if label in labels), "")
            metrics[name.removeprefix("hisparse_rocm_")][own] += value
    return {name: dict(series) for name, series in metrics.items()}


def total(url: str, metric: str) -> float:
    return sum(value for name, _, value in _samples(url) if name == metric)


def _samples(url: str) -> Iterator[tuple[str, dict[str, str], float]]:
    for family in text_string_to_metric_families(call(f"{url}/metrics").text):
        yield from ((each.name, each.labels, each.value) for each in family.samples)
