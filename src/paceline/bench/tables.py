"""The look of the benchmarks' tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    columns = [
        Column(Text(text), justify="right" if index else "left") for index, text in enumerate(headings)
    ]
    made = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for row in rows:
        made.add_row(*row)
    return made
