"""Where ids go: each distinct one once, to the server that its hash names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paceline.kernels.ids import owners, regroup, unique


class Route(NamedTuple):
    """`ids` are distinct, and server s has those from `bounds[s]` on. Given id i is `ids[places[i]]`."""

    ids: np.ndarray
    places: np.ndarray
    bounds: list[int]
    is_identity: bool

    @classmethod
    def of(cls, given: np.ndarray, servers: int) -> "Route":
        ids, places = unique(given)
        if servers == 1:
            return cls(ids, places, [0, len(ids)], len(ids) == len(given))
        order, bounds = regroup(owners(ids, servers), servers)
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return cls(ids[order], inverse[places], bounds, False)

    def chunks(self, size: int, at_least_one: bool = False) -> Iterator[tuple[int, int, int]]:
        """Runs of up to `size` ids: their server, their start and their stop."""
        for server, (first, last) in enumerate(zip(self.bounds, self.bounds[1:], strict=False)):
            for start in range(first, max(last, first + at_least_one), size):
                yield server, start, min(start + size, last)

    def raw(self, start: int, stop: int) -> memoryview:
        return self.ids[start:stop].view(np.uint8).data

    def counts(self) -> np.ndarray:
        return np.bincount(self.places, minlength=len(self.ids))
