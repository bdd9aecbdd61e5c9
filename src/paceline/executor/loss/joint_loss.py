"""The number that a step returns."""

from typing import Any, Self

from paceline._torch.training.comparison import register_float


class JointLoss(float):
    """The joint batch's loss. It is a float, and takes the calls by which scripts read a loss tensor."""

    __slots__ = ()

    def item(self) -> float:
        """The loss as a plain float."""
        return float(self)

    def detach(self) -> Self:
        """The loss itself, which has no gradient."""
        return self

    def cpu(self) -> Self:
        """The loss itself, which is on no device."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


register_float(JointLoss)
