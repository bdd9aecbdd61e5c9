"""Where ids go: each distinct one once, to the server that its hash names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paceline.kernels.embedding.ids import regroup, unique


class Route(NamedTuple):
    """Server s has the `ids` from `bounds[s]` on. Given id i is `ids[places[i]]`.

    They are distinct if it `is_merged`.
    """

    ids: np.ndarray
    places: np.ndarray
    bounds: list[int]
    is_identity: bool
    is_merged: bool = True

    @classmethod
    def of(cls, given: np.ndarray, servers: int) -> "Route":
        ids, places = unique(given)
        if servers == 1:
            return cls(ids, places, [0, len(ids)], len(ids) == len(given))
        ids, bounds = regroup(ids, places, servers)
        return cls(ids, places, bounds, False)

    @classmethod
    def unmerged(cls, given: np.ndarray) -> "Route":
        """To read from a server in this process, straight into the output."""
        return cls(given.copy(), np.arange(len(given)), [0, len(given)], True, False)

    def chunks(self, size: int, at_least_one: bool = False) -> Iterator[tuple[int, int, int]]:
        """Runs of up to `size` ids: their server, their start and their stop."""
        for server, (first, last) in enumerate(zip(self.bounds, self.bounds[1:], strict=False)):
            for start in range(first, max(last, first + at_least_one), size):
                yield server, start, min(start + size, last)

    def raw(self, start: int, stop: int) -> memoryview:
        return self.ids[start:stop].view(np.uint8).data

    def counts(self) -> np.ndarray:
        return np.bincount(self.places, minlength=len(self.ids))
