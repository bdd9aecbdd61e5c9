"""Fetches the rows of a batch: of several tables in one call, now or ahead of time."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline.store import requests as ask
from paceline.store.calls import RULES, Ask, Call
from paceline.store.client import Client
from paceline.tables.routes import Route
from paceline.tables.table import Table
from paceline.values.memory import NOTHING, bytes_of, new_tensor, tensor_of


class Reading:
    """`rows` has one for each of the route's ids, once its requests are answered."""

    def __init__(self, table: Table, ids: np.ndarray) -> None:
        merges = table.client.progress or table.growth.min_count > 1
        self.route = Route.of(ids, table.servers) if merges else Route.unmerged(ids)
        self.version = table.version
        self.rows = new_tensor((len(self.route.ids), table.width), table.dtype)
        self.prefetch: tuple[np.ndarray, Call] | None = None
        memory, nbytes, pull = (
            bytes_of(self.rows),
            table.width * table.dtype.itemsize,
            ask.PullRows(table.key),
        )
        self._chunks = list(self.route.chunks(table.chunk))
        self.pulls = [
            Ask(server, pull, NOTHING, memory[start * nbytes : stop * nbytes], self.route.raw(start, stop))
            for server, start, stop in self._chunks
        ]
        self._refreshes: list[Ask] = []

    def admitting(self, table: Table) -> list[Ask]:
        counts = self.route.counts() if table.growth.min_count > 1 else np.zeros(0, np.int64)
        return table.ruling() + [
            Ask(pull.server, ask.Admit(table.key), counts[start:stop].view(np.uint8).data, None, pull.ids)
            for pull, (_, start, stop) in zip(self.pulls, self._chunks, strict=True)
        ]

    def asking(self, table: Table) -> list[Ask]:
        """What is still to be asked. In async mode without a bound, a prefetched row is fresh enough."""
        if not self.prefetch:
            return self.pulls
        self.prefetch[1].wait()
        place = table.client.place
        if table.version != self.version and (place.is_sync or place.staleness is not None):
            self._refreshes = [Ask(p.server, ask.Refresh(table.key, p.result), ids=p.ids) for p in self.pulls]
        return self._refreshes

    def finish(self) -> None:
        rows = self.rows
        for answer, (_, start, _) in zip(self._refreshes, self._chunks, strict=False):
            if data := answer.into:
                split = len(data) // (8 + rows[0].nbytes) * 8
                changed = tensor_of(data[split:], rows.dtype).view(-1, rows.shape[1])
                rows.index_copy_(0, tensor_of(data[:split], torch.int64) + start, changed)


def read(wanted: Sequence[tuple[Table, np.ndarray, bool]]) -> list[Reading]:
    """For each table, these ids' rows; and whether the ids are to be admitted."""
    readings = [_prefetched(table, ids) or Reading(table, ids) for table, ids, _ in wanted]
    calls: dict[Client, tuple[list[Ask], list[str], list[str]]] = {}
    for reading, (table, _, admits) in zip(readings, wanted, strict=True):
        asks, writes, pulls = calls.setdefault(table.client, ([], [], []))
        table.version += admits and table.growth.max_rows is not None  # It may evict prefetched rows.
        asking = reading.asking(table)
        if admits:
            asks += reading.admitting(table)
            writes.append(table.variable)
        asks += asking
        pulls.append(table.variable)
    for client, (asks, writes, pulls) in calls.items():
        if asks:
            client.run(Call(client, "look-up", asks, writes, RULES if writes else (), pulls))
    for reading in readings:
        reading.finish()
    return readings


def prefetch(wanted: Sequence[tuple[Table, np.ndarray]]) -> None:
    """Rows that are in this process take no time to come."""
    remote = [(table, ids, Reading(table, ids)) for table, ids in wanted if table.client.progress]
    for client in dict.fromkeys(table.client for table, _, _ in remote):
        own = [each for each in remote if each[0].client is client]
        asks, pulls = [pull for *_, reading in own for pull in reading.pulls], [t.variable for t, *_ in own]
        call = client.post(Call(client, "prefetch", asks, pulls=pulls))
        for table, ids, reading in own:
            reading.prefetch = ids.copy(), call
            table.prefetched.append(reading)


def _prefetched(table: Table, ids: np.ndarray) -> Reading | None:
    for reading in table.prefetched:
        if reading.prefetch and np.array_equal(reading.prefetch[0], ids):
            table.prefetched.remove(reading)
            return reading
    return None
