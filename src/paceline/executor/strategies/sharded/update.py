"""The fused update: one pass in which each rank sums, updates and shares out its slice of the parameters."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from paceline._torch.training.optim import mark_stepped
from paceline.collectives.group import Group
from paceline.executor.grads.local import LocalGradients
from paceline.executor.grads.metadata import StepMetadata
from paceline.executor.strategies.sharded import kernel
from paceline.executor.strategies.sharded.shared_state import SharedState
from paceline.kernels.fast.allocator import trim
from paceline.kernels.optim.base import MAX_SETTINGS, SCALE, StateNames, Update
from paceline.kernels.optim.registry import rule_of
from paceline.kernels.reduce import fold_routine
from paceline.shm.segment import aligned


class _Slice(NamedTuple):
    """A run of the buckets' bytes that this rank updates."""

    start: int
    cache_lines: int


class FusedUpdate:
    """Prepares the arrays that `kernel` works from, and runs it. All ranks of `group` make it.

    A step calls `begin`, then perhaps `mark_summed`, `sum_of_squares` and `scale`, and last `apply`.

    Args:
        flags: `StepMetadata.flags`, where all ranks' flags arrive before each update.

    Attributes:
        state: The parameters' replicas and their optimizer state.
        optimizers: Those that have a fused parameter.
    """

    def __init__(
        self, gradients: LocalGradients, optimizers: Sequence[Optimizer], group: Group, flags: np.ndarray
    ) -> None:
        self._group = group
        self._flags = flags  # The kernel holds its address.
        self.state = SharedState(gradients.layout, optimizers, group)
        trim()  # The parameters have just left the heap.
        self.optimizers = list(dict.fromkeys(each.optimizer for each in self.state.parameters))
        self._parameters = [each.parameter for each in self.state.parameters]
        self._row_of = {index: row for row, index in enumerate(gradients.layout.fused)}
        self._rows = self._make_rows(gradients.layout.fused)
        self._sources = self._rows[:, kernel.SOURCE]
        self._header = self._make_header(gradients)
        self._header_address: int = self._header.ctypes.data
        self._steps_address: int = self.state.steps.ctypes.data
        self._slices = _own_slices(gradients, group)
        longest = max((part.cache_lines for part in self._slices), default=0) * kernel.CACHE_LINE
        self._squares = np.zeros(longest // kernel.GRAIN + 1)
        self._group_sizes: list[int] = []
        self._updates: list[Update] = []  # For each parameter group.
        self._state_names: list[StateNames] = []  # For each parameter.
        self._settings = np.zeros((0, MAX_SETTINGS))
        self._scale = 1.0
        self._written_scale: float | None = None  # The one that `_settings` holds.
        self._published: int | None = None  # How many parameters had state when it was last published.

    def has(self, index: int) -> bool:
        """Whether the parameter of this index is fused."""
        return index in self._row_of

    def read_hyperparameters(self) -> None:
        """Take the parameter groups' hyperparameters, and choose each parameter's update rule."""
        groups = [(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups]
        updates = [rule_of(optimizer).dense_update(group) for optimizer, group in groups]
        sizes = [len(group["params"]) for _, group in groups]
        names = [update.state_names for update in updates]
        if sizes != self._group_sizes or names != [update.state_names for update in self._updates]:
            self._assign_rules([group["params"] for _, group in groups], updates)
        self._group_sizes = sizes
        self._updates = updates
        self._written_scale = None

    def adopt_state(self) -> None:
        """Take over rank 0's `optimizer.state`. All ranks call it."""
        self.state.adopt(self._state_names)
        self._published = None

    def begin(self, is_summed: bool) -> None:
        """Note which parameters have a gradient on any rank, and whether each rank holds the sum already."""
        self._scale = 1.0
        kernel.choose_sources(self._header_address, kernel.OWN_SLOT if is_summed else kernel.ALL_RANKS)

    def mark_summed(self, index: int, has_gradient: bool) -> None:
        """Note that this rank's slot holds a parameter's joint gradient, or that hooks took it away."""
        self._sources[self._row_of[index]] = kernel.OWN_SLOT if has_gradient else kernel.NO_GRADIENT

    def sum_of_squares(self, metadata: StepMetadata) -> float:
        """Sum this rank's slice in place, and return the whole gradient's squared norm. All ranks call it."""
        total = torch.zeros((), dtype=torch.float64)
        if 0 in self._group.local_ranks:  # Other hosts hold the same sums.
            for part in self._slices:
                self._squares[:] = 0
                self._run(part, self._squares.ctypes.data)
                total += self._squares.sum()
        self._sources[self._sources == kernel.ALL_RANKS] = kernel.OWN_SLOT
        self._group.all_reduce(total)
        return total.item()

    def scale(self, factor: float) -> None:
        """Have `apply` multiply the gradient."""
        self._scale *= factor

    def apply(self) -> None:
        """Update the parameters. All ranks call it, and then every slice has reached every replica."""
        with_state = kernel.count_steps(self._header_address, self._steps_address)
        if self._scale != self._written_scale:
            self._written_scale = self._scale
            for settings, update in zip(self._settings, self._updates, strict=True):
                settings[: len(update.settings)] = update.settings
                settings[SCALE] *= self._scale
        for part in self._slices:
            self._run(part, 0)
        if with_state != self._published:
            self._published = with_state
            for row in self.state.steps.nonzero()[0][::-1].tolist():
                self.state.publish(row, self._state_names[row])
        torch.autograd.graph.increment_version(self._parameters)
        for optimizer in self.optimizers:
            mark_stepped(optimizer)
        self._group.barrier("the end of a step")

    def _make_rows(self, indices: Sequence[int]) -> np.ndarray:
        rows = np.zeros((len(indices), kernel.ROW_WORDS), np.int64)
        for row, fused, index in zip(rows, self.state.parameters, indices, strict=True):
            row[kernel.OFFSET] = fused.offset
            row[kernel.NBYTES] = fused.replica.nbytes
            row[kernel.ITEMSIZE] = fused.replica.itemsize
            row[kernel.INDEX] = index
            row[kernel.SUM_ROUTINE] = fold_routine(fused.replica.dtype, "sum")
            row[kernel.SQUARES_ROUTINE] = kernel.squares_routine(fused.replica.dtype)
        return rows

    def _make_header(self, gradients: LocalGradients) -> np.ndarray:
        group = self._group
        local_rank = group.local_ranks.index(group.rank)
        gradient_stride = aligned(gradients.layout.nbytes, mmap.PAGESIZE)
        header = np.zeros(kernel.HEADER_WORDS, np.int64)
        header[kernel.LOCAL_RANK] = local_rank
        header[kernel.LOCAL_SIZE] = len(group.local_ranks)
        header[kernel.GROUP_SIZE] = group.size
        header[kernel.GRADIENTS] = gradients.memory.data_ptr() - local_rank * gradient_stride
        header[kernel.GRADIENT_STRIDE] = gradient_stride
        header[kernel.REPLICAS] = self.state.replicas.address
        header[kernel.REPLICA_STRIDE] = self.state.replica_stride
        header[kernel.STATE] = self.state.buffers.address
        header[kernel.STATE_STRIDE] = self.state.buffer_stride
        header[kernel.FLAGS] = self._flags.ctypes.data
        header[kernel.FLAG_STRIDE] = self._flags.strides[0]
        header[kernel.ROWS] = self._rows.ctypes.data
        header[kernel.ROW_COUNT] = len(self._rows)
        return header

    def _assign_rules(self, groups: list[list[torch.Tensor]], updates: list[Update]) -> None:
        group_of = {parameter: number for number, parameters in enumerate(groups) for parameter in parameters}
        self._settings = np.zeros((len(groups), MAX_SETTINGS))
        self._state_names = [updates[group_of[parameter]].state_names for parameter in self._parameters]
        self._rows[:, kernel.HAS_STATE] = list(map(any, self._state_names))
        self._published = None
        for row, parameter in zip(self._rows, self._parameters, strict=True):
            row[kernel.UPDATE_ROUTINE] = updates[group_of[parameter]].routine(parameter.dtype)
            row[kernel.SETTINGS] = self._settings[group_of[parameter]].ctypes.data

    def _run(self, part: _Slice, squares_address: int) -> None:
        self._header[kernel.START] = part.start
        grain = kernel.GRAIN // kernel.CACHE_LINE
        kernel.run(part.cache_lines, grain, 0, self._header_address, squares_address)


def _own_slices(gradients: LocalGradients, group: Group) -> list[_Slice]:
    """On one host a rank has one slice. Across hosts it has those that each bucket's reduction gives it."""
    line = kernel.CACHE_LINE
    buckets = [bucket for bucket in gradients.layout.buckets if bucket.is_fused]
    if group.shares_memory:
        lines = sum(bucket.nbytes for bucket in buckets) // line
        first = lines * group.rank // group.size
        last = lines * (group.rank + 1) // group.size
        return [_Slice(line * first, last - first)]
    slices = []
    for bucket in buckets:
        itemsize = bucket.dtype.itemsize
        for part in group.slices(bucket.view_of(gradients.memory)):
            nbytes = (part.stop - part.start) * itemsize
            slices.append(_Slice(bucket.start + part.start * itemsize, aligned(nbytes, line) // line))
    return slices
