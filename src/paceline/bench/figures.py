"""The JSON that `paceline bench --json` writes, which is a stored format, and the part that a plot reads.

Each benchmark gives its rows fields of its own, and every row has `comparisons`.
"""

import json
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import msgspec
import psutil

from paceline.cluster import cores

VERSION = 1
_MAX_BYTES = 16 << 20
_UNDRAWABLE = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")  # No line of an SVG holds these.

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class Comparison(msgspec.Struct):
    """One bar of a plot: Paceline's speed over a peer's, in one case."""

    case: _Name
    peer: _Name
    speed: Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]


class _StoredRow(msgspec.Struct):
    """The one field that the rows of all benchmarks have."""

    comparisons: list[Comparison]


class BenchmarkFigures(msgspec.Struct):
    """What a plot needs of one file."""

    benchmark: _Name
    rows: list[_StoredRow]

    def __post_init__(self) -> None:
        names = [self.benchmark]
        for comparison in self.comparisons:
            names += [comparison.case, comparison.peer]
        for name in names:
            if _UNDRAWABLE.search(name):
                raise ValueError(f"the name {name!r} has a character that cannot be drawn")

    @property
    def comparisons(self) -> list[Comparison]:
        """The comparisons of all rows."""
        return [comparison for row in self.rows for comparison in row.comparisons]


class _Versioned(msgspec.Struct):
    """The field that is read first, since another version may lack the others."""

    version: int


def cpu_name() -> str:
    """The model of this machine's CPU, or else its architecture."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    names = re.findall(r"model name\s*: (.+)", text)
    return names[0] if names else platform.machine()


def document(benchmark: str, options: Mapping[str, Any], rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The contents of a file: one run's rows, with its options, its machine and its packages' versions."""
    machine = {
        "cpu": cpu_name(),
        "cores": cores.usable(),
        "memory": psutil.virtual_memory().total,
        "platform": platform.platform(),
    }
    versions = {name: version(name) for name in ("paceline", "torch", "numba", "numpy")}
    return {
        "version": VERSION,
        "benchmark": benchmark,
        "options": options,
        "machine": machine,
        "versions": versions | {"python": platform.python_version()},
        "rows": [{"comparisons": []} | row for row in rows],
    }


def parse(document: Any) -> BenchmarkFigures:
    """Check the decoded contents of a file, and return its figures."""
    found = msgspec.convert(document, _Versioned).version
    if found != VERSION:
        raise ValueError(f"it has version {found}, and this release reads version {VERSION}")
    return msgspec.convert(document, BenchmarkFigures)


def read(path: str) -> BenchmarkFigures:
    """The figures in a file. Anything wrong with its contents raises `ValueError`."""
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        return parse(json.loads(data))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"Cannot plot {path}: {error}. Write it with `paceline bench ... --json`.") from None


def bars(files: Sequence[BenchmarkFigures], patterns: Sequence[str]) -> dict[str, list[Comparison]]:
    """The comparisons that match one of `patterns`, by benchmark. With no patterns, all of them.

    Raises:
        ValueError: There are no comparisons, or a pattern matches none.
    """
    names = [_bar_name(file, comparison) for file in files for comparison in file.comparisons]
    if not names:
        raise ValueError("There is nothing to plot: no case has a peer.")
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise ValueError("\n  ".join([f"No case matches {pattern!r}. There are:", *names]))
    groups: dict[str, list[Comparison]] = {}
    for file in files:
        for comparison in file.comparisons:
            if not patterns or any(_matches(_bar_name(file, comparison), pattern) for pattern in patterns):
                groups.setdefault(file.benchmark, []).append(comparison)
    return groups


def _bar_name(file: BenchmarkFigures, comparison: Comparison) -> str:
    return f"{file.benchmark}: {comparison.case} over {comparison.peer}"


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), f"*{pattern.lower()}*")
