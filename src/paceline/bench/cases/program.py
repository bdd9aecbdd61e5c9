"""`paceline bench program`: captured programs beside eager PyTorch, and two workers beside one."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import click

from paceline.bench.harness.case import BenchmarkCase, Ratio, summarize
from paceline.bench.harness.columns import Printout, as_percent, as_ratio, column, in_whole_microseconds
from paceline.bench.harness.pool import Pools
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timer, Timings

CASES = ("branches", "chain", "transpile")

_COLUMNS = (
    column("", "candidate"),
    column("microseconds", "seconds", format=in_whole_microseconds),
    column("spread", "spread", format=as_percent),
    column("speed of the last", "speed", format=as_ratio),
)


@benchmark()
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option(
    "--seconds", default=0.2, type=click.FloatRange(0), show_default=True, help="Of each repetition."
)
def program(runner: Runner, cases: Sequence[str], seconds: float) -> list[Row]:
    """Time captured programs beside eager PyTorch, and two workers beside one."""
    from paceline.bench.workers.program import MODELS, timers

    rows = []
    for kind in cases or CASES:
        for title, prepare in MODELS[kind].items():
            case = _ProgramCase(name=title, seconds=seconds, make_timers=partial(timers, prepare))
            (row,) = runner.measure([case], pools={})
            runner.print(Printout(title, _COLUMNS), list(_by_candidate(row)))
            rows.append(row)
    return rows


@dataclass(kw_only=True)
class _ProgramCase(BenchmarkCase):
    """One model, whose candidates run in this process. The last of them is compared with the others."""

    make_timers: Callable[[], AbstractContextManager[Mapping[str, Timer]]]

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """The model's own timers."""
        with self.make_timers() as timers:
            yield timers

    def row(self, timings: Timings) -> Row:
        """The times, and the last candidate's `speed` over each."""
        *_, last = timings
        peers = [name for name in timings if name.startswith(("eager", "torch"))]
        return {
            "model": self.name,
            **summarize(timings),
            "speed": {name: timings[last].speed_over(timing) for name, timing in timings.items()},
            "comparisons": Ratio(self.name, last, peers).comparisons(timings),
        }


def _by_candidate(row: Row) -> Iterator[Row]:
    """A model's row, as a line to print for each candidate."""
    for name in row["seconds"]:
        yield {"candidate": name, **{field: row[field][name] for field in ("seconds", "spread", "speed")}}
