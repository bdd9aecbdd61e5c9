"""Parses the arguments that PyTorch passes to a process group.

Most collectives have a long form, `allreduce([tensor], options)`, and a short one, `allreduce(tensor, op)`.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from paceline._torch.distributed import premul_sum_factor

# The names of the reductions, by `hash(op)`: an op hashes to its number, and is quickest to read that way.
OP_NAMES = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
DEFAULTS = dist.ReduceOptions()  # It has every field that is read, at its default.


def parse_options(opts: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A long form's options, or those that a short form's root and reduction stand for.

    A short form's timeout is ignored in favour of the group's.
    """
    if not (args or kwargs) and hasattr(opts, "asyncOp"):
        return opts
    if unknown := kwargs.keys() - {"op", "root", "timeout"}:
        raise TypeError(f"A collective has no argument {', '.join(unknown)}.")
    options: Any = dist.ReduceOptions()
    for value in (opts, *args, *kwargs.values()):
        if isinstance(value, int):
            options.rootRank = value
        elif isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
            options.reduceOp = value
    return options


def parse_reduction(opts: Any, inputs: Any) -> tuple[str, Any]:
    """A reduction's name and what it reduces: the inputs, or for a premultiplied sum scaled copies."""
    name = OP_NAMES[hash(opts.reduceOp)]
    if name != "premul_sum":
        return name, inputs
    factor = premul_sum_factor(opts.reduceOp)
    if isinstance(inputs, Tensor):
        return "sum", _scaled(inputs, factor)
    return "sum", [_scaled(part, factor) for part in inputs]


def timeout_seconds(timeout: timedelta | None) -> float | None:
    """A timeout in seconds. None where PyTorch's options say "unset", which is -1 ms."""
    return None if timeout is None or timeout.days < 0 else timeout.total_seconds()


def only(tensors: Any, name: str) -> Any:
    """The one item of a long form's list, or a short form's tensor. `name` is the collective's."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"{name} takes one tensor a process, but got {len(tensors)}.")
    return tensors[0]


def per_rank(tensors: Any, name: str) -> Sequence[Tensor]:
    """A list with a tensor for each rank, which the long forms wrap in another list."""
    return tensors if not tensors or isinstance(tensors[0], Tensor) else only(tensors, name)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    if not tensor.is_floating_point():
        raise TypeError(f"A premultiplied sum takes floating-point tensors, not {tensor.dtype}.")
    return tensor.detach() * factor
