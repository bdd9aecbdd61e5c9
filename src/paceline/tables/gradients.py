"""A table's gradient on this worker, from the backward passes since its last step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline._torch import tensors
from paceline._torch.training import autograd
from paceline.errors import PacelineError
from paceline.kernels.embedding.row_moves import sum_rows
from paceline.tables.routing import RoutedIds

_MAX_PARTS = 64  # Then they are merged, so that memory follows the distinct ids.


class RowGradient(NamedTuple):
    """The gradient of some of a table's rows."""

    route: RoutedIds
    rows: Tensor  # One for each of the route's ids.
    counts: np.ndarray | None  # How often each id was seen, if that is still to be counted for admission.


class _Borrowed(NamedTuple):
    """Autograd's own tensor, with a row for each id as it was given."""

    route: RoutedIds
    tensor: Tensor
    version: int

    def checked(self) -> RowGradient:
        if tensors.version(self.tensor) != self.version:
            raise PacelineError("A tensor that was given to backward() has changed before the table's step.")
        return RowGradient(self.route, self.tensor.view(-1, self.tensor.shape[-1]), None)


def can_borrow() -> bool:
    """Whether this release of PyTorch has what `GradientAccumulator.borrow` needs."""
    return autograd.CALLBACKS.is_available and tensors.VERSION_COUNTER.is_available


class GradientAccumulator:
    """Adds up a table's gradients, lazily. It is true once it has any."""

    def __init__(self, num_servers: int) -> None:
        self._num_servers = num_servers
        self._parts: list[RowGradient] = []
        self._borrowed: _Borrowed | None = None  # It comes before all parts.

    def __bool__(self) -> bool:
        return bool(self._parts or self._borrowed)

    def add(self, part: RowGradient) -> None:
        """Add a gradient whose ids are distinct."""
        self._parts.append(part)
        if len(self._parts) > _MAX_PARTS:
            self.total()

    def borrow(self, route: RoutedIds, gradient: Tensor) -> None:
        """In a backward pass: take a first, contiguous gradient without a copy. Needs `can_borrow`."""
        self._borrowed = _Borrowed(route, gradient, tensors.version(gradient))
        autograd.after_backward(self._copy_if_shared)

    def clear(self) -> None:
        """Drop the gradient."""
        self._parts = []
        self._borrowed = None

    def scale(self, factor: float) -> None:
        """Multiply the gradient."""
        if factor != 1 and (total := self.total()):
            self.clear()
            self.add(total._replace(rows=total.rows * factor))

    def total_with_repeats(self) -> RowGradient | None:
        """Like `total`, but a gradient that is only borrowed comes as it is, and its ids may repeat."""
        if self._borrowed and not self._parts:
            return self._borrowed.checked()
        return self.total()

    def total(self) -> RowGradient | None:
        """The sum so far, with one row for each distinct id. None if there is no gradient."""
        if self._borrowed:
            given, rows, _ = self._borrowed.checked()
            self._borrowed = None
            route = RoutedIds.of(given.ids, self._num_servers)
            self._parts.insert(0, RowGradient(route, sum_rows(rows, route.inverse, len(route.ids)), None))
        if len(self._parts) > 1:
            self._parts = [self._merged_parts()]
        return self._parts[0] if self._parts else None

    def _merged_parts(self) -> RowGradient:
        parts = self._parts
        route = RoutedIds.of(np.concatenate([part.route.ids for part in parts]), self._num_servers)
        rows = sum_rows(torch.cat([part.rows for part in parts]), route.inverse, len(route.ids))
        if all(part.counts is None for part in parts):
            return RowGradient(route, rows, None)
        counts = [np.zeros(len(part.rows)) if part.counts is None else part.counts for part in parts]
        return RowGradient(route, rows, np.bincount(route.inverse, np.concatenate(counts), len(route.ids)))

    def _copy_if_shared(self) -> None:
        """A parameter's `.grad` may view the same memory, and be clipped before the step."""
        if self._borrowed and tensors.may_have_aliases(self._borrowed.tensor):
            self.total()
