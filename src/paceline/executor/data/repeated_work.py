"""Notices a program that steps without `batches`, so that all ranks do the same work."""

import warnings

from torch import Tensor

from paceline.collectives.group import Group
from paceline.executor.data import batch_context, digests
from paceline.util.callsite import caller

_STEPS = 3  # A step or two before the first loop may be a warm-up.


class RepeatedWorkDetector:
    """Warns once, on rank 0, if the first steps follow no batch and have equal losses on all ranks."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._losses: list[Tensor] = []
        self._steps_left = _STEPS if group.size > 1 else 0

    def stop(self) -> None:
        """Called when the program asks for `batches`."""
        self._steps_left = 0

    def note_step(self, loss: Tensor | None) -> None:
        """Called by all ranks before each step, with its last loss."""
        if not self._steps_left:
            return
        if batch_context.is_in_batch(loss):  # Of another executor's loop.
            self.stop()
            return
        self._steps_left -= 1
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach())
        if self._steps_left:
            return
        is_repeated = digests.is_same_everywhere(self._losses, self._group)
        if is_repeated and self._losses and self._group.rank == 0:
            warnings.warn(
                f"All {self._group.size} ranks compute the same loss at {caller()}, so each does all of the "
                "work. Take the batches from executor.batches(data), which gives each rank its share.",
                stacklevel=4,
            )
