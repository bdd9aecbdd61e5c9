"""Fetches the rows of a batch: of several tables in one call, now or ahead of time."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline.store import protocol
from paceline.store.client.client import Client
from paceline.store.client.operations import RULES, PendingRequest, StoreCall
from paceline.tables.routing import Route
from paceline.tables.table import Table
from paceline.values.memory import NOTHING, bytes_of, new_tensor, tensor_of


class Reading:
    """`rows` has one for each of the route's ids, once its requests are answered."""

    def __init__(self, table: Table, ids: np.ndarray) -> None:
        merges = table.client.progress or table.growth.min_count > 1
        self.route = Route.of(ids, table.servers) if merges else Route.unmerged(ids)
        self.version = table.version
        self.rows = new_tensor((len(self.route.ids), table.width), table.dtype)
        self.prefetch: tuple[np.ndarray, StoreCall] | None = None
        self._pulls: list[PendingRequest] = []
        self._refreshes: list[tuple[int, PendingRequest]] = []

    def pulling(self, table: Table) -> list[PendingRequest]:
        memory, nbytes, pull = bytes_of(self.rows), table.row_bytes, protocol.PullRows(table.key)
        self._pulls = [
            PendingRequest(
                server, pull, NOTHING, memory[start * nbytes : stop * nbytes], self.route.raw(start, stop)
            )
            for server, start, stop in self.route.chunks(table.chunk)
        ]
        return self._pulls

    def admitting(self, table: Table) -> list[PendingRequest]:
        route, admit = self.route, protocol.Admit(table.key)
        counts = route.counts() if table.growth.min_count > 1 else np.zeros(0, np.int64)
        return table.ruling() + [
            PendingRequest(
                server, admit, counts[start:stop].view(np.uint8).data, None, route.raw(start, stop)
            )
            for server, start, stop in route.chunks(table.chunk)
        ]

    def asking(self, table: Table, admits: bool) -> list[PendingRequest]:
        """What is still to be asked. In async mode without a bound, a prefetched row is fresh enough."""
        if not table.client.progress and not table.is_choosy:  # Admission then changes nothing that is read.
            is_whole = table.client.read_own(table.key, self.route.ids, self.rows.data_ptr())
            return self.admitting(table) if admits and not is_whole else []
        asks = self.admitting(table) if admits else []
        if not self.prefetch:
            return asks + self.pulling(table)
        self.prefetch[1].wait()
        place = table.client.place
        if table.version != self.version and (place.is_sync or place.staleness is not None):
            self._refreshes = [
                (start, PendingRequest(pull.server, protocol.Refresh(table.key, pull.result), ids=pull.ids))
                for pull, (_, start, _) in zip(self._pulls, self.route.chunks(table.chunk), strict=True)
            ]
        return asks + [refresh for _, refresh in self._refreshes]

    def finish(self) -> None:
        rows = self.rows
        for start, answer in self._refreshes:
            if data := answer.into:
                split = len(data) // (8 + rows[0].nbytes) * 8
                changed = tensor_of(data[split:], rows.dtype).view(-1, rows.shape[1])
                rows.index_copy_(0, tensor_of(data[:split], torch.int64) + start, changed)


def read(wanted: Sequence[tuple[Table, np.ndarray, bool]]) -> list[Reading]:
    """For each table, these ids' rows; and whether the ids are to be admitted."""
    readings = [_prefetched(table, ids) or Reading(table, ids) for table, ids, _ in wanted]
    calls: dict[Client, tuple[list[PendingRequest], list[str], list[str]]] = {}
    for reading, (table, _, admits) in zip(readings, wanted, strict=True):
        table.version += admits and table.growth.max_rows is not None  # It may evict prefetched rows.
        if asking := reading.asking(table, admits):
            asks, writes, pulls = calls.setdefault(table.client, ([], [], []))
            asks += asking
            writes += [table.variable] * admits
            pulls.append(table.variable)
    for client, (asks, writes, pulls) in calls.items():
        client.run(StoreCall(client, "look-up", asks, writes, RULES if writes else (), pulls))
    for reading in readings:
        reading.finish()
    return readings


def prefetch(wanted: Sequence[tuple[Table, np.ndarray]]) -> None:
    """Rows that are in this process take no time to come."""
    remote = [(table, ids, Reading(table, ids)) for table, ids in wanted if table.client.progress]
    for client in dict.fromkeys(table.client for table, _, _ in remote):
        own = [each for each in remote if each[0].client is client]
        asks = [pull for table, _, reading in own for pull in reading.pulling(table)]
        call = client.post(StoreCall(client, "prefetch", asks, pulls=[table.variable for table, *_ in own]))
        for table, ids, reading in own:
            reading.prefetch = ids.copy(), call
            table.prefetched.append(reading)


def _prefetched(table: Table, ids: np.ndarray) -> Reading | None:
    for reading in table.prefetched:
        if reading.prefetch and np.array_equal(reading.prefetch[0], ids):
            table.prefetched.remove(reading)
            return reading
    return None
