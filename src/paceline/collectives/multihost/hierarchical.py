"""Collectives across hosts: shared memory within each, and between them each byte once.

Only bytes travel. Reductions are ours, in the order of the hosts, so every rank gets the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from paceline.collectives.call import Call
from paceline.collectives.multihost.gloo import Parcel
from paceline.collectives.multihost.topology import Topology, cut
from paceline.kernels.reduce import fold
from paceline.values.memory import new_tensor

# For each rank of a host, and for all. One chunk is reduced in the host while others travel.
_CHUNK_BYTES, _MAX_CHUNK_BYTES = 4 << 20, 32 << 20
_ONE_PHASE_BYTES = 32 << 10  # Up to here every host reduces all of a chunk itself, to save a round trip.


class Crossing:
    """Buffers are flat. `here` runs a call among this host's ranks, if they are several.

    `post` starts sends and receives, and returns their wait. Waits are called in the order of their posts.
    """

    def __init__(
        self,
        topology: Topology,
        here: Callable[[tuple, Sequence[Tensor]], None],
        post: Callable[[list[Parcel], list[Parcel]], Callable[[], None]],
    ) -> None:
        self._topology, self._here, self._post = topology, here, post
        self._rank, self._size, self._host = topology.rank, topology.size, topology.host
        self._is_alone = len(topology.neighbours) == 1

    def run(self, call: Call, buffers: list[Tensor]) -> None:
        size, root, sizes, is_root = self._size, call.root, call.parts(self._size), call.root == self._rank

        def parts(first: int, sizes: Sequence[int]) -> Sequence[Tensor]:
            return buffers[first : first + size] if call.listed else buffers[first].split(list(sizes))

        match call.name:
            case "all_reduce" | "reduce_slices":
                self._all_reduce(buffers[0], call.op, gathers=call.name == "all_reduce")
            case "reduce":
                self._all_reduce(
                    buffers[0] if is_root else _like(buffers[0]).copy_(buffers[0]), call.op, True
                )
            case "broadcast":
                self._broadcast(buffers[0], root)
            case "reduce_scatter":
                self._reduce_scatter(buffers[-1], parts(0, sizes), call.op)
            case "all_gather":
                self._all_gather(parts(1, sizes), buffers[0])
            case "gather":
                self._swap([(root, buffers[0])], list(enumerate(parts(1, sizes))) if is_root else [])
            case "scatter":
                self._swap(list(enumerate(parts(0, sizes))) if is_root else [], [(root, buffers[-1])])
            case "all_to_all":
                self._swap(
                    list(enumerate(parts(0, sizes))), list(enumerate(parts(len(buffers) // 2, call.gets)))
                )

    def slices(self, count: int, itemsize: int) -> list[slice]:
        """The parts of a buffer in which "reduce_slices" leaves this rank the result."""
        step = self._chunk(itemsize)
        owns = ((start, self._topology.own(min(step, count - start))) for start in range(0, count, step))
        return [slice(start + own.start, start + own.stop) for start, own in owns]

    def _chunk(self, itemsize: int) -> int:
        return min(_CHUNK_BYTES * self._topology.widest, _MAX_CHUNK_BYTES) // itemsize

    def _all_reduce(self, flat: Tensor, op: str, gathers: bool) -> None:
        """Each turn starts a chunk, and takes those before it a stage further."""
        is_even_trade = len(self._topology.hosts) == 2 and self._partial_dtype(flat.dtype, op) is flat.dtype
        is_one_phase, running = is_even_trade or flat.nbytes <= _ONE_PHASE_BYTES, list[Iterator[bool]]()
        for chunk in flat.split(self._chunk(flat.itemsize)):
            running = [
                each
                for each in (self._reduce(chunk, op, is_one_phase, gathers), *running)
                if next(each, False)
            ]
        while running:
            running = [each for each in running if next(each, False)]

    def _reduce(self, chunk: Tensor, op: str, is_one_phase: bool, gathers: bool) -> Iterator[bool]:
        """Each host reduces one piece of every stretch and hands it round; or in one phase, all of it."""
        topology, host = self._topology, self._host
        own = topology.own(len(chunk))
        partial, result = self._reduce_here(chunk, op, may_change=True), chunk[own]
        sends, receives, folds, shares, rest = [], [], [], [], []
        for start, stop, owners in topology.stretches(len(chunk)):
            bounds = [
                start - own.start + edge for edge in cut(stop - start, 1 if is_one_phase else len(owners))
            ]
            pieces = [slice(*edges) for edges in pairwise(bounds)] * (len(owners) if is_one_phase else 1)
            mine, target = partial[pieces[host]], result[pieces[host]]
            sources = [mine if each == host else _like(mine) for each in range(len(owners))]
            folds.append((target, sources))
            for other in topology.others:
                sends.append((owners[other], partial[pieces[other]]))
                receives.append((owners[other], sources[other]))
                if not is_one_phase:
                    shares.append((owners[other], target))
                    rest.append((owners[other], result[pieces[other]]))
        wait = self._post(sends, receives)
        yield True
        wait()
        for target, sources in folds:
            self._finish(target, sources, op)
        if not is_one_phase:
            wait = self._post(shares, rest)
            yield True
            wait()
        if gathers:
            self._gather_here(chunk)

    def _reduce_scatter(self, output: Tensor, parts: Sequence[Tensor], op: str) -> None:
        topology, sends, receives, folds = self._topology, list[Parcel](), list[Parcel](), []
        for host, ranks in enumerate(topology.hosts):
            region = _joined([parts[rank] for rank in ranks])
            partial, first = self._reduce_here(region, op, may_change=False), topology.own(len(region)).start
            if host == self._host:
                total = output if self._is_alone else _like(region)
            for start, stop, owners in topology.stretches(len(region)):
                mine = partial[start - first : stop - first]
                if host != self._host:
                    sends.append((owners[host], mine))
                    continue
                sources = [mine if each == host else _like(mine) for each in range(len(owners))]
                receives += [(owners[other], sources[other]) for other in topology.others]
                folds.append((total[start:stop], sources))
        self._swap(sends, receives)
        for target, sources in folds:
            self._finish(target, sources, op)
        if not self._is_alone:
            self._gather_here(total)
            output.copy_(total.split([len(parts[rank]) for rank in topology.neighbours])[topology.place])

    def _all_gather(self, parts: Sequence[Tensor], given: Tensor) -> None:
        topology, sends, receives = self._topology, list[Parcel](), list[Parcel]()
        listed = [[parts[rank] for rank in ranks] for ranks in topology.hosts]
        regions = [_joined(each, is_blank=True) for each in listed]
        if self._is_alone:
            _copy(regions[self._host], given)
        else:
            sizes = tuple(map(len, listed[self._host]))
            self._here(("all_gather", given.dtype, sizes), [given, regions[self._host]])
        for host, region in enumerate(regions):
            for start, stop, owners in topology.stretches(len(region)):
                if host == self._host:
                    sends += [(owners[other], region[start:stop]) for other in topology.others]
                else:
                    receives.append((owners[host], region[start:stop]))
        self._swap(sends, receives)
        for host, (region, targets) in enumerate(zip(regions, listed, strict=True)):
            if host != self._host:
                self._gather_here(region)
            for target, source in zip(targets, region.split(list(map(len, targets))), strict=True):
                _copy(target, source)

    def _broadcast(self, flat: Tensor, root: int) -> None:
        """The root's host gives each other host a piece, and they hand those round."""
        topology, source = self._topology, self._topology.host_of[root]
        if source == self._host and not self._is_alone:
            self._here(("broadcast", flat.dtype, len(flat), "", topology.neighbours.index(root)), [flat])
        takers = [host for host in range(len(topology.hosts)) if host != source]
        first, shares, rest = list[Parcel](), list[Parcel](), list[Parcel]()
        for start, stop, owners in topology.stretches(len(flat)) if takers else ():
            edges = pairwise(cut(stop - start, len(takers)))
            pieces = {host: flat[start + a : start + b] for host, (a, b) in zip(takers, edges, strict=True)}
            if source == self._host:
                first += [(owners[host], piece) for host, piece in pieces.items()]
            else:
                first.append((owners[source], own := pieces.pop(self._host)))
                shares += [(owners[host], own) for host in pieces]
                rest += [(owners[host], piece) for host, piece in pieces.items()]
        if source == self._host:
            return self._swap(first, [])
        self._swap([], first)
        self._swap(shares, rest)
        return self._gather_here(flat)

    def _swap(self, sends: list[Parcel], receives: list[Parcel]) -> None:
        rank = self._rank
        wait = self._post(*([each for each in side if each[0] != rank] for side in (sends, receives)))
        if (kept := dict(sends).get(rank)) is not None:
            _copy(dict(receives)[rank], kept)
        wait()

    def _partial_dtype(self, dtype: torch.dtype, op: str) -> torch.dtype:
        """A host's result is not the last, so it is kept wide enough to be rounded only once."""
        if self._topology.widest == 1 or op not in ("sum", "avg", "product"):
            return dtype
        if dtype.is_floating_point:
            return torch.float32 if dtype.itemsize < 4 else dtype
        return torch.int64 if op == "avg" else dtype

    def _reduce_here(self, flat: Tensor, op: str, may_change: bool) -> Tensor:
        """This rank's slice of the host's result."""
        if (dtype := self._partial_dtype(flat.dtype, op)) is not flat.dtype:
            flat, may_change = new_tensor(flat.shape, dtype).copy_(flat), True
        if self._is_alone:
            return flat
        own = flat[self._topology.own(len(flat))]
        partial = own if may_change else _like(own)
        self._here(
            ("reduce_scatter", dtype, self._sizes(flat), "sum" if op == "avg" else op), [flat, partial]
        )
        return partial

    def _gather_here(self, flat: Tensor) -> None:
        if not self._is_alone:
            self._here(
                ("all_gather", flat.dtype, self._sizes(flat)), [flat[self._topology.own(len(flat))], flat]
            )

    def _sizes(self, flat: Tensor) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in pairwise(cut(len(flat), len(self._topology.neighbours))))

    def _finish(self, target: Tensor, sources: list[Tensor], op: str) -> None:
        dtype, divides = sources[0].dtype, op == "avg" and self._topology.widest > 1
        total = target if dtype is target.dtype else _like(sources[0])
        fold(total, sources, dtype, "sum" if divides else op)
        if divides:
            total.div_(self._size, rounding_mode=None if dtype.is_floating_point else "trunc")
        _copy(target, total)


def _like(flat: Tensor) -> Tensor:
    return new_tensor(flat.shape, flat.dtype)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)


def _joined(parts: Sequence[Tensor], is_blank: bool = False) -> Tensor:
    """The parts as one tensor: their own memory if they lie end to end in one storage."""
    first, count = parts[0], sum(map(len, parts))
    starts = accumulate((part.nbytes for part in parts), initial=first.data_ptr())
    is_in_storage = (first.storage_offset() + count) * first.itemsize <= first.untyped_storage().nbytes()
    if is_in_storage and all(part.data_ptr() == start for part, start in zip(parts, starts, strict=False)):
        return first.as_strided([count], [1])
    blank = new_tensor([count], first.dtype)
    return blank if is_blank else torch.cat(list(parts), out=blank)
