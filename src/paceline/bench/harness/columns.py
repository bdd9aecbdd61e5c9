"""The look of the benchmarks' tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text


def in_bytes(count: int) -> str:
    """In the largest unit that divides it."""
    power = max(power for power in range(4) if count % 1024**power == 0)
    return f"{count // 1024**power:,} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def in_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:#.3g}".rstrip(".")


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    columns = [
        Column(Text(text), justify="right" if index else "left") for index, text in enumerate(headings)
    ]
    made = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for row in rows:
        made.add_row(*row)
    return made
