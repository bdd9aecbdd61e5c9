"""`paceline bench store`: one worker and one server, on each carrier and durable, beside MXNet's."""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from rich.console import Console

from paceline.bench.harness import memory as footprint
from paceline.bench.harness.columns import in_bytes, table
from paceline.bench.harness.pool import (
    Contender,
    Timing,
    interleave,
    is_named,
    joined,
    scratch_folder,
    speeds,
    summary,
    versus,
)
from paceline.bench.workers.store.base import resnet_50, size

_OURS = {"Paceline shm": "", "Paceline tcp": "tcp://", "Paceline grpc": "grpc://", "Paceline durable": ""}
_MXNET = {
    "MXNet": {},
    "MXNet tuned": footprint.KEEPS | {"OMP_NUM_THREADS": "1"},
    "MXNet tuned, ipc": footprint.KEEPS | {"OMP_NUM_THREADS": "1", "DMLC_LOCAL": "1"},
}
_TABLE_HEIGHT, _WIDTH = 1_000_000, 64
_MANY, _ONE = "ResNet-50", "as one tensor"
_TURN_SECONDS = 0.08

Contenders = Mapping[str, Contender]


def run(
    cases: Sequence[str],
    sizes: Sequence[int],
    heights: Sequence[int],
    mxnet: str | None,
    folder: str,
    turns: int,
    skip: Sequence[str],
    console: Console,
) -> Iterator[dict[str, Any]]:
    """Print the tables, and yield a row for each case."""
    rows: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack, console.status("Measuring"):
        scratch = stack.enter_context(scratch_folder(folder))
        contenders = {}
        for name, start in _starters(mxnet, scratch).items():
            if not is_named(name, skip):
                contenders[name] = stack.enter_context(start())
        # First, while no server has freed memory to use again.
        memory = {name: _memory(each) for name, each in contenders.items() if "memory" in cases}
        for nbytes in sizes if "dense" in cases else ():
            rows += _race(
                contenders, turns, {f"{nbytes:,} B": ("dense", [(-(-nbytes // 4),)])}, in_bytes(nbytes)
            )
        for height in heights if "sparse" in cases else ():
            rows += _race(contenders, turns, {f"{height:,} rows": ("sparse", _TABLE_HEIGHT, height, _WIDTH)})
        if "many" in cases:
            shapes = resnet_50()
            rows += _race(contenders, turns, {_MANY: ("dense", shapes), _ONE: ("dense", [(size(shapes),)])})
    if rows:
        _print_times(rows, console)
    if memory:
        cells = [(name, f"{ratio:.2f}x") for name, ratio in memory.items()]
        console.print(table("Server's memory over its data", ("", "ResNet-50 with momentum"), cells))
        rows.append({"case": "memory", "over_data": memory})
    yield from rows


def _starters(mxnet: str | None, scratch: str) -> dict[str, partial[Contender]]:
    starters = {
        name: partial(
            Contender,
            "paceline.bench.workers.store.ours",
            (scheme, scratch if "durable" in name else None),
            1,
        )
        for name, scheme in _OURS.items()
        if "grpc" not in name or importlib.util.find_spec("grpc")
    }
    for name, settings in _MXNET.items() if mxnet else ():
        starters[name] = partial(
            Contender, "paceline.bench.workers.store.mxnet", (), 1, python=mxnet, settings=settings
        )
    return starters


def _race(
    contenders: Contenders, turns: int, cases: Mapping[str, tuple], title: str = ""
) -> list[dict[str, Any]]:
    """Time these cases in the same turns. Each is a method of the players, and its arguments."""
    timers = {}
    for name, contender in contenders.items():
        for case, (method, *arguments) in cases.items():
            contender.ask(method, case, *arguments)
            timers[f"{case}/{name}"] = partial(contender.time, case)
    timed = interleave(timers, turns, _TURN_SECONDS)
    rows = {case: _row(case, {name: timed[f"{case}/{name}"] for name in contenders}, title) for case in cases}
    if _MANY in rows:
        costs = {name: timed[f"{_ONE}/{name}"].speed_over(timed[f"{_MANY}/{name}"]) for name in contenders}
        rows[_MANY]["cost_over_one"] = costs
    return list(rows.values())


def _row(case: str, timings: Mapping[str, Timing], title: str = "") -> dict[str, Any]:
    """Each of ours is held against MXNet's fastest setting. Its Unix sockets do not reach other hosts."""
    leads = {}
    for name, scheme in _OURS.items():
        rivals = [each for each in _MXNET if not (scheme and "ipc" in each)]
        leads[name] = versus(f"{name.removeprefix('Paceline ')}, {title or case}", timings, name, *rivals)
    return {"case": case, **summary(timings), "over_mxnet": speeds(leads), "comparisons": joined(leads)}


def _memory(contender: Contender) -> float:
    """How far the server's peak resident size grows, over the bytes of the values and their momentum."""
    (pid,) = contender.ask("pid")
    contender.ask("dense", "memory", [(16,)], 0.9)  # Loads the code.
    before = footprint.forget_peak(pid)
    contender.ask("dense", "memory", resnet_50(), 0.9)
    return (footprint.peak(pid) - before) / (2 * 4 * size(resnet_50()))


def _print_times(rows: Sequence[dict[str, Any]], console: Console) -> None:
    def cell(row: dict[str, Any], name: str) -> str:
        speed = f" ({row['over_mxnet'][name]:.1f}x)" if name in row["over_mxnet"] else ""
        return f"{1e6 * row['seconds'][name]:,.0f}{speed}"

    costs: dict[str, float] = next((row["cost_over_one"] for row in rows if "cost_over_one" in row), {})
    cells = [
        (name, *(cell(row, name) for row in rows), *([f"{costs[name]:.2f}x"] if costs else []))
        for name in rows[0]["seconds"]
    ]
    headings = ("", *(row["case"] for row in rows), *(["161 over 1"] if costs else []))
    console.print(table("Push, SGD and pull, microseconds (speed over MXNet)", headings, cells))
