"""The `nccl` KVStore."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline import gpu
from paceline.kernels.optim.rules import ROWWISE
from paceline.store.api import KVStore
from paceline.store.client import pieces as states
from paceline.store.client.arguments import (
    all_writable,
    is_list,
    users_of,
)
from paceline.store.client.client import Client
from paceline.store.client.keys import Entry
from paceline.store.client.pieces import State
from paceline.store.nccl.launch_queue import Item, Launches
from paceline.store.nccl.root_gpu import Root
from paceline.store.rules import Updater

Paired = Mapping[Entry, list[Any]]

_DTYPES = frozenset(
    [
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
        torch.int8,
        torch.uint8,
        torch.int32,
        torch.int64,
    ]
)


class NcclStore(KVStore):
    """A key's value and state move to the root GPU at its first dense push.

    They move back to the host for what only the host does: rows, other dtypes than NCCL's, and saving.
    """

    def __init__(self, client: Client) -> None:
        super().__init__("nccl", client)
        self._roots = roots = list[Root]()  # One, from the first push on.
        self._launches = Launches(lambda items: roots[0].launch(items))
        self._stop = weakref.finalize(self, self._launches.progress.stop)
        self._stop.atexit = False

    def push(self, key: Any, value: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        pushes = self._paired(key, value, may_be_sparse=True)
        if self._admit(pushes, {}, priority):
            return self._launch(pushes, {}, priority, None, async_op)
        return super().push(key, value, priority, async_op=async_op)

    def pull(self, key: Any, out: Any = None, priority: int = 0, *, async_op: bool = False) -> Any:
        pulls = self._outs(key, out := self._new_outs(key) if out is None else out)
        if self._admit({}, pulls, priority):
            return self._launch({}, pulls, priority, out, async_op)
        return super().pull(key, out, priority, async_op=async_op)

    def pushpull(
        self, key: Any, value: Any, out: Any = None, priority: int = 0, *, async_op: bool = False
    ) -> Any:
        pushes = self._paired(key, value, may_be_sparse=out is not None)
        pulls = all_writable(pushes) if out is None else self._outs(key, out)
        if not self._admit(pushes, pulls, priority):
            return super().pushpull(key, value, out, priority, async_op=async_op)
        if out is not None and _feeds_another(pushes, pulls):  # An earlier group would overwrite it.
            return self._pushpull_apart(pushes, pulls, priority, out, async_op)
        return self._launch(pushes, pulls, priority, value if out is None else out, async_op)

    def row_sparse_pull(self, key: Any, row_ids: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        self._to_host(map(self._keys.find, key if is_list(key) else [key]))
        return super().row_sparse_pull(key, row_ids, priority, async_op=async_op)

    def read_state(self, key: Any) -> State:
        self._to_host([self._keys.find(key)])
        return super().read_state(key)

    def state_outline(self) -> dict[str, Any]:
        self._to_host()
        return super().state_outline()

    def state_pieces(self, rank: int, size: int) -> Iterator[Any]:
        self._to_host()
        return super().state_pieces(rank, size)

    def load_pieces(self, pieces: Iterable[Any]) -> None:
        self._to_host()
        super().load_pieces(pieces)

    def barrier(self) -> None:
        self._launches.settle()
        super().barrier()

    def close(self) -> None:
        self._drop()
        super().close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._drop()
        super().__exit__(kind, error, traceback)

    def _drop(self) -> None:
        self._launches.settle()
        self._stop()
        self._roots.clear()

    def _admit(self, pushes: Paired, pulls: Paired, priority: int) -> bool:
        """Check a call, and move its keys to where it will run. Return whether that is the GPUs."""
        self._client.require_open()
        self._check_push(pushes, priority)
        entries = list(pushes or pulls)
        if not all(self._suits_gpus(entry, pushes.get(entry, ())) for entry in entries):
            self._to_host(entries)
            return False
        numbers = self._check_devices(pushes, pulls)
        if not numbers:
            return False
        if not self._roots:
            self._roots.append(Root(numbers))
        for entry in entries:
            if entry not in self._roots[0].held:
                self._roots[0].hold(entry, super().pull(entry.key), super().read_state(entry.key))
        return True

    def _suits_gpus(self, entry: Entry, values: Iterable[Any]) -> bool:
        rule = self._optimizers.of(entry.key)
        is_dense = all(isinstance(value, Tensor) for value in values)
        return is_dense and entry.dtype in _DTYPES and not (rule and rule.name == ROWWISE)

    def _check_devices(self, pushes: Paired, pulls: Paired) -> list[int]:
        """The store's GPUs, which its first push fixes."""
        fixed = self._roots[0].numbers if self._roots else []
        for entry, values in pushes.items():
            given = sorted(set(map(gpu.index, values)))
            if given[0] < 0:
                raise ValueError(
                    f"The nccl store sums tensors on GPUs, but key {entry.key!r} was given one that is not. "
                    'Use "local" or "device".'
                )
            if given != (fixed := fixed or given):
                raise ValueError(_changed(entry, "pushed from", given, fixed))
        for entry, outs in pulls.items() if fixed else ():
            if not (wanted := set(map(gpu.index, outs)) - {-1}).issubset(fixed):
                raise ValueError(_changed(entry, "pulled to", sorted(wanted), fixed))
        return fixed

    def _launch(self, pushes: Paired, pulls: Paired, priority: int, out: Any, async_op: bool) -> Any:
        streams, items = list(map(gpu.stream, self._roots[0].devices)), []
        updaters: dict[int, Updater] = {}
        assert self._client.keeper
        for entry in pushes or pulls:
            items.append(item := Item(entry, pushes.get(entry, ()), pulls.get(entry, ()), streams))
            if pushes and (rule := self._optimizers.of(entry.key)):
                if id(rule) not in updaters:
                    updaters[id(rule)] = Updater(rule, self._client.keeper.customs)
                item.updater = updaters[id(rule)]
            item.compressor = self._compressor if entry.dtype.is_floating_point else None
        outputs = [] if out is None else list(out) if is_list(out) else [out]
        call = self._launches.post(items, int(priority), outputs)
        self._launches.progress.post()
        if async_op:
            call.owner = self
            return call
        call.wait()
        return out

    def _pushpull_apart(self, pushes: Paired, pulls: Paired, priority: int, out: Any, async_op: bool) -> Any:
        self._launch(pushes, {}, priority, None, False)
        return self._launch({}, pulls, priority, out, async_op)

    def _to_host(self, entries: Iterable[Entry] | None = None) -> None:
        self._launches.settle()
        held = self._roots[0].held if self._roots else {}
        for entry in list(held if entries is None else entries):
            if entry in held:
                piece = states.as_piece(entry, held[entry].state, held[entry].value)
                states.write_pieces(self._client, self._keys, [piece])
                del held[entry]


def _feeds_another(pushes: Paired, pulls: Paired) -> bool:
    """Whether a key is pulled into a tensor that another key is pushed from."""
    users = users_of(pushes)
    return any(users.get(out.data_ptr(), entry) is not entry for entry, outs in pulls.items() for out in outs)


def _changed(entry: Entry, verb: str, given: list[int], fixed: list[int]) -> str:
    return (
        f"This nccl store works on GPUs {fixed}, as in its first push, but key {entry.key!r} is {verb} GPUs "
        f'{given}. Create another store for those, or use "device".'
    )
