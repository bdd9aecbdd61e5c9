"""The update rule of `torch.optim.SGD`."""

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

_MOMENTUM, _DAMPENING, _NESTEROV = range(OWN_SETTINGS, OWN_SETTINGS + 3)


class SgdRule(UpdateRule):
    """Stochastic gradient descent, with or without momentum."""

    name = "sgd"
    optimizer_class = torch.optim.SGD
    has_step = False

    def state_names(self, group: ParamGroup) -> StateNames:
        """The velocity, if there is momentum."""
        return ("momentum_buffer" if group["momentum"] else None,)

    def own_settings(self, group: ParamGroup) -> tuple[float, ...]:
        """The options of momentum."""
        return group["momentum"], group["dampening"], group["nesterov"]

    def skips_absent_rows(self, group: ParamGroup) -> bool:
        """True without weight decay and momentum, which both move every row."""
        return not (group["weight_decay"] or group["momentum"])

    @staticmethod
    def make_kernel(element: ElementFormat, in_use: tuple[bool, ...]) -> UpdateKernel:
        """The kernel. As in PyTorch, the first velocity is the gradient itself, undamped."""
        stored, wide, widen, narrow = element
        (has_momentum,) = in_use

        def update(
            values: int, gradients: int, state: int, buffer_stride: int, count: int, settings: int, step: int
        ) -> None:
            params = at(values, stored)
            grads = at(gradients, stored)
            velocities = at(state, stored)
            setting = at(settings, np.float64)
            scale = wide(setting[SCALE])
            lr = wide(setting[LR])
            weight_decay = wide(setting[WEIGHT_DECAY])
            momentum = wide(setting[_MOMENTUM])
            undamped = wide(1 - setting[_DAMPENING])
            nesterov = setting[_NESTEROV] != 0
            for i in range(count):
                param = widen(params[i])
                grad = effective_gradient(widen(grads[i]), scale, param, weight_decay)
                if has_momentum:
                    velocity = grad if step == 1 else widen(velocities[i]) * momentum + undamped * grad
                    velocities[i] = narrow(velocity)
                    grad = grad + momentum * velocity if nesterov else velocity
                params[i] = narrow(param - lr * grad)

        return update
