"""An optimizer's hyperparameters as plain Python values, which can be compared, sent and stored."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

# Options of `torch.optim` that choose an implementation, and change no result.
IMPLEMENTATION_OPTIONS = ("capturable", "differentiable", "foreach", "fused")


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `plain_setting` of each hyperparameter, without the `IMPLEMENTATION_OPTIONS`."""
    return {
        name: plain_setting(name, value)
        for name, value in settings.items()
        if name not in IMPLEMENTATION_OPTIONS
    }


def plain_setting(name: str, value: Any) -> Any:
    """A hyperparameter as None, a number, a string or a tuple of those.

    A tensor gives its present value, which stays as it is when a scheduler changes the tensor in place.

    Raises:
        TypeError: It is of another type.
        ValueError: It is NaN, an integer of over 64 bits, or a string that UTF-8 cannot encode.
        RuntimeError: It is a tensor of several elements.
    """
    if isinstance(value, Tensor | np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        return tuple(plain_setting(name, each) for each in value)
    if not (value is None or isinstance(value, int | float | str)):
        raise TypeError(f"{name} must be a number, a string or a tuple of them, not {type(value).__name__}.")
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{name} is NaN.")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{name} must fit in 64 bits.")
    return value.encode().decode() if isinstance(value, str) else value
