"""The store of the tables that are given none."""

import os
import weakref
from collections import Counter

from paceline import job, kvstore
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.store import protocol
from paceline.store.client.operations import RULES, StoreCall
from paceline.tables.table import Table

_EMPTY = protocol.TableHeader(0, 0, 0, 0.0, None, 0, 0.0, 0)


class _Home:
    """A job's tables share one store, so that they can travel together. Each module has rows of its own."""

    def __init__(self) -> None:
        self.store, self.names = kvstore.create("dist_sync"), Counter[str]()
        self.tables: dict[str, weakref.ref[Table]] = {}

    def sweep(self, group: Group) -> None:
        """Free the rows of the modules that every rank has dropped."""
        dropped = gather_json(group, [name for name, table in self.tables.items() if table() is None])
        client = self.store._client
        for name in sorted(set(dropped[0]).intersection(*dropped)):
            del self.tables[name]
            if not group.rank:
                client.run(
                    StoreCall(client, "clear", client.to_all(protocol.Clear((name,), _EMPTY)), writes=RULES)
                )


_homes: "weakref.WeakKeyDictionary[Group, _Home]" = weakref.WeakKeyDictionary()


def declared(store: kvstore.KVStore, name: str, form: protocol.TensorSpec, rule: protocol.Rule) -> Table:
    store._keys.declare({(name,): form}, {})
    return Table(store, name, form, rule)


def at_home(name: str, form: protocol.TensorSpec, rule: protocol.Rule) -> Table:
    """Called by all ranks."""
    if job.is_alone():
        raise ValueError(
            "All ranks make a table together. For one alone, pass store=paceline.kvstore.create()."
        )
    group = job.group()
    if group.size == 1 and not os.environ.get(SERVERS_VARIABLE):
        return declared(kvstore.create(), name, form, rule)
    agree_on_items(
        group, {"The table": f"{name!r}, {form}"}, "All ranks must make the same tables in one order."
    )
    home = _homes.get(group) or _homes.setdefault(group, _Home())
    home.sweep(group)
    home.names[name] += 1
    table = declared(home.store, label := f"{name} {home.names[name]}", form, rule)
    home.tables[label] = weakref.ref(table)
    return table
