"""The parameters as keys of a store: their form there, and whether the program has changed them here."""

from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, optim

from paceline.collectives.group import Group
from paceline.executor.grads.buckets import Layout, overlapping, shaped_like
from paceline.executor.optimizers import obstacle, parameters_of
from paceline.kernels.fast.tensors import is_dense
from paceline.kernels.optim import rules
from paceline.store.layout import BLOCK_BYTES
from paceline.values.memory import bytes_of
from paceline.values.sparse_rows import SparseRows

_ADAM_OF_ROWS = {"weight_decay": 0, "amsgrad": False, "decoupled_weight_decay": False}


class Key:
    """A parameter. The store has a table by its rows, and any other flat, in the order of its memory.

    One rank is its owner, which does for it whatever need be done only once.
    """

    def __init__(self, index: int, parameter: Tensor, optimizer: optim.Optimizer, is_table: bool) -> None:
        self.index, self.parameter, self.optimizer, self.is_table = index, parameter, optimizer, is_table
        self.is_owned = False
        self.rule = "adam" if type(optimizer) is optim.SparseAdam else type(optimizer).__name__.lower()
        self.settings: dict[str, Any] = {}
        self.fingerprint: int | None = None  # Of the value as the store last gave it whole.
        self._form = _form(parameter)
        self._view(parameter)

    @property
    def value(self) -> Tensor:
        """The parameter's own memory, wherever that now is."""
        if self.parameter.data_ptr() != self._address:
            self._view(self.parameter)
        return self._value

    @property
    def planes(self) -> tuple[str | None, ...]:
        return rules.describe(self.rule, _ADAM_OF_ROWS | self.settings).planes

    def is_current(self) -> bool:
        return _form(self.parameter) == self._form

    def updates_rows_alone(self) -> bool:
        """Whether a sparse gradient leaves the rows that it does not name as they are."""
        if self.rule in ("sgd", "adagrad"):
            return not (self.settings["weight_decay"] or self.settings.get("momentum"))
        return type(self.optimizer) is optim.SparseAdam

    def stored(self, tensor: Tensor) -> Tensor:
        """A tensor of the parameter's shape, in the store's form."""
        tensor = tensor.detach().to_dense()
        if tensor.stride() != self._model.stride():
            tensor = torch.empty_like(self._model, dtype=tensor.dtype, device="cpu").copy_(tensor)
        return tensor if self.is_table else tensor.as_strided([tensor.numel()], [1])

    def shaped(self, stored: Tensor) -> Tensor:
        return shaped_like(stored.view(-1), self._model)

    def no_rows(self) -> SparseRows:
        """A push that adds nothing, and leaves alone what compression has yet to send."""
        return SparseRows(torch.empty(0, dtype=torch.int64), self.value[:0], len(self.value))

    def digest(self) -> int:
        """Only this shows a change made through `.data`, such as clipping the weights."""
        return xxhash.xxh3_64_intdigest(bytes_of(self.value))

    def _view(self, parameter: Tensor) -> None:
        self._model = torch.empty_like(parameter, device="meta")
        self._value, self._address = self.stored(parameter.data), parameter.data_ptr()


def keys_of(
    layout: Layout, optimizers: Sequence[optim.Optimizer], trained: set[Tensor], group: Group
) -> list[Key]:
    """Raises for what a server cannot update."""
    if reason := _obstacle(optimizers, trained):
        raise ValueError(f'strategy="parameter_server" cannot be used, because {reason}. Use "auto".')
    owners = {p: optimizer for optimizer in optimizers for p in parameters_of([optimizer])}
    lazy = _lazy(optimizers)
    keys = [
        Key(index, p, owners[p], _has_rows(p) and (index not in layout.offsets or p in lazy))
        for index, p in enumerate(layout.parameters)
        if p in trained and p.numel()
    ]
    loads = [0] * group.size
    for key in sorted(keys, key=lambda key: -key.parameter.nbytes):
        owner = loads.index(min(loads))
        loads[owner] += key.parameter.nbytes
        key.is_owned = owner == group.rank
    return keys


def has_obstacle(optimizers: Sequence[optim.Optimizer]) -> str | None:
    return next(filter(None, (obstacle(optimizer, optim.SparseAdam) for optimizer in optimizers)), None)


def _obstacle(optimizers: Sequence[optim.Optimizer], trained: set[Tensor]) -> str | None:
    parameters = [p for p in parameters_of(optimizers) if p in trained and p.numel()]
    if len(set(parameters)) < len(parameters) or overlapping(parameters):
        return "a parameter is listed twice in the optimizers, or shares memory with another"
    for p in parameters:
        if not p.is_floating_point() or p.layout is not torch.strided or not is_dense(p):
            return f"the parameter of shape {list(p.shape)} is not one dense run of real numbers"
    if not all(map(_has_rows, _lazy(optimizers).intersection(parameters))):
        return f"a table of SparseAdam is not contiguous, or has rows of over {BLOCK_BYTES} bytes"
    return has_obstacle(optimizers)


def _lazy(optimizers: Sequence[optim.Optimizer]) -> set[Tensor]:
    return set(parameters_of(each for each in optimizers if type(each) is optim.SparseAdam))


def _has_rows(parameter: Tensor) -> bool:
    return (
        parameter.dim() > 0
        and parameter.is_contiguous()
        and parameter.nbytes // len(parameter) <= BLOCK_BYTES
    )


def _form(parameter: Tensor) -> tuple:
    return parameter.dtype, parameter.shape, parameter.stride()
