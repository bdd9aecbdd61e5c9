"""Orders the keys of an `nccl` store's calls by priority, and batches those that can launch together."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.graph.online import OnlineScheduler
from paceline.graph.ssa import Node
from paceline.store.client.keys import KeyEntry
from paceline.store.client.transfers import PushCompressor
from paceline.store.rules import Updater
from paceline.work import Progress, Work

MAX_LAUNCH_BYTES = 64 << 20  # Each GPU holds a flat copy of a launch's keys. A larger key launches alone.


class NcclStoreCall(Work):
    """The `Work` of one call, which completes when all of its keys have been launched and have ended."""

    num_remaining = 0
    failure: BaseException | None = None  # That of the first launch to fail.
    owner: object = None  # The store, kept from the garbage collector, which would close it.


@dataclass(eq=False)
class KeyOperation:
    """One key of one call: push `values` if there are any, and then pull into `outs`.

    The other fields are as they were at the call, since it may be launched later and on another thread.
    """

    entry: KeyEntry
    values: Sequence[Tensor]
    outs: Sequence[Tensor]
    streams: Sequence[Any]  # The caller's current stream on each of the store's GPUs.
    updater: Updater | None
    compressor: PushCompressor | None
    call: NcclStoreCall = field(init=False)


class LaunchQueue:
    """The operations that have yet to run. Those on one key keep their order.

    Args:
        launch: Runs operations of one dtype that do not depend on each other, and waits for them. It is
            called by a thread that waits for a call, or else by a background thread.
    """

    def __init__(self, launch: Callable[[list[KeyOperation]], None]) -> None:
        self._launch = launch
        self._lock = threading.Lock()
        self._scheduler = OnlineScheduler()
        self._pending: dict[Node, KeyOperation] = {}
        self.progress = Progress("paceline-nccl-store", lambda: bool(self._pending), self._launch_ready)

    def post(self, operations: Sequence[KeyOperation], priority: int, outputs: list[Any]) -> NcclStoreCall:
        """Queue the operations of one call, and return its `Work`, whose result is `outputs`."""
        self.progress.refuse_nesting()
        call = NcclStoreCall(self.progress, outputs)
        call.num_remaining = len(operations)
        with self._lock:
            for operation in operations:
                operation.call = call
                variables = (operation.entry.variable,)
                if operation.values:
                    node = self._scheduler.add("push", writes=variables, priority=priority)
                else:
                    node = self._scheduler.add("pull", reads=variables, priority=priority)
                self._pending[node] = operation
        if not operations:
            call.complete()
        self.progress.post()
        return call

    def wait_all(self) -> None:
        """Run all that is pending. Failures stay with their calls."""
        self.progress.refuse_nesting()
        with self.progress.lock:
            while self._pending:
                self._launch_ready()

    def _launch_ready(self) -> None:
        with self._lock:
            ready = self._scheduler.take_ready()
        for nodes in self._batches(ready):
            failure: BaseException | None = None
            try:
                self._launch([self._pending[node] for node in nodes])
            except BaseException as error:
                failure = error
            for node in nodes:
                self._finish(node, failure)

    def _batches(self, ready: list[Node]) -> list[list[Node]]:
        """Batches of one dtype each, in the order of their first operations."""
        batches: list[list[Node]] = []
        open_batches: dict[torch.dtype, list[Node]] = {}
        open_bytes: dict[torch.dtype, int] = {}
        for node in ready:
            entry = self._pending[node].entry
            dtype = entry.dtype
            nbytes = entry.shape.numel() * dtype.itemsize
            if dtype not in open_batches or open_bytes[dtype] + nbytes > MAX_LAUNCH_BYTES:
                open_batches[dtype] = []
                open_bytes[dtype] = 0
                batches.append(open_batches[dtype])
            open_batches[dtype].append(node)
            open_bytes[dtype] += nbytes
        return batches

    def _finish(self, node: Node, failure: BaseException | None) -> None:
        with self._lock:
            self._scheduler.finish(node)
            call = self._pending.pop(node).call
        call.failure = call.failure or failure
        call.num_remaining -= 1
        if not call.num_remaining:
            call.complete(call.failure)
