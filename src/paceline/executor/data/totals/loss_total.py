"""Makes `total += loss * len(x)`, divided by the number of samples, the mean that one process would get.

The loss is the joint batch's and `len(x)` a share's, so that total is about 1/N of one process's. It cannot
simply be scaled up: the factor may equal the share's size by chance, and the divisor may be a sum of `len(x)`
too. So it keeps its plain value until it is divided by a number that is one of the two counts.
"""

from numbers import Real
from typing import Any, NamedTuple

from paceline._torch.training.comparison import register_float
from paceline.executor.data.share import ShareContext
from paceline.util.plain_numbers import reduce_number


class _Counts(NamedTuple):
    """What a total stands for."""

    joint_total: float  # With each loss weighted by its joint batch's size.
    joint_samples: int
    own_samples: int
    largest_batch: int


class LossTotal(float):
    """A sum of joint losses that have each been multiplied by the size of this rank's share."""

    __slots__ = ("_counts",)
    _counts: _Counts
    saves_as_plain = True  # For the codec.

    def __new__(cls, value: float, counts: _Counts) -> "LossTotal":
        total = super().__new__(cls, value)
        total._counts = counts
        return total

    def __add__(self, other: Any) -> Any:
        value = float.__add__(self, other)
        if type(other) is LossTotal:
            own, others = self._counts, other._counts
            counts = _Counts(
                joint_total=own.joint_total + others.joint_total,
                joint_samples=own.joint_samples + others.joint_samples,
                own_samples=own.own_samples + others.own_samples,
                largest_batch=max(own.largest_batch, others.largest_batch),
            )
            return LossTotal(value, counts)
        return self if isinstance(other, Real) and other == 0 else value

    __radd__ = __add__

    def __mul__(self, factor: Any) -> Any:
        value = float.__mul__(self, factor)
        if value is NotImplemented:
            return value
        return LossTotal(value, self._counts._replace(joint_total=self._counts.joint_total * float(factor)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        counts = self._counts
        if isinstance(divisor, Real):
            extra = float(divisor) - counts.joint_samples  # A loader may drop a last batch that is short.
            if 0 <= extra < counts.largest_batch:
                return counts.joint_total / divisor
            if divisor == counts.own_samples:
                return counts.joint_total / counts.joint_samples
        return float.__truediv__(self, divisor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_number(float(self), protocol)


register_float(LossTotal)


def multiply(loss: float, factor: Any, context: ShareContext | None) -> Any:
    """A step's joint loss times a factor, as a `LossTotal` if that is the size of the step's share."""
    if context is None or not isinstance(factor, int) or factor != context.samples:
        return float.__mul__(loss, factor)
    joint = context.joint_samples
    if joint is None or len(context.sizes) == 1:
        return float.__mul__(loss, factor)
    own = context.samples or 0
    value = float(loss)
    return LossTotal(value * own, _Counts(value * joint, joint, own, joint))
