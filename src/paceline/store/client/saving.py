"""A store's part in checkpoints, its state dict, and its files of optimizer states.

All three are made of the same things, whose dict keys are part of the formats:

- The *outline*: `{"keys": [(key, dtype, shape)], "rules": [(key, (optimizer, settings) or None)]}`.
- The *pieces* (pieces.py): the values and the optimizer state.
- A worker's *own state*: its residuals of 2-bit compression.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from paceline.store.client.client import StoreClient
from paceline.store.client.keys import KeyCatalog, KeyEntry
from paceline.store.client.optimizers import UPDATER_RULE, OptimizerSettings
from paceline.store.client.pieces import Piece, check_pieces, read_pieces, write_pieces
from paceline.store.client.transfers import PushCompressor
from paceline.store.layout import UNLIMITED_BLOCK_BYTES, ShardLayout, dtype_of
from paceline.store.persistence.records import read_records, write_records
from paceline.store.protocol import Key, Rule, RuleList, TensorSpec
from paceline.store.rules import make_rule
from paceline.wire.keys import checked_key

_FILE_KIND = "optimizer states"


class StoreSavingMixin:
    """The methods of `KVStore` that save and load it.

    Those from `is_replicated` on are the `Streamed` protocol, which `paceline.save` and `paceline.load` call.
    """

    _client: StoreClient
    _keys: KeyCatalog
    _optimizers: OptimizerSettings
    _compressor: PushCompressor | None

    def state_dict(self) -> dict[str, Any]:
        """Copy the store into memory, once the rounds that this worker has pushed to are over.

        Returns:
            All values, optimizers and optimizer state, and this worker's residuals, for `load_state_dict`.
        """
        outline = self.state_outline()
        pieces = list(read_pieces(self._client, self._keys.fetch_entries(), waits=True))
        residuals = {key: residual.clone() for key, residual in self.own_state().items()}
        return {"outline": outline, "pieces": pieces, "own": residuals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave, with any number of workers and servers. It creates missing keys.

        Args:
            state: The result of `state_dict`. No worker may push during the load.

        Raises:
            ValueError: It does not fit the store's keys, or is malformed. Nothing has changed.
        """
        self.check_outline(state["outline"])
        self.check_pieces(state["outline"], state["pieces"])
        self.check_own_state(state["outline"], state["own"])
        self.load_outline(state["outline"])
        self.load_pieces(state["pieces"])
        self.load_own_state(state["own"])

    def save_optimizer_states(self, fname: str | os.PathLike, dump_optimizer: bool = False) -> None:
        """Write the optimizers and their state to one file, atomically. One worker can do this alone.

        Args:
            fname: The file to create or replace.
            dump_optimizer: Whether a load restores the hyperparameters even if an optimizer is already set.
        """

        def records() -> Iterator[Any]:
            yield self.state_outline() | {"overrides": bool(dump_optimizer)}
            for piece in read_pieces(self._client, self._keys.fetch_entries(), waits=True):
                yield piece | {"values": len(piece["values"])}

        write_records(Path(fname), _FILE_KIND, records())

    def load_optimizer_states(self, fname: str | os.PathLike) -> None:
        """Load a file of `save_optimizer_states`. It is read through once before anything changes.

        Args:
            fname: The file. Its hyperparameters are used if no optimizer is set yet, or if it was saved
                with `dump_optimizer=True`.

        Raises:
            KeyError: One of its keys has not been initialised.
            ValueError: It is damaged, a key has another shape or dtype, or its state is another optimizer's.
        """
        outline, pieces = _open_optimizer_states(fname)
        _check_specs(outline, [self._keys.find(key) for key, *_ in outline["keys"]])
        sets_rules = outline["overrides"] or not self._optimizers.is_any_set()
        for piece in pieces:
            rule = self._optimizers.of(piece["key"])
            if not sets_rules and rule and piece["optimizer"] not in (None, rule.name):
                raise ValueError(f"{fname} holds the state of {piece['optimizer']}, not of {rule.name}.")
        if sets_rules:
            rules = _saved_rules(outline)
            self._optimizers.check_known(rules)
            self._optimizers.restore(rules)
        _, pieces = _open_optimizer_states(fname)
        self.load_pieces(pieces)

    @property
    def is_replicated(self) -> bool:
        """Whether each rank has a whole store of its own."""
        return not self._client.is_networked

    def state_outline(self) -> dict[str, Any]:
        """The keys' specs and the optimizers, after this worker's calls that are under way."""
        self._client.wait_all()
        entries, rules = self._keys.fetch()
        return {
            "keys": [(entry.key, entry.spec.dtype, entry.spec.shape) for entry in entries],
            "rules": [(key, rule and (rule.name, rule.settings)) for key, rule in rules],
        }

    def state_pieces(self, rank: int, size: int) -> Iterator[Piece]:
        """The pieces that one of `size` ranks is to save."""
        return read_pieces(self._client, self._keys.fetch_entries(), rank, size)

    def own_state(self) -> dict[tuple[Key, int], Tensor]:
        """This worker's residuals themselves, by key and device."""
        return dict(self._compressor.residuals) if self._compressor else {}

    def check_outline(self, outline: Any) -> None:
        """Raise unless an outline has all the store's keys as they are, and rules that the servers know."""
        self._client.wait_all()
        _check_specs(outline, self._keys.fetch_entries())
        self._optimizers.check_known(_saved_rules(outline))

    def check_pieces(self, outline: Any, pieces: Iterable[Any]) -> None:
        """Raise unless these are all the pieces of that outline."""
        specs = _saved_specs(outline)
        layouts = {key: ShardLayout(key, spec, 1, UNLIMITED_BLOCK_BYTES) for key, spec in specs.items()}
        check_pieces(layouts, pieces)

    def check_own_state(self, outline: Any, state: Any) -> None:
        """Raise unless these are residuals of the outline's keys."""
        specs = _saved_specs(outline)
        residuals = msgspec.convert(state or {}, dict[tuple[int | str, int], Tensor])
        for (key, _), residual in residuals.items():
            spec = specs[key]
            is_flat = residual.layout is torch.strided and residual.shape == (math.prod(spec.shape),)
            if not is_flat or residual.dtype is not dtype_of(spec.dtype):
                raise ValueError(f"A residual does not fit key {key!r}, which is {spec}.")

    def load_outline(self, outline: Any) -> None:
        """Create the keys that are missing, and set the optimizers."""
        self._keys.declare(_saved_specs(outline), {})
        self._optimizers.restore(_saved_rules(outline))

    def load_pieces(self, pieces: Iterable[Piece]) -> None:
        """Write these pieces to the servers."""
        write_pieces(self._client, self._keys, pieces)

    def load_own_state(self, state: Any) -> None:
        """Replace this worker's residuals by copies of these, if it compresses its pushes."""
        if self._compressor:
            self._compressor.residuals = {key: residual.clone() for key, residual in (state or {}).items()}


def _open_optimizer_states(fname: str | os.PathLike) -> tuple[Any, Iterator[Piece]]:
    """A file's outline, and an iterator that reads its pieces."""
    records = read_records(Path(fname), _FILE_KIND)
    return next(records), records


def _check_specs(outline: Any, entries: Sequence[KeyEntry]) -> None:
    specs = _saved_specs(outline)
    for entry in entries:
        saved = specs.get(entry.key, "missing")
        if saved != entry.spec:
            raise ValueError(
                f"Key {entry.key!r} is {entry.spec} in the store, but {saved} in what was saved."
            )


def _saved_specs(outline: Any) -> dict[Key, TensorSpec]:
    return {
        checked_key(key): msgspec.convert((dtype, shape), TensorSpec) for key, dtype, shape in outline["keys"]
    }


def _saved_rules(outline: Any) -> RuleList:
    """An outline's rules. A function of `set_updater` is not saved: the store keeps whatever it has."""
    rules = msgspec.convert(outline["rules"], list[tuple[int | str | None, Rule | None]])
    return [
        (key, rule and make_rule(rule.name, rule.settings, None))
        for key, rule in rules
        if not rule or rule.name != UPDATER_RULE
    ]
