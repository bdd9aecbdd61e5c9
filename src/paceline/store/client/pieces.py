"""Reads and writes the values and the optimizer state that servers hold, in pieces.

A piece is a dict with the fields of `_PieceSchema`: consecutive rows of one key. It does not depend on the
number of servers, and is what checkpoints store. So its keys are part of their format.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from paceline.kernels.dtypes import working_dtype
from paceline.store import protocol
from paceline.store.client.client import StoreClient
from paceline.store.client.keys import KeyCatalog, KeyEntry, TensorBlock
from paceline.store.client.operations import PendingRequest, StoreCall
from paceline.store.layout import BLOCK_BYTES, ShardLayout
from paceline.store.states import State
from paceline.values.memory import tensor_of

_READ_AHEAD_BYTES = 8 << 20  # Of values, read in one call.

Piece = dict[str, Any]


class _PieceSchema(msgspec.Struct):
    """What a piece of a checkpoint must have. The tensors are (rows, width)."""

    key: int | str
    start: protocol.Count  # Its first row.
    values: Tensor  # In a piece that has only state, the number of rows instead.
    optimizer: str | None
    step: protocol.Count
    buffers: Annotated[list[Tensor], msgspec.Meta(max_length=protocol.MAX_STATE_BUFFERS)] = msgspec.field(
        name="planes"
    )


def read_pieces(
    client: StoreClient, entries: Iterable[KeyEntry], rank: int = 0, size: int = 1, waits: bool = False
) -> Iterator[Piece]:
    """Read keys a few MiB at a time.

    Args:
        client: The store's client.
        entries: The keys.
        rank: With `size`, which part to read: every `size`-th block, from the `rank`-th.
        size: How many readers share the work.
        waits: Whether to wait for the rounds that this worker has pushed to.
    """
    blocks = [(entry, block) for entry in entries for block in entry.blocks]
    for batch in _batches(blocks[rank::size]):
        requests = [
            PendingRequest(block.server, protocol.Read(entry.key, block.number, waits))
            for entry, block in batch
        ]
        client.run(StoreCall(client, "read", requests, pulls=[entry.variable for entry, _ in batch]))
        for (entry, block), answered in zip(batch, requests, strict=True):
            yield from _pieces_of(entry, block, answered)


def write_pieces(client: StoreClient, keys: KeyCatalog, pieces: Iterable[Piece]) -> None:
    """Write pieces, one call each. A piece whose values are a number of rows sets only their state."""
    for piece in pieces:
        entry = keys.find(piece["key"])
        if isinstance(piece["values"], Tensor):
            values = piece["values"]
            num_rows = len(values)
        else:
            values = None
            num_rows = piece["values"]
        requests = entry.write_requests(
            piece["start"], num_rows, values, piece["optimizer"], piece["step"], piece["planes"]
        )
        client.run(StoreCall(client, "write", requests, writes=[entry.variable]))


def check_pieces(layouts: Mapping[protocol.Key, ShardLayout], pieces: Iterable[Any]) -> None:
    """Raise unless the pieces are well formed, and have each row of each of these keys once."""
    starts: dict[protocol.Key, list[int]] = {key: [] for key in layouts}
    stops: dict[protocol.Key, list[int]] = {key: [] for key in layouts}
    for unchecked in pieces:
        piece = msgspec.convert(unchecked, _PieceSchema)
        layout = layouts[piece.key]
        num_rows = len(piece.values)
        expected = [(piece.values, layout.dtype)]
        expected += [(buffer, working_dtype(layout.dtype)) for buffer in piece.buffers]
        for tensor, dtype in expected:
            if (tensor.shape, tensor.dtype) != ((num_rows, layout.width), dtype):
                raise ValueError(f"A piece does not fit key {piece.key!r}, which is {layout.spec}.")
        starts[piece.key].append(piece.start)
        stops[piece.key].append(piece.start + num_rows)
    for key, layout in layouts.items():
        # Pieces tile the rows if each starts at 0 or where another stops, and one stops at the end.
        if sorted([0, *stops[key]]) != sorted([*starts[key], layout.height]):
            raise ValueError(f"The pieces of key {key!r} do not have each of its rows once.")


def read_state(client: StoreClient, entry: KeyEntry) -> State:
    """A key's optimizer state, after the rounds that this worker has pushed to."""
    pieces = list(read_pieces(client, [entry], waits=True))
    if not pieces:
        return State(None, 0, [])
    parts_by_buffer = zip(*(piece["planes"] for piece in pieces), strict=False)
    buffers = [torch.cat(parts).view(entry.shape) for parts in parts_by_buffer]
    return State(pieces[0]["optimizer"], pieces[0]["step"], buffers)


def whole_piece(entry: KeyEntry, state: State, value: Tensor | None) -> Piece:
    """The piece that sets all of a key's state, and its value if given. Raises if the state does not fit."""
    try:  # The protocol's own types are the check, since a server would drop a client that broke them.
        write = protocol.Write(entry.key, 0, 0, False, state.optimizer, len(state.planes), state.step)
        msgspec.msgpack.decode(msgspec.msgpack.encode(write), type=protocol.Write)
    except (msgspec.ValidationError, OverflowError):
        found = f"{state.optimizer!r} at step {state.step} with {len(state.planes)} planes"
        raise ValueError(f"{found} is not an optimizer's state.") from None
    buffers = [buffer.to(working_dtype(entry.dtype)) for buffer in state.planes]
    if any(buffer.shape != entry.shape for buffer in buffers):
        raise ValueError(f"The state of key {entry.key!r} must have its shape, {list(entry.shape)}.")
    values = entry.height if value is None else value.detach().reshape(entry.height, entry.width)
    return _piece(entry, 0, values, State(state.optimizer, state.step, buffers))


def _piece(entry: KeyEntry, start: int, values: Tensor | int, state: State) -> Piece:
    return {
        "key": entry.key,
        "start": start,
        "values": values,
        "optimizer": state.optimizer,
        "step": state.step,
        "planes": state.planes,
    }


def _batches(blocks: list[tuple[KeyEntry, TensorBlock]]) -> Iterator[list[tuple[KeyEntry, TensorBlock]]]:
    batch = []
    nbytes = 0
    for entry, block in blocks:
        batch.append((entry, block))
        nbytes += block.span.stop - block.span.start
        if nbytes >= _READ_AHEAD_BYTES:
            yield batch
            batch = []
            nbytes = 0
    if batch:
        yield batch


def _pieces_of(entry: KeyEntry, block: TensorBlock, answered: PendingRequest) -> Iterator[Piece]:
    """The pieces in the reply to a `Read`. An in-process store's one large block gives several."""
    assert answered.into is not None
    optimizer, num_buffers, step = answered.result
    value_bytes = block.span.stop - block.span.start
    values = tensor_of(answered.into[:value_bytes], entry.dtype).view(-1, entry.width)
    state = tensor_of(answered.into[value_bytes:], working_dtype(entry.dtype))
    buffers = state.view(num_buffers, *values.shape)
    first_row = block.span.start // entry.row_bytes
    piece_rows = BLOCK_BYTES // entry.row_bytes
    for start in range(0, len(values), piece_rows):
        rows = slice(start, start + piece_rows)
        piece_state = State(optimizer, step, [buffer[rows] for buffer in buffers])
        yield _piece(entry, first_row + start, values[rows], piece_state)
