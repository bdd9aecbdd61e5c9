"""A table's gradient on this worker, from the backward passes since its last step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.row_moves import sum_rows
from paceline.tables.routes import Route

_MOST_PARTS = 64  # Then they are merged, so that memory follows the distinct ids.


class Gradient(NamedTuple):
    """A row for each of the route's ids, and how often each was seen if that is still to be counted."""

    route: Route
    rows: Tensor
    counts: np.ndarray | None


class Gradients:
    def __init__(self, servers: int) -> None:
        self._servers, self._parts = servers, list[Gradient]()

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, part: Gradient) -> None:
        self._parts.append(part)
        if len(self._parts) > _MOST_PARTS:
            self.total()

    def clear(self) -> None:
        self._parts = []

    def scale(self, factor: float) -> None:
        if factor != 1 and (total := self.total()):
            self.clear()
            self.add(total._replace(rows=total.rows * factor))

    def total(self) -> Gradient | None:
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
