"""`Topology`: which ranks share a host, and how they divide what goes between hosts."""

import bisect
import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_ALIGNMENT = 16  # Elements: slices of float32 begin on a cache line.


class Span(NamedTuple):
    """A range of elements that lies in one rank's slice on every host. `owners` are those ranks, by host."""

    start: int
    stop: int
    owners: tuple[int, ...]


def even_bounds(count: int, parts: int) -> list[int]:
    """The `parts + 1` bounds of nearly equal, aligned slices of `count` elements."""
    units = -(-count // _ALIGNMENT)
    return [min(count, units * part // parts * _ALIGNMENT) for part in range(parts + 1)]


class Topology:
    """The hosts of a group, as one rank sees them.

    Each host's ranks divide a buffer evenly among themselves, however many they are. A rank exchanges its
    slice with the ranks of other hosts whose slices overlap it.

    Attributes:
        hosts: Each host's ranks. The first is its leader.
        host: The index of this rank's host.
        host_of: That of every rank's.
        other_hosts: The indices of the other hosts.
        local_ranks: The ranks of this host.
        local_rank: This rank's index among them.
        max_local_size: The most ranks that any host has.
        spans: `spans(count)` divides this rank's slice of `count` elements into `Span`s.
    """

    def __init__(self, hosts: Sequence[Sequence[int]], rank: int) -> None:
        self.hosts = hosts
        self.rank = rank
        self.size = sum(map(len, hosts))
        self.host_of = {member: host for host, ranks in enumerate(hosts) for member in ranks}
        self.host = self.host_of[rank]
        self.other_hosts = [host for host in range(len(hosts)) if host != self.host]
        self.local_ranks = hosts[self.host]
        self.local_rank = self.local_ranks.index(rank)
        self.max_local_size = max(map(len, hosts))
        self.spans = functools.lru_cache(1024)(self._find_spans)

    def own_slice(self, count: int) -> slice:
        """This rank's slice of a buffer of `count` elements."""
        bounds = even_bounds(count, len(self.local_ranks))
        return slice(bounds[self.local_rank], bounds[self.local_rank + 1])

    def local_slice_sizes(self, count: int) -> tuple[int, ...]:
        """The sizes of the slices that this host's ranks have of `count` elements."""
        return tuple(stop - start for start, stop in pairwise(even_bounds(count, len(self.local_ranks))))

    def partners(self) -> list[int]:
        """The ranks of other hosts whose slices overlap this one's: at least one on each host."""
        own = self.local_rank
        own_count = len(self.local_ranks)
        partners = []
        for host in self.other_hosts:
            count = len(self.hosts[host])
            for index, rank in enumerate(self.hosts[host]):
                # Slice i of n is the range [i / n, (i + 1) / n).
                if index * own_count < (own + 1) * count and own * count < (index + 1) * own_count:
                    partners.append(rank)
        return partners

    def _find_spans(self, count: int) -> list[Span]:
        own = self.own_slice(count)
        bounds_by_host = [even_bounds(count, len(ranks)) for ranks in self.hosts]
        edges = {edge for bounds in bounds_by_host for edge in bounds if own.start <= edge <= own.stop}

        def owners(element: int) -> tuple[int, ...]:
            by_host = zip(self.hosts, bounds_by_host, strict=True)
            return tuple(ranks[bisect.bisect(bounds, element) - 1] for ranks, bounds in by_host)

        return [Span(start, stop, owners(start)) for start, stop in pairwise(sorted(edges))]
