"""The record of how a loss is computed from sums over samples.

A node is the content of one storage. Views therefore need no nodes, and an in-place operator gives the
storage a new one. Nodes hold no tensor of the program's, so a tensor that is dropped takes its node along.
"""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from paceline._torch.training.compiled_frames import CompiledFrames
from paceline.executor.loss.recording.sites import MEMORY, CallSite, Key
from paceline.executor.watch import ShareScaling

MAX_VALUES = 1 << 16  # In one node. Every rank receives every other's sums.

Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # Sizes, strides, and the offset in the storage.

_ATTRIBUTE = "paceline_node"
_indices = itertools.count()


class Root(NamedTuple):
    """Where a backward pass can start: a tensor as it was at one moment."""

    edge: GradientEdge | Tensor  # A leaf stands for itself.
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Root | None":
        """The root for a tensor as it is now, or None if that needs no gradient."""
        if not tensor.requires_grad:
            return None
        node = tensor.grad_fn
        edge = tensor if node is None else GradientEdge(node, tensor.output_nr)
        return cls(edge, tensor.shape, tensor.dtype, tensor.device)

    def gradient(self, values: list[float]) -> Tensor:
        """A gradient to start with, from its values in row-major order."""
        if len(values) == 1:
            return torch.full(self.shape, values[0], dtype=self.dtype, device=self.device)
        return torch.tensor(values, dtype=self.dtype, device=self.device).view(self.shape)


class Reduction(NamedTuple):
    """How a reduction's results add up over ranks: `count * result ** power` does, and so does `count`."""

    mean_over: float | Tensor | None = None  # A mean's count. None for a sum.
    power: float = 1.0  # That of a norm.
    summed_shape: tuple[int, ...] = ()  # Of the tensor that was reduced.
    labels: Tensor | None = None  # For a sum of losses over labels, how many were not ignored.


class Hook(NamedTuple):
    """A function that the program has registered on a node's tensor, or with a `layout` on a view of it."""

    function: Callable[[Tensor], Tensor | None]
    layout: Layout | None
    device: torch.device
    dtype: torch.dtype


class LossNode:
    """A value in the record.

    Attributes:
        index: Larger than that of each node which it is computed from.
        layout: That of the tensor which it was recorded as. None for a Python number.
        size: How many numbers it holds.
        has_grad: Whether autograd follows it to a parameter.
        is_of_model: Whether it is computed from any value that has a gradient, even if it is detached.
        is_count: Whether it is made only of numbers, and of plain sums that have no gradient.
        sample: In a watched step, the one sample of a larger share that it is from. It then counts only if it
            becomes the loss of a micro-batch.
        depth: How many operators lie between it and the furthest sum.
        is_watched: Whether a watched step has seen where it comes from.
        compiled_frames: In a watched step, the functions under `torch.compile` that were running.
        hooks: Those that the program has registered on its tensor. A formula runs them on the joint gradient.
        has_run_hooks: Whether a formula has, so that the backward pass must not.
    """

    compiled_frames: CompiledFrames | None = None
    hooks: dict[int, Hook] | None = None
    has_run_hooks = False
    depth = 0
    is_count = False
    sample: int | None = None
    is_watched = False

    def __init__(self, site: CallSite, key: Key, layout: Layout | None, has_grad: bool) -> None:
        self.index = next(_indices)
        self.site = site
        self.key = key
        self.layout = layout
        self.size = math.prod(layout[0]) if layout else 1
        self.has_grad = self.is_of_model = has_grad


