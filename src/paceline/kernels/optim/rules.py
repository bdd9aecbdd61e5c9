"""The update rules of `torch.optim`, on raw memory.

A rule's routine is `update(values, gradients, state, plane, count, settings, step)`. State tensor k of these
`count` values lies at `state + k * plane`; `settings` is the address of the rule's float64 settings; `step`
counts from 1. Values, gradients and state have one dtype. If it is half-width, the arithmetic is in float32,
and each number is rounded once, as it is stored.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from paceline.jit.compile import helper, routine, variant
from paceline.jit.pointers import at
from paceline.kernels.dtypes import FORMATS, Format, dtype_name

DTYPES = (torch.float32, torch.float64)  # Those that are not widened for arithmetic.
ALL_DTYPES = tuple(dtype for dtype in FORMATS if dtype.is_floating_point)
MAX_STATES, MAX_SETTINGS = 3, 8
ROWWISE = "rowwise_adagrad"  # Its routine takes one row at a time, and keeps one number for it.

# Every rule's settings begin with these three. The scale is that of clipping, negated to maximise.
SCALE, RATE, DECAY = range(3)


class Update(NamedTuple):
    """A rule with one group's hyperparameters. `states` names its planes, with None for one not in use."""

    rule: Callable[..., Callable[..., None]]
    states: tuple[str | None, ...]
    settings: tuple[float, ...]

    @property
    def planes(self) -> tuple[str | None, ...]:
        """`states`, up to the last one in use."""
        return self.states[: max((index + 1 for index, name in enumerate(self.states) if name), default=0)]

    def function(self, dtype: torch.dtype) -> Callable[..., None]:
        """The routine's source, for a kernel to take in. Equal rules give the same object."""
        return _function(self.rule, dtype, tuple(name is not None for name in self.states))

    def routine(self, dtype: torch.dtype) -> int:
        return _routine(self.function(dtype))


def describe(name: str, group: Mapping[str, Any]) -> Update:
    """The update that `torch.optim`'s optimizer of this lower-case name makes with a parameter group."""
    rule, states, settings = _RULES[name](group)
    common = -1 if group["maximize"] else 1, group["lr"], group["weight_decay"]
    return Update(rule, states, tuple(map(float, (*common, *settings))))


def describe_lazy(name: str, group: Mapping[str, Any], step: int) -> Update:
    """The update of the rows that a sparse gradient names. For Adam it is `torch.optim.SparseAdam`'s."""
    if name in ("adam", "adamw"):  # That adds epsilon before correcting the bias, where Adam does so after.
        group = {**group, "eps": group["eps"] / math.sqrt(1 - group["betas"][1] ** step)}
    return describe(name, group)


@functools.cache
def _function(rule: Callable[..., Any], dtype: torch.dtype, planes: tuple[bool, ...]) -> Callable[..., None]:
    form = FORMATS[dtype]
    if dtype is torch.bfloat16:
        form = form._replace(narrow=_round_result)
    return variant(rule(form, *planes), dtype_name(dtype), *map(int, planes))


_routine = functools.cache(routine)


@intrinsic
def _round_result(_typing: Any, _value: Any) -> Any:
    """The nearest bfloat16, without the usual test for NaN, which costs a fifth of Adam's time.

    A NaN that comes of arithmetic on bfloat16 values has no low bits set, so rounding leaves it as it is.
    """

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        bits = builder.bitcast(arguments[0], word)
        is_odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.add(builder.add(bits, word(0x7FFF)), is_odd)
        return builder.trunc(builder.lshr(rounded, word(16)), ir.IntType(16))

    return types.uint16(types.float32), generate


@helper
def _decayed(gradient: Any, scale: Any, value: Any, decay: Any) -> Any:
    return gradient * scale + decay * value if decay != 0 else gradient * scale


@functools.partial(helper, fastmath={"reassoc"})  # In the order that suits the processor's vectors.
def _sum_of_squares(gradients: Any, scale: Any, values: Any, decay: Any, count: Any, total: Any) -> Any:
    for i in range(count):
        gradient = _decayed(gradients[i], scale, values[i], decay)
        total += gradient * gradient
    return total


def _sgd(form: Format, has_momentum: bool) -> Callable[..., None]:
    stored, real, widen, narrow = form

    def sgd(
        values: int, gradients: int, state: int, plane: int, count: int, settings: int, step: int
    ) -> None:
        p, g, s = at(values, stored), at(gradients, stored), at(settings, np.float64)
        velocity = at(state, stored)
        scale, rate, decay, momentum = real(s[SCALE]), real(s[RATE]), real(s[DECAY]), real(s[3])
        undamped, nesterov = real(1 - s[4]), s[5] != 0
        for i in range(count):
            value = widen(p[i])
            gradient = _decayed(widen(g[i]), scale, value, decay)
            if has_momentum:
                moving = gradient if step == 1 else widen(velocity[i]) * momentum + undamped * gradient
                velocity[i] = narrow(moving)
                gradient = gradient + momentum * moving if nesterov else moving
            p[i] = narrow(value - rate * gradient)

    return sgd


