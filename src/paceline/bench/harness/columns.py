"""How rows of results are printed: the columns that a benchmark declares, and formats for their cells."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from paceline.bench.harness.registry import Row

if TYPE_CHECKING:
    from rich.console import RenderableType

Format = Callable[[Any], str]


class Column(NamedTuple):
    """A heading, and what gives a row's cell: its text, or None if the row has no such figure."""

    heading: str
    cell: Callable[[Row], str | None]


def column(heading: str, *path: str, format: Format = str) -> Column:
    """The column that shows `row[path[0]][path[1]]...` of the rows that have it."""

    def cell(row: Row) -> str | None:
        value: Any = row
        for key in path:
            if key not in value:
                return None
            value = value[key]
        return format(value)

    return Column(heading, cell)


class Printout(NamedTuple):
    """A title and columns. After the first, a column in which no row has a figure is left out.

    With `transposed`, each row is printed as a column, and the first column's cells are the headings.
    """

    title: str
    columns: Sequence[Column]
    transposed: bool = False

    def cells(self, rows: Sequence[Row]) -> list[tuple[str, ...]]:
        """The text of each printed line, of which the first has the headings."""
        columns: list[tuple[str, ...]] = []
        for heading, cell in self.columns:
            cells = list(map(cell, rows))
            if not columns or any(text is not None for text in cells):
                columns.append((heading, *(text or "" for text in cells)))
        return columns if self.transposed else list(zip(*columns, strict=True))

    def render(self, rows: Sequence[Row]) -> "RenderableType":
        """These rows, for a Rich console to print."""
        from rich import box
        from rich.table import Table
        from rich.text import Text

        (first_heading, *headings), *lines = self.cells(rows)
        rendered = Table(title=self.title, title_justify="left", box=box.SIMPLE_HEAD)
        rendered.add_column(Text(first_heading))
        for heading in headings:
            rendered.add_column(Text(heading), justify="right")
        for line in lines:
            rendered.add_row(*line)
        return rendered


def as_count(count: int) -> str:
    """A number with separators: `16,384`."""
    return f"{count:,}"


def as_percent(fraction: float) -> str:
    """A fraction as a whole percentage: `12%`."""
    return f"{fraction:.0%}"


def as_ratio(ratio: float) -> str:
    """A ratio with two decimals: `1.25x`."""
    return f"{ratio:.2f}x"


def in_bytes(count: int) -> str:
    """A size in the largest unit that divides it: `20 KiB`."""
    power = max(power for power in range(4) if count % 1024**power == 0)
    unit = ("B", "KiB", "MiB", "GiB")[power]
    return f"{count // 1024**power:,} {unit}"


def in_milliseconds(seconds: float) -> str:
    """A time in milliseconds, with at least three significant digits."""
    if seconds >= 0.1:
        return f"{1e3 * seconds:,.0f}"
    return f"{1e3 * seconds:#.3g}".rstrip(".")


def in_microseconds(seconds: float, decimals: int = 1) -> str:
    """A time in microseconds."""
    return f"{1e6 * seconds:,.{decimals}f}"


def in_whole_microseconds(seconds: float) -> str:
    """A time in microseconds, without decimals."""
    return in_microseconds(seconds, decimals=0)
