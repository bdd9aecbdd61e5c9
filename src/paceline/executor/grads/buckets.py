"""Sorts parameters by how they are reduced, and lays their gradients out in flat buckets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.executor.optimizers import obstacle, parameters_of
from paceline.kernels.fast.tensors import is_dense
from paceline.kernels.optim.rules import ALL_DTYPES
from paceline.shm.segment import aligned

BUCKET_BYTES = 16 << 20


@dataclass(eq=False)
class Bucket:
    """Gradients of one dtype that are reduced together. With `is_fused` our rules update their parameters."""

    dtype: torch.dtype
    is_fused: bool
    start: int = 0
    nbytes: int = 0
    members: list[int] = field(default_factory=list)  # Indices of parameters.

    def within(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.start + self.nbytes].view(self.dtype)


class Layout:
    """Parameters are in the order in which a backward pass tends to finish them; fused buckets lie first.

    A frozen parameter, or one whose module makes sparse gradients, is in no bucket.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], fuses: bool, trained: set[Tensor]
    ) -> None:
        """`trained` gathers all that were ever not frozen, so that turn-taking does not lay out anew."""
        self._optimizers, self._fuses = optimizers, fuses
        listed, self._fusible = parameters_of(optimizers), self._fusible_optimizers()
        self.parameters = list(dict.fromkeys(reversed(listed)))
        trained.update(parameter for parameter in listed if parameter.requires_grad)
        self._frozen = [parameter for parameter in self.parameters if parameter not in trained]
        tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        dense = trained - {table.weight for table in tables if table.sparse}
        fused = {
            p
            for p in parameters_of(self._fusible)
            if p.dtype in ALL_DTYPES and not p.is_sparse and is_dense(p)
        }
        fused -= {parameter for parameter, times in Counter(listed).items() if times > 1}
        fused -= overlapping({*self.parameters, *model.parameters(), *model.buffers()})
        self.buckets: list[Bucket] = []
        filling: dict[tuple[torch.dtype, bool], Bucket] = {}
        for index, parameter in enumerate(self.parameters):
            if parameter in dense and parameter.numel() and not parameter.is_sparse:
                kind = parameter.dtype, parameter in fused
                if kind not in filling or filling[kind].nbytes >= BUCKET_BYTES:
                    filling[kind] = Bucket(*kind)
                    self.buckets.append(filling[kind])
                filling[kind].members.append(index)
                filling[kind].nbytes += aligned(parameter.nbytes)
        self.buckets.sort(key=lambda bucket: not bucket.is_fused)
        self.offsets: dict[int, int] = {}
        self.nbytes = 0
        for bucket in self.buckets:
            bucket.start = self.nbytes
            for index in bucket.members:
                self.offsets[index] = self.nbytes
                self.nbytes += aligned(self.parameters[index].nbytes)
        self.fused = [index for bucket in self.buckets if bucket.is_fused for index in bucket.members]
        self._slotted, self._identities = [self.parameters[i] for i in self.offsets], list(map(id, listed))
        self._forms = self._read_forms()

    def is_current(self) -> bool:
        """Whether the optimizers still have these parameters, in this form. Freezing some changes nothing."""
        return (
            list(map(id, parameters_of(self._optimizers))) == self._identities
            and self._read_forms() == self._forms
            and not any(parameter.requires_grad for parameter in self._frozen)
            and self._fusible_optimizers() == self._fusible
        )

    def _fusible_optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._optimizers if self._fuses and not obstacle(optimizer)]

    def _read_forms(self) -> list[tuple]:
        return [(p.dtype, p.shape, p.stride()) for p in self._slotted]


def shaped_like(flat: Tensor, model: Tensor) -> Tensor:
    """A flat tensor's memory with the shape of `model`, and with its strides if those leave no gaps."""
    has_strides = model.is_contiguous() or is_dense(model)
    return (flat.as_strided(model.shape, model.stride()) if has_strides else flat.view(model.shape)).detach()


def overlapping(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those that share memory with another, which moving one of them would undo."""
    overlapping: set[Tensor] = set()
    reach, reacher = 0, None
    for tensor in sorted(
        (t for t in tensors if t.layout is torch.strided and t.numel()), key=Tensor.data_ptr
    ):
        if reacher is not None and tensor.data_ptr() < reach:
            overlapping |= {tensor, reacher}
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        if (end := tensor.data_ptr() + span * tensor.element_size()) > reach:
            reach, reacher = end, tensor
    return overlapping
