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

_NAMES = ("ids", "counts", "ages", "weight", "state", "outline")


class SavableTable(nn.Module):
    """`paceline.save` takes the rows in pieces. `state_dict` has them all, as tensors."""

    _table: Table

    def __len__(self) -> int:
        return contents.whole(contents.heads(self._table)).rows

    def __bool__(self) -> bool:
        return True

    def export(self) -> tuple[Tensor, Tensor]:
        """All ids that have a row, in ascending order, and those rows. One worker can do this alone."""
        return contents.exported(self._table)

    def import_rows(self, ids: Any, weights: Tensor) -> None:
        """Set these ids' rows, with fresh optimizer state. One worker can do this alone."""
        table, ids = self._table, plain(as_integers(ids, "ids"))
        if not require_dense(weights, "weights").is_floating_point():
            raise TypeError(f"weights must be floats, not {weights.dtype}.")
        if weights.shape != (len(ids), table.width):
            raise ValueError(f"weights must have shape {[len(ids), table.width]}, not {list(weights.shape)}.")
        if len(unique(ids.numpy())[0]) < len(ids):
            raise ValueError("An id is given twice, with no telling which of its rows is meant.")
        self._check_room(len(ids))
        contents.heads(table)  # Earlier pushes come first.
        zeros = torch.zeros(1, dtype=torch.int32).expand(len(ids))
        for piece in contents.split({"ids": ids, "counts": zeros, "ages": zeros, "weight": weights.detach()}):
            contents.write(table, piece | {"weight": piece["weight"].to(table.dtype)})

    @property
    def is_replicated(self) -> bool:
        return self._table.store.is_replicated

    def state_outline(self) -> dict[str, Any]:
        return self._outline(contents.heads(self._table))

    def state_pieces(self, rank: int, size: int) -> Iterator[Piece]:
        return contents.read(self._table, contents.heads(self._table), rank, size)

    def own_state(self) -> None:
        return None

    def check_outline(self, outline: Any) -> None:
        table, form = self._table, self._table.form
        if not isinstance(outline, dict) or "head" not in outline:
            raise ValueError("What was saved is not a table.")
        if (outline["dtype"], outline["dim"]) != (form.dtype, table.width):
            saved = f"{outline['dim']} of {outline['dtype']}"
            raise ValueError(f"The table's rows are {table.width} of {form.dtype}, but those saved {saved}.")
        head = _head_of(outline)
        if head.states > (protocol.MAX_PLANES * table.width if head.optimizer else 0):
            raise ValueError(f"A row cannot have {head.states} numbers of state for {head.optimizer}.")
        self._check_room(head.rows)
        _rule_of(outline)
        contents.heads(table)

    def check_pieces(self, outline: Any, pieces: Iterable[Piece]) -> None:
        table, states = self._table, outline["head"]["states"]
        for piece in pieces:
            count, rows = len(piece["ids"]), int((piece["counts"] == 0).sum())
            forms = {
                "ids": ([count], torch.int64),
                "counts": ([count], torch.int32),
                "ages": ([count], torch.int64),
                "weight": ([rows, table.width], table.dtype),
            }
            if "state" in piece:
                forms["state"] = [rows, states], table.working
            for name, form in forms.items():
                if (found := (list(piece[name].shape), piece[name].dtype)) != form:
                    raise ValueError(f"{name} must be {form[0]} of {form[1]}, not {found[0]} of {found[1]}.")
            if (piece["counts"] < 0).any():
                raise ValueError("counts must not be negative.")

    def check_own_state(self, outline: Any, state: Any) -> None:
        pass

    def load_outline(self, outline: Any) -> None:
        table = self._table
        table.set_rule(_rule_of(outline))
        table.gradients.clear()
        table.prefetched.clear()
        if not table.store.rank:
            table.change("clear", table.client.to_all(protocol.Clear(table.key, _head_of(outline))))

    def load_pieces(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            contents.write(self._table, piece)

    def load_own_state(self, state: None) -> None:
        pass

    def _outline(self, heads: list[TableHeader]) -> dict[str, Any]:
        table, rule = self._table, self._table.rule()
        form = {"dtype": table.form.dtype, "dim": table.width, "optimizer": rule.name}
        return form | {
            "hyperparameters": rule.settings,
            "head": msgspec.structs.asdict(contents.whole(heads)),
        }

    def _check_room(self, rows: int) -> None:
        if rows > (limit := self._table.growth.max_rows or rows):
            raise ValueError(f"{rows} rows do not fit a table of max_rows={limit}.")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not is_streaming():
            heads = contents.heads(self._table)
            state = contents.joined(self._table, heads, with_state=True)
            state["outline"] = torch.tensor(
                list(json.dumps(self._outline(heads)).encode()), dtype=torch.uint8
            )
            destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Called by all of the store's workers, none of whom may see the table half filled."""
        state = {name: state_dict.pop(prefix + name) for name in _NAMES if prefix + name in state_dict}
        super()._load_from_state_dict(state_dict, prefix, *rest)
        *_, missing, _, errors = rest
        if is_streaming():
            return
        if len(state) < len(_NAMES):
            missing += [prefix + name for name in _NAMES if name not in state]
            return
        try:
            self.check_outline(outline := json.loads(bytes(state.pop("outline").tolist())))
            self.check_pieces(outline, [state])
        except ValueError as error:
            errors.append(f"{prefix.rstrip('.') or 'The table'}: {error}")
            return
        store = self._table.store
        store.barrier()
        self.load_outline(outline)
        self.load_pieces(() if store.rank else contents.split(state))
        store.barrier()


def _head_of(outline: Any) -> TableHeader:
    return msgspec.convert(msgspec.structs.astuple(TableHeader(**outline["head"])), TableHeader)


def _rule_of(outline: Any) -> protocol.Rule:
    rule = msgspec.convert((outline["optimizer"], outline["hyperparameters"]), protocol.Rule)
    return checked_rule(rule.name, rule.settings, None)
