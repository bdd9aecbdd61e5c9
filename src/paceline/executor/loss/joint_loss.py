"""The number that a step returns."""

from typing import Any, Self

from paceline._torch.training.comparison import register_float
from paceline.util.plain_numbers import reduce_number


class JointLoss(float):
    """The joint batch's loss. It is a float, and takes the calls by which scripts read a loss tensor."""

    __slots__ = ()
    saves_as_plain = True  # For the codec.

    def item(self) -> float:
        """The loss as a plain float."""
        return float(self)

    def detach(self) -> Self:
        """The loss itself, which has no gradient."""
        return self

    def cpu(self) -> Self:
        """The loss itself, which is on no device."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_number(float(self), protocol)


register_float(JointLoss)
