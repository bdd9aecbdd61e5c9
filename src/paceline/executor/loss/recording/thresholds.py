"""Finds a branch such as `if mask.sum() > 10` that a share takes, and the joint batch would not."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from paceline.executor.loss.recording.sites import Site


class Threshold(NamedTuple):
    """A comparison of a count of this rank's share with a literal."""

    site: Site
    relation: str  # "gt", "ge", "lt" or "le".
    value: float
    literal: float

    @property
    def may_flip(self) -> bool:
        """Whether a larger count would compare differently. With none, a term rightly adds nothing."""
        compare = getattr(operator, self.relation)
        return self.value > 0 and compare(self.value, self.literal) != compare(math.inf, self.literal)

    def to_json(self) -> list[Any]:
        """What `find_refusal` needs."""
        return [self.site.number, str(self.site), self.relation, self.value, self.literal]


def find_refusal(comparisons: Sequence[list[Any]]) -> str | None:
    """The text of a refusal, from the `to_json` of all ranks' thresholds, or None."""
    totals: Counter[int] = Counter()
    for number, _, _, value, _ in comparisons:
        totals[number] += value
    for number, line, relation, value, literal in comparisons:
        compare = getattr(operator, relation)
        if value and compare(value, literal) != compare(totals[number], literal):
            return (
                f"{line} compares a count with {literal:g}. A rank's share has {value:g} and the joint batch "
                f"{totals[number]:g}, so one process would take the other branch. Compare "
                "executor.sum(count), or a count of paceline.gather(tensor)."
            )
    return None
