"""The JSON of `paceline bench`. Rows have fields of their own benchmark, and all have `comparisons`."""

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
    """`speed` is Paceline's over the peer's."""

    case: _Name
    peer: _Name
    speed: Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]


class _Row(msgspec.Struct):
    comparisons: list[Comparison]


class Figures(msgspec.Struct):
    benchmark: _Name
    rows: list[_Row]

    def __post_init__(self) -> None:
        names = [name for row in self.rows for each in row.comparisons for name in (each.case, each.peer)]
        for name in (self.benchmark, *names):
            if _UNDRAWABLE.search(name):
                raise ValueError(f"the name {name!r} has a character that cannot be drawn")


class _Versioned(msgspec.Struct):
    version: int


def cpu_name() -> str:
    cpus = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpus.read_text() if cpus.exists() else "")
    return names[0] if names else platform.machine()


def document(benchmark: str, options: Mapping[str, Any], rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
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


def of(document: Any) -> Figures:
    if (found := msgspec.convert(document, _Versioned).version) != VERSION:
        raise ValueError(f"it has version {found}, and this release reads version {VERSION}")
    return msgspec.convert(document, Figures)


def read(path: str) -> Figures:
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        return of(json.loads(data))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"Cannot plot {path}: {error}. Write it with `paceline bench ... --json`.") from None


def bars(files: Sequence[Figures], patterns: Sequence[str]) -> dict[str, list[Comparison]]:
    """By benchmark, the comparisons that match one of `patterns`, or with none all."""
    found = [
        (f"{file.benchmark}: {each.case} over {each.peer}", file.benchmark, each)
        for file in files
        for row in file.rows
        for each in row.comparisons
    ]
    if not found:
        raise ValueError("There is nothing to plot: no case has a peer.")
    for pattern in patterns:
        if not any(_matches(name, pattern) for name, _, _ in found):
            raise ValueError(
                "\n  ".join([f"No case matches {pattern!r}. There are:", *(each[0] for each in found)])
            )
    groups: dict[str, list[Comparison]] = {}
    for name, benchmark, each in found:
        if not patterns or any(_matches(name, pattern) for pattern in patterns):
            groups.setdefault(benchmark, []).append(each)
    return groups


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), f"*{pattern.lower()}*")
