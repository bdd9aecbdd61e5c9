"""The update rule of `torch.optim.Adagrad`, and its row-wise form for embedding tables."""

import functools
from typing import Any

import numpy as np
import torch

from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.kernels.dtypes import ElementFormat
from paceline.kernels.optim.base import (
    LR,
    OWN_SETTINGS,
    SCALE,
    WEIGHT_DECAY,
    ParamGroup,
    StateNames,
    UpdateKernel,
    UpdateRule,
    effective_gradient,
)

_LR_DECAY, _EPS = range(OWN_SETTINGS, OWN_SETTINGS + 2)


class AdagradRule(UpdateRule):
    """Adagrad."""

    name = "adagrad"
    optimizer_class = torch.optim.Adagrad
    replaces_sparse_step = True

    def state_names(self, group: ParamGroup) -> StateNames:
        """The sum of the squared gradients."""
        return ("sum",)

    def own_settings(self, group: ParamGroup) -> tuple[float, ...]:
        """The decay of the learning rate, and epsilon."""
        return group["lr_decay"], group["eps"]

    def initial_state(self, group: ParamGroup) -> float:
        """The `initial_accumulator_value`. PyTorch reads it from `optimizer.defaults`, not from a group."""
        return float(group.get("initial_accumulator_value", 0))

    def skips_absent_rows(self, group: ParamGroup) -> bool:
        """True without weight decay, which moves every row."""
        return not group["weight_decay"]

    @staticmethod
    def make_kernel(element: ElementFormat, in_use: tuple[bool, ...]) -> UpdateKernel:
        """The kernel."""
        stored, wide, widen, narrow = element

        def update(
            values: int, gradients: int, state: int, buffer_stride: int, count: int, settings: int, step: int
        ) -> None:
            params = at(values, stored)
            grads = at(gradients, stored)
            sums = at(state, stored)
            setting = at(settings, np.float64)
            scale = wide(setting[SCALE])
            weight_decay = wide(setting[WEIGHT_DECAY])
            eps = wide(setting[_EPS])
            lr = wide(setting[LR] / (1 + (step - 1) * setting[_LR_DECAY]))
            for i in range(count):
                param = widen(params[i])
                grad = effective_gradient(widen(grads[i]), scale, param, weight_decay)
                total = widen(sums[i]) + grad * grad
                sums[i] = narrow(total)
                params[i] = narrow(param - lr * grad / (np.sqrt(total) + eps))

        return update


class RowwiseAdagradRule(AdagradRule):
    """Adagrad with one sum for each row: that of its gradients' mean squares."""

    name = "rowwise_adagrad"
    is_rowwise = True

    @staticmethod
    def make_kernel(element: ElementFormat, in_use: tuple[bool, ...]) -> UpdateKernel:
        """The kernel for one row of float32 or float64. Its callers widen 16-bit rows first."""
        real = element.stored

        def update(
            values: int, gradients: int, state: int, buffer_stride: int, count: int, settings: int, step: int
        ) -> None:
            params = at(values, real)
            grads = at(gradients, real)
            row_sum = at(state, real)
            setting = at(settings, np.float64)
            scale = real(setting[SCALE])
            weight_decay = real(setting[WEIGHT_DECAY])
            row_sum[0] += _sum_of_squares(grads, scale, params, weight_decay, count, real(0)) / real(count)
            lr = real(setting[LR] / (1 + (step - 1) * setting[_LR_DECAY]))
            step_size = lr / (np.sqrt(row_sum[0]) + real(setting[_EPS]))
            for i in range(count):
                params[i] -= step_size * effective_gradient(grads[i], scale, params[i], weight_decay)

        return update


@functools.partial(helper, fastmath={"reassoc"})  # Lets LLVM add in the order that suits the CPU's vectors.
def _sum_of_squares(grads: Any, scale: Any, params: Any, weight_decay: Any, count: Any, total: Any) -> Any:
    for i in range(count):
        grad = effective_gradient(grads[i], scale, params[i], weight_decay)
        total += grad * grad
    return total
