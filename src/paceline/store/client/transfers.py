"""Turns the tensors of a push or a pull into requests, block by block, without copying them if it can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from paceline import gpu
from paceline.kernels import compress
from paceline.kernels.embedding.row_moves import merge_repeats
from paceline.kernels.optim.row_updates import working_dtype
from paceline.kernels.reduce import fold
from paceline.store import protocol
from paceline.store.client.keys import Entry
from paceline.store.client.operations import PendingRequest
from paceline.store.protocol import Key
from paceline.values.arguments import as_integers
from paceline.values.memory import NOTHING, bytes_of, is_plain, new_tensor, plain
from paceline.values.sparse_rows import SparseRows

Value = Tensor | SparseRows


def per_device(given: Any) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return (given,)
    if not given:
        raise ValueError("A list of per-device tensors cannot be empty.")
    return given


def fitting(entry: Entry, value: Any, may_be_sparse: bool) -> Any:
    """`value`, with a sparse tensor as `SparseRows`, if it has the key's shape and dtype."""
    if not (isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested):
        if not (may_be_sparse and isinstance(value, Value)):
            found = "a sparse or nested one" if isinstance(value, Value) else type(value).__name__
            raise TypeError(
                f"Key {entry.key!r} needs a {'' if may_be_sparse else 'dense '}tensor, not {found}."
            )
        value = value if isinstance(value, SparseRows) else SparseRows.from_sparse(value)
    if value.shape != entry.shape:
        raise ValueError(f"Key {entry.key!r} has shape {list(entry.shape)}, not {list(value.shape)}.")
    if value.dtype is not entry.dtype:
        raise TypeError(f"Key {entry.key!r} holds {entry.dtype}, not {value.dtype}.")
    return value


