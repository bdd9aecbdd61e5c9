"""Python numbers that depend on the share, such as `len(x)`, and know how they grow with it.

With equal shares, `total / len(x)` and `total / 32` differ in nothing else.
"""

import dis
import functools
import inspect
import json
import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline.executor.watch.mixing import Mixing
from paceline.util import current_watcher as current
from paceline.util.plain_numbers import reduce_number

_UFUNCS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.power: operator.pow,
}
_BINARY_OP = dis.opmap["BINARY_OP"]
_FIRST_IN_PLACE = 13  # Of that instruction's arguments.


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
        plain: The value as a built-in number.
        scaling: How it grows with the share.
        watch: Stands for the watcher that made it, without keeping that alive.
        mixing: Set if it was read from a tensor in which samples had mixed.
        sample: Set if it is one sample's own, such as its number of boxes. It then counts as a plain number,
            until it is added to another sample's, or to 0.
    """

    plain: int | float
    scaling: ShareScaling
    watch: object
    mixing: Mixing | None
    sample: int | None

    @property
    def is_live(self) -> bool:
        """Whether the watcher that made it is running."""
        watcher = current.active()
        return watcher is not None and watcher.token is self.watch

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_number(self.plain, protocol)

    def __copy__(self) -> "ShareNumber":
        return self

    def __deepcopy__(self, memo: Any) -> "ShareNumber":
        return self

    def __hash__(self) -> int:
        return hash(self.plain)

    def __int__(self) -> int:
        return int(self._escaped())

    def __float__(self) -> float:
        return float(self._escaped(is_float=True))

    def __neg__(self) -> Any:
        return _compute(operator.mul, self, -1)

    def __pos__(self) -> "ShareNumber":
        return self

    def __abs__(self) -> Any:
        return -self if self.plain < 0 else self

    def __round__(self, digits: int | None = None) -> Any:
        return self._rounded(round(self.plain, digits))

    def __ceil__(self) -> Any:
        return self._rounded(math.ceil(self.plain))

    def __floor__(self) -> Any:
        return self._rounded(math.floor(self.plain))

    def __trunc__(self) -> Any:
        return self._rounded(math.trunc(self.plain))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy gets a plain number, which unlike a subclass leaves an array's dtype alone."""
        if method == "__call__" and not options and all(isinstance(each, numbers.Real) for each in operands):
            if ufunc is np.sqrt and self.plain >= 0:
                return _compute(operator.pow, self, 0.5)
            if ufunc in _UFUNCS and all(plain_of(each) for each in operands):
                return _compute(_UFUNCS[ufunc], *operands)
        plain = [each._escaped() if isinstance(each, ShareNumber) else each for each in operands]
        return getattr(ufunc, method)(*plain, **options)

    def _rounded(self, value: int | float) -> Any:
        if not self.is_live:
            return value
        scaling = self.scaling if value == self.plain or self.sample is not None else IRREGULAR
        return share_number(value, scaling, self.watch, self.mixing, self.sample)

    def _escaped(self, is_float: bool = False) -> int | float:
        if self.sample is None and self.is_live:
            current.active().note_escape(self, is_float)
        return self.plain


class ShareInt(np.int64, ShareNumber):  # type: ignore[misc]
    """A size or a count. It passes for an `int`, but is not derived from it.

    Python would compute `1.0 / n` for a subclass of `int` without asking it, and so lose the scaling.
    NumPy's class must be the first base, or NumPy crashes. `_define_operators` overrides its methods.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(self.plain, name)


class _UfuncHook:
    """`ShareInt.__array_ufunc__`. It is None while one of Python's operators is running.

    Only then does `np.float64(w) / n` leave the division to `n`, and not take it for one of NumPy's integers.
    """

    def __get__(self, number: ShareInt | None, owner: type) -> Any:
        frame = sys._getframe(1)
        instruction, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if instruction == _BINARY_OP and argument < _FIRST_IN_PLACE:
            return None
        return ShareNumber.__array_ufunc__.__get__(number, owner)


class ShareFloat(ShareNumber, float):  # type: ignore[misc]
    """A sum's value, or what arithmetic has made of a size."""

    saves_as_plain = True  # For the codec.
    as_numpy: np.floating | None = None  # What an unwatched step would have, if that is one of NumPy's.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self.as_numpy is None:
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(self.as_numpy, name)


def share_number(
    value: int | float | np.floating,
    scaling: ShareScaling,
    watch: object,
    mixing: Mixing | None = None,
    sample: int | None = None,
) -> Any:
    """`value`, as a number that depends on the share."""
    if isinstance(value, np.floating):
        of_numpy = share_number(float(value), scaling, watch, mixing, sample)
        of_numpy.as_numpy = value
        return of_numpy
    if isinstance(value, int) and value.bit_length() >= 64:
        return value
    number: ShareNumber = ShareInt(value) if isinstance(value, int) else ShareFloat(value)
    number.plain = value
    number.scaling = scaling
    number.watch = watch
    number.mixing = mixing
    number.sample = sample
    return number


