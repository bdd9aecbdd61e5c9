"""The keys that a client knows: how it declares new ones, and learns of others'."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from torch import Tensor

from paceline.kernels.dtypes import dtype_name
from paceline.store import protocol
from paceline.store.client.client import Client
from paceline.store.client.operations import RULES, PendingRequest, StoreCall
from paceline.store.layout import Layout
from paceline.store.protocol import Key, Rule, TensorSpec
from paceline.values.memory import bytes_of, plain
from paceline.wire.keyed import checked_key

_BATCH = 256  # Keys that are declared in one frame, so that two jobs cannot each hold what the other needs.

_Catalog = tuple[list[tuple[Key, TensorSpec]], list[tuple[Key | None, Rule | None]]]


class Entry(Layout):
    """`blocks` has each block's server, its number there, and its place in the value's bytes."""

    def __init__(self, key: Key, form: TensorSpec, client: Client) -> None:
        client.require_open()
        super().__init__(key, form, len(client.links), client.block_bytes)
        self.variable = repr(key)
        self.blocks = [
            (server, number, slice(rows.start * self.row_bytes, rows.stop * self.row_bytes))
            for server in self.holders
            for number, rows in enumerate(self.blocks_on(server))
        ]


def form_of(value: Tensor) -> TensorSpec:
    if value.is_meta:
        raise ValueError("A tensor on the meta device has no values to store.")
    if value.dim() > protocol.MAX_DIMENSIONS:
        raise ValueError(f"A value has at most {protocol.MAX_DIMENSIONS} dimensions, not {value.dim()}.")
    return TensorSpec(dtype_name(value.dtype), tuple(value.shape))


class Keys:
    """Server 0 knows every key, and has the last word on who fills a new one."""

    def __init__(self, client: Client) -> None:
        self._client, self._entries = client, dict[Key, Entry]()

    def find(self, key: Any) -> Entry:
        key = key if type(key) in (int, str) and key in self._entries else checked_key(key)
        if key not in self._entries and not self.catalog([key])[0]:
            raise KeyError(f"Key {key!r} has not been initialised.")
        return self._entries[key]

    def catalog(
        self, keys: list[Key] | None = None
    ) -> tuple[list[Entry], list[tuple[Key | None, Rule | None]]]:
        """Those of these keys that the servers hold, or all but the tables; and the optimizers."""
        forms, rules = self._ask(keys)
        forms = [(key, form) for key, form in forms if not isinstance(key, tuple)]
        self._entries |= {
            key: Entry(key, form, self._client) for key, form in forms if key not in self._entries
        }
        return [self._entries[key] for key, _ in forms], [
            each for each in rules if not isinstance(each[0], tuple)
        ]

    def table(self, name: str) -> tuple[TensorSpec, Rule | None]:
        forms, rules = self._ask([key := (str(checked_key(name)),)])
        if not forms:
            raise KeyError(f"The store has no table {name!r}.")
        return forms[0][1], dict(rules).get(key)

    def declare(self, forms: Mapping[Key, TensorSpec], values: Mapping[Key, Tensor]) -> None:
        """Rank 0 makes the keys that are new, as zeros where there is no value. The others wait for it."""
        entries = [Entry(key, form, self._client) for key, form in forms.items()]
        for start in range(0, len(entries), _BATCH):
            batch = entries[start : start + _BATCH]
            asks = [
                PendingRequest(0, protocol.Declare(each.key, each.form, not self._client.place.rank))
                for each in batch
            ]
            try:
                self._run(asks)
                self._fill([each for each, own in zip(batch, asks, strict=True) if own.result], values)
            except BaseException:
                with contextlib.suppress(Exception):
                    abandoning = [
                        own for e in batch for own in self._client.to_all(protocol.Commit(e.key, False))
                    ]
                    self._client.post(StoreCall(self._client, "init", abandoning, writes=RULES))
                raise
            self._entries |= {each.key: each for each in batch}

    def _ask(self, keys: list[Key] | None) -> _Catalog:
        self._client.run(
            StoreCall(self._client, "catalog", [question := PendingRequest(0, protocol.Catalog(keys))])
        )
        return msgspec.convert(msgspec.to_builtins(question.result), _Catalog)

    def _fill(self, entries: Sequence[Entry], values: Mapping[Key, Tensor]) -> None:
        everywhere = range(len(self._client.links))
        others = [
            (s, each) for each in entries for s in (everywhere if each.form.growth else each.holders) if s
        ]
        self._run(
            [PendingRequest(server, protocol.Declare(each.key, each.form, True)) for server, each in others]
        )
        writes = []
        for each in (each for each in entries if each.key in values):
            writes += write_asks(each, 0, each.height, [bytes_of(plain(values[each.key]))], True, None, 0)
        self._run(writes)
        self._run([PendingRequest(server, protocol.Commit(each.key, True)) for server, each in others])
        self._run([PendingRequest(0, protocol.Commit(each.key, True)) for each in entries])

    def _run(self, asks: list[PendingRequest]) -> None:
        if asks:
            self._client.run(StoreCall(self._client, "init", asks, reads=RULES))


def write_asks(
    entry: Entry,
    start: int,
    rows: int,
    parts: Sequence[memoryview],
    has_values: bool,
    optimizer: str | None,
    step: int,
) -> list[PendingRequest]:
    """Set these rows. `parts` are their values if it `has_values`, and then their planes of state."""
    asks = []
    for server, _, place in entry.blocks:
        first = max(start, place.start // entry.row_bytes) - start
        last = min(start + rows, place.stop // entry.row_bytes) - start
        if first < last:
            cuts = [part[first * len(part) // rows : last * len(part) // rows] for part in parts]
            planes = len(parts) - has_values
            write = protocol.Write(
                entry.key, start + first, last - first, has_values, optimizer, planes, step
            )
            asks.append(
                PendingRequest(
                    server, write, cuts[0] if len(cuts) == 1 else memoryview(bytearray().join(cuts))
                )
            )
    return asks
