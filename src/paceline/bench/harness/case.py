"""A case of a benchmark: how one job is prepared, timed and turned into a row of results."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from paceline.bench.harness.pool import Pools
from paceline.bench.harness.registry import Row
from paceline.bench.harness.timing import Timer, Timings, interleave

OURS = "Paceline"  # The candidate's name, where Paceline has only one setting.


class Ratio(NamedTuple):
    """The speed of our candidate over the fastest of some peers. `label` names its bar in a plot."""

    label: str
    ours: str
    peers: Sequence[str]

    def comparisons(self, timings: Timings) -> list[Row]:
        """The one entry for a row's `comparisons`, or none unless both our candidate and a peer ran."""
        peers = [peer for peer in self.peers if peer in timings]
        if self.ours not in timings or not peers:
            return []
        speeds = {peer: timings[self.ours].speed_over(timings[peer]) for peer in peers}
        fastest = min(speeds, key=speeds.__getitem__)
        return [{"case": self.label, "peer": fastest, "speed": speeds[fastest]}]


def evaluate(ratios: Mapping[str, Ratio], timings: Timings) -> tuple[dict[str, float], list[Row]]:
    """The speed of each ratio that was measured, by name; and those as a row's `comparisons`.

    Ratios that have one label and found the same peer give one comparison.
    """
    speeds = {}
    comparisons = {}
    for name, ratio in ratios.items():
        for comparison in ratio.comparisons(timings):
            speeds[name] = comparison["speed"]
            comparisons[comparison["case"], comparison["peer"]] = comparison
    return speeds, list(comparisons.values())


def summarize(timings: Timings) -> Row:
    """A row's `seconds` and `spread`, each by candidate."""
    return {
        "seconds": {name: timing.median for name, timing in timings.items()},
        "spread": {name: timing.spread for name, timing in timings.items()},
    }


@dataclass(kw_only=True)
class BenchmarkCase:
    """One job at one size, which all candidates do.

    Each worker gets `prepare(*prepare_args)` once, and then `time(*time_args, calls)` in each repetition. A
    case that differs overrides one step: `measure` calls `time` and `row`, and `time` calls `timers`.

    Attributes:
        name: Shown while the case runs.
        seconds: About how long each candidate runs in one repetition.
        prepare_args: With None, the workers are ready as they are.
        time_args: What the workers' `time` takes before the number of calls.
        excluded: The candidates that cannot do this job.
        fields: What identifies the case in its row.
        ratios: The speeds to report, by their names in the row.
        ratios_field: The row's field that holds those speeds. With None, each is a field of its own.
    """

    name: str
    seconds: float = 0.05
    prepare_args: tuple[Any, ...] | None = None
    time_args: tuple[Any, ...] = ()
    excluded: Collection[str] = ()
    fields: Row = field(default_factory=dict)
    ratios: Mapping[str, Ratio] = field(default_factory=dict)
    ratios_field: str | None = None

    def measure(self, pools: Pools, repetitions: int) -> list[Row]:
        """Time the candidates that can do this job, and return the case's rows."""
        included = {name: pool for name, pool in pools.items() if name not in self.excluded}
        return [self.row(self.time(included, repetitions))]

    def time(self, pools: Pools, repetitions: int) -> Timings:
        """Time the candidates in interleaved repetitions."""
        with self.timers(pools) as timers:
            return interleave(timers, repetitions, self.seconds)

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """Prepare the candidates, and give a timer for each."""
        if self.prepare_args is not None:
            for pool in pools.values():
                pool.call("prepare", *self.prepare_args)
        yield {name: partial(pool.time, *self.time_args) for name, pool in pools.items()}

    def row(self, timings: Timings) -> Row:
        """The case's fields, each candidate's time, and the ratios."""
        speeds, comparisons = evaluate(self.ratios, timings)
        ratios: Row = {self.ratios_field: speeds} if self.ratios_field else speeds
        return {**self.fields, **summarize(timings), **ratios, "comparisons": comparisons}
