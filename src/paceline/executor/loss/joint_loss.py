"""The number that a step returns."""

from typing import Any, Self

from paceline._torch.training.comparison import register_float
from paceline.executor.data.share import ShareContext
from paceline.executor.data.totals import loss_total
from paceline.util.plain_numbers import reduce_number


class JointLoss(float):
    """The joint batch's loss. It is a float, and takes the calls by which scripts read a loss tensor."""

    __slots__ = ("_context",)
    _context: ShareContext | None  # That of the step's share.
    saves_as_plain = True  # For the codec.

    def __new__(cls, value: float, context: ShareContext | None = None) -> Self:
        loss = float.__new__(cls, value)
        loss._context = context
        return loss

    def __mul__(self, factor: Any) -> Any:
        return loss_total.multiply(self, factor, self._context)

    __rmul__ = __mul__

    def item(self) -> Self:
        """The loss itself, which is a number already."""
        return self

    def detach(self) -> Self:
        """The loss itself, which has no gradient."""
        return self

    def cpu(self) -> Self:
        """The loss itself, which is on no device."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_number(float(self), protocol)


register_float(JointLoss)
