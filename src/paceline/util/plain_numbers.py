"""How Paceline's subclasses of numbers are pickled, so that reading them needs no Paceline."""

import sys
from typing import Any

import torch


def reduce_number(value: int | float, protocol: Any) -> Any:
    """The result of a subclass's `__reduce_ex__`, which must call this itself, for its built-in `value`.

    Pickle can rebuild such a number only by calling `float` or `int`, which `torch.load` refuses by default.
    So `torch.save` stores it as a tensor of no dimensions.
    """
    if sys._getframe(2).f_globals.get("__name__") != "torch.serialization":
        return type(value), (value,)
    dtype = torch.float64 if isinstance(value, float) else torch.int64
    return torch.tensor(value, dtype=dtype, device="cpu").__reduce_ex__(protocol)
