"""`paceline bench channel`: channels beside queues, between threads and between processes."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rich.console import Console

from paceline.bench.cases.wire import Ends, Rivals, compare
from paceline.bench.harness.columns import table
from paceline.bench.harness.pool import Contender, interleave, summary, versus

_PLAYER = "paceline.bench.workers.channel"
_CONTENDERS = {
    "Channel": ("channel", 1),
    "Channel, rendezvous": ("channel", 0),
    "Channel, borrowed": ("borrowed", 1),
    "multiprocessing.Queue": ("queue",),
    "multiprocessing.Pipe": ("pipe",),
    "torch.multiprocessing": ("torch",),
}
_RAY = "Ray compiled graph"
_QUEUES = ["multiprocessing.Queue", "torch.multiprocessing", _RAY]
_RIVALS: Rivals = {
    "owned over best queue": ("Channel", _QUEUES),
    "borrowed over best queue": ("Channel, borrowed", _QUEUES),
    "owned over torch.multiprocessing": ("Channel", ["torch.multiprocessing"]),
    "owned over Pipe": ("Channel", ["multiprocessing.Pipe"]),
}
_THREAD_CASES = [
    (pattern, value) for pattern in ("round trip", "stream") for value in ("int", "moved tensor")
]
_TURN_SECONDS = 0.05


def run(
    reaches: Sequence[str], sizes: Sequence[int], ray: str | None, turns: int, console: Console
) -> Iterator[dict[str, Any]]:
    if "threads" in reaches:
        yield from _between_threads(turns, console)
    if "processes" in reaches:
        with contextlib.ExitStack() as stack:
            contenders = {name: Ends(_PLAYER, arguments, stack) for name, arguments in _CONTENDERS.items()}
            if ray:
                contenders[_RAY] = Ends(_PLAYER, ("ray",), stack, ray)
            yield from compare(contenders, _RIVALS, sizes, turns, console)


def _between_threads(turns: int, console: Console) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    with Contender("paceline.bench.workers.channel_threads", (), 1) as player:
        for case in _THREAD_CASES:
            timers = {name: partial(player.time, name, *case) for name in ("Channel", "queue.Queue")}
            timings = interleave(timers, turns, _TURN_SECONDS)
            label = ", ".join(case)
            (lead,) = versus(f"threads, {label}", timings, *timers)
            rows.append({"case": label, **summary(timings), "speed": lead["speed"], "comparisons": [lead]})
    cells = [
        (row["case"], *(f"{1e6 * each:.2f}" for each in row["seconds"].values()), f"{row['speed']:.2f}x")
        for row in rows
    ]
    console.print(table("Between two threads, microseconds", ("", "Channel", "queue.Queue", "speed"), cells))
    return rows
