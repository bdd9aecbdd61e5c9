"""What a store puts in checkpoints and in files of optimizer states."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from paceline.store.client import pieces as states
from paceline.store.client.client import Client
from paceline.store.client.keys import Keys
from paceline.store.client.optimizers import UPDATER, Optimizers
from paceline.store.client.transfers import Compressor
from paceline.store.layout import WHOLE, Layout, dtype_of
from paceline.store.persistence.records import read_records, write_records
from paceline.store.protocol import Key, Rule, TensorSpec
from paceline.store.rules import make_rule
from paceline.wire.keyed import checked_key

_KIND = "optimizer states"


class Savable:
    """`paceline.save` takes a store in pieces. `state_dict` gives the same pieces all at once."""

    _client: Client
    _keys: Keys
    _optimizers: Optimizers
    _compressor: Compressor | None

    @property
    def is_replicated(self) -> bool:
        return self._client.place.space == "own"

    def state_dict(self) -> dict[str, Any]:
        """All values and optimizer state, once the rounds that this worker has pushed to are over."""
        outline = self.state_outline()
        pieces = list(states.read_pieces(self._client, self._keys.catalog()[0], waits=True))
        return {
            "outline": outline,
            "pieces": pieces,
            "own": {k: r.clone() for k, r in self.own_state().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_outline(state["outline"])
        self.check_pieces(state["outline"], state["pieces"])
        self.check_own_state(state["outline"], state["own"])
        self.load_outline(state["outline"])
        self.load_pieces(state["pieces"])
        self.load_own_state(state["own"])

    def save_optimizer_states(self, fname: str | os.PathLike, dump_optimizer: bool = False) -> None:
        """Write the optimizers' state to one file, atomically. One worker can do this alone.

        With `dump_optimizer` a load also restores the hyperparameters where an optimizer is already set.
        """

        def records() -> Iterator[Any]:
            yield self.state_outline() | {"overrides": bool(dump_optimizer)}
            for piece in states.read_pieces(self._client, self._keys.catalog()[0], waits=True):
                yield piece | {"values": len(piece["values"])}

        write_records(Path(fname), _KIND, records())

    def load_optimizer_states(self, fname: str | os.PathLike) -> None:
        """The file's keys must be initialised. It is read through once before anything changes."""
        outline = next(records := read_records(Path(fname), _KIND))
        self._check_forms(outline, [self._keys.find(key) for key, *_ in outline["keys"]])
        sets_rules = outline["overrides"] or not self._optimizers.is_set()
        for piece in records:
            rule = self._optimizers.of(piece["key"])
            if not sets_rules and rule and piece["optimizer"] not in (None, rule.name):
                raise ValueError(f"{fname} holds the state of {piece['optimizer']}, not of {rule.name}.")
        if sets_rules:
            self._optimizers.check(rules := _rules(outline))
            self._optimizers.restore(rules)
        next(records := read_records(Path(fname), _KIND))
        self.load_pieces(records)

    def state_outline(self) -> dict[str, Any]:
        self._client.settle()
        entries, rules = self._keys.catalog()
        return {
            "keys": [(entry.key, entry.form.dtype, entry.form.shape) for entry in entries],
            "rules": [(key, rule and (rule.name, rule.settings)) for key, rule in rules],
        }

    def state_pieces(self, rank: int, size: int) -> Iterator[Any]:
        return states.read_pieces(self._client, self._keys.catalog()[0], rank, size)

    def own_state(self) -> dict[tuple[Key, int], Tensor]:
        return dict(self._compressor.residuals) if self._compressor else {}

    def check_outline(self, outline: Any) -> None:
        self._client.settle()
        self._check_forms(outline, self._keys.catalog()[0])
        self._optimizers.check(_rules(outline))

    def check_pieces(self, outline: Any, pieces: Iterable[Any]) -> None:
        states.check_pieces(
            {key: Layout(key, form, 1, WHOLE) for key, form in _forms(outline).items()}, pieces
        )

    def check_own_state(self, outline: Any, state: Any) -> None:
        forms = _forms(outline)
        for (key, _), residual in msgspec.convert(state or {}, dict[tuple[int | str, int], Tensor]).items():
            fitting = (math.prod(forms[key].shape),), dtype_of(forms[key].dtype), torch.strided
            if (residual.shape, residual.dtype, residual.layout) != fitting:
                raise ValueError(f"A residual does not fit key {key!r}, which is {forms[key]}.")

    def load_outline(self, outline: Any) -> None:
        self._keys.declare(_forms(outline), {})
        self._optimizers.restore(_rules(outline))

    def load_pieces(self, pieces: Iterable[Any]) -> None:
        states.write_pieces(self._client, self._keys, pieces)

    def load_own_state(self, state: Any) -> None:
        if self._compressor:
            self._compressor.residuals = {key: residual.clone() for key, residual in (state or {}).items()}

    def _check_forms(self, outline: Any, entries: Sequence[Any]) -> None:
        forms = _forms(outline)
        for entry in entries:
            if (saved := forms.get(entry.key, "missing")) != entry.form:
                raise ValueError(
                    f"Key {entry.key!r} is {entry.form} in the store, but {saved} in what was saved."
                )


def _forms(outline: Any) -> dict[Key, TensorSpec]:
    return {
        checked_key(key): msgspec.convert((dtype, shape), TensorSpec) for key, dtype, shape in outline["keys"]
    }


def _rules(outline: Any) -> list[tuple[Key | None, Rule | None]]:
    """A function given to `set_updater` is not saved: the store keeps whatever it has instead."""
    return [
        (key, rule and make_rule(rule.name, rule.settings, None))
        for key, rule in msgspec.convert(outline["rules"], list[tuple[int | str | None, Rule | None]])
        if not rule or rule.name != UPDATER
    ]
