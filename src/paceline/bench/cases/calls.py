"""Times each case at its three sizes, and lists the worst first."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

from paceline.bench.workers.calls.topics import CASES
from paceline.bench.harness.columns import in_milliseconds, table
from paceline.bench.harness.pool import (
    Contender,
    Row,
    Unavailable,
    interleave,
    picked,
    scratch_folder,
    summary,
    versus,
)
from paceline.bench.workers.calls.pairs import Case, agree

OURS, PEER = "Paceline", "peer"
_PLAYER = "paceline.bench.workers.calls.worker"
_TURN_SECONDS = 0.015


def run(words: Sequence[str], ranks: int, folder: str, turns: int, console: Console) -> list[Row]:
    """Print one table, and return a row for each case."""
    cases, rows = picked(CASES, words), list[Row]()
    for count in sorted({case.ranks or ranks for case in cases.values()}):
        with Contender(_PLAYER, (True,), count) as ours, Contender(_PLAYER, (False,), count) as peer:
            for name, case in cases.items():
                if (case.ranks or ranks) == count:
                    with console.status(f"Timing {name}"):
                        rows.append(
                            _row(name, case, {OURS: ours, PEER: peer}, folder, turns) | {"ranks": count}
                        )
    rows.sort(key=lambda row: min(lead["speed"] for lead in row["comparisons"]))
    title = "Paceline's milliseconds (and speed over the peer); growth from the large size to ten times it"
    headings = "", "Peer", "Sizes", "small", "large", "ten times", "growth", "peer's"
    console.print(table(title, headings, map(_cells, rows)))
    return rows


def _row(name: str, case: Case, sides: Mapping[str, Contender], folder: str, turns: int) -> Row:
    sizes, comparisons = [], []
    for size in case.sizes:
        with _prepared(name, size, list(sides.values()), folder):
            timings = interleave({side: each.time for side, each in sides.items()}, turns, _TURN_SECONDS)
        label = f"{name}, {size:,} {case.unit}"
        sizes.append({"size": size, **summary(timings)})
        comparisons += [lead | {"peer": case.peer} for lead in versus(label, timings, OURS, PEER)]
    growth = {side: sizes[-1]["seconds"][side] / sizes[-2]["seconds"][side] for side in sides}
    return {"case": name, "unit": case.unit, "sizes": sizes, "growth": growth, "comparisons": comparisons}


@contextlib.contextmanager
def _prepared(name: str, size: int, sides: Sequence[Contender], folder: str) -> Iterator[None]:
    """Both sides have made a first call, each in a folder of its own, with one result on each rank."""
    with contextlib.ExitStack() as stack:
        try:
            folders = (os.path.abspath(stack.enter_context(scratch_folder(folder))) for _ in sides)
            ours, theirs = (dict(side.ask("prepare", name, size, next(folders))) for side in sides)
            if not all(agree(ours[rank], theirs[rank]) for rank in ours):
                raise Unavailable(f"its result is not that of {CASES[name].peer}")
            yield
            for side in sides:
                side.ask("forget")
        except Unavailable as reason:
            raise Unavailable(f"{name} at size {size:,}: {reason}") from None


def _cells(row: Row) -> list[str]:
    sizes = " / ".join(f"{each['size']:,}" for each in row["sizes"][:2])
    times = (
        f"{in_milliseconds(each['seconds'][OURS])} ({lead['speed']:.2f}x)"
        for each, lead in zip(row["sizes"], row["comparisons"], strict=True)
    )
    growth = (f"{each:.1f}x" for each in row["growth"].values())
    return [row["case"], row["comparisons"][0]["peer"], f"{sizes} {row['unit']}", *times, *growth]
