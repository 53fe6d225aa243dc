"""The README's picture: swap-in time by batch size."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from sglang_hisparse_rocm.bench.cells import HEADLINE


def draw(rows: list[dict[str, Any]], device: str, path: Path) -> None:
    cell = HEADLINE[0]
    wanted = (cell.operation, cell.workload, cell.layout.row_bytes, cell.context)
    rows = [
        r for r in rows if (r["operation"], r["workload"], r["row_bytes"], r["context"]) == wanted
    ]
    figure = Figure(figsize=(7, 3.8), dpi=130, layout="constrained")
    axes, batches = figure.subplots(), [row["batch"] for row in rows]
    for name, label, colour in (
        ("stock", "stock SGLang", "#777777"),
        ("ours", "plugin", "#c8102e"),
    ):
        if all(row[name] for row in rows):
            times = [row[name]["us"]["median"] for row in rows]
            axes.plot(batches, times, "o-", color=colour, label=label)
    floor = [row["floor_us"]["median"] for row in rows]
    axes.plot(batches, floor, ":", color="#1f77b4", label="the same bytes, contiguous")
    axes.set(xscale="log", yscale="log", ylabel="µs per layer (lower is better)")
    axes.set_xlabel("batch size, and stock's time over the plugin's")
    axes.set_xticks(
        batches,
        [
            f"{row['batch']}" + (f"\n{row['speedup']:.2f}x" if row["speedup"] else "")
            for row in rows
        ],
    )
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"Swap-in on {device}: top-k 2,048, buffer 4,096, 576-byte rows", fontsize=10)
    axes.grid(which="both", alpha=0.2)
    axes.legend(frameon=False)
    figure.savefig(path)
