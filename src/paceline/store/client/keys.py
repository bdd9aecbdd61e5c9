"""The keys that a client knows: how it creates new ones, and looks up those of other workers."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from paceline.kernels.dtypes import dtype_name
from paceline.store import protocol
from paceline.store.client.client import StoreClient
from paceline.store.client.operations import RULE_VARIABLES, PendingRequest, StoreCall
from paceline.store.layout import ShardLayout
from paceline.store.protocol import Key, Rule, RuleList, TensorSpec
from paceline.values.memory import bytes_of, plain
from paceline.wire.keys import checked_key

# Keys are declared this many at a time, which is one frame. A server takes a frame whole, so two jobs cannot
# each be creating a key that the other waits for.
_DECLARE_BATCH = 256

_CatalogResult = tuple[list[tuple[Key, TensorSpec]], RuleList]


class TensorBlock(NamedTuple):
    """One block of a tensor."""

    server: int
    number: int  # Among that server's blocks of the tensor.
    span: slice  # Its bytes within the whole tensor's.


class KeyEntry(ShardLayout):
    """What a client knows of one key.

    Attributes:
        blocks: All of its blocks, in the order of their rows.
        variable: Its name in the scheduler of calls.
    """

    def __init__(self, key: Key, spec: TensorSpec, client: StoreClient) -> None:
        client.require_open()
        super().__init__(key, spec, client.num_servers, client.block_bytes)
        self.variable = repr(key)
        self.blocks = [
            TensorBlock(server, number, slice(rows.start * self.row_bytes, rows.stop * self.row_bytes))
            for server in self.servers
            for number, rows in enumerate(self.blocks_on(server))
        ]

    def write_requests(
        self,
        start: int,
        num_rows: int,
        values: Tensor | None,
        optimizer: str | None = None,
        step: int = 0,
        buffers: Sequence[Tensor] = (),
    ) -> list[PendingRequest]:
        """The requests that set the optimizer state of some consecutive rows, and their values if given."""
        has_values = values is not None
        tensors = buffers if values is None else [values, *buffers]
        parts = [bytes_of(plain(tensor)) for tensor in tensors]
        requests = []
        for server, _, span in self.blocks:
            # The rows that this block has, counted from `start`.
            first = max(start, span.start // self.row_bytes) - start
            stop = min(start + num_rows, span.stop // self.row_bytes) - start
            if first >= stop:
                continue
            cuts = [part[first * len(part) // num_rows : stop * len(part) // num_rows] for part in parts]
            data = cuts[0] if len(cuts) == 1 else memoryview(bytearray().join(cuts))
            write = protocol.Write(
                self.key,
                start=start + first,
                rows=stop - first,
                has_values=has_values,
                optimizer=optimizer,
                num_buffers=len(buffers),
                step=step,
            )
            requests.append(PendingRequest(server, write, data))
        return requests


def spec_of(value: Tensor) -> TensorSpec:
    """A tensor's dtype and shape. Raises `ValueError` if a store cannot hold it."""
    if value.is_meta:
        raise ValueError("A tensor on the meta device has no values to store.")
    if value.dim() > protocol.MAX_DIMENSIONS:
        raise ValueError(f"A value has at most {protocol.MAX_DIMENSIONS} dimensions, not {value.dim()}.")
    return TensorSpec(dtype_name(value.dtype), tuple(value.shape))


