"""The servers' tokens a second in each regime, and their times in the stream and in turns."""

from __future__ import annotations

from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sglang_hisparse_rocm.bench.server.regimes import CACHED, FIXED, OFF, OFF_CACHED, PLUGIN, STOCK

_BARS = {
    OFF: ("HiSparse off", "#1f77b4"),
    STOCK: ("stock HiSparse", "#777777"),
    FIXED: ("plugin, fixed buffers", "#e8909d"),
    PLUGIN: ("plugin", "#c8102e"),
    OFF_CACHED: ("off, with its cache", "#0b3d63"),
    CACHED: ("plugin, with the cache", "#6e0919"),
}
_TITLES = {
    "fits": "all KV fits\n{batch} sent together",
    "half": "half the KV fits\n{batch} sent together",
    "smallest": "smallest pool\n{batch} sent together",
    "stream": "a stream\n{batch} at a time",
    "hit": "a hit: first token\n90% cached",
    "turns": "histories of 3 pools\n{batch} at a time",
    "unshared": "nothing shared\n{batch} sent together",
    "eagle": "speculating\n{batch} sent together",
}
# A row's key: the label of its axis, and the digits on a bar.
_PANELS = {
    "tokens_per_s": ("decoded tokens a second (higher is better)", 0),
    "stream_s": ("seconds for the stream (lower is better)", 2),
    "second_token_ms": ("ms to the second token (lower is better)", 0),
    "turn_ms": ("ms for a turn (lower is better)", 0),
}
_WIDTH = 0.21
_case = itemgetter("regime", "batch")


def draw(rows: list[dict[str, Any]], device: str, path: Path) -> None:
    panels = {key: shown for key in _PANELS if (shown := [row for row in rows if key in row])}
    widths = [len(set(map(_case, shown))) for shown in panels.values()]
    figure = Figure(figsize=(max(7, 1.9 * sum(widths)), 4.4), dpi=130, layout="constrained")
    (all_axes,) = figure.subplots(1, len(panels), width_ratios=widths, squeeze=False)
    for axes, (key, shown) in zip(all_axes, panels.items(), strict=True):
        _draw_panel(axes, shown, key)
    kinds = {row["server"] for row in rows}
    legend = [Patch(label=name, color=hue) for kind, (name, hue) in _BARS.items() if kind in kinds]
    figure.legend(
        handles=legend, frameon=False, loc="outside lower center", ncols=min(len(legend), 4)
    )
    figure.suptitle(f"Whole servers on {device}", fontsize=10)
    figure.savefig(path)


def _draw_panel(axes: Axes, rows: list[dict[str, Any]], key: str) -> None:
    (label, digits), ticks = _PANELS[key], []
    for place, ((regime, batch), group) in enumerate(groupby(rows, _case)):
        ticks.append(_TITLES[regime].format(batch=batch))
        servers = list(group)
        for number, row in enumerate(servers):
            value, (_, colour) = row[key], _BARS[row["server"]]
            x = place + _WIDTH * (number - (len(servers) - 1) / 2)
            error = [[value["median"] - value["q1"]], [value["q3"] - value["median"]]]
            bar = axes.bar(x, value["median"], _WIDTH, color=colour, yerr=error)
            queued = f"\n{row['running']} run" if row.get("running", batch) < batch else ""
            axes.bar_label(bar, [f"{value['median']:.{digits}f}{queued}"], fontsize=6.5, padding=1)
    longest = "up to " if "requests" in rows[0] else ""
    axes.set_title(f"prompts of {longest}{rows[0]['prompt_tokens']:,}", fontsize=8)
    axes.set_xticks(range(len(ticks)), ticks, fontsize=8)
    axes.set_ylabel(label)
    axes.margins(y=0.12)
