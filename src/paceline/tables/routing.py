"""Routes ids to servers: each distinct id once, to the server that its hash names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paceline.kernels.embedding.ids import regroup, unique


class RoutedIds(NamedTuple):
    """The ids of a look-up or a gradient, grouped by server."""

    ids: np.ndarray
    inverse: np.ndarray  # As in `torch.unique`: given id i is `ids[inverse[i]]`.
    bounds: list[int]  # Server s has `ids[bounds[s] : bounds[s + 1]]`.
    is_identity: bool  # Whether `ids` are the given ones, in their order.
    is_unique: bool = True

    @classmethod
    def of(cls, given: np.ndarray, num_servers: int) -> "RoutedIds":
        """The distinct ones of the given ids."""
        ids, inverse = unique(given)
        if num_servers == 1:
            return cls(ids, inverse, [0, len(ids)], len(ids) == len(given))
        ids, bounds = regroup(ids, inverse, num_servers)
        return cls(ids, inverse, bounds, False)

    @classmethod
    def with_repeats(cls, given: np.ndarray) -> "RoutedIds":
        """All the given ids, so that a server in this process can copy rows straight into the output."""
        return cls(given.copy(), np.arange(len(given)), [0, len(given)], True, False)

    def chunks(self, size: int, at_least_one: bool = False) -> Iterator[tuple[int, int, int]]:
        """The server, start and stop of each run of up to `size` ids.

        With `at_least_one`, a server that has no ids gets an empty run.
        """
        for server, (first, last) in enumerate(zip(self.bounds, self.bounds[1:], strict=False)):
            for start in range(first, max(last, first + at_least_one), size):
                yield server, start, min(start + size, last)

    def id_bytes(self, start: int, stop: int) -> memoryview:
        """A run of ids, as a request carries it."""
        return self.ids[start:stop].view(np.uint8).data

    def counts(self) -> np.ndarray:
        """How often each id was given."""
        return np.bincount(self.inverse, minlength=len(self.ids))
