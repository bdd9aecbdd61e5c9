"""A program's weights: its parameters, buffers and constants, under the paths that they had in the module."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.program.ir.nodes import ProgramIR


class ProgramWeight(NamedTuple):
    """A parameter, a buffer or a constant tensor."""

    tensor: Tensor
    is_persistent: bool  # Whether the `state_dict` has it.


def weight_aliases(ir: ProgramIR, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each input of the block that is a dense weight, the first one that lies in the same storage.

    Args:
        ir: The program.
        tensors: Its weights, by path.
    """
    first_by_storage: dict[int, str] = {}
    aliases = {}
    for name, path in ir.weight_paths.items():
        tensor = tensors[path]
        if tensor.layout is torch.strided:
            aliases[name] = first_by_storage.setdefault(tensor.untyped_storage().data_ptr(), name)
    return aliases
