"""A table's part in checkpoints and state dicts, and its exchange with plain ids and weights."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from paceline.checkpoint.streamed import is_streaming
from paceline.kernels.embedding.ids import unique
from paceline.store import protocol
from paceline.store.protocol import TableHeader
from paceline.tables import contents
from paceline.tables.contents import Piece
from paceline.tables.table import Table, checked_rule
from paceline.values.arguments import as_integers, require_dense
from paceline.values.memory import plain

_STATE_DICT_KEYS = ("ids", "counts", "ages", "weight", "state", "outline")


class SavableTable(nn.Module):
    """The base of the table modules, with all that reads or writes a whole table.

    `paceline.save` takes the rows in pieces, through the `Streamed` protocol. `state_dict` has them all.
    """

    _table: Table

    def __len__(self) -> int:
        return contents.merge_headers(contents.read_headers(self._table)).rows

    def __bool__(self) -> bool:
        return True

    def export(self) -> tuple[Tensor, Tensor]:
        """Read the whole table. One worker can do this alone.

        Returns:
            All ids that have a row, in ascending order, and those rows.
        """
        return contents.export(self._table)

    def import_rows(self, ids: Any, weights: Tensor) -> None:
        """Set some rows, with fresh optimizer state. One worker can do this alone.

        Args:
            ids: Distinct integers.
            weights: A row of floats for each id.

        Raises:
            TypeError: The ids are not integers, or the weights not floats.
            ValueError: An id is repeated, the shapes do not fit, or there are more than `max_rows`.
        """
        table = self._table
        ids = plain(as_integers(ids, "ids"))
        if not require_dense(weights, "weights").is_floating_point():
            raise TypeError(f"weights must be floats, not {weights.dtype}.")
        if weights.shape != (len(ids), table.width):
            raise ValueError(f"weights must have shape {[len(ids), table.width]}, not {list(weights.shape)}.")
        distinct, _ = unique(ids.numpy())
        if len(distinct) < len(ids):
            raise ValueError("An id is given twice, with no telling which of its rows is meant.")
        self._check_room(len(ids))
        self._wait_for_rounds()
        zeros = torch.zeros(1, dtype=torch.int32).expand(len(ids))
        whole = {"ids": ids, "counts": zeros, "ages": zeros, "weight": weights.detach()}
        for piece in contents.split_piece(whole):
            contents.write_piece(table, piece | {"weight": piece["weight"].to(table.dtype)})

    # What `paceline.save` and `paceline.load` call: see `checkpoint.streamed`.

    @property
    def is_replicated(self) -> bool:
        """Whether every rank has a whole table of its own."""
        return self._table.store.is_replicated

    def state_outline(self) -> dict[str, Any]:
        """All but the rows: their dtype and width, the optimizer and the header."""
        return self._outline(contents.read_headers(self._table))

    def state_pieces(self, rank: int, size: int) -> Iterator[Piece]:
        """The rows that this one of `size` ranks saves."""
        return contents.read_pieces(self._table, contents.read_headers(self._table), rank, size)

    def own_state(self) -> None:
        """Nothing of a table belongs to one rank."""

    def check_outline(self, outline: Any) -> None:
        """Raise `ValueError` unless this table can take what was saved."""
        table = self._table
        if not isinstance(outline, dict) or "head" not in outline:
            raise ValueError("What was saved is not a table.")
        if (outline["dtype"], outline["dim"]) != (table.spec.dtype, table.width):
            saved = f"{outline['dim']} of {outline['dtype']}"
            raise ValueError(
                f"The table's rows are {table.width} of {table.spec.dtype}, but those saved {saved}."
            )
        header = _header_of(outline)
        if header.states > (protocol.MAX_STATE_BUFFERS * table.width if header.optimizer else 0):
            raise ValueError(f"A row cannot have {header.states} numbers of state for {header.optimizer}.")
        self._check_room(header.rows)
        _rule_of(outline)
        self._wait_for_rounds()

    def check_pieces(self, outline: Any, pieces: Iterable[Piece]) -> None:
        """Raise `ValueError` if a piece's tensors do not fit each other or the outline."""
        table = self._table
        for piece in pieces:
            count = len(piece["ids"])
            rows = int((piece["counts"] == 0).sum())
            _check_tensor(piece, "ids", [count], torch.int64)
            _check_tensor(piece, "counts", [count], torch.int32)
            _check_tensor(piece, "ages", [count], torch.int64)
            _check_tensor(piece, "weight", [rows, table.width], table.dtype)
            if "state" in piece:
                _check_tensor(piece, "state", [rows, outline["head"]["states"]], table.working_dtype)
            if (piece["counts"] < 0).any():
                raise ValueError("counts must not be negative.")

    def check_own_state(self, outline: Any, state: Any) -> None:
        """There is none to check."""

    def load_outline(self, outline: Any) -> None:
        """Empty the table, and take the saved optimizer and header."""
        table = self._table
        table.set_rule(_rule_of(outline))
        table.gradients.clear()
        table.prefetched.clear()
        if table.store.rank == 0:
            table.change("clear", table.client.to_all(protocol.Clear(table.key, _header_of(outline))))

    def load_pieces(self, pieces: Iterable[Piece]) -> None:
        """Write saved rows to the servers that now own them."""
        for piece in pieces:
            contents.write_piece(self._table, piece)

    def load_own_state(self, state: None) -> None:
        """There is none to load."""

    def _outline(self, headers: list[TableHeader]) -> dict[str, Any]:
        table = self._table
        rule = table.rule()
        return {
            "dtype": table.spec.dtype,
            "dim": table.width,
            "optimizer": rule.name,
            "hyperparameters": rule.settings,
            "head": msgspec.structs.asdict(contents.merge_headers(headers)),
        }

    def _check_room(self, rows: int) -> None:
        max_rows = self._table.options.max_rows
        if max_rows is not None and rows > max_rows:
            raise ValueError(f"{rows} rows do not fit a table of max_rows={max_rows}.")

    def _wait_for_rounds(self) -> None:
        """Let this worker's earlier pushes take effect, which would otherwise change what it writes next."""
        contents.read_headers(self._table)

    # `nn.Module` documents these two as the methods to override.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_streaming():
            return
        headers = contents.read_headers(self._table)
        state = contents.read_whole(self._table, headers, with_state=True)
        outline = json.dumps(self._outline(headers)).encode()
        state["outline"] = torch.tensor(list(outline), dtype=torch.uint8)
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Called by all of the store's workers, none of whom may see the table half filled."""
        state = {
            name: state_dict.pop(prefix + name) for name in _STATE_DICT_KEYS if prefix + name in state_dict
        }
        super()._load_from_state_dict(state_dict, prefix, *rest)
        *_, missing_keys, _, error_messages = rest
        if is_streaming():
            return
        if len(state) < len(_STATE_DICT_KEYS):
            missing_keys += [prefix + name for name in _STATE_DICT_KEYS if name not in state]
            return
        try:
            outline = json.loads(bytes(state.pop("outline").tolist()))
            self.check_outline(outline)
            self.check_pieces(outline, [state])
        except ValueError as error:
            error_messages.append(f"{prefix.rstrip('.') or 'The table'}: {error}")
            return
        store = self._table.store
        store.barrier()
        self.load_outline(outline)
        if store.rank == 0:
            self.load_pieces(contents.split_piece(state))
        store.barrier()


def _check_tensor(piece: Piece, name: str, shape: list[int], dtype: torch.dtype) -> None:
    tensor = piece[name]
    if list(tensor.shape) != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} must be {shape} of {dtype}, not {list(tensor.shape)} of {tensor.dtype}.")


def _header_of(outline: Any) -> TableHeader:
    """An outline's header. The conversion checks the fields' types and ranges."""
    return msgspec.convert(msgspec.structs.astuple(TableHeader(**outline["head"])), TableHeader)


def _rule_of(outline: Any) -> protocol.Rule:
    rule = msgspec.convert((outline["optimizer"], outline["hyperparameters"]), protocol.Rule)
    return checked_rule(rule.name, rule.settings, None)
