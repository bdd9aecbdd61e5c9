"""Reads and writes all of a table, in pieces that fit any number of servers.

A piece has `ids`, and for each its `counts`, which is 0 for one with a row, and its `ages`. The rows among
them have their `weight`, and their optimizer `state` unless that is fresh.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from paceline.kernels.embedding.hash_index import CELL, SEGMENTS
from paceline.kernels.embedding.ids import owners
from paceline.kernels.embedding.table_rows import state_offset
from paceline.store import protocol
from paceline.store.client.operations import PendingRequest
from paceline.store.layout import BLOCK_BYTES
from paceline.store.protocol import TableHeader
from paceline.tables import lookup
from paceline.tables.routing import Route
from paceline.tables.table import Table
from paceline.values.memory import bytes_of, plain

Piece = dict[str, Tensor]

_PIECE_BYTES, _CENSUS_IDS, _JOINED_IDS = 2 * BLOCK_BYTES, 1 << 20, 1 << 14


def heads(table: Table) -> list[TableHeader]:
    """Each server's, after the rounds that this worker has pushed to."""
    answers = table.query("description of a table", table.client.to_all(protocol.Describe(table.key)))
    return [msgspec.convert(msgspec.to_builtins(answer.result), TableHeader) for answer in answers]


def whole(each: list[TableHeader]) -> TableHeader:
    leader = max(each, key=lambda head: (head.step, head.states))
    rows, candidates = sum(head.rows for head in each), sum(head.candidates for head in each)
    return msgspec.structs.replace(leader, rows=rows, candidates=candidates)


