"""What ranks tell each other of their losses at the start of a step."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import PacelineError
from paceline.executor.loss.accumulation import OutOfProportionError
from paceline.executor.loss.solution import Report, UnreadableLossError

Column = tuple[float, ...]  # Every rank's value of one field.
Columns = list[Column]

NO_FORMULA = -1
_MAX_INLINE = 20  # Numbers of a report that travel in the first exchange.


class Announced(NamedTuple):
    """What ranks tell each other first. The caller's summaries and a short report follow."""

    counts: Column  # For means, the sum of a rank's counts.
    structures: Column  # Of other losses' formulas, or `NO_FORMULA`.
    sites: Column
    is_real: Column  # Whether the rank has a loss that counts.
    stated_weights: Column  # NaN where there is none.
    is_accumulating: Column
    had_filler: Column
    has_details: Column  # Whether its step is watched, or has a problem.


_FIELDS = len(Announced._fields)


class LossExchange:
    """The buffers and collectives of those exchanges. All ranks call each method but `attach`.

    Args:
        summaries: How many numbers of the caller's travel in the first exchange.
    """

    def __init__(self, group: Group, summaries: int) -> None:
        self._group = group
        self._report_start = _FIELDS + summaries
        self._own = torch.zeros(self._report_start + _MAX_INLINE, dtype=torch.float64)
        self._own_array = self._own.numpy()
        self._all = self._own.repeat(group.size, 1)
        self._all_array = self._all.numpy()

    def attach(self, report: Report) -> None:
        """Have a report travel with the next `announce`, if it is short."""
        numbers = list(itertools.chain(*report))
        if len(numbers) <= _MAX_INLINE:
            self._own_array[self._report_start : self._report_start + len(numbers)] = numbers

    def announce(self, numbers: Sequence[float]) -> tuple[Announced, Columns]:
        """The step's first exchange: this rank's fields of `Announced`, and then the caller's summaries."""
        self._own_array[: self._report_start] = numbers
        self._group.exchange("the start of a step", self._all, self._own)
        columns = list(zip(*self._all_array[:, : self._report_start].tolist(), strict=True))
        return Announced(*columns[:_FIELDS]), columns[_FIELDS:]

    def gather_reports(self, own: Report, ranks: list[int], is_attached: bool) -> list[Report]:
        """The reports of some ranks, where all have the same formula.

        Args:
            is_attached: Whether all have passed theirs to `attach`.
        """
        ends = list(itertools.accumulate(map(len, own)))
        if is_attached and ends[-1] <= _MAX_INLINE:
            rows = self._all_array[:, self._report_start :].tolist()
        else:
            gathered = self._own.new_empty(self._group.size, ends[-1])
            self._group.exchange(
                "the sums of a loss", gathered, gathered.new_tensor([*itertools.chain(*own)])
            )
            rows = gathered.tolist()
        entries = list(map(slice, [0, *ends], ends))
        return [list(map(rows[rank].__getitem__, entries)) for rank in ranks]

    def on_rank(self, rank: int, solve: Callable[[], Any]) -> Any:
        """Call `solve` on one rank, and return its result or raise its error on all."""
        outcome = None
        if self._group.rank == rank:
            try:
                outcome = {"result": solve()}
            except UnreadableLossError as error:
                outcome = {"unreadable": error.reason}
            except OutOfProportionError as error:
                outcome = {"refusal": str(error)}
        outcome = gather_json(self._group, outcome)[rank]
        if "unreadable" in outcome:
            raise UnreadableLossError(outcome["unreadable"])
        if "refusal" in outcome:
            raise PacelineError(outcome["refusal"])
        return outcome["result"]
