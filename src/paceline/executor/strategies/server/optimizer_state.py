"""Shows the servers' optimizer state in `optimizer.state`, and sends back what the program puts there."""

import contextlib
from collections import UserDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from paceline.errors import PeerError
from paceline.executor.strategies.server.keys import Key
from paceline.kvstore import KVStore, State


class Entry(UserDict[str, Any]):
    """One parameter's state. It is fetched when first looked at after a step."""

    def __init__(self, fetch: Callable[[], dict[str, Any]]) -> None:
        self._fetch = fetch
        self.fetched: dict[str, Any] | None = None
        self._stamp: list[tuple] = []

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        if self.fetched is None:
            self.fetched = self._fetch()
            self._originals, self._stamp = list(self.fetched.values()), self._read_stamp()  # Keeps ids apart.
        return self.fetched

    def is_edited(self) -> bool:
        return self.fetched is not None and self._read_stamp() != self._stamp

    def copy(self) -> Any:
        return dict(self.data)

    __copy__ = copy

    def __reduce__(self) -> tuple:
        return dict, (self.data,)

    def _read_stamp(self) -> list[tuple]:
        return [(name, id(value), getattr(value, "_version", 0)) for name, value in self.data.items()]


class RemoteState:
    """Reading needs no other rank. The caller keeps writes apart from the other ranks' reads and pushes."""

    def __init__(self, store: KVStore, keys: Sequence[Key]) -> None:
        self._store, self._keys = store, keys
        self._entries = [Entry(partial(_read, store, key)) for key in keys]
        optimizers = dict.fromkeys(key.optimizer for key in keys)
        self._hooks = [each.register_state_dict_post_hook(_plainly, prepend=True) for each in optimizers]

    def inspect(self) -> tuple[bool, bool]:
        """Whether the state was replaced, as by `load_state_dict`; and whether this rank edited it."""
        pairs = zip(self._keys, self._entries, strict=True)
        is_replaced = any(key.optimizer.state.get(key.parameter) is not entry for key, entry in pairs)
        return is_replaced, any(map(Entry.is_edited, self._entries))

    def adopt(self) -> None:
        """Called by all ranks. Rank 0 writes what has been replaced, and any rank what it has edited."""
        for key, entry in zip(self._keys, self._entries, strict=True):
            given = key.optimizer.state.get(key.parameter)
            if entry.is_edited() if given is entry else self._store.rank == 0:
                self._store.write_state(key.index, _stored(key, given or {}))
            key.optimizer.state[key.parameter] = entry
        self.expire()

    def expire(self) -> None:
        for entry in self._entries:
            entry.fetched = None

    def release(self, fetches: bool) -> None:
        """Leave plain state in the optimizers. If that is lost with the store, reading it goes on raising."""
        if not fetches:
            return
        with contextlib.suppress(PeerError):
            for key, entry in zip(self._keys, self._entries, strict=True):
                if key.optimizer.state.get(key.parameter) is entry:
                    key.optimizer.state[key.parameter] = entry.data
                    if not entry:
                        del key.optimizer.state[key.parameter]
            for hook in self._hooks:
                hook.remove()


def _plainly(_optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    states = saved["state"].items()
    saved["state"] = {
        name: state.data if type(state) is Entry else state
        for name, state in states
        if type(state) is not Entry or state
    }


def _read(store: KVStore, key: Key) -> dict[str, Any]:
    _, step, planes = store.read_state(key.index)
    named = zip(key.planes, planes, strict=False)
    state = {name: key.shaped(plane).to(key.parameter.dtype) for name, plane in named if name}
    if not state or key.rule == "sgd":
        return state
    is_int = type(key.optimizer) is optim.SparseAdam
    return {"step": step if is_int else torch.tensor(step, dtype=torch.float32), **state}


def _stored(key: Key, state: Any) -> State | None:
    given: list[Tensor | None] = [state.get(name) for name in key.planes]
    if all(plane is None for plane in given):
        return None
    planes = [torch.zeros_like(key.value) if plane is None else key.stored(plane) for plane in given]
    return State(key.rule, int(state.get("step", 1)), planes)
