"""The store of the tables that are given none."""

import os
import weakref
from collections import Counter

from paceline import job, kvstore
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.store import protocol
from paceline.store.api import client_of
from paceline.store.client.operations import RULE_VARIABLES, StoreCall
from paceline.tables.table import Table

_EMPTY = protocol.TableHeader(
    rows=0, candidates=0, seed=0, scale=0.0, optimizer=None, states=0, initial=0.0, step=0
)


class _DefaultStore:
    """A synchronous store that a job's tables share, so that their requests can travel together."""

    def __init__(self) -> None:
        self._store = kvstore.create("dist_sync")
        self._uses_of_name = Counter[str]()
        self._tables: dict[str, weakref.ref[Table]] = {}

    def add(self, name: str, spec: protocol.TensorSpec, rule: protocol.Rule) -> Table:
        """A new table. Its name is numbered, so that each module has rows of its own."""
        self._uses_of_name[name] += 1
        table = Table(self._store, f"{name} {self._uses_of_name[name]}", spec, rule)
        self._tables[table.name] = weakref.ref(table)
        return table

    def free_dropped_tables(self, group: Group) -> None:
        """Free the rows of the modules that every rank has dropped."""
        dropped = gather_json(group, [name for name, table in self._tables.items() if table() is None])
        client = client_of(self._store)
        for name in sorted(set(dropped[0]).intersection(*dropped)):
            del self._tables[name]
            if group.rank == 0:
                requests = client.to_all(protocol.Clear((name,), _EMPTY))
                client.run(StoreCall(client, "clear", requests, writes=RULE_VARIABLES))


_stores: "weakref.WeakKeyDictionary[Group, _DefaultStore]" = weakref.WeakKeyDictionary()


def make_table(name: str, spec: protocol.TensorSpec, rule: protocol.Rule) -> Table:
    """A table in the job's default store, or in a job of one in a local store. Called by all ranks.

    Raises:
        ValueError: One rank calls it alone, as inside `paceline.once`.
        MismatchError: The ranks make different tables.
    """
    if job.is_alone():
        raise ValueError(
            "All ranks make a table together. For one alone, pass store=paceline.kvstore.create()."
        )
    group = job.group()
    if group.size == 1 and not os.environ.get(SERVERS_VARIABLE):
        return Table(kvstore.create(), name, spec, rule)
    advice = "All ranks must make the same tables in one order."
    agree_on_items(group, {"The table": f"{name!r}, {spec}"}, advice)
    if group not in _stores:
        _stores[group] = _DefaultStore()
    _stores[group].free_dropped_tables(group)
    return _stores[group].add(name, spec, rule)
