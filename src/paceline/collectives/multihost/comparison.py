"""`CallComparison`: the all-gather of small records with which every call across hosts begins.

A rank's record has its call's signature and checksum. If the call's data is small, that goes in the record
too, and the call needs nothing more. Records are gathered within each host, exchanged between the hosts'
leaders, and broadcast within each host again.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.collectives.call import NO_OP, TEXT_BYTES, CallFields, CollectiveCall, pack_text, unpack_texts
from paceline.collectives.multihost.topology import Topology
from paceline.jit.buffers import address
from paceline.kernels.reduce import fold_at
from paceline.shm.segment import aligned

_HEADER = struct.Struct("qq")  # A call's signature and checksum.
_MAX_RECORD_BYTES = 512
_MAX_TOTAL_BYTES = 64 << 10  # Of all ranks' records.
_INLINE_CALLS = ("all_reduce", "all_gather", "broadcast")
_LEADER = 0  # As a local rank.


class _RecordBuffer(NamedTuple):
    """A matrix of bytes with a row for each rank: as an array, as a tensor, and one rank's row of that."""

    array: np.ndarray
    tensor: Tensor
    own_row: Tensor


class CallComparison:
    """Compares the calls of ranks on several hosts, and runs those whose data fits in the comparison.

    Args:
        topology: The group's hosts.
        run_local: Runs a call among this host's ranks. It is used only if they are several.
        exchange: On a leader: sends bytes to the other hosts' leaders, and returns theirs, in order.
    """

    def __init__(
        self,
        topology: Topology,
        run_local: Callable[[CallFields, Sequence[Tensor]], None],
        exchange: Callable[[bytes], Sequence[memoryview]],
    ) -> None:
        self._topology = topology
        self._run_local = run_local
        self._exchange = exchange
        # Records lie host by host. This is the row of each rank's.
        self._rows = np.argsort([rank for ranks in topology.hosts for rank in ranks]).tolist()
        self._buffer = functools.cache(_new_record_buffer)

    def is_inline(self, call: CollectiveCall) -> bool:
        """Whether a call's data fits in the records."""
        if call.name not in _INLINE_CALLS:
            return False
        width = _inline_width(call)
        return width <= _MAX_RECORD_BYTES and width * self._topology.size <= _MAX_TOTAL_BYTES

    def compare(self, call: CollectiveCall, inline_buffers: list[Tensor] | None) -> list[str] | None:
        """Wait for all ranks. If their calls differ, return each rank's as text.

        Args:
            call: This rank's call.
            inline_buffers: Its flat buffers, if it `is_inline`. If the calls agree, it is then complete.
        """
        record = _HEADER.pack(call.signature(), call.checksum(self._topology.rank))
        if inline_buffers:
            record = (record + _to_bytes(inline_buffers[0])).ljust(_inline_width(call))
        records = self._all_gather(record, _MAX_RECORD_BYTES)
        signatures, checksums = np.ascontiguousarray(records[:, : _HEADER.size]).view(np.int64).T
        if np.bitwise_xor.reduce(checksums) or (signatures != signatures[0]).any():
            texts = self._all_gather(_to_bytes(pack_text(str(call))), TEXT_BYTES)
            return unpack_texts(torch.from_numpy(texts[self._rows]))
        if inline_buffers:
            _finish_inline(call, inline_buffers, [records[row, _HEADER.size :].data for row in self._rows])
        return None

    def _all_gather(self, record: bytes, capacity: int) -> np.ndarray:
        """All ranks' records, host by host. All fit in `capacity`, but they may differ in length."""
        topology = self._topology
        local_size = len(topology.local_ranks)
        width = len(record)
        local_records = record
        if local_size > 1:
            local = self._buffer(local_size, capacity, topology.local_rank)
            local.array[topology.local_rank].data[:width] = record
            self._run_local(("all_gather", torch.uint8, capacity), [local.own_row, local.tensor])
            # If the signatures differ, so may the lengths. The host's ranks then agree on the headers alone.
            if capacity == _MAX_RECORD_BYTES and len(set(local.array.view(np.int64)[:, 0].tolist())) > 1:
                width = _HEADER.size
            local_records = local.array[:, :width].tobytes()

        everyone = self._buffer(topology.size, width, topology.rank)
        if topology.local_rank == _LEADER:
            by_host: list[bytes | memoryview] = [*self._exchange(local_records)]
            by_host.insert(topology.host, local_records)
            for host, ranks in enumerate(topology.hosts):
                if len(by_host[host]) != len(ranks) * width:  # It made another call. Zeros differ too.
                    by_host[host] = bytes(len(ranks) * width)
            everyone.array.reshape(-1).data[:] = b"".join(by_host)
        if local_size > 1:
            call = ("broadcast", torch.uint8, everyone.array.size, NO_OP, _LEADER)
            self._run_local(call, [everyone.tensor])
        return everyone.array


def _inline_width(call: CollectiveCall) -> int:
    """The length of a record that holds any rank's data."""
    count = call.sizes if isinstance(call.sizes, int) else max(call.sizes)
    return _HEADER.size + aligned(count * call.dtype.itemsize, _HEADER.size)


def _finish_inline(call: CollectiveCall, buffers: list[Tensor], data: list[memoryview]) -> None:
    """Put the result of a call into its buffers, given each rank's data."""
    if call.name == "all_reduce":
        (flat,) = buffers
        fold_at(flat.data_ptr(), list(map(address, data)), flat.nbytes, call.dtype, call.op)
        return
    targets: Sequence[Tensor]
    if call.name == "broadcast":
        targets = buffers
        data = [data[call.root]]
    elif call.is_list:
        targets = buffers[1:]
    else:
        targets = buffers[1].split(list(call.part_sizes(len(data))))
    for target, source in zip(targets, data, strict=True):
        ctypes.memmove(target.data_ptr(), address(source), target.nbytes)


def _new_record_buffer(ranks: int, width: int, rank: int) -> _RecordBuffer:
    array = np.zeros((ranks, width), np.uint8)
    tensor = torch.from_numpy(array)
    return _RecordBuffer(array, tensor, own_row=tensor[rank])


def _to_bytes(flat: Tensor) -> bytes:
    return ctypes.string_at(flat.data_ptr(), flat.nbytes)  # After `numpy()`, FSDP could not resize it.
