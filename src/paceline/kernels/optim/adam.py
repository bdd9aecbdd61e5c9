"""The update rules of `torch.optim.Adam`, `AdamW` and `SparseAdam`, which share one kernel."""

import math
from typing import Any, ClassVar

import numpy as np
import torch

from paceline.jit.pointers import at
from paceline.kernels.dtypes import ElementFormat
from paceline.kernels.optim.base import (
    LR,
    OWN_SETTINGS,
    SCALE,
    WEIGHT_DECAY,
    ParamGroup,
    StateNames,
    Update,
    UpdateKernel,
    UpdateRule,
    effective_gradient,
)

_BETA1, _BETA2, _EPS, _IS_DECOUPLED = range(OWN_SETTINGS, OWN_SETTINGS + 4)


class AdamRule(UpdateRule):
    """Adam, with or without AMSGrad and decoupled weight decay."""

    name = "adam"
    optimizer_class: ClassVar[type[torch.optim.Optimizer]] = torch.optim.Adam

    def state_names(self, group: ParamGroup) -> StateNames:
        """The two moments, and with AMSGrad the running maximum of the second."""
        return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None

    def own_settings(self, group: ParamGroup) -> tuple[float, ...]:
        """The betas, epsilon, and the kind of weight decay."""
        return *group["betas"], group["eps"], group["decoupled_weight_decay"]

    def sparse_update(self, group: ParamGroup, step: int) -> Update:
        """The update of `torch.optim.SparseAdam`.

        That adds epsilon before it corrects the bias, where Adam does so after. Scaling epsilon is the same.
        """
        _, beta2 = group["betas"]
        return self.dense_update({**group, "eps": group["eps"] / math.sqrt(1 - beta2**step)})

    @staticmethod
    def make_kernel(element: ElementFormat, in_use: tuple[bool, ...]) -> UpdateKernel:
        """The kernel."""
        stored, wide, widen, narrow = element
        _, _, amsgrad = in_use

        def update(
            values: int, gradients: int, state: int, buffer_stride: int, count: int, settings: int, step: int
        ) -> None:
            params = at(values, stored)
            grads = at(gradients, stored)
            exp_avgs = at(state, stored)
            exp_avg_sqs = at(state + buffer_stride, stored)
            max_exp_avg_sqs = at(state + 2 * buffer_stride, stored)
            setting = at(settings, np.float64)
            scale = wide(setting[SCALE])
            beta1 = setting[_BETA1]
            beta2 = setting[_BETA2]
            eps = wide(setting[_EPS])
            is_decoupled = setting[_IS_DECOUPLED] != 0
            weight_decay = wide(0 if is_decoupled else setting[WEIGHT_DECAY])
            shrink = wide(1 - setting[LR] * setting[WEIGHT_DECAY] if is_decoupled else 1)
            step_size = wide(setting[LR] / (1 - beta1**step))
            bias_correction = wide(1 / np.sqrt(1 - beta2**step))
            grad_weight = wide(1 - beta1)
            old_square_weight = wide(beta2)
            new_square_weight = wide(1 - beta2)
            for i in range(count):
                param = widen(params[i])
                grad = effective_gradient(widen(grads[i]), scale, param, weight_decay)
                exp_avg = widen(exp_avgs[i])
                exp_avg += grad_weight * (grad - exp_avg)
                exp_avg_sq = widen(exp_avg_sqs[i]) * old_square_weight + new_square_weight * grad * grad
                exp_avgs[i] = narrow(exp_avg)
                exp_avg_sqs[i] = narrow(exp_avg_sq)
                if amsgrad:
                    maximum = widen(max_exp_avg_sqs[i])
                    exp_avg_sq = maximum if maximum > exp_avg_sq else exp_avg_sq
                    max_exp_avg_sqs[i] = narrow(exp_avg_sq)
                denominator = np.sqrt(exp_avg_sq) * bias_correction + eps
                params[i] = narrow(param * shrink - step_size * exp_avg / denominator)

        return update


class AdamWRule(AdamRule):
    """Adam with decoupled weight decay."""

    name = "adamw"
    optimizer_class = torch.optim.AdamW

    def with_defaults(self, settings: ParamGroup) -> dict[str, Any]:
        """As for any rule. AdamW lists `decoupled_weight_decay` among its defaults, but does not take it."""
        if settings.get("decoupled_weight_decay"):
            settings = {name: value for name, value in settings.items() if name != "decoupled_weight_decay"}
        return super().with_defaults(settings)


class SparseAdamRule(AdamRule):
    """`torch.optim.SparseAdam`. To a server it is "adam" with sparse gradients, so it shares that name."""

    optimizer_class = torch.optim.SparseAdam
    implied_settings: ClassVar = {"weight_decay": 0, "amsgrad": False, "decoupled_weight_decay": False}
    is_sparse_only = True
    replaces_sparse_step = True

    def step_entry(self, step: int) -> int:
        """A plain integer."""
        return step

    def skips_absent_rows(self, group: ParamGroup) -> bool:
        """Always true."""
        return True