class Leaf(LossNode):
    """A node that is not computed from others.

    Attributes:
        dtype: None for a Python number.
        root: Where its backward pass starts, if it has been used with a gradient.
    """

    dtype: torch.dtype | None = None
    root: Root | None = None
    loop_position: str | None = None  # Only noted in watched steps, and for keys that are `looped`.
    _values: list[float] | Tensor | None = None

    @property
    def position(self) -> str | None:
        """Which iteration of a loop it is from, if the program computes it in several."""
        return self.loop_position if self.key in MEMORY.looped else None

    @property
    def is_half_width(self) -> bool:
        """Whether its values have 16 bits or fewer."""
        return self.dtype is not None and self.dtype.itemsize < 4

    @property
    def has_values(self) -> bool:
        """Whether they have been copied."""
        return self._values is not None

    def values(self) -> list[float]:
        """Its numbers in row-major order. For a GPU's, this waits."""
        if isinstance(self._values, Tensor):
            self._values = self._values.flatten().tolist()
        assert self._values is not None
        return self._values

    def _copy_values(self, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        self._values = [tensor.item()] if self.size == 1 and tensor.is_cpu else tensor.detach().clone()


class SampleSum(Leaf):
    """The result of a reduction over this rank's samples.

    Attributes:
        is_plain: Whether it is a sum as such, and no mean or norm.
        origins: Those of the result as a `TrackedTensor`, which tell the batch.
        version: The result's version counter when it was made, unless a watcher sees all changes.
    """

    origins: tuple[Any, ...] = ()
    version: int | None = None

    def __init__(
        self, site: CallSite, key: Key, result: Tensor, has_grad: bool, reduction: Reduction
    ) -> None:
        super().__init__(site, key, layout_of(result), has_grad)
        self.result = weakref.ref(result)
        self.reduction = reduction
        self.is_plain = reduction.mean_over is None and reduction.power == 1
        self.is_count = self.is_plain and not has_grad

    def keep(self, tensor: Tensor) -> None:
        """Copy what a step needs from the result or a view of it, which the program may change next."""
        result = self.result()
        if self._values is None:
            assert self.layout is not None
            self._copy_values(tensor if self.size == 1 else tensor.detach().as_strided(*self.layout))
            self.origins = getattr(tensor, "origins", ())
        if self.root is None and tensor.requires_grad:
            self.root = Root.of(tensor if result is None else result)
            self.has_grad = self.is_of_model = True


class Input(Leaf):
    """A number or a tensor that is no function of sums: a constant, a count, or a function of parameters.

    Attributes:
        is_share_dependent: Whether a watched step has seen it come from the share, unrecorded.
        watched_scaling: In a watched step, how it grows with the share, if it does.
    """

    is_share_dependent = False
    watched_scaling: ShareScaling | None = None

    def __init__(self, site: CallSite, key: Key, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self.root = Root.of(value)
            super().__init__(site, key, layout_of(value), self.root is not None)
            self._copy_values(value)
        else:
            super().__init__(site, key, None, has_grad=False)
            self._values = [value]

    @property
    def scaling(self) -> ShareScaling | None:
        """How it grows with the share, if a watched step has seen it do so."""
        return self.watched_scaling if self.key in MEMORY.ambiguous else MEMORY.scalings.get(self.key)


class NodeUse(NamedTuple):
    """One use of a node: as a view of some layout, or with None as it was recorded."""

    node: LossNode
    layout: Layout | None
    requires_grad: bool


class Call(LossNode):
    """A result of an ATen operator on sums.

    Attributes:
        args, kwargs: The operator's, with an `NodeUse` for each tensor and each number.
        output: Which of the operator's results this is. None if it has one.
        overwritten: For an in-place operator, the node that its first argument is a part of.
    """

    def __init__(
        self,
        site: CallSite,
        key: Key,
        layout: Layout,
        op: Any,
        arguments: tuple[list[Any], dict[str, Any]],
        operands: list[NodeUse],
        output: int | None,
        overwritten: LossNode | None,
    ) -> None:
        super().__init__(site, key, layout, has_grad=False)
        self.op = op
        self.args, self.kwargs = arguments
        self.operands = operands
        self.output = output
        self.overwritten = overwritten
        self.is_grad_enabled = torch.is_grad_enabled()
        self.is_count = True
        for node, _, requires_grad in operands:
            self.has_grad |= requires_grad and self.is_grad_enabled
            self.is_of_model |= node.is_of_model
            self.is_count &= node.is_count or node.layout is None
            self.depth = max(self.depth, node.depth + 1)
            if node.sample is not None:
                self.sample = node.sample
        if overwritten:
            self.has_grad |= overwritten.has_grad


def node_of(tensor: Tensor) -> LossNode | None:
    """The node that a tensor's storage holds, if any."""
    try:
        return getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    except RuntimeError:  # It is sparse, or inside `vmap`.
        return None


def set_node(tensor: Tensor, node: LossNode | None) -> None:
    """Record what a tensor's storage holds, if it has one."""
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        return
    setattr(storage, _ATTRIBUTE, node)


def layout_of(tensor: Tensor) -> Layout:
    """Where a tensor's values lie in its storage."""
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())
