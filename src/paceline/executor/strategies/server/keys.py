"""The parameters as keys of a store: their form there, and whether the program has changed them here."""

from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.optim import Optimizer

from paceline.collectives.group import Group
from paceline.executor.grads.buckets import BucketLayout, overlapping, shaped_like
from paceline.executor.optimizers import parameters_of, why_unsupported
from paceline.kernels.fast.tensors import is_dense
from paceline.kernels.optim.registry import rule_of
from paceline.store.layout import BLOCK_BYTES
from paceline.values.memory import bytes_of
from paceline.values.sparse_rows import SparseRows


class ParameterKey:
    """A parameter, and how the store holds it: flat in the order of its memory, or as a matrix of rows.

    Attributes:
        index: Its index in the layout, which is its key in the store.
        has_rows: Whether the store holds it as rows, because its gradients may be sparse.
        is_owned: Whether this rank does for it whatever must be done only once.
        settings: Its group's hyperparameters, as the store last got them.
        pulled_digest: The `digest` of its value as the store last gave it whole, on its owner.
    """

    def __init__(self, index: int, parameter: Tensor, optimizer: Optimizer, has_rows: bool) -> None:
        self.index = index
        self.parameter = parameter
        self.optimizer = optimizer
        self.rule = rule_of(optimizer)
        self.has_rows = has_rows
        self.is_owned = False
        self.settings: dict[str, Any] = {}
        self.pulled_digest: int | None = None
        self._spec = _spec(parameter)
        self._view_parameter()

    @property
    def value(self) -> Tensor:
        """The parameter's own memory, wherever that now is, in the store's form."""
        if self.parameter.data_ptr() != self._address:
            self._view_parameter()
        return self._value

    def is_current(self) -> bool:
        """Whether the parameter still has its dtype, shape and strides."""
        return _spec(self.parameter) == self._spec

    def travels_by_rows(self) -> bool:
        """Whether a sparse gradient changes only the rows that it names, so that only those need travel."""
        return self.has_rows and self.rule.skips_absent_rows(self.settings)

    def to_stored(self, tensor: Tensor) -> Tensor:
        """A tensor of the parameter's shape, in the store's form."""
        tensor = tensor.detach().to_dense()
        if tensor.stride() != self._like.stride():
            tensor = torch.empty_like(self._like, dtype=tensor.dtype, device="cpu").copy_(tensor)
        return tensor if self.has_rows else tensor.as_strided([tensor.numel()], [1])

    def from_stored(self, stored: Tensor) -> Tensor:
        """A tensor in the store's form, viewed with the parameter's shape and strides."""
        return shaped_like(stored.view(-1), self._like)

    def no_rows(self) -> SparseRows:
        """A push that adds nothing, and leaves alone what compression has yet to send."""
        return SparseRows(torch.empty(0, dtype=torch.int64), self.value[:0], len(self.value))

    def digest(self) -> int:
        """A hash of the value. Only this shows a change made through `.data`, such as weight clipping."""
        return xxhash.xxh3_64_intdigest(bytes_of(self.value))

    def _view_parameter(self) -> None:
        self._like = torch.empty_like(self.parameter, device="meta")
        self._value = self.to_stored(self.parameter.data)
        self._address = self.parameter.data_ptr()


def make_keys(
    layout: BucketLayout, optimizers: Sequence[Optimizer], trained: set[Tensor], group: Group
) -> list[ParameterKey]:
    """A key for each trained parameter, with owners that even out the ranks' bytes.

    Raises:
        ValueError: A server cannot update these parameters, or run these optimizers.
    """
    if reason := why_optimizers_unsupported(optimizers) or _why_parameters_unsupported(optimizers, trained):
        raise ValueError(f'strategy="parameter_server" cannot be used, because {reason}. Use "auto".')
    optimizer_of = {p: optimizer for optimizer in optimizers for p in parameters_of([optimizer])}
    sparse_only = _sparse_only(optimizers)
    keys = []
    for index, parameter in enumerate(layout.parameters):
        if parameter in trained and parameter.numel():
            may_be_sparse = index not in layout.offsets or parameter in sparse_only
            has_rows = may_be_sparse and _fits_rows(parameter)
            keys.append(ParameterKey(index, parameter, optimizer_of[parameter], has_rows))
    loads = [0] * group.size
    for key in sorted(keys, key=lambda key: -key.parameter.nbytes):
        owner = loads.index(min(loads))
        loads[owner] += key.parameter.nbytes
        key.is_owned = owner == group.rank
    return keys


def why_optimizers_unsupported(optimizers: Sequence[Optimizer]) -> str | None:
    """Why a server cannot run one of these optimizers, or None if it can run them all."""
    reasons = (why_unsupported(optimizer, allow_sparse_only=True) for optimizer in optimizers)
    return next(filter(None, reasons), None)


def _why_parameters_unsupported(optimizers: Sequence[Optimizer], trained: set[Tensor]) -> str | None:
    parameters = [p for p in parameters_of(optimizers) if p in trained and p.numel()]
    if len(set(parameters)) < len(parameters) or overlapping(parameters):
        return "a parameter is listed twice in the optimizers, or shares memory with another"
    for p in parameters:
        if not p.is_floating_point() or p.layout is not torch.strided or not is_dense(p):
            return f"the parameter of shape {list(p.shape)} is not one dense run of real numbers"
    if not all(map(_fits_rows, _sparse_only(optimizers).intersection(parameters))):
        return f"a table of SparseAdam is not contiguous, or has rows of over {BLOCK_BYTES} bytes"
    return None


def _sparse_only(optimizers: Sequence[Optimizer]) -> set[Tensor]:
    return set(parameters_of(optimizer for optimizer in optimizers if rule_of(optimizer).is_sparse_only))


def _fits_rows(parameter: Tensor) -> bool:
    if parameter.dim() == 0 or not parameter.is_contiguous():
        return False
    return parameter.nbytes // len(parameter) <= BLOCK_BYTES


def _spec(parameter: Tensor) -> tuple:
    return parameter.dtype, parameter.shape, parameter.stride()