def _adam(form: Format, _has_mean: bool, _has_square: bool, has_maximum: bool) -> Callable[..., None]:
    stored, real, widen, narrow = form

    def adam(
        values: int, gradients: int, state: int, plane: int, count: int, settings: int, step: int
    ) -> None:
        p, g, s = at(values, stored), at(gradients, stored), at(settings, np.float64)
        means, squares, maxima = at(state, stored), at(state + plane, stored), at(state + 2 * plane, stored)
        scale, beta1, beta2, epsilon, decoupled = real(s[SCALE]), s[3], s[4], real(s[5]), s[6] != 0
        decay, shrink = real(0 if decoupled else s[DECAY]), real(1 - s[RATE] * s[DECAY] if decoupled else 1)
        rate, unbias = real(s[RATE] / (1 - beta1**step)), real(1 / np.sqrt(1 - beta2**step))
        new_mean, old_square, new_square = real(1 - beta1), real(beta2), real(1 - beta2)
        for i in range(count):
            value = widen(p[i])
            gradient = _decayed(widen(g[i]), scale, value, decay)
            mean = widen(means[i])
            mean += new_mean * (gradient - mean)
            square = widen(squares[i]) * old_square + new_square * gradient * gradient
            means[i] = narrow(mean)
            squares[i] = narrow(square)
            if has_maximum:
                maximum = widen(maxima[i])
                square = maximum if maximum > square else square
                maxima[i] = narrow(square)
            p[i] = narrow(value * shrink - rate * mean / (np.sqrt(square) * unbias + epsilon))

    return adam


def _adagrad(form: Format, _has_sum: bool) -> Callable[..., None]:
    stored, real, widen, narrow = form

    def adagrad(
        values: int, gradients: int, state: int, plane: int, count: int, settings: int, step: int
    ) -> None:
        p, g, s = at(values, stored), at(gradients, stored), at(settings, np.float64)
        sums = at(state, stored)
        scale, decay, epsilon = real(s[SCALE]), real(s[DECAY]), real(s[4])
        rate = real(s[RATE] / (1 + (step - 1) * s[3]))
        for i in range(count):
            value = widen(p[i])
            gradient = _decayed(widen(g[i]), scale, value, decay)
            total = widen(sums[i]) + gradient * gradient
            sums[i] = narrow(total)
            p[i] = narrow(value - rate * gradient / (np.sqrt(total) + epsilon))

    return adagrad


def _rowwise_adagrad(form: Format, _has_sum: bool) -> Callable[..., None]:
    """Only tables use it, and they widen half-width rows first."""
    real = form.stored

    def rowwise_adagrad(
        values: int, gradients: int, state: int, plane: int, count: int, settings: int, step: int
    ) -> None:
        p, g, sums, s = at(values, real), at(gradients, real), at(state, real), at(settings, np.float64)
        scale, decay = real(s[SCALE]), real(s[DECAY])
        sums[0] += _sum_of_squares(g, scale, p, decay, count, real(0)) / real(count)
        rate = real(s[RATE] / (1 + (step - 1) * s[3])) / (np.sqrt(sums[0]) + real(s[4]))
        for i in range(count):
            p[i] -= rate * _decayed(g[i], scale, p[i], decay)

    return rowwise_adagrad


def _rmsprop(form: Format, _has_square: bool, has_momentum: bool, centered: bool) -> Callable[..., None]:
    stored, real, widen, narrow = form

    def rmsprop(
        values: int, gradients: int, state: int, plane: int, count: int, settings: int, step: int
    ) -> None:
        p, g, s = at(values, stored), at(gradients, stored), at(settings, np.float64)
        squares, velocity, means = at(state, stored), at(state + plane, stored), at(state + 2 * plane, stored)
        scale, rate, decay = real(s[SCALE]), real(s[RATE]), real(s[DECAY])
        old, new, epsilon, momentum = real(s[3]), real(1 - s[3]), real(s[4]), real(s[5])
        for i in range(count):
            value = widen(p[i])
            gradient = _decayed(widen(g[i]), scale, value, decay)
            square = widen(squares[i]) * old + new * gradient * gradient
            squares[i] = narrow(square)
            if centered:
                mean = widen(means[i])
                mean += new * (gradient - mean)
                means[i] = narrow(mean)
                square -= mean * mean
            change = gradient / (np.sqrt(square) + epsilon)
            if has_momentum:
                change += widen(velocity[i]) * momentum
                velocity[i] = narrow(change)
            p[i] = narrow(value - rate * change)

    return rmsprop


def _if(condition: Any, name: str) -> str | None:
    return name if condition else None


def _adam_of(group: Mapping[str, Any]) -> tuple:
    states = "exp_avg", "exp_avg_sq", _if(group["amsgrad"], "max_exp_avg_sq")
    return _adam, states, (*group["betas"], group["eps"], group["decoupled_weight_decay"])


_RULES: dict[str, Callable[[Mapping[str, Any]], tuple]] = {
    "adagrad": lambda group: (_adagrad, ("sum",), (group["lr_decay"], group["eps"])),
    ROWWISE: lambda group: (_rowwise_adagrad, ("sum",), (group["lr_decay"], group["eps"])),
    "adam": _adam_of,
    "adamw": _adam_of,
    "rmsprop": lambda group: (
        _rmsprop,
        ("square_avg", _if(group["momentum"] > 0, "momentum_buffer"), _if(group["centered"], "grad_avg")),
        (group["alpha"], group["eps"], group["momentum"]),
    ),
    "sgd": lambda group: (
        _sgd,
        (_if(group["momentum"], "momentum_buffer"),),
        (group["momentum"], group["dampening"], group["nesterov"]),
    ),
}
