"""Lays the parameters' gradients out in flat buckets, which are reduced whole."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.executor.optimizers import parameters_of
from paceline.kernels.fast.tensors import is_dense
from paceline.kernels.optim.base import FLOAT_DTYPES
from paceline.shm.segment import aligned

BUCKET_BYTES = 16 << 20


@dataclass(eq=False)
class Bucket:
    """Gradients of one dtype that lie side by side. Each parameter's place in it is called its slot."""

    dtype: torch.dtype
    is_fused: bool  # Whether the sharded optimizer's kernel updates its parameters.
    name: str = ""  # Its variable in the step's graph.
    start: int = 0
    nbytes: int = 0
    members: list[int] = field(default_factory=list)  # Indices of parameters.

    def view_of(self, memory: Tensor) -> Tensor:
        """The bucket's part of bytes that are laid out like the gradients."""
        return memory[self.start : self.start + self.nbytes].view(self.dtype)


class BucketLayout:
    """The buckets of the optimizers' parameters. Fused buckets lie first.

    A frozen parameter, or one whose module makes sparse gradients, is in no bucket.

    Args:
        can_fuse: Whether the sharded optimizer's kernel may take the place of an optimizer's `step`.
        trained: The parameters that have ever needed a gradient. Those that need one now are added.

    Attributes:
        parameters: In the order in which a backward pass tends to finish them. Everything else knows a
            parameter by its index here.
        offsets: The byte at which each slot starts.
        fused: The indices of the parameters in fused buckets.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        can_fuse: Callable[[Optimizer], bool],
        trained: set[Tensor],
    ) -> None:
        self._optimizers = optimizers
        self._can_fuse = can_fuse
        self._fused_optimizers = list(filter(can_fuse, optimizers))
        listed = parameters_of(optimizers)
        self._identities = list(map(id, listed))
        self.parameters = list(dict.fromkeys(reversed(listed)))
        trained.update(parameter for parameter in listed if parameter.requires_grad)
        self._frozen = [parameter for parameter in self.parameters if parameter not in trained]

        self.buckets = self._fill_buckets(trained - _sparse_weights(model), self._fusible(model, listed))
        self.offsets: dict[int, int] = {}
        self.nbytes = 0
        for number, bucket in enumerate(self.buckets):
            bucket.name = f"bucket {number}"
            bucket.start = self.nbytes
            for index in bucket.members:
                self.offsets[index] = self.nbytes
                self.nbytes += aligned(self.parameters[index].nbytes)
        self.fused = [index for bucket in self.buckets if bucket.is_fused for index in bucket.members]
        self._slotted = [self.parameters[index] for index in self.offsets]
        self._specs = self._read_specs()

    def is_current(self) -> bool:
        """Whether the optimizers still have these parameters, in this form. Freezing some changes nothing."""
        return (
            list(map(id, parameters_of(self._optimizers))) == self._identities
            and self._read_specs() == self._specs
            and not any(parameter.requires_grad for parameter in self._frozen)
            and list(filter(self._can_fuse, self._optimizers)) == self._fused_optimizers
        )

    def describe(self) -> dict[str, str]:
        """What must be the same on all ranks, as text by its name."""
        items = {"The parameters": f"{len(self.parameters)}, of which {len(self.fused)} fused"}
        return items | {f"Parameter {i} from the end": f"at byte {at}" for i, at in self.offsets.items()}

    def _fusible(self, model: nn.Module, listed: list[Tensor]) -> set[Tensor]:
        """The parameters that can move to shared memory, and that are updated exactly once a step."""
        candidates = parameters_of(self._fused_optimizers)
        fusible = {p for p in candidates if p.dtype in FLOAT_DTYPES and not p.is_sparse and is_dense(p)}
        fusible -= {parameter for parameter, times in Counter(listed).items() if times > 1}
        return fusible - overlapping({*self.parameters, *model.parameters(), *model.buffers()})

    def _fill_buckets(self, dense: set[Tensor], fusible: set[Tensor]) -> list[Bucket]:
        buckets: list[Bucket] = []
        latest: dict[tuple[torch.dtype, bool], Bucket] = {}
        for index, parameter in enumerate(self.parameters):
            if parameter in dense and parameter.numel() and not parameter.is_sparse:
                kind = parameter.dtype, parameter in fusible
                if kind not in latest or latest[kind].nbytes >= BUCKET_BYTES:
                    latest[kind] = Bucket(*kind)
                    buckets.append(latest[kind])
                latest[kind].members.append(index)
                latest[kind].nbytes += aligned(parameter.nbytes)
        return sorted(buckets, key=lambda bucket: not bucket.is_fused)

    def _read_specs(self) -> list[tuple]:
        return [(p.dtype, p.shape, p.stride()) for p in self._slotted]


def shaped_like(flat: Tensor, like: Tensor) -> Tensor:
    """A flat tensor's memory with the shape of `like`, and with its strides if those leave no gaps."""
    if like.is_contiguous() or is_dense(like):
        return flat.as_strided(like.shape, like.stride()).detach()
    return flat.view(like.shape).detach()


def overlapping(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that share memory with another of them, which moving one would undo."""
    found: set[Tensor] = set()
    strided = [tensor for tensor in tensors if tensor.layout is torch.strided and tensor.numel()]
    furthest = None  # Of the tensors so far, the one that ends last.
    furthest_end = 0
    for tensor in sorted(strided, key=Tensor.data_ptr):
        if furthest is not None and tensor.data_ptr() < furthest_end:
            found |= {tensor, furthest}
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = tensor.data_ptr() + span * tensor.element_size()
        if end > furthest_end:
            furthest = tensor
            furthest_end = end
    return found


def _sparse_weights(model: nn.Module) -> set[Tensor]:
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return {embedding.weight for embedding in embeddings if embedding.sparse}
