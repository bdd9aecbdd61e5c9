"""Orders the keys of an `nccl` store's calls by priority, and cuts them into groups that launch together."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from paceline.graph.ready_queue import ReadyQueue
from paceline.graph.ssa import Node, Operation, Versions
from paceline.store.client.keys import Entry
from paceline.store.rules import Updater
from paceline.work import Progress, Work

GROUP_BYTES = 64 << 20  # Each GPU holds a flat copy of a group. A larger key is a group by itself.


@dataclass(eq=False)
class Item:
    """One key of one call: push `values` if there are any, and then pull into `outs`.

    The rest is as it was at the call: the `streams` of the caller, and the store's settings.
    """

    entry: Entry
    values: Sequence[Tensor]
    outs: Sequence[Tensor]
    streams: Sequence[Any] = ()
    updater: Updater | None = None
    compressor: Any = None
    call: "Launch" = field(init=False)


class Launch(Work):
    left = 0
    owner: object = None  # Kept from the garbage collector, which would close it.
    failure: BaseException | None = None


class Launches:
    """A key's pushes and pulls keep their order. `launch` gets keys that do not depend on each other."""

    def __init__(self, launch: Callable[[list[Item]], None]) -> None:
        self._launch, self._lock = launch, threading.Lock()
        self._versions, self._agenda = Versions(), ReadyQueue()
        self._items: dict[Node, Item] = {}
        self.progress = Progress("paceline-nccl-store", lambda: bool(self._items), self._advance)

    def post(self, items: Sequence[Item], priority: int, outputs: list[Any]) -> Launch:
        self.progress.refuse_nesting()
        call = Launch(self.progress, outputs)
        call.left = len(items)
        with self._lock:
            for item in items:
                item.call, key = call, (item.entry.variable,)
                reads, writes = ((), key) if item.values else (key, ())
                node = self._versions.place(Operation("key", _nothing, reads, writes, priority, inline=True))
                self._items[node] = item
                self._agenda.add(node)
        if not items:
            call.complete()
        return call

    def settle(self) -> None:
        """Launch all that is pending. Failures stay with their calls."""
        self.progress.refuse_nesting()
        with self.progress.turn:
            while self._items:
                self._advance()

    def _advance(self) -> None:
        with self._lock:
            ready = list(iter(lambda: self._agenda.take(inline=True), None))
        for nodes in _groups(ready, self._items):
            failure: BaseException | None = None
            try:
                self._launch([self._items[node] for node in nodes])
            except BaseException as error:
                failure = error
            self._finish(nodes, failure)

    def _finish(self, nodes: list[Node], failure: BaseException | None) -> None:
        for node in nodes:
            with self._lock:
                self._agenda.finish(node)
                self._versions.retire(node)
                node.readers.clear()
                call = self._items.pop(node).call
            call.left, call.failure = call.left - 1, call.failure or failure
            if not call.left:
                call.complete(call.failure)


def _groups(ready: list[Node], items: dict[Node, Item]) -> list[list[Node]]:
    """Each of one dtype, in the order of their first keys."""
    groups: list[list[Node]] = []
    filling: dict[Any, tuple[list[Node], int]] = {}
    for node in ready:
        entry = items[node].entry
        nbytes = entry.shape.numel() * entry.dtype.itemsize
        group, held = filling.get(entry.dtype, ([], 0))
        if not group or held + nbytes > GROUP_BYTES:
            group, held = [], 0
            groups.append(group)
        group.append(node)
        filling[entry.dtype] = group, held + nbytes
    return groups


def _nothing() -> None:
    pass
