"""Notices a program that steps without `batches`, so that all ranks do the same work."""

import warnings

from paceline.collectives.group import Group
from paceline.executor.data import digests
from paceline.executor.data.share import ShareContext
from paceline.util.callsite import caller

_STEPS = 3  # A step or two before the first loop may be a warm-up.


class RepeatedWorkDetector:
    """Warns once, on rank 0, if the first steps follow no batch and have equal losses on all ranks."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._losses: list[float] = []
        self._steps_left = _STEPS if group.size > 1 else 0

    def stop(self) -> None:
        """Called when the program asks for `batches`."""
        self._steps_left = 0

    @property
    def is_on(self) -> bool:
        """Whether it still needs `note_step`."""
        return self._steps_left > 0

    def note_step(self, loss: float | None, context: ShareContext | None) -> None:
        """Called by all ranks after a backward pass, with this rank's last loss and its share."""
        if context and context.sizes:  # Of another executor's loop.
            self.stop()
            return
        self._steps_left -= 1
        if loss is not None:
            self._losses.append(loss)
        if self._steps_left:
            return
        is_repeated = digests.is_same_everywhere(self._losses, self._group)
        if is_repeated and self._losses and self._group.rank == 0:
            warnings.warn(
                f"All {self._group.size} ranks compute the same loss at {caller()}, so each does all of the "
                "work. Take the batches from executor.batches(data), which gives each rank its share.",
                stacklevel=6,
            )
