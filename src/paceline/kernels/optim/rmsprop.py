"""The update rule of `torch.optim.RMSprop`."""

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
    UpdateKernel,
    UpdateRule,
    effective_gradient,
)

_ALPHA, _EPS, _MOMENTUM = range(OWN_SETTINGS, OWN_SETTINGS + 3)


class RmspropRule(UpdateRule):
    """RMSprop, with or without momentum and centring."""

    name = "rmsprop"
    optimizer_class = torch.optim.RMSprop

    def state_names(self, group: ParamGroup) -> StateNames:
        """The mean square, the velocity if there is momentum, and the mean if it is centred."""
        return (
            "square_avg",
            "momentum_buffer" if group["momentum"] > 0 else None,
            "grad_avg" if group["centered"] else None,
        )

    def own_settings(self, group: ParamGroup) -> tuple[float, ...]:
        """The smoothing constant, epsilon and the momentum."""
        return group["alpha"], group["eps"], group["momentum"]

    @staticmethod
    def make_kernel(element: ElementFormat, in_use: tuple[bool, ...]) -> UpdateKernel:
        """The kernel."""
        stored, wide, widen, narrow = element
        _, has_momentum, centered = in_use

        def update(
            values: int, gradients: int, state: int, buffer_stride: int, count: int, settings: int, step: int
        ) -> None:
            params = at(values, stored)
            grads = at(gradients, stored)
            square_avgs = at(state, stored)
            velocities = at(state + buffer_stride, stored)
            grad_avgs = at(state + 2 * buffer_stride, stored)
            setting = at(settings, np.float64)
            scale = wide(setting[SCALE])
            lr = wide(setting[LR])
            weight_decay = wide(setting[WEIGHT_DECAY])
            old_weight = wide(setting[_ALPHA])
            new_weight = wide(1 - setting[_ALPHA])
            eps = wide(setting[_EPS])
            momentum = wide(setting[_MOMENTUM])
            for i in range(count):
                param = widen(params[i])
                grad = effective_gradient(widen(grads[i]), scale, param, weight_decay)
                square_avg = widen(square_avgs[i]) * old_weight + new_weight * grad * grad
                square_avgs[i] = narrow(square_avg)
                if centered:
                    grad_avg = widen(grad_avgs[i])
                    grad_avg += new_weight * (grad - grad_avg)
                    grad_avgs[i] = narrow(grad_avg)
                    square_avg -= grad_avg * grad_avg
                change = grad / (np.sqrt(square_avg) + eps)
                if has_momentum:
                    change += widen(velocities[i]) * momentum
                    velocities[i] = narrow(change)
                params[i] = narrow(param - lr * change)

        return update
