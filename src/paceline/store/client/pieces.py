"""Reads and writes what servers hold, in pieces that fit any number of servers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from paceline.kernels.optim.row_updates import working_dtype
from paceline.store import protocol
from paceline.store.client.client import Client
from paceline.store.client.keys import Entry, Keys, write_asks
from paceline.store.client.operations import PendingRequest, StoreCall
from paceline.store.layout import BLOCK_BYTES, Layout
from paceline.values.memory import bytes_of, plain, tensor_of

_AHEAD_BYTES = 8 << 20  # Of values, read in one call.


class State(NamedTuple):
    """A key's optimizer state: the optimizer's name, its count of steps, and its tensors."""

    optimizer: str | None
    step: int
    planes: list[Tensor]


class _Piece(msgspec.Struct):
    key: int | str
    start: protocol.Count
    values: Tensor
    optimizer: str | None
    step: protocol.Count
    planes: Annotated[list[Tensor], msgspec.Meta(max_length=protocol.MAX_PLANES)]


def read_pieces(
    client: Client, entries: Iterable[Entry], rank: int = 0, size: int = 1, waits: bool = False
) -> Iterator[dict[str, Any]]:
    """Every `size`-th block's rows. With `waits`, after the rounds that this worker has pushed to."""
    blocks = [(entry, *block) for entry in entries for block in entry.blocks][rank::size]
    while blocks:
        count = nbytes = 0
        while count < len(blocks) and nbytes < _AHEAD_BYTES:
            nbytes += blocks[count][3].stop - blocks[count][3].start
            count += 1
        batch, blocks = blocks[:count], blocks[count:]
        asks = [
            PendingRequest(server, protocol.Read(entry.key, number, waits))
            for entry, server, number, _ in batch
        ]
        client.run(StoreCall(client, "read", asks, pulls=[entry.variable for entry, *_ in batch]))
        for (entry, _, _, place), answer in zip(batch, asks, strict=True):
            yield from _pieces(entry, place, answer)


def _pieces(entry: Entry, place: slice, answer: PendingRequest) -> Iterator[dict[str, Any]]:
    assert answer.into is not None
    (optimizer, planes, step), nbytes = answer.result, place.stop - place.start
    values = tensor_of(answer.into[:nbytes], entry.dtype).view(-1, entry.width)
    state = tensor_of(answer.into[nbytes:], working_dtype(entry.dtype)).view(planes, *values.shape)
    rows, first = BLOCK_BYTES // entry.row_bytes, place.start // entry.row_bytes
    for start in range(0, len(values), rows):
        yield {
            "key": entry.key,
            "start": first + start,
            "values": values[start : start + rows],
            "optimizer": optimizer,
            "step": step,
            "planes": [plane[start : start + rows] for plane in state],
        }


def check_pieces(layouts: Mapping[protocol.Key, Layout], pieces: Iterable[Any]) -> None:
    """Raise unless they have each row of each key once."""
    runs: dict[protocol.Key, list[tuple[int, int]]] = {key: [] for key in layouts}
    for piece in (msgspec.convert(each, _Piece) for each in pieces):
        layout, rows = layouts[piece.key], len(piece.values)
        dtypes = layout.dtype, *[working_dtype(layout.dtype)] * len(piece.planes)
        for tensor, dtype in zip([piece.values, *piece.planes], dtypes, strict=True):
            if (tensor.shape, tensor.dtype) != ((rows, layout.width), dtype):
                raise ValueError(f"A piece does not fit key {piece.key!r}, which is {layout.form}.")
        runs[piece.key].append((piece.start, piece.start + rows))
    for key, own in runs.items():
        if sorted([0, *(stop for _, stop in own)]) != sorted([layouts[key].height, *(at for at, _ in own)]):
            raise ValueError(f"The pieces of key {key!r} do not have each of its rows once.")


def write_pieces(client: Client, keys: Keys, pieces: Iterable[dict[str, Any]]) -> None:
    """A piece whose values are a count of rows sets only their state."""
    for piece in pieces:
        entry, values = keys.find(piece["key"]), piece["values"]
        has_values = isinstance(values, Tensor)
        parts = [bytes_of(plain(part)) for part in [values] * has_values + piece["planes"]]
        rows = len(values) if has_values else values
        asks = write_asks(entry, piece["start"], rows, parts, has_values, piece["optimizer"], piece["step"])
        client.run(StoreCall(client, "write", asks, writes=[entry.variable]))


def read_state(client: Client, entry: Entry) -> State:
    pieces = list(read_pieces(client, [entry], waits=True))
    if not pieces:
        return State(None, 0, [])
    planes = [
        torch.cat(parts).view(entry.shape) for parts in zip(*(p["planes"] for p in pieces), strict=False)
    ]
    return State(pieces[0]["optimizer"], pieces[0]["step"], planes)


def as_piece(entry: Entry, state: State, value: Tensor | None) -> dict[str, Any]:
    try:
        write = protocol.Write(entry.key, 0, 0, False, state.optimizer, len(state.planes), state.step)
        msgspec.msgpack.decode(msgspec.msgpack.encode(write), type=protocol.Write)
    except (msgspec.ValidationError, OverflowError):
        found = f"{state.optimizer!r} at step {state.step} with {len(state.planes)} planes"
        raise ValueError(f"{found} is not an optimizer's state.") from None
    planes: Sequence[Tensor] = [plane.to(working_dtype(entry.dtype)) for plane in state.planes]
    if any(plane.shape != entry.shape for plane in planes):
        raise ValueError(f"The state of key {entry.key!r} must have its shape, {list(entry.shape)}.")
    values = entry.height if value is None else value.detach().reshape(entry.height, entry.width)
    return {"key": entry.key, "start": 0, "values": values, **state._asdict(), "planes": planes}
