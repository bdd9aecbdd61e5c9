"""A program's tensors, kept under the paths that they had in the module."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paceline.program.ir.nodes import Description
from paceline.program.runtime.codegen import Place


class Weight(NamedTuple):
    tensor: Tensor
    is_state: bool  # Whether `state_dict` has it.


def install(root: nn.Module, weights: Mapping[str, Weight]) -> dict[str, Place]:
    """Through the modules' own tables, since a path may begin with the name of a method, such as `save`."""
    places: dict[str, Place] = {}
    for path, (tensor, is_state) in weights.items():
        *parents, key = path.split(".")
        owner = root
        for name in parents:
            child = owner._modules[name] = owner._modules.get(name) or nn.Module()
            owner = child
        home = owner._parameters if isinstance(tensor, nn.Parameter) else owner._buffers
        places[path] = home, key
        places[path][0][key] = tensor
        if not is_state:
            owner._non_persistent_buffers_set.add(key)
    return places


def shared_memory(description: Description, weights: Mapping[str, Weight]) -> dict[str, str]:
    """For each dense weight's value, the first that lies in the same storage."""
    owners: dict[int, str] = {}
    return {
        name: owners.setdefault(tensor.untyped_storage().data_ptr(), name)
        for name, path in description.weights.items()
        if (tensor := weights[path].tensor).layout is torch.strided
    }
