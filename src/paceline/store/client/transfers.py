"""Turns the tensors of a push or a pull into requests, block by block, without copying them if it can."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from paceline import gpu
from paceline.kernels import compress
from paceline.kernels.dtypes import working_dtype
from paceline.kernels.embedding.row_moves import merge_repeats
from paceline.kernels.reduce import fold
from paceline.store import protocol
from paceline.store.client.keys import KeyEntry
from paceline.store.client.operations import PendingRequest
from paceline.store.protocol import Key
from paceline.values.arguments import as_integers
from paceline.values.memory import NOTHING, bytes_of, is_plain, new_tensor, plain
from paceline.values.sparse_rows import SparseRows


class PushCompressor:
    """Compresses a worker's dense pushes, with the settings of `set_gradient_compression`.

    Attributes:
        residuals: By (key, index of the device in the push), what 2-bit compression has yet to send.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._compression = compress.Compression.parse(settings)
        self._type = settings["type"]
        self.residuals: dict[tuple[Key, int], Tensor] = {}

    def encode(self, entry: KeyEntry, values: list[Tensor]) -> tuple[protocol.Encoding, list[memoryview]]:
        """The encoding of a push of these per-device values, and the data of each of its blocks."""
        flats = [value.detach().reshape(-1) for value in values]
        itemsize = entry.dtype.itemsize
        blocks = []
        for block in entry.blocks:
            span = slice(block.span.start // itemsize, block.span.stop // itemsize)
            codes = [plain(self._encode(entry.key, index, flat, span)) for index, flat in enumerate(flats)]
            blocks.append(bytes_of(codes[0] if len(codes) == 1 else torch.cat(codes)))
        return protocol.Encoding(self._type, self._compression.threshold, len(values)), blocks

    def sum_on(self, device: torch.device, entry: KeyEntry, values: Sequence[Tensor]) -> Tensor:
        """The sum that a server would decode from these values, on `device`. Only their codes are moved."""
        codes = [
            self._encode(entry.key, index, value.detach().reshape(-1), slice(None)).to(device)
            for index, value in enumerate(values)
        ]
        total = torch.empty(entry.shape, dtype=entry.dtype, device=device)
        self._compression.decode_sum(total, codes)
        return total

    def _encode(self, key: Key, device_index: int, gradient: Tensor, span: slice) -> Tensor:
        """The codes of one span of a flat gradient."""
        half_dtype, threshold = self._compression
        if half_dtype:
            return gradient[span].to(half_dtype)
        residual = self.residuals.get((key, device_index))
        if residual is None or residual.device != gradient.device:  # A checkpoint's are on the host.
            with torch.inference_mode(False):
                if residual is None:
                    residual = gradient.new_zeros(gradient.shape)
                residual = residual.to(gradient.device)
            self.residuals[key, device_index] = residual
        return compress.encode(gradient[span].resolve_neg().contiguous(), residual[span], threshold)


class RequestBuilder:
    """Collects the requests of one call.

    Args:
        sums_on_gpu: Whether per-device values on GPUs are summed there, and not on the host.

    Attributes:
        requests: Those added so far. They view the caller's tensors.
    """

    def __init__(self, sums_on_gpu: bool = False) -> None:
        self.requests: list[PendingRequest] = []
        self._sums_on_gpu = sums_on_gpu
        self._copies: list[tuple[Tensor, Tensor]] = []

    def pull_target(self, entry: KeyEntry, outs: Sequence[Tensor], is_in_use: bool = False) -> memoryview:
        """The memory to pull a key into: that of the first out if possible. `copy_outputs` fills the rest.

        Args:
            entry: The key.
            outs: The tensors that are to get its value.
            is_in_use: Whether another key of the call is pushed from the first out.
        """
        target = outs[0]
        if is_in_use or not is_plain(target):
            target = new_tensor(entry.shape, entry.dtype)
        elif not target.is_inference():
            increment_version(target)  # Autograd cannot see a write to raw memory.
        if target is not outs[0] or len(outs) > 1:
            self._copies += [(out, target) for out in outs if out is not target]
        return bytes_of(target)

    def copy_outputs(self) -> None:
        """After the replies: copy what was pulled to the outs that could not take it directly."""
        with torch.no_grad():
            for out, pulled in self._copies:
                out.copy_(pulled)

    def pull(self, entry: KeyEntry, into: memoryview) -> None:
        """Add the pull of a whole key."""
        key = entry.key
        self.requests += [
            PendingRequest(server, protocol.Pull(key, number), NOTHING, into[span])
            for server, number, span in entry.blocks
        ]

    def push(
        self, entry: KeyEntry, values: list[Any], into: memoryview | None, compressor: PushCompressor | None
    ) -> None:
        """Add the push of the sum of per-device values, and if there is memory to pull `into`, a pull."""
        if SparseRows in map(type, values):
            if entry.has_rows and all(type(value) is SparseRows for value in values):
                self._push_rows(entry, values)
                if into:
                    self.pull(entry, into)
                return
            values = [value.to_dense() if type(value) is SparseRows else value for value in values]

        encoding = None
        if compressor and entry.dtype.is_floating_point:
            encoding, encoded_blocks = compressor.encode(entry, values)
            encoded = iter(encoded_blocks)
        else:
            whole = bytes_of(plain(values[0]) if len(values) == 1 else self._sum_devices(entry, values))
        for server, number, span in entry.blocks:
            data = next(encoded) if encoding else whole[span]
            push = protocol.Push(entry.key, number, bool(into), encoding)
            self.requests.append(PendingRequest(server, push, data, into and into[span]))

    def pull_rows(self, entry: KeyEntry, row_ids: Any) -> SparseRows:
        """Add the pull of some rows. Returns them, with sorted, distinct ids, for the replies to fill."""
        entry.require_rows()
        if isinstance(row_ids, Tensor | np.ndarray):
            row_ids = row_ids.reshape(-1)
        ids = plain(as_integers(row_ids, "row_ids")).numpy()
        ids = ids.copy() if _is_ascending(ids) else _unique(ids)
        values = new_tensor((len(ids), *entry.row_shape), entry.dtype)
        rows = SparseRows(torch.from_numpy(ids), values, entry.height)
        memory = bytes_of(values)
        pull = protocol.PullRows(entry.key)
        for server in entry.servers:
            held = entry.rows_on(server)
            first, last = ids.searchsorted((held.start, held.stop)).tolist()
            for start, stop in _chunks(first, last, entry.block_rows):
                into = memory[start * entry.row_bytes : stop * entry.row_bytes]
                self.requests.append(PendingRequest(server, pull, NOTHING, into, _id_bytes(ids[start:stop])))
        return rows

    def _push_rows(self, entry: KeyEntry, values: list[SparseRows]) -> None:
        """Add a sparse push. A server gets it even with none of the rows: it counts as a round and a step."""
        ids = _concatenated([value.ids for value in values]).numpy()
        ids, rows = merge_repeats(ids, _concatenated([value.values for value in values]))
        servers = entry.servers
        firsts = [0]  # The position of each server's first id.
        if len(servers) > 1:
            if not _is_ascending(ids):
                order = ids.argsort()
                ids = ids[order]
                rows = rows[torch.from_numpy(order)]
            firsts = ids.searchsorted([entry.rows_on(server).start for server in servers]).tolist()
        lasts = [*firsts[1:], len(ids)]
        memory = bytes_of(rows)
        for server, first, last in zip(servers, firsts, lasts, strict=False):
            chunks = _chunks(first, last, entry.block_rows) or [(last, last)]
            for start, stop in chunks:
                push = protocol.PushRows(entry.key, stop == last)
                data = memory[start * entry.row_bytes : stop * entry.row_bytes]
                self.requests.append(PendingRequest(server, push, data, None, _id_bytes(ids[start:stop])))

    def _sum_devices(self, entry: KeyEntry, values: list[Tensor]) -> Tensor:
        if self._sums_on_gpu and entry.dtype.is_floating_point and gpu.holds(values[0]):
            return plain(_sum_on_first_gpu(values))
        total = new_tensor(entry.shape, entry.dtype)
        fold(total, list(map(plain, values)), entry.dtype, entry.sum_op)
        return total


def _sum_on_first_gpu(values: Sequence[Tensor]) -> Tensor:
    """The sum, in the order and precision of the host's. PyTorch syncs the streams of a copy between GPUs."""
    first, *others = values
    total = first.detach().to(working_dtype(first.dtype), copy=True)
    for value in others:
        total += value.detach().to(first.device)
    return total.to(first.dtype)


def _concatenated(tensors: list[Tensor]) -> Tensor:
    tensors = [plain(tensor.detach()) for tensor in tensors]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _is_ascending(ids: np.ndarray) -> bool:
    return bool((ids[1:] > ids[:-1]).all())


def _unique(ids: np.ndarray) -> np.ndarray:
    """As `np.unique`, in a fifth of its time."""
    ordered = np.sort(ids)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def _chunks(start: int, stop: int, size: int) -> list[tuple[int, int]]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


def _id_bytes(ids: np.ndarray) -> memoryview:
    return ids.view(np.uint8).data
