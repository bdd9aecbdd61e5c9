"""One worker's handle on a table in a store, and the pushing of its gradient."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from paceline.kernels.dtypes import working_dtype
from paceline.kernels.optim.registry import RULES_BY_NAME
from paceline.kernels.optim.settings import plain_setting
from paceline.store import protocol
from paceline.store.api import KVStore, client_of, declare_table
from paceline.store.client.client import StoreClient
from paceline.store.client.operations import RULE_VARIABLES, PendingRequest, StoreCall
from paceline.store.layout import dtype_of
from paceline.store.rules import make_rule
from paceline.tables.gradients import GradientAccumulator, RowGradient
from paceline.tables.routing import RoutedIds
from paceline.values.memory import bytes_of

if TYPE_CHECKING:
    from paceline.tables.lookup import Lookup

MAX_PREFETCHED = 4

# The rule and the factor of its rate that each client last sent for a name, which several modules may share.
_sent_rules: "weakref.WeakKeyDictionary[StoreClient, dict[str, tuple[protocol.Rule, float]]]" = (
    weakref.WeakKeyDictionary()
)


def checked_rule(name: str, settings: Mapping[str, Any], before: protocol.Rule | None) -> protocol.Rule:
    """The rule for an optimizer's name and hyperparameters. It keeps those of `before`, if that is the same.

    Raises:
        TypeError, ValueError: A table has no such optimizer, or it takes no such hyperparameters.
    """
    rule = make_rule(name, settings, before)
    if rule.name not in RULES_BY_NAME:
        raise ValueError(f"A table has no optimizer {name!r}. There are {', '.join(RULES_BY_NAME)}.")
    return rule


class Table:
    """One worker's handle on an embedding table in a store. All of the store's workers make it together.

    Attributes:
        is_networked: Whether any of the store's servers or workers is in another process.
        key: The table's key in the store.
        variable: Stands for the table where the client orders its calls.
        width: How many values a row has.
        working_dtype: That of gradients and optimizer state.
        has_admission_policy: Whether it has `max_rows` or `min_count`, so that not every id gets a row.
        chunk_rows: The most rows that one request carries.
        prefetched: Look-ups that were begun ahead of their call.
        version: Counts this worker's changes of rows, which make prefetched rows stale.
        param_group: The hyperparameters, where a scheduler may change them. They travel with the next change.
    """

    _rule: protocol.Rule

    def __init__(self, store: KVStore, name: str, spec: protocol.TensorSpec, rule: protocol.Rule) -> None:
        assert spec.table_options
        declare_table(store, name, spec)
        self.store = store
        self.client = client_of(store)
        self.num_servers = self.client.num_servers
        self.is_networked = self.client.is_networked
        self.name = name
        self.key = (name,)
        self.variable = repr(self.key)

        self.spec = spec
        self.options = spec.table_options
        self.width = spec.shape[0]
        self.dtype = dtype_of(spec.dtype)
        self.working_dtype = working_dtype(self.dtype)
        self.row_bytes = self.width * self.dtype.itemsize
        self.has_admission_policy = self.options.max_rows is not None or self.options.min_count > 1
        pushed_row_bytes = (self.width + 3) * self.working_dtype.itemsize  # With its id and its count.
        self.chunk_rows = max(1, self.client.block_bytes // pushed_row_bytes)

        self.gradients = GradientAccumulator(self.num_servers)
        self.prefetched: deque[Lookup] = deque(maxlen=MAX_PREFETCHED)
        self.version = 0
        self.param_group: dict[str, Any] = {}
        self._num_executors = 0
        self._lr_factor = 1.0
        self._sent_rules = _sent_rules.setdefault(self.client, {})
        self.set_rule(rule)

    @contextlib.contextmanager
    def managed(self, lr_factor: float) -> Iterator[None]:
        """A block in which an executor trains this table, at `lr_factor` times its learning rate."""
        self._num_executors += 1
        self._lr_factor = lr_factor
        try:
            yield
        finally:
            self._num_executors -= 1
            if not self._num_executors:
                self._lr_factor = 1.0

    @property
    def is_managed(self) -> bool:
        """Whether it is in the model of an open executor."""
        return self._num_executors > 0

    @property
    def has_sync_peers(self) -> bool:
        """Whether each step is a round that other workers take part in."""
        worker = self.client.worker
        return worker.is_sync and worker.size > 1

    @property
    def admits_at_step(self) -> bool:
        """Whether ids are counted with their gradient, and not at their look-up.

        The ids of a filler, the batch that a rank with no samples runs, must not count. And a look-up must
        not change what the other workers of its round read or update.
        """
        return self._num_executors > 0 or (self.has_admission_policy and self.has_sync_peers)

    def rule(self) -> protocol.Rule:
        """The optimizer, with the hyperparameters that `param_group` now has."""
        settings = {name: self.param_group[name] for name in self._rule.settings}
        if settings != self._rule.settings:
            plain = {name: plain_setting(name, value) for name, value in settings.items()}
            self._rule = protocol.Rule(self._rule.name, plain)
        return self._rule

    def set_rule(self, rule: protocol.Rule) -> None:
        """Change the optimizer. The servers learn of it with the next change of rows."""
        self._rule = rule
        self.param_group.update(rule.settings)

    def rule_requests(self) -> list[PendingRequest]:
        """The requests that send a changed optimizer, which must go before any change of rows.

        So a worker that only reads never touches the trainers' optimizer.
        """
        rule = self.rule()
        if (rule, self._lr_factor) == self._sent_rules.get(self.variable):
            return []
        self._sent_rules[self.variable] = rule, self._lr_factor
        scaled = protocol.Rule(rule.name, rule.settings | {"lr": rule.settings["lr"] * self._lr_factor})
        return self.client.to_all(protocol.SetRule(scaled, [self.key]))

    def change(self, name: str, requests: list[PendingRequest]) -> None:
        """Run requests that write the table. `name` is what an error calls them."""
        self.version += 1
        self.client.run(StoreCall(self.client, name, requests, writes=[self.variable], reads=RULE_VARIABLES))

    def query(self, name: str, requests: list[PendingRequest]) -> list[PendingRequest]:
        """Run requests that read the table, and return them answered."""
        self.client.run(StoreCall(self.client, name, requests, pulls=[self.variable]))
        return requests

    def gradient(self) -> RowGradient:
        """This worker's gradient so far, which may have no rows."""
        total = self.gradients.total()
        if total:
            return total
        no_ids = RoutedIds.of(np.zeros(0, np.int64), self.num_servers)
        return RowGradient(no_ids, torch.zeros(0, self.width, dtype=self.working_dtype, device="cpu"), None)

    def push_requests(self) -> list[PendingRequest]:
        """The requests that push the gradient, which is cleared.

        Every server gets the push, even with no rows: it is a round, and a step unless all workers are idle.
        """
        is_idle = not self.gradients
        route, rows, counts = self.gradients.total_with_repeats() or self.gradient()
        if self.options.min_count > 1:  # The counts travel as a last column.
            seen = rows.new_zeros(len(rows)) if counts is None else torch.from_numpy(counts).to(rows.dtype)
            rows = torch.cat([rows, seen[:, None]], 1)
        data = bytes_of(rows)
        row_bytes = rows.shape[1] * rows.itemsize
        requests = self.rule_requests()
        for server, start, stop in route.chunks(self.chunk_rows, at_least_one=True):
            is_last = stop == route.bounds[server + 1]
            push = protocol.PushRows(self.key, is_last, is_idle)
            chunk = data[start * row_bytes : stop * row_bytes]
            requests.append(PendingRequest(server, push, chunk, None, route.id_bytes(start, stop)))
        self.gradients.clear()
        self.version += 1
        return requests


def push_calls(tables: Iterable[Table]) -> list[StoreCall]:
    """One call for each store, which takes these tables' gradients."""
    by_client: dict[StoreClient, list[Table]] = {}
    for table in tables:
        by_client.setdefault(table.client, []).append(table)
    calls = []
    for client, own in by_client.items():
        requests = [request for table in own for request in table.push_requests()]
        calls.append(
            StoreCall(client, "step of tables", requests, [table.variable for table in own], RULE_VARIABLES)
        )
    return calls


def step(tables: Iterable[Table]) -> None:
    """Push these tables' gradients. A worker with none still joins a round that others may be waiting for."""
    for call in push_calls(table for table in tables if table.gradients or table.has_sync_peers):
        call.client.run(call, waits_for_others=False)
