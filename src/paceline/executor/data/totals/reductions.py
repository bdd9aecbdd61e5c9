"""Sums over ranks that must not count fillers: `executor.sum`, and the program's own collectives.

A total that a rank keeps for itself includes its filler, which cannot be taken out afterwards. So a sum or a
gather of such totals is refused, where there is a sign that it is one.
"""

import contextlib
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collectives.group import Group
from paceline.collectives.process_group import ProcessGroupPaceline
from paceline.errors import PacelineError
from paceline.executor.data import attribution, batch_context
from paceline.executor.data.loop import Use
from paceline.executor.data.tracked_tensor import untracked
from paceline.rng import STREAMS
from paceline.util import current_watcher
from paceline.util.callsite import caller


def sum_over_ranks(group: Group, value: Any) -> Any:
    """The sum of the ranks' values, without those of fillers: see `ParallelExecutor.sum`."""
    if not isinstance(value, Tensor | np.ndarray | np.bool_ | Real):
        raise TypeError(f"sum adds up numbers, tensors or arrays, not {type(value).__name__}.")
    is_filler = _is_of_filler(value)
    batch_context.note_joined()
    STREAMS.release_own()  # A forward pass over a kept batch has ended, with no step to follow.
    with current_watcher.unwatched():
        return _sum(group, value, is_filler)


def set_checking(is_on: bool) -> None:
    """Have the job's process group check the program's sums and gathers from now on, or no longer."""
    world = dist.group.WORLD
    if isinstance(world, ProcessGroupPaceline):
        world.before_combining = _check if is_on else None


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Around collectives whose values are known to hold no filler."""
    was_on = is_checking()
    set_checking(False)
    try:
        yield
    finally:
        set_checking(was_on)


def is_checking() -> bool:
    """Whether the program's collectives are checked."""
    return getattr(dist.group.WORLD, "before_combining", None) is not None


def may_hold_filler() -> bool:
    """Whether the latest loop has had a filler, and its results can only be in each rank's own totals."""
    loop = batch_context.latest_loop()
    return loop is not None and loop.had_filler and not loop.has_been_used and not loop.is_kept()


def filler_error(operation: str) -> PacelineError:
    """The error for an operation that would count a filler."""
    return PacelineError(
        f"{operation} at {caller()} would count samples twice: a batch had fewer samples than there are "
        "ranks, so a rank repeated some as a filler. Combine each batch's values in its own iteration, as in "
        "total += executor.sum(value) or executor.fetch(rows), which leave fillers out."
    )


def _check(tensor: Tensor) -> None:
    loop = batch_context.latest_loop()
    if loop and loop.is_open:
        loop.has_own_reductions = True
    if attribution.has_filler(tensor) or may_hold_filler():
        raise filler_error("The collective")


def _is_of_filler(value: Any) -> bool:
    """Whether this rank's value is of a filler alone. A total of a loop that has ended must hold none."""
    loop = batch_context.latest_loop()
    if loop is None:
        return False
    if loop.is_open or loop.is_kept() or batch_context.is_named():
        loop.has_summed = True
        return attribution.context_of(value, Use.ROWS).is_filler
    if attribution.has_filler(value) or (loop.had_filler and not loop.has_summed):
        raise filler_error("executor.sum")
    if not attribution.is_in_batch(value):
        return False
    context = attribution.context_of(value, Use.ROWS)
    if context.filler_ranks and not loop.has_joined:  # It may be the total of a loop inside that batch's.
        raise filler_error("executor.sum")
    return context.is_filler


def _sum(group: Group, value: Any, is_filler: bool) -> Any:
    if isinstance(value, Tensor):
        return _sum_tensors(group, untracked(value).detach(), is_filler)
    if isinstance(value, np.ndarray):
        return _sum_tensors(group, torch.from_numpy(value.copy()), is_filler).numpy()
    own = [0, False] if is_filler else [float(value), not isinstance(value, Integral | np.bool_)]
    total, floats = _sum_tensors(group, torch.tensor(own, dtype=torch.float64, device="cpu"), False).tolist()
    return total if floats else int(total)


def _sum_tensors(group: Group, tensor: Tensor, is_filler: bool) -> Tensor:
    dtype = tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else torch.int64
    total = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if is_filler:
        total.zero_()
    group.all_reduce(total)
    return total
