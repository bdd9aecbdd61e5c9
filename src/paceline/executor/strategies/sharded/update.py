"""The "reduce" strategy's update: each rank does its slice of the work for all, in one pass."""

import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch.optim import Optimizer

from paceline.collectives.group import Group
from paceline.executor.grads.local import Gradients
from paceline.executor.optimizers import Guard, mark_stepped
from paceline.executor.strategies.sharded import kernel
from paceline.executor.strategies.sharded.shared_state import SharedState
from paceline.kernels.fast.allocator import trim
from paceline.kernels.optim import rules
from paceline.kernels.reduce import fold_routine
from paceline.shm.segment import aligned


class FusedUpdate:
    """`marks` is where every rank's marks arrive before each update, a row for each rank."""

    def __init__(
        self, gradients: Gradients, optimizers: Sequence[Optimizer], group: Group, marks: np.ndarray
    ) -> None:
        layout = gradients.layout
        self._group, self._marks = group, marks
        rank, size = group.neighbours.index(group.rank), len(group.neighbours)
        self.state = SharedState(layout, optimizers, group)
        trim()
        members = self.state.members
        self._parameters = [member.parameter for member in members]
        self._optimizers = list(dict.fromkeys(member.optimizer for member in members))
        self.guard = Guard(
            "executor.step has already updated it. "
            "Leave out optimizer.step(), or call executor.backward(loss) in place of executor.step(loss)."
        )
        self._hooks = [optimizer.register_step_pre_hook(self.guard) for optimizer in self._optimizers]
        self._rows = np.zeros((len(members), kernel.ROW_WORDS), np.int64)
        for row, member, index in zip(self._rows, members, layout.fused, strict=True):
            replica, fold = member.replica, fold_routine(member.replica.dtype, "sum")
            row[: kernel.RULE] = member.offset, replica.nbytes, replica.itemsize, index, fold
            row[kernel.SQUARES] = kernel.squares_routine(replica.dtype)
        self._sources = self._rows[:, kernel.SOURCE]
        self.numbers = {index: number for number, index in enumerate(layout.fused)}
        self._grouping: list[int] = []
        self._updates: list[rules.Update] = []
        self._shown = -1  # How many parameters had state when it was last published.
        self._scale: float | None = None  # The one that the rules' settings were last written with.
        self._slices = _slices(gradients, group)
        self._squares = np.zeros(
            max((lines for _, lines in self._slices), default=0) * 64 // kernel.GRAIN + 1
        )
        spacing = aligned(layout.nbytes, mmap.PAGESIZE)
        state, own = self.state, gradients.memory.data_ptr()
        place = rank, size, group.size, 0
        memory = own - rank * spacing, spacing, state.replicas.address, state.spacing
        tables = marks.ctypes.data, marks.strides[0], self._rows.ctypes.data, len(members)
        self._job = np.array([*place, *memory, state.planes.address, state.plane, *tables], np.int64)
        self._steps_address: int = state.steps.ctypes.data
        self._job_address: int = self._job.ctypes.data

    def read_settings(self) -> None:
        entries = [(optimizer, entry) for optimizer in self._optimizers for entry in optimizer.param_groups]
        current = [rules.describe(type(optimizer).__name__.lower(), entry) for optimizer, entry in entries]
        grouping = [len(entry["params"]) for _, entry in entries]
        if grouping != self._grouping or [u.states for u in current] != [u.states for u in self._updates]:
            self._assign_rules([entry["params"] for _, entry in entries], current)
        self._grouping, self._updates, self._scale = grouping, current, None

    def adopt_state(self) -> None:
        self.state.adopt(self._states)
        self._shown = -1

    def begin(self, is_summed: bool) -> None:
        """Note which parameters have a gradient on any rank, and whether each rank holds the sum already."""
        kernel.choose_sources(self._job_address, kernel.OWN if is_summed else kernel.ALL_RANKS)

    def settle(self, index: int, has_gradient: bool) -> None:
        """Note that this rank's slot holds a parameter's joint gradient, or that hooks took it away."""
        self._sources[self.numbers[index]] = kernel.OWN if has_gradient else kernel.NONE

    def sum_of_squares(self) -> float:
        """Called by all ranks: sum this rank's slice in place, and return the whole joint gradient's."""
        total = torch.zeros((), dtype=torch.float64)
        for start, lines in self._slices if 0 in self._group.neighbours else ():  # Other hosts have the same.
            self._squares[:] = 0
            self._run(start, lines, self._squares.ctypes.data)
            total += self._squares.sum()
        self._sources[self._sources == kernel.ALL_RANKS] = kernel.OWN
        self._group.all_reduce(total)
        return total.item()

    def update(self, scale: float) -> None:
        """Called by all ranks. When it returns, every slice has reached this rank's replica."""
        started = kernel.count_steps(self._job_address, self._steps_address)
        if scale != self._scale:
            self._scale = scale
            for settings, update in zip(self._settings, self._updates, strict=True):
                settings[: len(update.settings)] = update.settings
                settings[rules.SCALE] *= scale
        for start, lines in self._slices:
            self._run(start, lines, 0)
        if started != self._shown:
            self._shown = started
            for number in self.state.steps.nonzero()[0][::-1].tolist():
                self.state.publish(number, self._states[number])
        torch.autograd.graph.increment_version(self._parameters)
        for optimizer in self._optimizers:
            mark_stepped(optimizer)
        self._group.barrier("the end of a step")

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.state.release()

    def _assign_rules(self, groups: list[list[torch.Tensor]], current: list[rules.Update]) -> None:
        group_of = {parameter: number for number, parameters in enumerate(groups) for parameter in parameters}
        self._settings = np.zeros((len(groups), rules.MAX_SETTINGS))
        self._states = [current[group_of[parameter]].states for parameter in self._parameters]
        self._rows[:, kernel.HAS_STATE] = list(map(any, self._states))
        self._shown = -1
        for row, parameter in zip(self._rows, self._parameters, strict=True):
            row[kernel.RULE] = current[group_of[parameter]].routine(parameter.dtype)
            row[kernel.SETTINGS] = self._settings[group_of[parameter]].ctypes.data

    def _run(self, start: int, lines: int, squares: int) -> None:
        self._job[kernel.START] = start
        kernel.run(lines, kernel.GRAIN // 64, 0, self._job_address, squares)


def _slices(gradients: Gradients, group: Group) -> list[tuple[int, int]]:
    """This rank's share of the work: where each part starts, and its number of 64-byte lines."""
    buckets = [bucket for bucket in gradients.layout.buckets if bucket.is_fused]
    if group.shares_memory:
        lines = sum(bucket.nbytes for bucket in buckets) // 64
        first, last = (lines * rank // group.size for rank in (group.rank, group.rank + 1))
        return [(64 * first, last - first)]
    return [
        (
            bucket.start + part.start * bucket.dtype.itemsize,
            -(-(part.stop - part.start) * bucket.dtype.itemsize // 64),
        )
        for bucket in buckets
        for part in group.slices(bucket.within(gradients.memory))
    ]
