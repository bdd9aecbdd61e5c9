"""Makes the ranks' copies of the model equal: all of it at the start, and its buffers after each step."""

import hashlib
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn

from paceline import gpu
from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.errors import MismatchError
from paceline.kernels.dtypes import dtype_name

_ALONE_BYTES = 16 << 10  # Smaller tensors travel together.


def equalise(model: nn.Module, others: Sequence[Tensor], group: Group) -> None:
    """Give every rank the values of rank 0's model, and of `others` that its optimizers train."""
    named: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    known = set(named.values())
    named |= {f"optimizer parameter {number}": p for number, p in enumerate(others) if p not in known}
    for name, module in model.named_modules() if group.size > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{name or 'The model'} has a max_norm, which rewrites the rows that each rank looks up "
                "and so parts their replicas. Call weight.data.renorm_(2, 0, max_norm) after each step."
            )
    for name, tensor in named.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialised: run one batch through the lazy modules first.")
        if not (tensor.is_cpu or gpu.holds(tensor)):
            raise ValueError(f"Models train on CPUs and on CUDA GPUs, but {name} is on {tensor.device}.")
    forms = {
        name: f"{_form(tensor)}, strides {list(tensor.stride())}"
        for name, tensor in named.items()
        if _is_strided(tensor)
    }
    agree_on_items(group, forms, "Every rank must build the same model.")
    if group.size > 1:
        _broadcast(list(filter(_is_strided, named.values())), group, 0)


class Buffers:
    def __init__(self, model: nn.Module, group: Group) -> None:
        self._tables = [module._buffers for module in model.modules() if module._buffers]
        self._group = group
        self._forms: list[tuple] = []
        self._name = ""

    def __bool__(self) -> bool:
        return bool(self._tables) and self._group.size > 1

    def synchronise(self, source: int) -> None:
        """Copy the source's buffers to all ranks, but for caches that have grown to another shape on some."""
        buffers = [buffer for table in self._tables for buffer in table.values()]
        forms = [(buffer.dtype, buffer.shape) if _is_strided(buffer) else () for buffer in buffers]
        if forms != self._forms:
            self._forms, self._name = forms, f"buffers {hashlib.sha256(repr(forms).encode()).hexdigest()[:8]}"
        shared = [bool(form) for form in forms]
        try:
            self._group.barrier(self._name)
        except MismatchError:
            views = zip(*gather_json(self._group, list(map(repr, forms))), strict=False)
            shared = [own and len(set(view)) == 1 for own, view in zip(shared, views, strict=False)]
        _broadcast(
            [b for b, wanted in zip(buffers, shared, strict=False) if wanted and b is not None],
            self._group,
            source,
        )


def _is_strided(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.layout is torch.strided


def _form(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def _broadcast(tensors: Sequence[Tensor], group: Group, source: int) -> None:
    small: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.nbytes < _ALONE_BYTES and tensor.is_contiguous():
            small.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor.data.view(-1))
        else:  # Of an expanded tensor, such as position ids, only what it stores.
            group.broadcast(
                tensor.data[tuple(slice(None) if step else slice(1) for step in tensor.stride())], source
            )
    for parts in small.values():
        flat = torch.cat(parts)
        group.broadcast(flat, source)
        if group.rank != source:
            torch._foreach_copy_(parts, flat.split(list(map(len, parts))))