def _compute(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    operands = [each for each in (left, right) if depends_on_share(each)]
    value = operation(plain_of(left), plain_of(right))
    if operands and isinstance(value, np.integer):
        value = value.item()
    if not operands or not isinstance(value, int | float | np.floating):
        return value
    watch = operands[0].watch
    samples = {each.sample for each in operands}
    begins_total = operation is operator.add and type(left) in (int, float) and left == 0
    if len(samples) == 1 and None not in samples and not begins_total:
        return share_number(value, COUNT, watch, sample=samples.pop())
    if operation is not operator.add:
        left, right = (
            each.plain if getattr(each, "sample", None) is not None else each for each in (left, right)
        )
    scaling = _scaling_of(operation, left, right)
    if scaling is None or _cancels(operation, left, right, value, scaling):
        return value
    if operation is operator.floordiv and plain_of(left) % plain_of(right):
        scaling = IRREGULAR  # The ranks' remainders would add up.
    mixing = next((each.mixing for each in operands if each.mixing), None)
    result = share_number(value, scaling, watch, mixing)
    current.active().note_result(result)
    return result


def plain_of(value: Any) -> Any:
    """The number that an unwatched step would have in this value's place."""
    if isinstance(value, ShareFloat) and value.as_numpy is not None:
        return value.as_numpy
    return value.plain if isinstance(value, ShareNumber) else value


def depends_on_share(value: Any) -> bool:
    """Whether a value is a `ShareNumber` of the running watcher."""
    return isinstance(value, ShareNumber) and value.is_live


def _scaling(value: Any) -> ShareScaling | None:
    return value.scaling if depends_on_share(value) else None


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
        return _with_constant(operation, first, float(plain_of(right)))
    assert second is not None
    if first is None:
        constant = float(plain_of(left))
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


def _cancels(operation: Any, left: Any, right: Any, value: Any, scaling: ShareScaling) -> bool:
    """Whether a ratio is a sample's own size, as `x.numel() / len(x)` is, and no fraction of a count."""
    if scaling.degree != 0 or not (isinstance(left, ShareInt) and isinstance(right, ShareInt)):
        return False
    return operation is operator.floordiv or (value > 1 and value == int(value))


def _define(name: str, compute: Callable[..., Any], is_reflected: bool = True) -> None:
    """Give `ShareNumber` a binary operator, which leaves all but numbers and arrays to the other operand."""
    operation: Any = getattr(operator, f"__{name}__", divmod)

    def forward(self: ShareNumber, other: Any) -> Any:
        if isinstance(other, np.ndarray | np.bool_):
            return operation(self._escaped(), other)
        return compute(operation, self, other) if isinstance(other, numbers.Number) else NotImplemented

    def reflected(self: ShareNumber, other: Any) -> Any:
        if isinstance(other, np.ndarray | np.bool_):
            return operation(other, self._escaped())
        return compute(operation, other, self) if isinstance(other, numbers.Number) else NotImplemented

    setattr(ShareNumber, f"__{name}__", forward)
    if is_reflected:
        setattr(ShareNumber, f"__r{name}__", reflected)


def _compute_plainly(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    return operation(plain_of(left), plain_of(right))


def _compare(relation: Callable[[Any, Any], Any], number: ShareNumber, other: Any) -> Any:
    if number.sample is None and number.scaling == COUNT and number.is_live and _scaling(other) is None:
        current.active().note_comparison(number, relation.__name__, plain_of(other))
    return _compute_plainly(relation, number, other)


def _define_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        _define(name, _compute)
    for name in ("and", "or", "xor", "lshift", "rshift", "divmod"):
        _define(name, _compute_plainly)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        _define(name, _compare, is_reflected=False)
    for name, method in vars(ShareNumber).items():
        if inspect.isfunction(method):
            setattr(ShareInt, name, method)
    for name in ("__repr__", "__str__", "__format__", "__invert__"):
        setattr(ShareInt, name, lambda self, *args, name=name: getattr(self.plain, name)(*args))
    ShareInt.__array_ufunc__ = _UfuncHook()  # type: ignore[assignment, method-assign]


_define_operators()


@functools.cache
def allow_in_json() -> None:
    """Let `json` write a `ShareInt`, which a program may have kept for its log."""
    default = json.JSONEncoder.default

    @functools.wraps(default)
    def with_sizes(self: json.JSONEncoder, o: Any) -> Any:
        return o.plain if type(o) is ShareInt else default(self, o)

    json.JSONEncoder.default = with_sizes  # type: ignore[method-assign]
