"""What a watcher knows of a tensor, and what it tells its listener."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from paceline.executor.watch.counts.numbers import ShareNumber, ShareScaling
from paceline.executor.watch.mixing import Mixing
from paceline.executor.watch.positions import Part
from paceline.executor.watch.rows import RowMap


class Kind(enum.Enum):
    """How a tensor depends on this rank's share."""

    COMMON = "not at all: a parameter, a constant, or gathered rows"
    ROWS = "each entry on one sample"
    SUMMED = "through sums over the samples"
    MIXED = "in some other way, which the ranks cannot put together"


class Content(enum.Enum):
    """What the values are, where that decides whether a use of them is harmless."""

    COMPUTED = "anything"
    INPUT = "the batch's data, which no layer or parameter has touched"
    SHUFFLED = "such data with its samples permuted, for Mixup to pair with the original"
    POSITIONS = "the samples' positions in the share, which may only serve to find them"
    TABLE = "constants that have been looked up by those positions, as in `pe[: len(x)]`"
    OFFSETS = "running totals of the samples' lengths, which may only serve to find them"
    SCALED = "computed from the gradient of a mean, which has the share's size as a divisor"
    PARTIAL_SUM = "values of several samples, which a loop over them is adding up"


class Tag(NamedTuple):
    """What is known of a tensor that depends on the share. A common tensor has none."""

    kind: Kind
    rows: RowMap | None = None  # For ROWS.
    content: Content = Content.COMPUTED
    uses: frozenset[object] = frozenset()  # The uses of parts that have gone into it: see `positions`.
    part: Part | None = None  # Set while it is a view of some of the samples, chosen by position.
    is_selected: bool = False  # Whether the data has chosen its rows, as a mask does.
    is_sorted: bool = False  # Whether its rows lie in an order that compares the samples.
    mixing: Mixing | None = (
        None  # For MIXED; for TABLE, OFFSETS and SCALED, what a use of their values would be.
    )
    pairs: RowMap | None = None  # For MIXED: see `pairs`.
    scaling: ShareScaling | None = None  # For a SUMMED tensor that was made of a `ShareNumber`.

    def says_as_much_as(self, other: "Tag") -> bool:
        """Whether both say the same."""
        if self.kind is not other.kind or self[2:] != other[2:]:
            return False
        return self.rows is None or other.rows is None or self.rows.same_as(other.rows)


PLAIN_HISTORY = Tag(Kind.ROWS)[2:]


class SumListener(Protocol):
    """Is told of the sums over samples, and of what is computed from them. Its own calls are unwatched."""

    def on_sum(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Called after an operator whose results are sums or means over the samples.

        For a sum that a loop over the samples has added up, `op` is None and there are no arguments.
        """

    def run_on_sums(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], numbers: Sequence[ShareNumber]
    ) -> Any:
        """Run an operator whose operands are sums, common tensors or `ShareNumber`s, and return its result.

        Operators get plain numbers. `numbers` are the `ShareNumber`s that the program's call was given.
        """

    def on_escape(self, value: float) -> None:
        """Called with a plain number that may depend on the share: a converted size, or one in the batch."""

    def on_threshold(self, relation: str, count: float, bound: float) -> None:
        """Called when the loss depends on how a `ShareNumber` compares with a constant, as by "gt"."""

    def degree_of_sum(self, tensor: Tensor) -> float | None:
        """The power of the share's size with which a SUMMED tensor grows: 1 for a sum, 0 for a mean."""
