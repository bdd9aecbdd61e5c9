"""Reads the arguments that PyTorch passes to a process group, in their long and short forms."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

# A reduction hashes to its number, which is the quickest way to read it.
OPS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
DEFAULTS = dist.ReduceOptions()  # It has every field that is read, at its default.


def options_of(opts: Any, more: tuple, named: dict[str, Any]) -> Any:
    """The options that a short form's root and reduction stand for. Its timeout is left to the group's."""
    if not (more or named) and hasattr(opts, "asyncOp"):
        return opts
    if unknown := named.keys() - {"op", "root", "timeout"}:
        raise TypeError(f"A collective has no argument {', '.join(unknown)}.")
    options: Any = dist.ReduceOptions()
    for value in (opts, *more, *named.values()):
        if isinstance(value, int):
            options.rootRank = value
        elif isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
            options.reduceOp = value
    return options


def reduction(opts: Any, inputs: Any) -> tuple[str, Any]:
    """A reduction's name and what it reduces: the inputs, or for a premultiplied sum scaled copies."""
    name = OPS[hash(opts.reduceOp)]
    if name != "premul_sum":
        return name, inputs
    if not isinstance(inputs, Tensor):
        return "sum", [reduction(opts, part)[1] for part in inputs]
    if not inputs.is_floating_point():
        raise TypeError(f"A premultiplied sum takes floating-point tensors, not {inputs.dtype}.")
    return "sum", inputs.detach() * float(opts.reduceOp.__getstate__()[1])


def seconds(timeout: timedelta | None) -> float | None:
    """None where PyTorch's options say "unset", which is -1 ms."""
    return None if timeout is None or timeout.days < 0 else timeout.total_seconds()


def one(tensors: Any, name: str) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"{name} takes one tensor a process, but got {len(tensors)}.")
    return tensors[0]


def parts(given: Any, name: str) -> Sequence[Tensor]:
    """A tensor for each rank, which the long forms wrap in another list."""
    return given if not given or isinstance(given[0], Tensor) else one(given, name)