class KeyCatalog:
    """A client's cache of its store's keys. Server 0 knows every key, and decides who creates a new one."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._entries: dict[Key, KeyEntry] = {}

    def find(self, key: Any) -> KeyEntry:
        """The entry of a key that a user gave. Raises `KeyError` unless some worker has initialised it."""
        # The type is checked first, since True and 1.0 would find the key 1.
        if type(key) in (int, str) and key in self._entries:
            return self._entries[key]
        key = checked_key(key)
        if key not in self._entries:
            found, _ = self.fetch([key])
            if not found:
                raise KeyError(f"Key {key!r} has not been initialised.")
        return self._entries[key]

    def fetch(self, keys: list[Key] | None = None) -> tuple[list[KeyEntry], RuleList]:
        """Ask for those of these keys that exist, or for all; and for the optimizers. Skips tables."""
        specs, rules = self._ask_catalog(keys)
        entries = []
        for key, spec in specs:
            if isinstance(key, tuple):
                continue
            if key not in self._entries:
                self._entries[key] = KeyEntry(key, spec, self._client)
            entries.append(self._entries[key])
        return entries, [(key, rule) for key, rule in rules if not isinstance(key, tuple)]

    def fetch_entries(self) -> list[KeyEntry]:
        """Ask the servers for all keys but those of tables."""
        entries, _ = self.fetch()
        return entries

    def fetch_table(self, name: str) -> tuple[TensorSpec, Rule | None]:
        """Ask the servers for a table's spec and optimizer. Raises `KeyError` if they have no such table."""
        key = (str(checked_key(name)),)
        specs, rules = self._ask_catalog([key])
        if not specs:
            raise KeyError(f"The store has no table {name!r}.")
        return dict(specs)[key], dict(rules).get(key)

    def declare(self, specs: Mapping[Key, TensorSpec], values: Mapping[Key, Tensor]) -> None:
        """Make sure that these keys exist with these specs. All workers call it.

        Rank 0 creates those that are new, from `values` or else as zeros. The other ranks wait for it.
        """
        entries = [KeyEntry(key, spec, self._client) for key, spec in specs.items()]
        for start in range(0, len(entries), _DECLARE_BATCH):
            batch = entries[start : start + _DECLARE_BATCH]
            try:
                self._create(self._claim(batch), values)
            except BaseException:
                self._abandon(batch)
                raise
            self._entries |= {entry.key: entry for entry in batch}

    def _ask_catalog(self, keys: list[Key] | None) -> _CatalogResult:
        request = PendingRequest(0, protocol.Catalog(keys))
        self._client.run(StoreCall(self._client, "catalog", [request]))
        # A result is untyped from the network, and already typed from a server in this process.
        return msgspec.convert(msgspec.to_builtins(request.result), _CatalogResult)

    def _claim(self, entries: Sequence[KeyEntry]) -> list[KeyEntry]:
        """Declare keys on server 0, and return those that this worker is to create."""
        creates = self._client.worker.rank == 0
        requests = [PendingRequest(0, protocol.Declare(entry.key, entry.spec, creates)) for entry in entries]
        self._run(requests)
        return [entry for entry, request in zip(entries, requests, strict=True) if request.result]

    def _create(self, entries: Sequence[KeyEntry], values: Mapping[Key, Tensor]) -> None:
        """Create claimed keys on the other servers, write their values, and commit them.

        Server 0 commits last, since that is what lets the other workers go on.
        """
        declarations = []
        commits = []
        for entry in entries:
            servers = range(self._client.num_servers) if entry.spec.table_options else entry.servers
            for server in servers:
                if server != 0:
                    declarations.append(PendingRequest(server, protocol.Declare(entry.key, entry.spec, True)))
                    commits.append(PendingRequest(server, protocol.Commit(entry.key, keeps=True)))
        self._run(declarations)
        writes = []
        for entry in entries:
            if entry.key in values:
                writes += entry.write_requests(0, entry.height, values[entry.key])
        self._run(writes)
        self._run(commits)
        self._run([PendingRequest(0, protocol.Commit(entry.key, keeps=True)) for entry in entries])

    def _abandon(self, entries: Sequence[KeyEntry]) -> None:
        """Have the servers delete those of these keys that this worker left half created, without waiting."""
        with contextlib.suppress(Exception):
            requests = []
            for entry in entries:
                requests += self._client.to_all(protocol.Commit(entry.key, keeps=False))
            self._client.post(StoreCall(self._client, "init", requests, writes=RULE_VARIABLES))

    def _run(self, requests: list[PendingRequest]) -> None:
        if requests:
            self._client.run(StoreCall(self._client, "init", requests, reads=RULE_VARIABLES))
