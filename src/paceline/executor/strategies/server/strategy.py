"""The "parameter_server" strategy's update: gradients go to a store, and parameters come back."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline import kvstore
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_rows
from paceline.errors import PacelineError
from paceline.executor.grads.local import ASIDE, IN_SLOT, Gradients
from paceline.executor.optimizers import Guard, mark_stepped
from paceline.executor.strategies.server.keys import Key, has_obstacle, keys_of
from paceline.executor.strategies.server.optimizer_state import RemoteState
from paceline.executor.strategies.server.staleness import Lead
from paceline.values.sparse_rows import SparseRows
from paceline.work import Work

_ROWS = ASIDE | 1 << 2  # The mark of a gradient that is sparse in its first dimension alone.
CHANGED = (
    "The program has changed the parameters or the optimizer's state, which would undo the other ranks' "
    "asynchronous steps. Change them on all ranks, then call executor.synchronize() or begin a loop over "
    "batches."
)


class Serving(NamedTuple):
    """With `is_free` the ranks of `group` step by themselves, and learning rates are multiplied by `rate`."""

    group: Group
    is_free: bool
    rate: float
    staleness: int | None
    compression: Mapping[str, Any] | None


class RemoteUpdate:
    """`marks` is where the marks of all who step together arrive before each update, a row for each."""

    def __init__(
        self,
        gradients: Gradients,
        optimizers: Sequence[Optimizer],
        trained: set[Tensor],
        serving: Serving,
        marks: np.ndarray,
    ) -> None:
        self._gradients, self._optimizers, self._serving, self._marks = gradients, optimizers, serving, marks
        self._group, self._is_free = serving.group, serving.is_free
        self._keys = keys = keys_of(gradients.layout, optimizers, trained, self._group)
        self._slots = {
            k.index: k.stored(gradients.slots[k.index]) for k in keys if k.index in gradients.slots
        }
        self._told: dict[tuple[int, ...], dict[str, Any]] = {}  # The settings that the store has.
        self._works: list[Work] = []
        self._whole: list[Key] = []  # Of the step under way: what is received whole, and what by rows.
        self._partly: list[tuple[Key, Tensor]] = []
        self.is_broken = False
        with contextlib.ExitStack() as stack:
            self._store = store = kvstore.create("dist_async" if self._is_free else "dist_sync")
            stack.callback(store.close)
            self._lead = stack.enter_context(contextlib.closing(Lead(serving.staleness)))
            store.init([key.index for key in keys], [key.value for key in keys])
            self.read_settings()
            self.residuals = self._compress(serving.compression) if serving.compression else {}
            self.state = RemoteState(store, keys)
            stack.callback(lambda: self.state.release(fetches=not self.is_broken))
            self.state.adopt()
            self._refresh(keys)
            guard = Guard("executor.step has the parameter server update it. Leave out optimizer.step().")
            for optimizer in optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(guard))
            self.close = stack.pop_all().close

    def is_current(self) -> bool:
        tables = (key for key in self._keys if key.is_table)
        return all(map(Key.is_current, tables)) and not has_obstacle(self._optimizers)

    def read_settings(self) -> None:
        keys = {key.parameter: key for key in self._keys}
        told, self._told = self._told, {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                members = [keys[parameter] for parameter in group["params"] if parameter in keys]
                settings = {name: _plain(group[name]) for name in optimizer.defaults if name in group}
                settings["lr"] *= self._serving.rate
                indices = tuple(key.index for key in members)
                if members and told.get(indices) != settings:
                    self._store.set_optimizer(members[0].rule, keys=list(indices), **settings)
                self._told[indices] = settings
                for key in members:
                    key.settings = settings

    def adopt_state(self) -> None:
        """Called by all ranks, between steps."""
        if self._is_free:
            raise PacelineError(CHANGED)
        self.state.adopt()
        self._group.barrier("the loading of the optimizer's state")

    def send(self, joined: Collection[int]) -> None:
        """All ranks hold the joint gradient of the `joined` parameters in `.grad`, so one sends it."""
        if self._is_free and any(key.is_owned and key.digest() != key.fingerprint for key in self._keys):
            raise PacelineError(CHANGED)
        self.is_broken, self._whole, self._partly = True, [], []
        dense: dict[Key, Tensor] = {}
        sparse: dict[int, SparseRows] = {}
        used = np.logical_or.reduce(self._marks).tolist()
        for key in self._keys:
            if key.parameter.grad is not None if key.index in joined else used[key.index]:
                gradient = self._outgoing(key, key.index in joined)
                if isinstance(gradient, Tensor):
                    dense[key] = gradient
                else:
                    sparse[key.index] = gradient
        if self._is_free:
            self._whole, self._partly = self._keys, []
        self._post(dense, sparse)

    def receive(self) -> None:
        while self._works:
            self._works.pop().wait()
        for key, ids in self._partly:
            rows = self._store.row_sparse_pull(key.index, ids)
            key.value[rows.ids], key.fingerprint = rows.values, None
        self._note(self._whole)
        torch.autograd.graph.increment_version([key.parameter for key in (*self._whole, *dict(self._partly))])
        for optimizer in self._optimizers:
            mark_stepped(optimizer)
        self.is_broken = False

    def meet(self, occasion: str) -> None:
        """Called by all ranks: take over what the program has changed, and give all the same parameters."""
        self._lead.close()  # Or those who have steps left would wait for this rank's.
        self._group.barrier(occasion)
        keys = [key for key in self._keys if key.is_current()]
        self.read_settings()
        self.state.adopt()
        self._group.barrier(occasion)
        for key in keys:
            if key.is_owned:
                self._keep_changes(key)
        self._refresh(keys)
        torch.autograd.graph.increment_version([key.parameter for key in keys])

    def _compress(self, settings: Mapping[str, Any]) -> dict[int, Tensor]:
        """Returns the store's own residuals, made ahead so that they can be loaded."""
        self._store.set_gradient_compression(settings)
        keys = [
            k
            for k in self._keys
            if settings["type"] == "2bit" and not (k.is_table and k.updates_rows_alone())
        ]
        self._store.load_own_state({(key.index, 0): torch.zeros_like(key.value).view(-1) for key in keys})
        residuals = self._store.own_state()
        return {key.index: key.shaped(residuals[key.index, 0]) for key in keys}

    def _refresh(self, keys: list[Key]) -> None:
        self._group.barrier("the writing of the parameters")
        self._store.pull([key.index for key in keys], out=[key.value for key in keys])
        self._note(keys)
        self._lead.open()
        self._group.barrier("the reading of the parameters")

    def _note(self, received: list[Key]) -> None:
        for key in received:
            if key.is_owned:
                key.fingerprint = key.digest()
        self.state.expire()

    def _outgoing(self, key: Key, is_joined: bool) -> Tensor | SparseRows:
        """What this rank pushes. Notes what it will receive."""
        if is_joined:
            own = key.parameter.grad
            assert own is not None
            has_rows = own.is_sparse and own.sparse_dim() == 1
        else:
            own = self._gradients.aside.get(key.index)
            has_rows = key.is_table and set(self._marks[:, key.index].tolist()) <= {0, _ROWS}
        sends = not is_joined or key.is_owned or self._is_free
        if has_rows and key.is_table and key.updates_rows_alone():
            rows = key.no_rows() if own is None else SparseRows.from_sparse(own)
            if not self._is_free:
                ids = rows.ids if is_joined else gather_rows(self._group, rows.ids)[0]
                self._partly.append((key, ids := ids.unique()))
                if key.is_owned:
                    self._keep_changes(key, ids)
            return rows if sends else key.no_rows()
        self._whole.append(key)
        if key.is_owned and not self._is_free:
            self._keep_changes(key)
        if not is_joined and self._gradients.marks[key.index] & IN_SLOT:
            slot = self._slots[key.index]
            return slot if own is None else slot.add_(key.stored(own))
        return key.stored(own) if sends and own is not None else key.no_rows()

    def _keep_changes(self, key: Key, ids: Tensor | None = None) -> None:
        """Give the store a value that the program has changed. Of a table only `ids` matter to this step."""
        store = self._store
        if ids is not None:
            rows = store.row_sparse_pull(key.index, ids)
            is_changed = not torch.equal(key.value[rows.ids], rows.values)
        else:
            is_changed = key.digest() != key.fingerprint
        if is_changed:
            store.write_state(key.index, store.read_state(key.index), key.value)

    def _post(self, dense: dict[Key, Tensor], sparse: dict[int, SparseRows]) -> None:
        store, indices = self._store, [key.index for key in dense]
        works = self._works = (
            [store.push(list(sparse), list(sparse.values()), async_op=True)] if sparse else []
        )
        rest = self._whole
        if self._lead.is_bounded:  # Then the parameters are those of after the wait.
            store.push(indices, list(dense.values()), async_op=True).wait()
            while works:
                works.pop().wait()
            self._lead.count_step()
        elif dense:
            outputs = [key.value for key in dense]
            works.append(store.pushpull(indices, list(dense.values()), outputs, async_op=True))
            rest = [key for key in rest if key not in dense]
        if rest:
            works.append(store.pull([key.index for key in rest], [key.value for key in rest], async_op=True))


def _plain(setting: Any) -> Any:
    """Schedulers change a tensor in place."""
    if isinstance(setting, tuple | list):
        return tuple(map(_plain, setting))
    return setting.item() if isinstance(setting, Tensor) else setting
