"""`paceline bench calls`: the public calls that no other benchmark times, each at three sizes."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import click

from paceline.bench.harness import options
from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio, summarize
from paceline.bench.harness.columns import Column, Printout, as_count, as_ratio, column, in_milliseconds
from paceline.bench.harness.pool import Candidate, Pools, scratch_folder
from paceline.bench.harness.registry import Row, benchmark, matching
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timer, Timings
from paceline.errors import Unavailable

if TYPE_CHECKING:
    from paceline.bench.workers.calls.pairs import CallPair

PEER = "peer"
_WORKER = "paceline.bench.workers.calls.worker:CallsWorker"
_REPETITION_SECONDS = 0.015


def _sizes_cell(row: Row) -> str:
    small, large, _ = (as_count(measured["size"]) for measured in row["sizes"])
    return f"{small} / {large} {row['unit']}"


def _time_cell(index: int, row: Row) -> str:
    seconds = row["sizes"][index]["seconds"][OURS]
    return f"{in_milliseconds(seconds)} ({as_ratio(row['comparisons'][index]['speed'])})"


_PRINTOUT = Printout(
    "Paceline's milliseconds (and speed over the peer); growth from the large size to ten times it",
    [
        column("", "case"),
        column("Peer", "comparisons", format=lambda comparisons: comparisons[0]["peer"]),
        Column("Sizes", _sizes_cell),
        *(
            Column(size, partial(_time_cell, index))
            for index, size in enumerate(("small", "large", "ten times"))
        ),
        column("growth", "growth", OURS, format="{:.1f}x".format),
        column("peer's", "growth", PEER, format="{:.1f}x".format),
    ],
)


@benchmark(repetitions=5)
@options.words
@click.option("-n", "--ranks", default=2, type=click.IntRange(2), show_default=True, help="Of a job's cases.")
@options.folder
def calls(runner: Runner, words: Sequence[str], ranks: int, folder: str) -> list[Row]:
    """Time the other public calls beside their peers, at three sizes. Words pick cases by name."""
    from paceline.bench.workers.calls.pairs import PAIRS

    by_ranks: dict[int, list[CallPair]] = {}
    for pair in matching(PAIRS.load(), words).values():
        by_ranks.setdefault(pair.ranks or ranks, []).append(pair)
    rows: list[Row] = []
    for count in sorted(by_ranks):
        with runner.start(_candidates(count)) as pools:
            for pair in by_ranks[count]:
                measured = runner.measure([_case(pair, size, folder) for size in pair.sizes], pools)
                rows.append(_pair_row(pair, measured) | {"ranks": count})
    rows.sort(key=lambda row: min(comparison["speed"] for comparison in row["comparisons"]))  # Worst first.
    runner.print(_PRINTOUT, rows)
    return rows


def _candidates(ranks: int) -> dict[str, Candidate]:
    """The two sides have processes of their own, because an executor changes its process."""
    return {
        OURS: Candidate(_WORKER, args=(True,), ranks=ranks),
        PEER: Candidate(_WORKER, args=(False,), ranks=ranks),
    }


def _case(pair: "CallPair", size: int, folder: str) -> BenchmarkCase:
    name = f"{pair.name}, {size:,} {pair.unit}"
    return _CallCase(name=name, seconds=_REPETITION_SECONDS, pair=pair, size=size, folder=folder)


@dataclass(kw_only=True)
class _CallCase(BenchmarkCase):
    """One call and its peer, at one size. Each side works in a folder of its own inside `folder`."""

    pair: "CallPair"
    size: int
    folder: str

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """Have both sides make a first call, and check that they have one result on each rank."""
        from paceline.bench.workers.calls.pairs import agree

        with contextlib.ExitStack() as stack:
            try:
                results = {}
                for side, pool in pools.items():
                    scratch = os.path.abspath(stack.enter_context(scratch_folder(self.folder)))
                    results[side] = dict(pool.call("prepare", self.pair.name, self.size, scratch))
                if not all(agree(ours, results[PEER][rank]) for rank, ours in results[OURS].items()):
                    raise Unavailable(f"its result is not that of {self.pair.peer}")
                yield {side: pool.time for side, pool in pools.items()}
                for pool in pools.values():
                    pool.call("release")
            except Unavailable as reason:
                raise Unavailable(f"{self.pair.name} at size {self.size:,}: {reason}") from None

    def row(self, timings: Timings) -> Row:
        """The size and the times, with a comparison that names the peer."""
        (comparison,) = Ratio(self.name, OURS, [PEER]).comparisons(timings)
        return {"size": self.size, **summarize(timings), "comparison": comparison | {"peer": self.pair.peer}}


def _pair_row(pair: "CallPair", sizes: list[Row]) -> Row:
    """Join the rows of a pair's three sizes into one."""
    comparisons = [row.pop("comparison") for row in sizes]
    _, large, largest = sizes
    growth = {side: largest["seconds"][side] / large["seconds"][side] for side in (OURS, PEER)}
    return {
        "case": pair.name,
        "unit": pair.unit,
        "sizes": sizes,
        "growth": growth,
        "comparisons": comparisons,
    }
