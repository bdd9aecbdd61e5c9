"""Shows the servers' optimizer state in `optimizer.state`, and sends back what the program puts there."""

import contextlib
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import tensors
from paceline.errors import PeerError
from paceline.executor.strategies.server.keys import ParameterKey
from paceline.kvstore import KVStore, State


class LazyState(UserDict[str, Any]):
    """One parameter's entry in `optimizer.state`. It is fetched when first looked at after a step."""

    def __init__(self, fetch: Callable[[], dict[str, Any]]) -> None:
        self._fetch = fetch
        self._fetched: dict[str, Any] | None = None
        self._originals: list[Any] = []  # Kept alive, so that no new value can take one's `id`.
        self._stamp: list[tuple] = []

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        """The state, as `UserDict` reads and writes it."""
        if self._fetched is None:
            self._fetched = self._fetch()
            self._originals = list(self._fetched.values())
            self._stamp = self._read_stamp()
        return self._fetched

    def is_edited(self) -> bool:
        """Whether the program has changed what it fetched, in place or by assignment."""
        return self._fetched is not None and self._read_stamp() != self._stamp

    def expire(self) -> None:
        """Forget what was fetched."""
        self._fetched = None

    def copy(self) -> Any:
        """A plain dict."""
        return dict(self.data)

    __copy__ = copy

    def __reduce__(self) -> tuple:
        return dict, (self.data,)

    def _read_stamp(self) -> list[tuple]:
        return [
            (name, id(value), tensors.version(value) if isinstance(value, Tensor) else 0)
            for name, value in self.data.items()
        ]


class ServerOptimizerState:
    """The `LazyState` of every key.

    Reading needs no other rank. The caller keeps writes apart from the other ranks' reads and pushes.
    """

    def __init__(self, store: KVStore, keys: Sequence[ParameterKey]) -> None:
        self._store = store
        self._entries = {key: LazyState(partial(_read, store, key)) for key in keys}
        optimizers = dict.fromkeys(key.optimizer for key in keys)
        self._hooks = [each.register_state_dict_post_hook(_fetch_all, prepend=True) for each in optimizers]

    def inspect(self) -> tuple[bool, bool]:
        """Whether the state was replaced, as by `load_state_dict`; and whether this rank edited it."""
        entries = self._entries
        is_replaced = any(
            key.optimizer.state.get(key.parameter) is not entry for key, entry in entries.items()
        )
        return is_replaced, any(map(LazyState.is_edited, entries.values()))

    def adopt(self) -> None:
        """Write to the servers: rank 0 what was replaced, and any rank what it edited. All call it."""
        for key, entry in self._entries.items():
            given = key.optimizer.state.get(key.parameter)
            must_write = entry.is_edited() if given is entry else self._store.rank == 0
            if must_write:
                self._store.write_state(key.index, _to_stored(key, given or {}))
            key.optimizer.state[key.parameter] = entry
        self.expire()

    def expire(self) -> None:
        """After an update: fetch anew at the next look."""
        for entry in self._entries.values():
            entry.expire()

    def release(self) -> None:
        """Leave plain state in the optimizers. If that is lost with the store, reading it goes on raising."""
        with contextlib.suppress(PeerError):
            for key, entry in self._entries.items():
                if key.optimizer.state.get(key.parameter) is entry:
                    key.optimizer.state[key.parameter] = entry.data
                    if not entry:
                        del key.optimizer.state[key.parameter]
            for hook in self._hooks:
                hook.remove()


def _fetch_all(_optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """A hook that gives a `state_dict` plain dicts, and as in PyTorch none for a parameter with no state."""
    state_dict["state"] = {
        name: state.data if type(state) is LazyState else state
        for name, state in state_dict["state"].items()
        if type(state) is not LazyState or state
    }


def _read(store: KVStore, key: ParameterKey) -> dict[str, Any]:
    _, step, stored = store.read_state(key.index)
    buffers = [key.from_stored(buffer).to(key.parameter.dtype) for buffer in stored]
    return key.rule.optimizer_state(key.settings, step, buffers)


def _to_stored(key: ParameterKey, state: Mapping[Any, Any]) -> State | None:
    given = [state.get(name) for name in key.rule.dense_update(key.settings).stored_names]
    if all(buffer is None for buffer in given):
        return None
    buffers = [torch.zeros_like(key.value) if buffer is None else key.to_stored(buffer) for buffer in given]
    return State(key.rule.name, int(state.get("step", 1)), buffers)