def read(table: Table, each: list[TableHeader], rank: int = 0, size: int = 1) -> Iterator[Piece]:
    """Every `size`-th segment."""
    leader = whole(each)
    for server, ids in _listed(table, each, rank, size):
        head = each[server]
        count = max(1, _PIECE_BYTES // (table.row_bytes + 8 * head.states + CELL.itemsize))
        for start in range(0, len(ids), count):
            wanted = ids[start : start + count]
            (dump,) = table.query(
                "read", [PendingRequest(server, protocol.Dump(table.key), ids=wanted.view(np.uint8).data)]
            )
            piece = _piece(table, np.asarray(dump.into), len(wanted), head.states)
            if (head.optimizer, head.states) != (leader.optimizer, leader.states):  # It has had no push.
                del piece["state"]
            yield piece


def _listed(table: Table, each: list[TableHeader], rank: int, size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Servers and runs of their ids. Small segments come together, and large ones in parts."""
    for server, head in enumerate(each):
        if total := head.rows + head.candidates:
            parts, count = total // (SEGMENTS * _CENSUS_IDS) + 1, _JOINED_IDS * SEGMENTS // total + 1
            segments = range((rank - server * SEGMENTS) % size, SEGMENTS, size)
            requests = [
                protocol.ListIds(table.key, s, part, parts) for s in segments for part in range(parts)
            ]
            for start in range(0, len(requests), count):
                answers = table.query(
                    "read", [PendingRequest(server, one) for one in requests[start : start + count]]
                )
                yield server, np.frombuffer(bytearray().join(one.into or b"" for one in answers), np.int64)


def exported(table: Table) -> tuple[Tensor, Tensor]:
    """The ids that have a row, in ascending order, and those rows."""
    each = heads(table)
    if table.is_choosy or whole(each).candidates:
        total = joined(table, each, with_state=False)
        return total["ids"][total["counts"] == 0], total["weight"]
    ids = np.sort(np.concatenate([np.zeros(0, np.int64), *(ids for _, ids in _listed(table, each, 0, 1))]))
    rows = torch.empty(len(ids), table.width, dtype=table.dtype, device="cpu")
    count = max(1, _PIECE_BYTES // table.row_bytes)
    for start in range(0, len(ids), count):
        (reading,) = lookup.read([(table, ids[start : start + count], False)])
        torch.index_select(reading.rows, 0, torch.from_numpy(reading.route.places), out=rows[start:][:count])
    return torch.from_numpy(ids), rows


def have_rows(table: Table, route: Route) -> np.ndarray:
    asks = [
        PendingRequest(s, protocol.Dump(table.key), ids=route.raw(start, stop))
        for s, start, stop in route.chunks(table.chunk)
    ]
    cells = [np.frombuffer(each.into or b"", CELL, len(each.ids) // 8) for each in table.query("read", asks)]
    return np.concatenate([np.zeros(0, CELL), *cells])["slot"] > 0


def _piece(table: Table, data: np.ndarray, count: int, states: int) -> Piece:
    cells, row_bytes = data[: count * CELL.itemsize].view(CELL), table.row_bytes
    cells, offset = cells.compress(cells["slot"] != 0), state_offset(table.width, table.dtype)
    rows = data[count * CELL.itemsize :].reshape(-1, offset + states * table.working.itemsize)
    return {
        "ids": torch.from_numpy(cells["id"].copy()),
        "counts": torch.from_numpy(np.maximum(-cells["slot"], 0)),
        "ages": torch.from_numpy(cells["stamp"].astype(np.int64)),
        "weight": _typed(rows[:, :row_bytes], table.dtype),
        "state": _typed(rows[:, offset:], table.working),
    }


def write(table: Table, piece: Piece) -> None:
    ids, counts = plain(piece["ids"]).numpy(), plain(piece["counts"]).numpy()
    cells, has_state = np.empty(len(ids), CELL), "state" in piece
    cells["id"], cells["slot"], cells["stamp"] = (
        ids,
        np.where(counts, -counts, 1),
        plain(piece["ages"]).numpy(),
    )
    rows = _raw(piece["weight"])
    if has_state:
        padding = np.zeros((len(rows), state_offset(table.width, table.dtype) - rows.shape[1]), np.uint8)
        rows = np.concatenate([rows, padding, _raw(piece["state"])], 1)
    servers, asks, fill = owners(ids, table.servers), table.ruling(), protocol.Fill(table.key, has_state)
    for server in np.flatnonzero(np.bincount(servers)).tolist():
        own_cells, own_rows = cells, rows
        if table.servers > 1:
            own_cells, own_rows = cells.compress(servers == server), rows[servers[counts == 0] == server]
        asks.append(PendingRequest(server, fill, own_rows.ravel().data, None, own_cells.view(np.uint8).data))
    table.change("write", asks)


def split(whole: Piece) -> Iterator[Piece]:
    nbytes = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in whole.values())
    count, row = max(1, _PIECE_BYTES // nbytes), 0
    for start in range(0, len(whole["ids"]), count):
        ids, counts, ages = (whole[name][start : start + count] for name in ("ids", "counts", "ages"))
        first, row = row, row + int((counts == 0).sum())
        rows: Piece = {name: whole[name][first:row] for name in ("weight", "state") if name in whole}
        yield {"ids": ids, "counts": counts, "ages": ages, **rows}


def joined(table: Table, each: list[TableHeader], with_state: bool) -> Piece:
    """All of it as one piece, in the order of the ids."""
    head = whole(each)
    states = head.states if with_state else 0
    pieces = [_piece(table, np.zeros(0, np.uint8), 0, states)]
    for piece in read(table, each):
        if not with_state or "state" not in piece:
            piece["state"] = torch.full((len(piece["weight"]), states), head.initial, dtype=table.working)
        pieces.append(piece)
    total = {name: torch.cat([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
    ids, is_row = total["ids"].numpy(), total["counts"].numpy() == 0
    order = ids.argsort()
    row_order = (is_row.cumsum() - 1)[order[is_row[order]]]
    orders = {name: row_order if name in ("weight", "state") else order for name in total}
    return {name: total.pop(name).index_select(0, torch.from_numpy(each)) for name, each in orders.items()}


def _typed(rows: np.ndarray, dtype: torch.dtype) -> Tensor:
    shape = len(rows), rows.shape[1] // dtype.itemsize
    return (
        torch.from_numpy(rows.flatten()).view(dtype).view(shape)
        if rows.size
        else torch.empty(shape, dtype=dtype)
    )


def _raw(rows: Tensor) -> Any:
    return np.asarray(bytes_of(plain(rows))).reshape(len(rows), rows.shape[1] * rows.itemsize)
