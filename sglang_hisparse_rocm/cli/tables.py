"""Prints figures as a Markdown table, which reads well in a terminal and pastes into a report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(title: str | None, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.MARKDOWN)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, width=200)  # never cut a figure to fit
    if title:
        console.print(title)
    console.print(table)