class Compressor:
    """`residuals` has what each key's devices have yet to send."""

    def __init__(self, settings: Any) -> None:
        self._dtype, self._threshold = compress.Compression.parse(settings)
        self._type = settings["type"]
        self.residuals: dict[tuple[Key, int], Tensor] = {}

    def encode(self, entry: Entry, values: list[Tensor]) -> tuple[protocol.Coding, list[memoryview]]:
        """The data of each block."""
        flat, itemsize, blocks = [value.detach().reshape(-1) for value in values], entry.dtype.itemsize, []
        for _, _, place in entry.blocks:
            span = slice(place.start // itemsize, place.stop // itemsize)
            codes = [plain(self._encode(entry.key, device, each, span)) for device, each in enumerate(flat)]
            blocks.append(bytes_of(codes[0] if len(codes) == 1 else torch.cat(codes)))
        return protocol.Coding(self._type, self._threshold, len(values)), blocks

    def sum_on(self, root: torch.device, entry: Entry, values: Sequence[Tensor]) -> Tensor:
        """What a server would make of these values. Only their codes leave their devices."""
        flat, whole = [value.detach().reshape(-1) for value in values], slice(None)
        codes = [self._encode(entry.key, place, each, whole).to(root) for place, each in enumerate(flat)]
        if self._dtype:
            return _sum_on(root, codes, working_dtype(entry.dtype)).to(entry.dtype).view(entry.shape)
        total = torch.empty(entry.shape, dtype=entry.dtype, device=root)
        compress.decode_sum(total, torch.stack(codes), self._threshold)
        return total

    def _encode(self, key: Key, device: int, gradient: Tensor, span: slice) -> Tensor:
        if self._dtype:
            return gradient[span].to(self._dtype)
        residual = self.residuals.get((key, device))
        if residual is None or residual.device != gradient.device:  # A checkpoint's are on the host.
            with torch.inference_mode(False):
                residual = gradient.new_zeros(gradient.shape) if residual is None else residual
                residual = self.residuals[key, device] = residual.to(gradient.device)
        given = gradient[span].resolve_neg().contiguous()
        return compress.encode(given, residual[span], self._threshold)


class Transfer:
    """The requests of one call. `finish` brings what was pulled to tensors that could not take it."""

    def __init__(self, sums_on_gpu: bool = False) -> None:
        self._sums_on_gpu = sums_on_gpu
        self.asks: list[PendingRequest] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def finish(self) -> None:
        with torch.no_grad():
            for target, source in self._copies:
                target.copy_(source)

    def target(self, entry: Entry, outs: Sequence[Tensor], is_shared: bool = False) -> memoryview:
        """The memory that a key is pulled into. `is_shared` if another key's push needs the first out."""
        first = outs[0]
        if is_shared or not is_plain(first):
            first = new_tensor(entry.shape, entry.dtype)
        elif not first.is_inference():
            increment_version(first)
        if first is not outs[0] or len(outs) > 1:
            self._copies += [(out, first) for out in outs if out is not first]
        return bytes_of(first)

    def pull(self, entry: Entry, into: memoryview) -> None:
        key = entry.key
        self.asks += [
            PendingRequest(server, protocol.Pull(key, block), NOTHING, into[at])
            for server, block, at in entry.blocks
        ]

    def push(
        self, entry: Entry, values: list[Any], into: memoryview | None, compressor: Compressor | None
    ) -> None:
        """Push the sum of the values, and if there is memory to pull `into`, pull as well."""
        if SparseRows in map(type, values):
            if entry.has_rows and all(type(value) is SparseRows for value in values):
                self._push_rows(entry, values)
                return self.pull(entry, into) if into else None
            values = [value.to_dense() if type(value) is SparseRows else value for value in values]
        coding: protocol.Coding | None = None
        if compressor and entry.dtype.is_floating_point:
            coding, blocks = compressor.encode(entry, values)
        else:
            data = bytes_of(plain(values[0]) if len(values) == 1 else self._sum(entry, values))
            blocks = [data[at] for _, _, at in entry.blocks]
        for (server, block, at), data in zip(entry.blocks, blocks, strict=True):
            self.asks.append(
                PendingRequest(
                    server, protocol.Push(entry.key, block, bool(into), coding), data, into and into[at]
                )
            )
        return None

    def pull_rows(self, entry: Entry, row_ids: Any) -> SparseRows:
        entry.require_rows()
        ids = row_ids.reshape(-1) if isinstance(row_ids, Tensor | np.ndarray) else row_ids
        ids = plain(as_integers(ids, "row_ids")).numpy()
        ids = ids.copy() if (ids[1:] > ids[:-1]).all() else _distinct(ids)
        values = new_tensor((len(ids), *entry.row_shape), entry.dtype)
        rows, memory = SparseRows(torch.from_numpy(ids), values, entry.height), bytes_of(values)
        for server in entry.holders:
            held = entry.rows_on(server)
            first, last = ids.searchsorted((held.start, held.stop)).tolist()
            for start, stop in _chunks(first, last, entry.block_rows):
                into = memory[start * entry.row_bytes : stop * entry.row_bytes]
                self.asks.append(
                    PendingRequest(server, protocol.PullRows(entry.key), NOTHING, into, _raw(ids[start:stop]))
                )
        return rows

    def _push_rows(self, entry: Entry, values: list[SparseRows]) -> None:
        """Every server that holds rows gets the push, since it counts as a round and as a step."""
        ids, rows = (_joined([getattr(value, part) for value in values]) for part in ("ids", "values"))
        distinct, rows = merge_repeats(ids.numpy(), rows)
        holders, bounds = entry.holders, [0, len(distinct)]
        if len(holders) > 1:
            if not (distinct[1:] > distinct[:-1]).all():
                order = distinct.argsort()
                distinct, rows = distinct[order], rows[torch.from_numpy(order)]
            bounds[:1] = distinct.searchsorted([entry.rows_on(server).start for server in holders]).tolist()
        data = bytes_of(rows)
        for server, first, last in zip(holders, bounds, bounds[1:], strict=False):
            for start, stop in _chunks(first, last, entry.block_rows) or [(last, last)]:
                part = data[start * entry.row_bytes : stop * entry.row_bytes]
                push = protocol.PushRows(entry.key, stop == last)
                self.asks.append(PendingRequest(server, push, part, None, _raw(distinct[start:stop])))

    def _sum(self, entry: Entry, values: list[Tensor]) -> Tensor:
        if self._sums_on_gpu and entry.dtype.is_floating_point and gpu.holds(values[0]):
            return plain(_sum_on(values[0].device, values, working_dtype(entry.dtype)).to(entry.dtype))
        total = new_tensor(entry.shape, entry.dtype)
        fold(total, list(map(plain, values)), entry.dtype, entry.addition)
        return total


def _sum_on(device: torch.device, values: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """In the order and the precision of the host's sum. PyTorch joins the streams of a copy between GPUs."""
    total = values[0].detach().to(device, dtype, copy=True)
    for value in values[1:]:
        total += value.detach().to(device)
    return total


def _joined(tensors: list[Tensor]) -> Tensor:
    tensors = [plain(tensor.detach()) for tensor in tensors]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _distinct(ids: np.ndarray) -> np.ndarray:
    """As `np.unique`, in a fifth of its time."""
    ordered = np.sort(ids)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def _chunks(start: int, stop: int, size: int) -> list[tuple[int, int]]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


def _raw(ids: np.ndarray) -> memoryview:
    return ids.view(np.uint8).data
