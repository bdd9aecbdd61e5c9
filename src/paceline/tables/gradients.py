"""A table's gradient on this worker, from the backward passes since its last step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.kernels.embedding.row_moves import sum_rows
from paceline.tables.routing import Route

_MAX_PARTS = 64  # Then they are merged, so that memory follows the distinct ids.


class Gradient(NamedTuple):
    """A row for each of the route's ids, and how often each was seen if that is still to be counted."""

    route: Route
    rows: Tensor
    counts: np.ndarray | None


class Gradients:
    """The first part may be autograd's own tensor, with a row for each id as it was given."""

    def __init__(self, servers: int) -> None:
        self._servers, self._parts = servers, list[Gradient]()
        self._lent: tuple[Route, Tensor, int] | None = None

    def __bool__(self) -> bool:
        return bool(self._parts or self._lent)

    def add(self, part: Gradient) -> None:
        self._parts.append(part)
        if len(self._parts) > _MAX_PARTS:
            self.total()

    def borrow(self, route: Route, gradient: Tensor) -> None:
        """In a backward pass: take a first, contiguous gradient without a copy."""
        self._lent = route, gradient, gradient._version
        torch.autograd.Variable._execution_engine.queue_callback(self._copy_if_shared)

    def clear(self) -> None:
        self._parts, self._lent = [], None

    def unmerged(self) -> Gradient | None:
        """The total, in which ids may repeat."""
        if not self._lent or self._parts:
            return self.total()
        return self._borrowed(*self._lent)

    def _borrowed(self, route: Route, gradient: Tensor, version: int) -> Gradient:
        if gradient._version != version:
            raise PacelineError("A tensor that was given to backward() has changed before the table's step.")
        return Gradient(route, gradient.view(-1, gradient.shape[-1]), None)

    def _copy_if_shared(self) -> None:
        """A parameter's `.grad` may view the same memory, and be clipped before the step."""
        if self._lent:
            gradient = self._lent[1]  # Its storage's users: itself, its base, and this Python object.
            if torch._C._storage_Use_Count(gradient.untyped_storage()._cdata) > 2 + gradient._is_view():
                self.total()

    def scale(self, factor: float) -> None:
        if factor != 1 and (total := self.total()):
            self.clear()
            self.add(total._replace(rows=total.rows * factor))

    def total(self) -> Gradient | None:
        if self._lent:
            given, rows, _ = self._borrowed(*self._lent)
            route, self._lent = Route.of(given.ids, self._servers), None
            self._parts.insert(0, Gradient(route, sum_rows(rows, route.places, len(route.ids)), None))
        parts = self._parts
        if len(parts) > 1:
            route = Route.of(np.concatenate([part.route.ids for part in parts]), self._servers)
            rows = sum_rows(torch.cat([part.rows for part in parts]), route.places, len(route.ids))
            counts = None
            if any(part.counts is not None for part in parts):
                each = [np.zeros(len(p.rows)) if p.counts is None else p.counts for p in parts]
                counts = np.bincount(route.places, np.concatenate(each), len(route.ids))
            parts = self._parts = [Gradient(route, rows, counts)]
        return parts[0] if parts else None
