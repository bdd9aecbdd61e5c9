"""Pulls the rows of a batch: those of several tables in one call, now or ahead of time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from paceline.store import protocol
from paceline.store.client.client import StoreClient
from paceline.store.client.operations import RULE_VARIABLES, PendingRequest, StoreCall
from paceline.tables.routing import RoutedIds
from paceline.tables.table import Table
from paceline.values.memory import NOTHING, bytes_of, new_tensor, tensor_of

_POSITION_BYTES = 8  # The reply to a `Refresh` has an int64 for each changed row, and then those rows.


class _Prefetch(NamedTuple):
    """A pull that was begun ahead of its call."""

    ids: np.ndarray  # As they were given.
    call: StoreCall


class _CallParts(NamedTuple):
    """What the look-ups in one store add to their common call."""

    requests: list[PendingRequest]
    writes: list[str]
    pulls: list[str]


class Lookup:
    """The reading of some ids' rows from one table.

    It does not refer to the table, which keeps its prefetched look-ups and must not be in a cycle.

    Attributes:
        rows: One for each of the route's ids, once the requests are answered and `finish` is called.
    """

    def __init__(self, table: Table, ids: np.ndarray) -> None:
        needs_unique = table.is_networked or table.options.min_count > 1
        self.route = RoutedIds.of(ids, table.num_servers) if needs_unique else RoutedIds.with_repeats(ids)
        self.rows = new_tensor((len(self.route.ids), table.width), table.dtype)
        self.prefetch: _Prefetch | None = None
        self._version = table.version
        self._pulls: list[PendingRequest] = []
        self._refreshes: dict[int, PendingRequest] = {}  # By the first row of their chunk.

    def pull_requests(self, table: Table) -> list[PendingRequest]:
        """The requests that read all the rows."""
        memory = bytes_of(self.rows)
        row_bytes = table.row_bytes
        pull = protocol.PullRows(table.key)
        self._pulls = []
        for server, start, stop in self.route.chunks(table.chunk_rows):
            into = memory[start * row_bytes : stop * row_bytes]
            self._pulls.append(PendingRequest(server, pull, NOTHING, into, self.route.id_bytes(start, stop)))
        return self._pulls

    def remaining_requests(self, table: Table, admits: bool) -> list[PendingRequest]:
        """The requests that are still to be sent. A table in this process may need none.

        Args:
            admits: Whether the ids are to be counted, and given rows.
        """
        if not table.is_networked and not table.has_admission_policy:  # Admission changes no value then.
            all_have_rows = table.client.read_local_rows(table.key, self.route.ids, self.rows.data_ptr())
            return self._admit_requests(table) if admits and not all_have_rows else []
        requests = self._admit_requests(table) if admits else []
        if not self.prefetch:
            return requests + self.pull_requests(table)
        self.prefetch.call.wait()
        worker = table.client.worker
        # In async mode without a staleness bound, a prefetched row is fresh enough.
        if table.version != self._version and (worker.is_sync or worker.staleness is not None):
            for pull, (_, start, _) in zip(self._pulls, self.route.chunks(table.chunk_rows), strict=True):
                refresh = protocol.Refresh(table.key, since=pull.result)
                self._refreshes[start] = PendingRequest(pull.server, refresh, ids=pull.ids)
        return [*requests, *self._refreshes.values()]

    def finish(self) -> None:
        """After the replies: overwrite the prefetched rows that have changed since."""
        rows = self.rows
        for start, refresh in self._refreshes.items():
            data = refresh.into
            if data:
                split = len(data) // (_POSITION_BYTES + rows[0].nbytes) * _POSITION_BYTES
                changed = tensor_of(data[split:], rows.dtype).view(-1, rows.shape[1])
                rows.index_copy_(0, tensor_of(data[:split], torch.int64) + start, changed)

    def _admit_requests(self, table: Table) -> list[PendingRequest]:
        route = self.route
        admit = protocol.Admit(table.key)
        counts = route.counts() if table.options.min_count > 1 else np.zeros(0, np.int64)
        requests = table.rule_requests()
        for server, start, stop in route.chunks(table.chunk_rows):
            data = counts[start:stop].view(np.uint8).data
            requests.append(PendingRequest(server, admit, data, None, route.id_bytes(start, stop)))
        return requests


def read(wanted: Sequence[tuple[Table, np.ndarray, bool]]) -> list[Lookup]:
    """Look up rows, in one call to each store.

    Args:
        wanted: For each look-up its table, its ids, and whether those are to be admitted.
    """
    lookups = [_take_prefetched(table, ids) or Lookup(table, ids) for table, ids, _ in wanted]
    calls: dict[StoreClient, _CallParts] = {}
    for lookup, (table, _, admits) in zip(lookups, wanted, strict=True):
        if admits and table.options.max_rows is not None:  # It may evict prefetched rows.
            table.version += 1
        requests = lookup.remaining_requests(table, admits)
        if not requests:
            continue
        if table.client not in calls:
            calls[table.client] = _CallParts([], [], [])
        parts = calls[table.client]
        parts.requests.extend(requests)
        parts.pulls.append(table.variable)
        if admits:
            parts.writes.append(table.variable)
    for client, (requests, writes, pulls) in calls.items():
        client.run(StoreCall(client, "look-up", requests, writes, RULE_VARIABLES if writes else (), pulls))
    for lookup in lookups:
        lookup.finish()
    return lookups


def prefetch(wanted: Sequence[tuple[Table, np.ndarray]]) -> None:
    """Begin to pull these ids' rows from each table, for a later `read` of the same ids."""
    by_client: dict[StoreClient, list[tuple[Table, np.ndarray, Lookup]]] = {}
    for table, ids in wanted:
        if table.is_networked:  # Rows that are in this process take no time to come.
            by_client.setdefault(table.client, []).append((table, ids, Lookup(table, ids)))
    for client, own in by_client.items():
        requests = [pull for table, _, lookup in own for pull in lookup.pull_requests(table)]
        variables = [table.variable for table, _, _ in own]
        call = client.post(StoreCall(client, "prefetch", requests, pulls=variables))
        for table, ids, lookup in own:
            lookup.prefetch = _Prefetch(ids.copy(), call)
            table.prefetched.append(lookup)


def _take_prefetched(table: Table, ids: np.ndarray) -> Lookup | None:
    for lookup in table.prefetched:
        if lookup.prefetch and np.array_equal(lookup.prefetch.ids, ids):
            table.prefetched.remove(lookup)
            return lookup
    return None
