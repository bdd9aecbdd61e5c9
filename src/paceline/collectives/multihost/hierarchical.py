"""Hierarchical collectives: in shared memory within each host, and between hosts each byte only once.

Only bytes travel. Reductions are done here, in the order of the hosts, so every rank gets the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from paceline.collectives.call import NO_OP, CallFields, CollectiveCall
from paceline.collectives.multihost.topology import Topology, even_bounds
from paceline.kernels.reduce import fold
from paceline.values.memory import new_tensor

Piece = tuple[int, Tensor]  # A peer, and the flat tensor that goes to it or comes from it.

# An all-reduce is pipelined in chunks: one is reduced within the host while others travel.
_CHUNK_BYTES_PER_RANK = 4 << 20
_MAX_CHUNK_BYTES = 32 << 20
_ONE_PHASE_BYTES = 32 << 10  # Up to here every host reduces all of a chunk itself, to save a round trip.


class HierarchicalCollectives:
    """The algorithms across hosts, on flat buffers.

    Args:
        topology: The group's hosts.
        run_local: Runs a call among this host's ranks. It is used only if they are several.
        post: `post(sends, receives)` starts pieces between hosts, and returns a function that waits for them.
            The waits are called in the order of their posts.
    """

    def __init__(
        self,
        topology: Topology,
        run_local: Callable[[CallFields, Sequence[Tensor]], None],
        post: Callable[[list[Piece], list[Piece]], Callable[[], None]],
    ) -> None:
        self._topology = topology
        self._run_local = run_local
        self._post = post
        self._rank = topology.rank
        self._size = topology.size
        self._host = topology.host
        self._is_alone = len(topology.local_ranks) == 1

    def run(self, call: CollectiveCall, buffers: list[Tensor]) -> None:
        """Move the data of a call on which all ranks agree."""
        sizes = call.part_sizes(self._size)
        is_root = call.root == self._rank
        first = buffers[0]
        last = buffers[-1]

        def parts(index: int, sizes: Sequence[int]) -> Sequence[Tensor]:
            return buffers[index : index + self._size] if call.is_list else buffers[index].split(list(sizes))

        match call.name:
            case "all_reduce":
                self._all_reduce(first, call.op, gathers=True)
            case "reduce_slices":
                self._all_reduce(first, call.op, gathers=False)
            case "reduce":
                self._all_reduce(first if is_root else _empty_like(first).copy_(first), call.op, gathers=True)
            case "broadcast":
                self._broadcast(first, call.root)
            case "reduce_scatter":
                self._reduce_scatter(last, parts(0, sizes), call.op)
            case "all_gather":
                self._all_gather(parts(1, sizes), first)
            case "gather":
                receives = list(enumerate(parts(1, sizes))) if is_root else []
                self._exchange([(call.root, first)], receives)
            case "scatter":
                sends = list(enumerate(parts(0, sizes))) if is_root else []
                self._exchange(sends, [(call.root, last)])
            case "all_to_all":
                sends = list(enumerate(parts(0, sizes)))
                receives = list(enumerate(parts(len(buffers) // 2, call.recv_sizes)))
                self._exchange(sends, receives)

    def own_slices(self, count: int, itemsize: int) -> list[slice]:
        """The parts of a buffer in which "reduce_slices" leaves this rank the result: one in each chunk."""
        chunk_size = self._chunk_size(itemsize)
        slices = []
        for start in range(0, count, chunk_size):
            own = self._topology.own_slice(min(chunk_size, count - start))
            slices.append(slice(start + own.start, start + own.stop))
        return slices

    def _chunk_size(self, itemsize: int) -> int:
        return min(_CHUNK_BYTES_PER_RANK * self._topology.max_local_size, _MAX_CHUNK_BYTES) // itemsize

    def _all_reduce(self, flat: Tensor, op: str, gathers: bool) -> None:
        """Run the pipeline: each iteration starts a chunk, and takes those before it a stage further."""
        # Between two hosts one phase sends no more bytes than two, unless the partial results are wider.
        is_even_trade = len(self._topology.hosts) == 2 and self._partial_dtype(flat.dtype, op) is flat.dtype
        is_one_phase = is_even_trade or flat.nbytes <= _ONE_PHASE_BYTES
        running: list[Iterator[bool]] = []
        for chunk in flat.split(self._chunk_size(flat.itemsize)):
            running = _advance([self._all_reduce_chunk(chunk, op, is_one_phase, gathers), *running])
        while running:
            running = _advance(running)

    def _all_reduce_chunk(self, chunk: Tensor, op: str, is_one_phase: bool, gathers: bool) -> Iterator[bool]:
        """All-reduce one chunk. It yields whenever it has posted pieces, before it waits for them.

        After a reduce-scatter within the host, the owners of each span reduce-scatter it between the hosts
        and then all-gather it. In one phase, each sends all of its span to the others instead.
        """
        topology = self._topology
        own = topology.own_slice(len(chunk))
        partial = self._reduce_scatter_locally(chunk, op, may_overwrite=True)
        result = chunk[own]
        partial_sends: list[Piece] = []
        partial_receives: list[Piece] = []
        result_sends: list[Piece] = []
        result_receives: list[Piece] = []
        reductions = []
        for start, stop, owners in topology.spans(len(chunk)):
            # What each host reduces, as a part of this rank's slice.
            if is_one_phase:
                by_host = [slice(start - own.start, stop - own.start)] * len(owners)
            else:
                by_host = _even_slices(start - own.start, stop - own.start, len(owners))
            target = result[by_host[self._host]]
            sources = self._sources_by_host(partial[by_host[self._host]])
            reductions.append((target, sources))
            for host in topology.other_hosts:
                partial_sends.append((owners[host], partial[by_host[host]]))
                partial_receives.append((owners[host], sources[host]))
                if not is_one_phase:
                    result_sends.append((owners[host], target))
                    result_receives.append((owners[host], result[by_host[host]]))

        wait = self._post(partial_sends, partial_receives)
        yield True
        wait()
        for target, sources in reductions:
            self._reduce_partials(target, sources, op)
        if not is_one_phase:
            wait = self._post(result_sends, result_receives)
            yield True
            wait()
        if gathers:
            self._all_gather_locally(chunk)

    def _reduce_scatter(self, output: Tensor, parts: Sequence[Tensor], op: str) -> None:
        """The parts for each host's ranks form a region, which every host reduces and sends to that host."""
        topology = self._topology
        sends: list[Piece] = []
        receives: list[Piece] = []
        reductions = []
        for host, ranks in enumerate(topology.hosts):
            region = _concatenated([parts[rank] for rank in ranks])
            partial = self._reduce_scatter_locally(region, op, may_overwrite=False)
            offset = topology.own_slice(len(region)).start
            if host == self._host:
                total = output if self._is_alone else _empty_like(region)
            for start, stop, owners in topology.spans(len(region)):
                piece = partial[start - offset : stop - offset]
                if host == self._host:
                    sources = self._sources_by_host(piece)
                    receives += [(owners[other], sources[other]) for other in topology.other_hosts]
                    reductions.append((total[start:stop], sources))
                else:
                    sends.append((owners[host], piece))

        self._exchange(sends, receives)
        for target, sources in reductions:
            self._reduce_partials(target, sources, op)
        if not self._is_alone:
            self._all_gather_locally(total)
            local_outputs = total.split([len(parts[rank]) for rank in topology.local_ranks])
            output.copy_(local_outputs[topology.local_rank])

    def _all_gather(self, parts: Sequence[Tensor], own: Tensor) -> None:
        """Each host gathers its ranks' parts into a region, and sends that to every other host."""
        topology = self._topology
        parts_by_host = [[parts[rank] for rank in ranks] for ranks in topology.hosts]
        regions = [_concatenated(host_parts, copies=False) for host_parts in parts_by_host]
        if self._is_alone:
            _copy(regions[self._host], own)
        else:
            sizes = tuple(map(len, parts_by_host[self._host]))
            self._run_local(("all_gather", own.dtype, sizes), [own, regions[self._host]])

        sends: list[Piece] = []
        receives: list[Piece] = []
        for host, region in enumerate(regions):
            for start, stop, owners in topology.spans(len(region)):
                if host == self._host:
                    sends += [(owners[other], region[start:stop]) for other in topology.other_hosts]
                else:
                    receives.append((owners[host], region[start:stop]))
        self._exchange(sends, receives)

        for host, (region, targets) in enumerate(zip(regions, parts_by_host, strict=True)):
            if host != self._host:
                self._all_gather_locally(region)
            for target, source in zip(targets, region.split(list(map(len, targets))), strict=True):
                _copy(target, source)

    def _broadcast(self, flat: Tensor, root: int) -> None:
        """The root's host scatters the data among the other hosts, which then all-gather it."""
        topology = self._topology
        root_host = topology.host_of[root]
        is_root_host = root_host == self._host
        if is_root_host and not self._is_alone:
            local_root = topology.local_ranks.index(root)
            self._run_local(("broadcast", flat.dtype, len(flat), NO_OP, local_root), [flat])
        receiving_hosts = [host for host in range(len(topology.hosts)) if host != root_host]
        if not receiving_hosts:
            return

        scattered: list[Piece] = []
        sends: list[Piece] = []
        receives: list[Piece] = []
        for start, stop, owners in topology.spans(len(flat)):
            slices = _even_slices(start, stop, len(receiving_hosts))
            pieces = {host: flat[part] for host, part in zip(receiving_hosts, slices, strict=True)}
            if is_root_host:
                scattered += [(owners[host], piece) for host, piece in pieces.items()]
            else:
                own = pieces.pop(self._host)
                scattered.append((owners[root_host], own))
                sends += [(owners[host], own) for host in pieces]
                receives += [(owners[host], piece) for host, piece in pieces.items()]

        if is_root_host:
            self._exchange(scattered, [])
        else:
            self._exchange([], scattered)
            self._exchange(sends, receives)
            self._all_gather_locally(flat)

    def _exchange(self, sends: list[Piece], receives: list[Piece]) -> None:
        """Send and receive pieces, and wait for them. One from this rank to itself is copied."""
        rank = self._rank
        wait = self._post(
            [(peer, piece) for peer, piece in sends if peer != rank],
            [(peer, piece) for peer, piece in receives if peer != rank],
        )
        own = dict(sends).get(rank)
        if own is not None:
            _copy(dict(receives)[rank], own)
        wait()

    def _partial_dtype(self, dtype: torch.dtype, op: str) -> torch.dtype:
        """The dtype of one host's partial result: wide enough for the final one to be rounded only once."""
        if self._topology.max_local_size == 1 or op not in ("sum", "avg", "product"):
            return dtype
        if dtype.is_floating_point:
            return torch.float32 if dtype.itemsize < 4 else dtype
        return torch.int64 if op == "avg" else dtype

    def _reduce_scatter_locally(self, flat: Tensor, op: str, may_overwrite: bool) -> Tensor:
        """This rank's slice of its host's partial result."""
        dtype = self._partial_dtype(flat.dtype, op)
        if dtype is not flat.dtype:
            flat = new_tensor(flat.shape, dtype).copy_(flat)
            may_overwrite = True
        if self._is_alone:
            return flat
        own = flat[self._topology.own_slice(len(flat))]
        partial = own if may_overwrite else _empty_like(own)
        sizes = self._topology.local_slice_sizes(len(flat))
        self._run_local(("reduce_scatter", dtype, sizes, "sum" if op == "avg" else op), [flat, partial])
        return partial

    def _all_gather_locally(self, flat: Tensor) -> None:
        """Fill `flat` from the slices that this host's ranks have of it."""
        if not self._is_alone:
            own = flat[self._topology.own_slice(len(flat))]
            sizes = self._topology.local_slice_sizes(len(flat))
            self._run_local(("all_gather", flat.dtype, sizes), [own, flat])

    def _sources_by_host(self, own: Tensor) -> list[Tensor]:
        """This host's partial result, among room for those of the other hosts."""
        return [own if host == self._host else _empty_like(own) for host in range(len(self._topology.hosts))]

    def _reduce_partials(self, target: Tensor, partials: list[Tensor], op: str) -> None:
        """Reduce the hosts' partial results into `target`."""
        dtype = partials[0].dtype
        # The kernel's average divides by the number of its sources, which are hosts here, and not ranks.
        divides_later = op == "avg" and self._topology.max_local_size > 1
        total = target if dtype is target.dtype else _empty_like(partials[0])
        fold(total, partials, dtype, "sum" if divides_later else op)
        if divides_later:
            total.div_(self._size, rounding_mode=None if dtype.is_floating_point else "trunc")
        _copy(target, total)


def _advance(pipelines: list[Iterator[bool]]) -> list[Iterator[bool]]:
    """Take each a stage further, and return those that have not ended."""
    return [stages for stages in pipelines if next(stages, False)]


def _even_slices(start: int, stop: int, parts: int) -> list[slice]:
    return [slice(start + low, start + high) for low, high in pairwise(even_bounds(stop - start, parts))]


def _empty_like(flat: Tensor) -> Tensor:
    return new_tensor(flat.shape, flat.dtype)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)


def _concatenated(parts: Sequence[Tensor], copies: bool = True) -> Tensor:
    """The parts as one tensor: a view if they lie end to end in one storage, and otherwise a new tensor.

    That is left uninitialised unless `copies`.
    """
    first = parts[0]
    count = sum(map(len, parts))
    starts = accumulate((part.nbytes for part in parts), initial=first.data_ptr())
    is_in_storage = (first.storage_offset() + count) * first.itemsize <= first.untyped_storage().nbytes()
    if is_in_storage and all(part.data_ptr() == start for part, start in zip(parts, starts, strict=False)):
        return first.as_strided([count], [1])
    joined = new_tensor([count], first.dtype)
    return torch.cat(list(parts), out=joined) if copies else joined
