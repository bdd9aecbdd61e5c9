"""One worker's handle on a table in a store, and the pushing of its gradient."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from paceline.kernels.optim.row_updates import working_dtype
from paceline.kvstore import KVStore
from paceline.store import protocol
from paceline.store.client.client import Client
from paceline.store.client.operations import RULES, PendingRequest, StoreCall
from paceline.store.layout import dtype_of
from paceline.store.rules import TORCH_OPTIMIZERS, make_rule, plain_setting
from paceline.tables.gradients import Gradient, Gradients
from paceline.tables.routing import Route
from paceline.values.memory import bytes_of

if TYPE_CHECKING:
    from paceline.tables.lookup import Reading

MAX_PREFETCHED = 4

# The rule and rate that each client last sent for a name, which several modules may share.
_sent_rules: "weakref.WeakKeyDictionary[Client, dict[str, tuple]]" = weakref.WeakKeyDictionary()


def checked_rule(name: str, settings: Mapping[str, Any], before: protocol.Rule | None) -> protocol.Rule:
    if (rule := make_rule(name, settings, before)).name not in TORCH_OPTIMIZERS:
        raise ValueError(f"A table has no optimizer {name!r}. There are {', '.join(TORCH_OPTIMIZERS)}.")
    return rule


class Table:
    """`group` has the hyperparameters, where a scheduler may change them. They travel with the next change.

    Its `managers` are the open executors whose models have it.
    """

    _rule: protocol.Rule

    def __init__(self, store: KVStore, name: str, form: protocol.TensorSpec, rule: protocol.Rule) -> None:
        assert form.growth
        self.store, self.client, self.key, self.variable = store, store._client, (name,), repr((name,))
        self.form, self.growth, self.width = form, form.growth, form.shape[0]
        self.dtype, self.servers = dtype_of(form.dtype), len(self.client.links)
        self.working, self.row_bytes = working_dtype(self.dtype), self.width * self.dtype.itemsize
        self.is_choosy = self.growth.max_rows is not None or self.growth.min_count > 1
        self.chunk = max(1, self.client.block_bytes // ((self.width + 3) * self.working.itemsize))
        self.gradients, self.prefetched = Gradients(self.servers), deque["Reading"](maxlen=MAX_PREFETCHED)
        self.version = self.managers = 0  # The version counts this worker's changes of rows.
        self.rate = 1.0  # Multiplies the learning rate that is sent.
        self.group: dict[str, Any] = {}
        self._sent = _sent_rules.setdefault(self.client, {})
        self.set_rule(rule)

    @property
    def name(self) -> str:
        """The table's name in its store."""
        return self.key[0]

    @contextlib.contextmanager
    def managed(self, lr_scale: float) -> Iterator[None]:
        """While an executor trains this table. Its learning rate is then multiplied by `lr_scale`."""
        self.managers += 1
        self.rate = lr_scale
        try:
            yield
        finally:
            self.managers -= 1
            if not self.managers:
                self.rate = 1.0

    @property
    def admits_late(self) -> bool:
        """Whether ids are counted with their gradient, and not at their look-up.

        A filler's must not count, and a look-up must not change what the others of its round read or update.
        """
        place = self.client.place
        return bool(self.managers) or (self.is_choosy and place.is_sync and place.size > 1)

    def rule(self) -> protocol.Rule:
        settings = {label: self.group[label] for label in self._rule.settings}
        if settings != self._rule.settings:
            self._rule = protocol.Rule(
                self._rule.name, {k: plain_setting(k, each) for k, each in settings.items()}
            )
        return self._rule

    def set_rule(self, rule: protocol.Rule) -> None:
        self._rule = rule
        self.group.update(rule.settings)

    def ruling(self) -> list[PendingRequest]:
        """What must go before a change. A worker that only reads never touches the trainers' optimizer."""
        if (rule := self.rule(), self.rate) == self._sent.get(self.variable):
            return []
        self._sent[self.variable] = rule, self.rate
        rule = protocol.Rule(rule.name, rule.settings | {"lr": rule.settings["lr"] * self.rate})
        return self.client.to_all(protocol.SetRule(rule, [self.key]))

    def change(self, name: str, asks: list[PendingRequest]) -> None:
        self.version += 1
        self.client.run(StoreCall(self.client, name, asks, writes=[self.variable], reads=RULES))

    def query(self, name: str, asks: list[PendingRequest]) -> list[PendingRequest]:
        self.client.run(StoreCall(self.client, name, asks, pulls=[self.variable]))
        return asks

    def gradient(self) -> Gradient:
        if total := self.gradients.total():
            return total
        nothing = Route.of(np.zeros(0, np.int64), self.servers)
        return Gradient(nothing, torch.zeros(0, self.width, dtype=self.working, device="cpu"), None)

    def pushing(self) -> list[PendingRequest]:
        """Every server gets the push, even with no rows: it is a round, and a step unless all are idle."""
        is_idle, (route, rows, counts) = not self.gradients, self.gradients.unmerged() or self.gradient()
        if self.growth.min_count > 1:
            seen = rows.new_zeros(len(rows)) if counts is None else torch.from_numpy(counts).to(rows.dtype)
            rows = torch.cat([rows, seen[:, None]], 1)
        data, nbytes, asks = bytes_of(rows), rows.shape[1] * rows.itemsize, self.ruling()
        for server, start, stop in route.chunks(self.chunk, at_least_one=True):
            push = protocol.PushRows(self.key, stop == route.bounds[server + 1], is_idle)
            asks.append(
                PendingRequest(
                    server, push, data[start * nbytes : stop * nbytes], None, route.raw(start, stop)
                )
            )
        self.gradients.clear()
        self.version += 1
        return asks


def pushes(tables: Iterable[Table]) -> list[StoreCall]:
    """One call for each store, which takes these tables' gradients."""
    calls, groups = [], dict[Client, list[Table]]()
    for table in tables:
        groups.setdefault(table.client, []).append(table)
    for client, group in groups.items():
        asks = [each for table in group for each in table.pushing()]
        calls.append(StoreCall(client, "step of tables", asks, [table.variable for table in group], RULES))
    return calls


def step(tables: Iterable[Table]) -> None:
    """A worker with no gradient still joins a round that others may be waiting for."""
    due = (t for t in tables if t.gradients or (t.client.place.is_sync and t.client.place.size > 1))
    for call in pushes(due):
        call.client.run(call, waits_for_others=False)


def push_calls(tables: Iterable[Table]) -> list[StoreCall]:
    """One call for each store, which takes these tables' gradients."""
    return pushes(tables)
