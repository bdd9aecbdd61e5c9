"""Python numbers that depend on the share, such as `len(x)`, and know how they grow with it.

With equal shares, `total / len(x)` and `total / 32` differ in nothing else. One thing is out of reach: Python
computes `0.5 * n`, with a plain float on the left of an int, without asking the int.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.executor.watch import current
from paceline.executor.watch.mixing import Mixing


class ShareScaling(NamedTuple):
    """How a number grows with the size `n` of a share: it is `a * n**degree + offset`.

    A degree of None says that it depends on the share in some other way.
    """

    degree: float | None
    offset: float = 0.0


COUNT = ShareScaling(1.0)
IRREGULAR = ShareScaling(None)


class ShareNumber:
    """An int or float that depends on the share. Once its watcher has stopped, arithmetic gives plain ones.

    Attributes:
        scaling: How it grows with the share.
        mixing: Set if it was read from a tensor in which samples had mixed.
        sample: Set if it is one sample's own, such as its number of boxes. It then counts as a plain number,
            until it is added to another sample's.
    """

    scaling: ShareScaling = IRREGULAR
    mixing: Mixing | None = None
    sample: int | None = None
    watch: object = None  # Stands for the watcher that made it, without keeping that alive.

    @property
    def plain(self) -> int | float:
        """The value as a built-in number."""
        return int.__int__(self) if isinstance(self, int) else float.__float__(self)  # type: ignore[arg-type]

    @property
    def is_live(self) -> bool:
        """Whether the watcher that made it is running."""
        watcher = current.active()
        return watcher is not None and watcher.token is self.watch

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.pos, (self.plain,)

    def __copy__(self) -> "ShareNumber":
        return self

    def __deepcopy__(self, memo: Any) -> "ShareNumber":
        return self

    def __int__(self) -> int:
        return int(self._escaped())

    def __float__(self) -> float:
        return float(self._escaped())

    def __neg__(self) -> Any:
        return _compute(operator.mul, self, -1)

    def __pos__(self) -> "ShareNumber":
        return self

    def __abs__(self) -> Any:
        return -self if self.plain < 0 else self

    def _escaped(self) -> int | float:
        if self.sample is None and self.is_live:
            current.active().note_escape(self)
        return self.plain


class ShareInt(ShareNumber, int):
    """A size or a count."""


class ShareFloat(ShareNumber, float):
    """A sum's value, or what arithmetic has made of a size."""


def share_number(
    value: int | float,
    scaling: ShareScaling,
    watch: object,
    mixing: Mixing | None = None,
    sample: int | None = None,
) -> Any:
    """`value`, as a number that depends on the share."""
    number = ShareInt(value) if isinstance(value, int) else ShareFloat(value)
    number.scaling = scaling
    number.watch = watch
    number.mixing = mixing
    number.sample = sample
    return number


def _compute(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    operands = [each for each in (left, right) if isinstance(each, ShareNumber) and each.is_live]
    value = operation(_plain(left), _plain(right))
    if not operands or not isinstance(value, int | float):
        return value
    watch = operands[0].watch
    samples = {each.sample for each in operands}
    if len(samples) == 1 and None not in samples:
        return share_number(value, COUNT, watch, sample=samples.pop())
    if operation is not operator.add:
        left, right = (
            each.plain if getattr(each, "sample", None) is not None else each for each in (left, right)
        )
    scaling = _scaling_of(operation, left, right)
    if scaling is None or _cancels(operation, left, right, value, scaling):
        return value
    return share_number(value, scaling, watch, next((each.mixing for each in operands if each.mixing), None))


def _plain(value: Any) -> Any:
    return value.plain if isinstance(value, ShareNumber) else value


def _scaling(value: Any) -> ShareScaling | None:
    return value.scaling if isinstance(value, ShareNumber) and value.is_live else None


def _scaling_of(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> ShareScaling | None:
    """The scaling of a result, or None if it does not depend on the share."""
    first, second = _scaling(left), _scaling(right)
    if first is None and second is None:
        return None
    if operation is operator.mul and ((first is None and left == 0) or (second is None and right == 0)):
        return None
    if IRREGULAR in (first, second):
        return IRREGULAR
    if first is not None and second is None:
        return _with_constant(operation, first, float(_plain(right)))
    assert second is not None
    if first is None:
        constant = float(_plain(left))
        if operation in (operator.add, operator.mul):
            return _with_constant(operation, second, constant)
        if operation is operator.sub:
            return ShareScaling(second.degree, constant - second.offset)
        first = ShareScaling(0.0)
    assert first.degree is not None and second.degree is not None
    if operation in (operator.add, operator.sub) and first.degree == second.degree:
        return ShareScaling(first.degree, operation(first.offset, second.offset))
    if first.offset or second.offset:
        return IRREGULAR
    if operation is operator.mul:
        return ShareScaling(first.degree + second.degree)
    if operation in (operator.truediv, operator.floordiv):
        return ShareScaling(first.degree - second.degree)
    return IRREGULAR


def _with_constant(
    operation: Callable[[Any, Any], Any], scaling: ShareScaling, constant: float
) -> ShareScaling:
    assert scaling.degree is not None
    if operation is operator.floordiv:
        operation = operator.truediv
    if operation in (operator.add, operator.sub, operator.mul, operator.truediv):
        return ShareScaling(scaling.degree, operation(scaling.offset, constant))
    if operation is operator.pow and not scaling.offset:
        return ShareScaling(scaling.degree * constant)
    return IRREGULAR


def _cancels(operation: Any, left: Any, right: Any, value: float, scaling: ShareScaling) -> bool:
    """Whether a ratio is a sample's own size, as `x.numel() / len(x)` is, and no fraction of a count."""
    if scaling.degree != 0 or not (isinstance(left, ShareInt) and isinstance(right, ShareInt)):
        return False
    return operation is operator.floordiv or (value > 1 and value == int(value))


def _define(name: str) -> None:
    operation = getattr(operator, name)

    def forward(self: ShareNumber, other: Any, *modulus: Any) -> Any:
        if modulus:
            return pow(self.plain, other, *modulus)  # type: ignore[call-overload, unused-ignore]
        return _compute(operation, self, other) if isinstance(other, numbers.Real) else NotImplemented

    def reflected(self: ShareNumber, other: Any) -> Any:
        return _compute(operation, other, self) if isinstance(other, numbers.Real) else NotImplemented

    setattr(ShareNumber, f"__{name}__", forward)
    setattr(ShareNumber, f"__r{name}__", reflected)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name)
