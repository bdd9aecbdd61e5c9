"""One step's traffic with a parameter server: gradients are pushed, and parameters pulled."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline import kvstore
from paceline._torch.training.optim import mark_stepped
from paceline.collectives.objects import gather_rows
from paceline.errors import PacelineError
from paceline.executor.context import ExecutorContext
from paceline.executor.grads.joint import JointGradients
from paceline.executor.grads.local import ASIDE, IN_SLOT, SPARSE_DIMS_SHIFT, LocalGradients
from paceline.executor.grads.metadata import StepMetadata
from paceline.executor.strategies.base import CHANGED_WHILE_ASYNC
from paceline.executor.strategies.server.keys import ParameterKey, make_keys, why_optimizers_unsupported
from paceline.executor.strategies.server.optimizer_state import ServerOptimizerState
from paceline.executor.strategies.server.staleness import StalenessBound
from paceline.kernels.optim.settings import plain_settings
from paceline.values.sparse_rows import SparseRows
from paceline.work import Work

# The flags of a gradient that is sparse in dimension 0 alone.
_SPARSE_ROWS = ASIDE | (1 << SPARSE_DIMS_SHIFT)


@dataclass
class Transfers:
    """What one step pushes and pulls."""

    dense: dict[ParameterKey, Tensor] = field(default_factory=dict)
    sparse: dict[ParameterKey, SparseRows] = field(default_factory=dict)
    pull_whole: list[ParameterKey] = field(default_factory=list)
    pull_rows: dict[ParameterKey, Tensor] = field(default_factory=dict)  # With the ids of the rows.
    pending: list[Work] = field(default_factory=list)


class ServerUpdate:
    """A store that holds the parameters of one layout, and updates them. All ranks make it.

    Attributes:
        state: The optimizers' state, which lies on the servers.
        residuals: What two-bit compression has left unsent on this rank, by parameter.
        is_broken: Whether a step has failed between `send` and the end of `receive`.
    """

    def __init__(
        self, context: ExecutorContext, gradients: LocalGradients, compression: Mapping[str, Any] | None
    ) -> None:
        self._gradients = gradients
        self._optimizers = context.config.optimizers
        self._world = context.world
        self._is_async = context.group is not context.world
        self._lr_factor = context.lr_factor
        self._keys = keys = make_keys(gradients.layout, self._optimizers, context.trained, context.world)
        slots = gradients.slots
        self._slots = {key: key.to_stored(slots[key.index]) for key in keys if key.index in slots}
        self._sent_settings: dict[tuple[int, ...], dict[str, Any]] = {}  # By the keys of a parameter group.
        self.is_broken = False
        with contextlib.ExitStack() as stack:
            self._store = kvstore.create("dist_async" if self._is_async else "dist_sync")
            stack.callback(self._store.close)
            self._staleness = StalenessBound(context.config.staleness if self._is_async else None)
            stack.callback(self._staleness.close)
            self._store.init([key.index for key in keys], [key.value for key in keys])
            self.send_hyperparameters()
            self.residuals = self._enable_compression(compression) if compression else {}
            self.state = ServerOptimizerState(self._store, keys)
            stack.callback(self._release_state)
            self.state.adopt()
            self._pull_on_all_ranks(keys)
            self.close = stack.pop_all().close

    def is_current(self) -> bool:
        """Whether the keys that are in no bucket keep their form, and the servers can run the optimizers."""
        with_rows = (key for key in self._keys if key.has_rows)
        return all(map(ParameterKey.is_current, with_rows)) and not why_optimizers_unsupported(
            self._optimizers
        )

    def send_hyperparameters(self) -> None:
        """Give the store the hyperparameters of each parameter group that have changed."""
        key_of = {key.parameter: key for key in self._keys}
        earlier = self._sent_settings
        self._sent_settings = {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                keys = [key_of[parameter] for parameter in group["params"] if parameter in key_of]
                settings = plain_settings({name: group[name] for name in optimizer.defaults if name in group})
                settings["lr"] *= self._lr_factor
                indices = tuple(key.index for key in keys)
                if keys and earlier.get(indices) != settings:
                    self._store.set_optimizer(keys[0].rule.name, keys=list(indices), **settings)
                self._sent_settings[indices] = settings
                for key in keys:
                    key.settings = settings

    def adopt_state(self) -> None:
        """Give the servers the optimizer state that the program has loaded or edited. All ranks call it."""
        if self._is_async:
            raise PacelineError(CHANGED_WHILE_ASYNC)
        self.state.adopt()
        self._world.barrier("the loading of the optimizer's state")

    def send(self, joint: JointGradients, metadata: StepMetadata) -> Transfers:
        """Start pushing this step's gradients, and pulling the parameters that they change."""
        if self._is_async and any(key.is_owned and key.digest() != key.pulled_digest for key in self._keys):
            raise PacelineError(CHANGED_WHILE_ASYNC)
        self.is_broken = True
        transfers = Transfers()
        summed = set(joint.parameters)
        used = metadata.used_parameters()
        for key in self._keys:
            if key.parameter in summed:
                self._add_joint_gradient(transfers, key)
            elif used[key.index]:
                self._add_local_gradient(transfers, key, metadata)
        if self._is_async:  # Other ranks may have changed any of them.
            transfers.pull_whole = self._keys
        self._start(transfers)
        return transfers

    def receive(self, transfers: Transfers) -> None:
        """Wait until the parameters have arrived."""
        _wait(transfers.pending)
        for key, ids in transfers.pull_rows.items():
            rows = self._store.row_sparse_pull(key.index, ids)
            key.value[rows.ids] = rows.values
            key.pulled_digest = None
        self._note_pulled(transfers.pull_whole)
        changed = [key.parameter for key in (*transfers.pull_whole, *transfers.pull_rows)]
        torch.autograd.graph.increment_version(changed)
        for optimizer in self._optimizers:
            mark_stepped(optimizer)
        self.is_broken = False

    def synchronize(self, occasion: str) -> None:
        """Take over what the program has changed, and give all ranks the same parameters. All call it."""
        self._staleness.close()  # Or those who have steps left would wait for this rank's.
        self._world.barrier(occasion)
        keys = [key for key in self._keys if key.is_current()]
        self.send_hyperparameters()
        self.state.adopt()
        self._world.barrier(occasion)
        for key in keys:
            self._write_if_changed(key)
        self._pull_on_all_ranks(keys)
        torch.autograd.graph.increment_version([key.parameter for key in keys])

    def _enable_compression(self, settings: Mapping[str, Any]) -> dict[int, Tensor]:
        """Returns the store's own residuals, made now so that a checkpoint can be loaded into them."""
        self._store.set_gradient_compression(settings)
        keys = [key for key in self._keys if settings["type"] == "2bit" and not key.travels_by_rows()]
        self._store.load_own_state({(key.index, 0): torch.zeros_like(key.value).view(-1) for key in keys})
        residuals = self._store.own_state()
        return {key.index: key.from_stored(residuals[key.index, 0]) for key in keys}

    def _release_state(self) -> None:
        if not self.is_broken:  # Or fetching it could wait for a round of pushes that never ends.
            self.state.release()

    def _pull_on_all_ranks(self, keys: list[ParameterKey]) -> None:
        self._world.barrier("the writing of the parameters")
        self._store.pull([key.index for key in keys], out=[key.value for key in keys])
        self._note_pulled(keys)
        self._staleness.open()
        self._world.barrier("the reading of the parameters")

    def _note_pulled(self, keys: list[ParameterKey]) -> None:
        for key in keys:
            if key.is_owned:
                key.pulled_digest = key.digest()
        self.state.expire()

    def _add_joint_gradient(self, transfers: Transfers, key: ParameterKey) -> None:
        """All ranks that step together hold it in `.grad`, so one of them pushes it."""
        gradient = key.parameter.grad
        key.parameter.grad = None
        if gradient is None:  # A hook took it away.
            return
        pushes = key.is_owned or self._is_async
        if gradient.is_sparse and gradient.sparse_dim() == 1 and key.travels_by_rows():
            rows = SparseRows.from_sparse(gradient)
            transfers.sparse[key] = rows if pushes else key.no_rows()
            if not self._is_async:
                self._plan_pull(transfers, key, rows.ids.unique())
            return
        self._plan_pull(transfers, key)
        if pushes:
            transfers.dense[key] = key.to_stored(gradient)
        else:
            transfers.sparse[key] = key.no_rows()

    def _add_local_gradient(self, transfers: Transfers, key: ParameterKey, metadata: StepMetadata) -> None:
        """Every rank pushes its own, even if that is empty, and the servers sum them."""
        aside = self._gradients.aside.get(key.index)
        if key.travels_by_rows() and set(metadata.flags[:, key.index].tolist()) <= {0, _SPARSE_ROWS}:
            rows = key.no_rows() if aside is None else SparseRows.from_sparse(aside)
            transfers.sparse[key] = rows
            if not self._is_async:
                ids, _ = gather_rows(self._world, rows.ids)
                self._plan_pull(transfers, key, ids.unique())
            return
        self._plan_pull(transfers, key)
        if self._gradients.flags[key.index] & IN_SLOT:
            slot = self._slots[key]
            transfers.dense[key] = slot if aside is None else slot.add_(key.to_stored(aside))
        elif aside is not None:
            transfers.dense[key] = key.to_stored(aside)
        else:
            transfers.sparse[key] = key.no_rows()

    def _plan_pull(self, transfers: Transfers, key: ParameterKey, ids: Tensor | None = None) -> None:
        """Note a key, or its rows `ids`, to pull. First write the program's changes, which it would undo."""
        if ids is None:
            transfers.pull_whole.append(key)
        else:
            transfers.pull_rows[key] = ids
        if not self._is_async:
            self._write_if_changed(key, ids)

    def _write_if_changed(self, key: ParameterKey, ids: Tensor | None = None) -> None:
        """On a key's owner: give the store its value, if the program has changed it or its rows `ids`."""
        if not key.is_owned:
            return
        if ids is None:
            is_changed = key.digest() != key.pulled_digest
        else:
            rows = self._store.row_sparse_pull(key.index, ids)
            is_changed = not torch.equal(key.value[rows.ids], rows.values)
        if is_changed:
            self._store.write_state(key.index, self._store.read_state(key.index), key.value)

    def _start(self, transfers: Transfers) -> None:
        store = self._store
        pending = transfers.pending
        if transfers.sparse:
            indices = [key.index for key in transfers.sparse]
            pending.append(store.push(indices, list(transfers.sparse.values()), async_op=True))
        indices = [key.index for key in transfers.dense]
        gradients = list(transfers.dense.values())
        pulls = transfers.pull_whole
        if self._staleness.is_bounded:  # Then the parameters must be those of after the wait.
            pending.append(store.push(indices, gradients, async_op=True))
            _wait(pending)
            self._staleness.count_step()
        elif transfers.dense:
            outputs = [key.value for key in transfers.dense]
            pending.append(store.pushpull(indices, gradients, outputs, async_op=True))
            pulls = [key for key in pulls if key not in transfers.dense]
        if pulls:
            outputs = [key.value for key in pulls]
            pending.append(store.pull([key.index for key in pulls], outputs, async_op=True))


def _wait(pending: list[Work]) -> None:
    while pending:
        pending.pop().wait()
