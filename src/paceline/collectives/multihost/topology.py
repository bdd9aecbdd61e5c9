"""Which ranks share a host, and how they divide what goes between hosts."""

import bisect
import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_GRAIN = 16  # Elements: slices of float32 begin on a cache line.


class Stretch(NamedTuple):
    """Elements that lie in one rank's slice on every host. `owners` are those ranks, by host."""

    start: int
    stop: int
    owners: tuple[int, ...]


def cut(count: int, parts: int) -> list[int]:
    """The bounds of even slices."""
    grains = -(-count // _GRAIN)
    return [min(count, grains * part // parts * _GRAIN) for part in range(parts + 1)]


class Topology:
    """Each host's ranks cut a buffer evenly among themselves, however many they are."""

    def __init__(self, hosts: Sequence[Sequence[int]], rank: int) -> None:
        self.hosts, self.rank, self.size = hosts, rank, sum(map(len, hosts))
        self.host_of = {each: number for number, ranks in enumerate(hosts) for each in ranks}
        self.host = self.host_of[rank]
        self.neighbours = hosts[self.host]
        self.place, self.widest = self.neighbours.index(rank), max(map(len, hosts))
        self.others = [host for host in range(len(hosts)) if host != self.host]
        self.stretches = functools.lru_cache(1024)(self._stretches)

    def own(self, count: int) -> slice:
        return slice(*cut(count, len(self.neighbours))[self.place : self.place + 2])

    def partners(self) -> list[int]:
        """The ranks of other hosts whose slices overlap this one's: at least one on each."""
        here, place = len(self.neighbours), self.place
        return [
            rank
            for ranks in map(self.hosts.__getitem__, self.others)
            for number, rank in enumerate(ranks)
            if number * here < (place + 1) * len(ranks) and place * len(ranks) < (number + 1) * here
        ]

    def _stretches(self, count: int) -> list[Stretch]:
        """Those of this rank's slice."""
        own, bounds = self.own(count), [cut(count, len(ranks)) for ranks in self.hosts]
        edges = sorted({edge for host in bounds for edge in host if own.start <= edge <= own.stop})

        def owners(start: int) -> tuple[int, ...]:
            return tuple(
                ranks[bisect.bisect(host, start) - 1] for ranks, host in zip(self.hosts, bounds, strict=True)
            )

        return [Stretch(start, stop, owners(start)) for start, stop in pairwise(edges)]
