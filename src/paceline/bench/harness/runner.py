"""`Runner`, through which every benchmark starts its candidates, measures its cases and prints its rows."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.bench.harness.case import BenchmarkCase
from paceline.bench.harness.columns import Printout
from paceline.bench.harness.pool import Candidate, Pools
from paceline.bench.harness.registry import Row

if TYPE_CHECKING:
    from rich.console import Console


@dataclass
class Runner:
    """Runs what a benchmark declares, with the command's console and its number of repetitions."""

    console: "Console"
    repetitions: int

    def run(
        self, candidates: Mapping[str, Candidate], cases: Iterable[BenchmarkCase], printout: Printout
    ) -> list[Row]:
        """Start the candidates, measure each case, and print the rows and return them.

        A benchmark whose candidates serve several printouts takes these three steps itself.
        """
        with self.start(candidates) as pools:
            rows = self.measure(cases, pools)
        self.print(printout, rows)
        return rows

    @contextlib.contextmanager
    def start(self, candidates: Mapping[str, Candidate]) -> Iterator[Pools]:
        """Keep each candidate's workers running for the length of a block.

        Raises:
            Unavailable: A candidate did not start. The others have been stopped.
        """
        with contextlib.ExitStack() as stack:
            pools = {}
            for name, candidate in candidates.items():
                with self.console.status(f"Starting {name}"):
                    pools[name] = stack.enter_context(candidate.start())
            yield pools

    def measure(self, cases: Iterable[BenchmarkCase], pools: Pools) -> list[Row]:
        """Measure one case after another, and return their rows."""
        rows = []
        for case in cases:
            with self.console.status(f"Timing {case.name}"):
                rows += case.measure(pools, self.repetitions)
        return rows

    def print(self, printout: Printout, rows: Sequence[Row]) -> None:
        """Print rows under a title, in columns."""
        self.console.print(printout.render(rows))
