"""Reads and writes all of a table, in pieces that fit any number of servers.

A piece is a dict of tensors, which checkpoints store under these names:

    ids      Those that have a row, and the candidates, which have been seen too rarely for one.
    counts   For each id, how often a candidate has been seen. It is 0 for an id with a row.
    ages     For each id, how long ago it was used, for eviction.
    weight   The rows.
    state    The rows' optimizer state. It is left out if that is fresh.
"""

from collections.abc import Iterator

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
from paceline.tables.routing import RoutedIds
from paceline.tables.table import Table
from paceline.values.memory import bytes_of, plain

Piece = dict[str, Tensor]

_PER_ID = ("ids", "counts", "ages")
_PER_ROW = ("weight", "state")

_PIECE_BYTES = 2 * BLOCK_BYTES
_MAX_LISTED_IDS = 1 << 20  # A larger segment of a server's index is listed in parts.
_MIN_LISTED_IDS = 1 << 14  # Smaller segments are listed together, in one call.


def read_headers(table: Table) -> list[TableHeader]:
    """Each server's header, after the rounds that this worker has pushed to."""
    answered = table.query("description of a table", table.client.to_all(protocol.Describe(table.key)))
    return [msgspec.convert(msgspec.to_builtins(request.result), TableHeader) for request in answered]


def merge_headers(headers: list[TableHeader]) -> TableHeader:
    """The whole table's header: that of the server which is furthest on, with the sizes of all."""
    latest = max(headers, key=lambda header: (header.step, header.states))
    rows = sum(header.rows for header in headers)
    candidates = sum(header.candidates for header in headers)
    return msgspec.structs.replace(latest, rows=rows, candidates=candidates)


