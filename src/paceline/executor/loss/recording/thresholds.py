"""Finds a branch such as `if mask.sum() > 10` that a share takes, and the joint batch would not."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from paceline.executor.loss.recording.sites import CallSite


class Threshold(NamedTuple):
    """A comparison of a count of this rank's share with a number, by an operator or inside `max` or `min`."""

    site: CallSite
    relation: str  # "gt", "ge", "lt" or "le".
    value: float
    bound: float

    @property
    def may_flip(self) -> bool:
        """Whether a larger count would compare differently. With none, a term rightly adds nothing."""
        compare = getattr(operator, self.relation)
        return self.value > 0 and compare(self.value, self.bound) != compare(math.inf, self.bound)

    def to_json(self) -> list[Any]:
        """What `find_refusal` needs."""
        return [self.site.number, self.relation, self.bound, self.value, str(self.site)]


def find_refusal(comparisons: Sequence[list[Any]]) -> str | None:
    """The text of a refusal, from the `to_json` of all ranks' thresholds, or None."""
    counts: defaultdict[tuple[Any, ...], list[float]] = defaultdict(list)
    lines = {}
    for site, relation, bound, value, line in comparisons:
        counts[site, relation, bound].append(value)
        lines[site] = line
    for (site, relation, bound), values in counts.items():
        compare = getattr(operator, relation)
        total = sum(values)
        for value in values:
            if value and compare(value, bound) != compare(total, bound):
                return (
                    f"{lines[site]} compares a count with {bound:g}. A rank's share has {value:g} and the "
                    f"joint batch {total:g}, so one process would take the other branch. Compare "
                    "executor.sum(count), or a count of paceline.gather(tensor). For max or min, use "
                    "count.clamp."
                )
    return None