def read_pieces(table: Table, headers: list[TableHeader], rank: int = 0, size: int = 1) -> Iterator[Piece]:
    """The pieces that fall to one of `size` readers: every `size`-th segment of the servers' indexes."""
    merged = merge_headers(headers)
    for server, ids in _list_ids(table, headers, rank, size):
        header = headers[server]
        ids_per_piece = max(1, _PIECE_BYTES // (table.row_bytes + 8 * header.states + CELL.itemsize))
        for start in range(0, len(ids), ids_per_piece):
            wanted = ids[start : start + ids_per_piece]
            dump = PendingRequest(server, protocol.Dump(table.key), ids=wanted.view(np.uint8).data)
            table.query("read", [dump])
            piece = _parse_dump(table, np.asarray(dump.into), len(wanted), header.states)
            if (header.optimizer, header.states) != (merged.optimizer, merged.states):  # It has had no push.
                del piece["state"]
            yield piece


def read_whole(table: Table, headers: list[TableHeader], with_state: bool) -> Piece:
    """All of a table as one piece, in the order of the ids."""
    header = merge_headers(headers)
    states = header.states if with_state else 0
    pieces = [_parse_dump(table, np.zeros(0, np.uint8), 0, states)]
    for piece in read_pieces(table, headers):
        if not with_state or "state" not in piece:
            shape = (len(piece["weight"]), states)
            piece["state"] = torch.full(shape, header.initial, dtype=table.working_dtype)
        pieces.append(piece)
    # Each `pop` frees a tensor as soon as it has been copied.
    whole = {name: torch.cat([piece.pop(name) for piece in pieces]) for name in (*_PER_ID, *_PER_ROW)}
    has_row = whole["counts"].numpy() == 0
    id_order = whole["ids"].numpy().argsort()
    row_order = (has_row.cumsum() - 1)[id_order[has_row[id_order]]]
    orders = dict.fromkeys(_PER_ID, id_order) | dict.fromkeys(_PER_ROW, row_order)
    return {name: whole.pop(name).index_select(0, torch.from_numpy(order)) for name, order in orders.items()}


def export(table: Table) -> tuple[Tensor, Tensor]:
    """The ids that have a row, in ascending order, and those rows."""
    headers = read_headers(table)
    if table.has_admission_policy or merge_headers(headers).candidates:
        whole = read_whole(table, headers, with_state=False)
        return whole["ids"][whole["counts"] == 0], whole["weight"]
    listed = [ids for _, ids in _list_ids(table, headers, 0, 1)]
    ids = np.sort(np.concatenate([np.zeros(0, np.int64), *listed]))
    del listed
    rows = torch.empty(len(ids), table.width, dtype=table.dtype, device="cpu")
    count = max(1, _PIECE_BYTES // table.row_bytes)
    for start in range(0, len(ids), count):
        part = slice(start, start + count)
        (found,) = lookup.read([(table, ids[part], False)])
        torch.index_select(found.rows, 0, torch.from_numpy(found.route.inverse), out=rows[part])
    return torch.from_numpy(ids), rows


def have_rows(table: Table, route: RoutedIds) -> np.ndarray:
    """For each of the route's ids, whether it has a row."""
    dumps = [
        PendingRequest(server, protocol.Dump(table.key), ids=route.id_bytes(start, stop))
        for server, start, stop in route.chunks(table.chunk_rows)
    ]
    table.query("read", dumps)
    cells = [np.frombuffer(dump.into or b"", CELL, len(dump.ids) // protocol.ID_BYTES) for dump in dumps]
    return np.concatenate([np.zeros(0, CELL), *cells])["slot"] > 0


def write_piece(table: Table, piece: Piece) -> None:
    """Set a piece's rows and counts, on the servers that own its ids."""
    ids = plain(piece["ids"]).numpy()
    counts = plain(piece["counts"]).numpy()
    cells = np.empty(len(ids), CELL)
    cells["id"] = ids
    cells["slot"] = np.where(counts, -counts, 1)
    cells["stamp"] = plain(piece["ages"]).numpy()
    has_state = "state" in piece
    rows = _as_bytes(piece["weight"])
    if has_state:
        padding = np.zeros((len(rows), state_offset(table.width, table.dtype) - rows.shape[1]), np.uint8)
        rows = np.concatenate([rows, padding, _as_bytes(piece["state"])], 1)
    servers = owners(ids, table.num_servers)
    fill = protocol.Fill(table.key, has_state)
    requests = table.rule_requests()
    for server in np.flatnonzero(np.bincount(servers)).tolist():
        own_cells = cells
        own_rows = rows
        if table.num_servers > 1:
            own_cells = cells.compress(servers == server)
            own_rows = rows[servers[counts == 0] == server]
        cell_bytes = own_cells.view(np.uint8).data
        requests.append(PendingRequest(server, fill, own_rows.ravel().data, None, cell_bytes))
    table.change("write", requests)


def split_piece(whole: Piece) -> Iterator[Piece]:
    """Cut a piece of any size into pieces that a request can carry."""
    bytes_per_id = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in whole.values())
    count = max(1, _PIECE_BYTES // bytes_per_id)
    first_row = 0
    for start in range(0, len(whole["ids"]), count):
        piece = {name: whole[name][start : start + count] for name in _PER_ID}
        end_row = first_row + int((piece["counts"] == 0).sum())
        yield piece | {name: whole[name][first_row:end_row] for name in _PER_ROW if name in whole}
        first_row = end_row


def _list_ids(
    table: Table, headers: list[TableHeader], rank: int, size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of the ids that fall to one of `size` readers, each with its server."""
    for server, header in enumerate(headers):
        total = header.rows + header.candidates
        if not total:
            continue
        parts = total // (SEGMENTS * _MAX_LISTED_IDS) + 1
        requests_per_call = _MIN_LISTED_IDS * SEGMENTS // total + 1
        requests = [
            protocol.ListIds(table.key, segment, part, parts)
            for segment in range((rank - server * SEGMENTS) % size, SEGMENTS, size)
            for part in range(parts)
        ]
        for start in range(0, len(requests), requests_per_call):
            pending = [PendingRequest(server, each) for each in requests[start : start + requests_per_call]]
            table.query("read", pending)
            yield server, np.frombuffer(bytearray().join(each.into or b"" for each in pending), np.int64)


def _parse_dump(table: Table, data: np.ndarray, count: int, states: int) -> Piece:
    """The piece in the reply to a `Dump` of `count` ids: their index cells, and then their rows."""
    cells = data[: count * CELL.itemsize].view(CELL)
    cells = cells.compress(cells["slot"] != 0)  # Without the ids that were evicted meanwhile.
    offset = state_offset(table.width, table.dtype)
    rows = data[count * CELL.itemsize :].reshape(-1, offset + states * table.working_dtype.itemsize)
    return {
        "ids": torch.from_numpy(cells["id"].copy()),
        "counts": torch.from_numpy(np.maximum(-cells["slot"], 0)),
        "ages": torch.from_numpy(cells["stamp"].astype(np.int64)),
        "weight": _from_bytes(rows[:, : table.row_bytes], table.dtype),
        "state": _from_bytes(rows[:, offset:], table.working_dtype),
    }


def _from_bytes(rows: np.ndarray, dtype: torch.dtype) -> Tensor:
    shape = (len(rows), rows.shape[1] // dtype.itemsize)
    if not rows.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(rows.flatten()).view(dtype).view(shape)


def _as_bytes(rows: Tensor) -> np.ndarray:
    return np.asarray(bytes_of(plain(rows))).reshape(len(rows), rows.shape[1] * rows.itemsize)
