"""Checks that all ranks are at the same batch, with the same hyperparameters and replicas."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch.optim import Optimizer

from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items
from paceline.errors import MismatchError
from paceline.executor.optimizers import Hyperparameters
from paceline.executor.replicas.checker import ReplicaChecker, ReplicaSummary


class ProgramChanges(NamedTuple):
    """What this rank's program has done, since the last step, to memory that a strategy manages."""

    moved_parameters: bool = False  # As by `parameter.data = ...`.
    replaced_state: bool = False  # As by `optimizer.load_state_dict`.
    edited_state: bool = False  # In place.


class ManagedState(Protocol):
    """The parameters and optimizer state that a strategy keeps outside the optimizers."""

    def find_changes(self, has_new_hyperparameters: bool) -> ProgramChanges:
        """Look for the program's changes, on this rank alone. Called before each step."""

    def adopt_changes(self, replaced_state: bool, editing_ranks: int) -> None:
        """Take over optimizer state that was replaced on all ranks, or edited on some. All ranks call it."""


class Summary(NamedTuple):
    """One rank's state in a few numbers, which are cheap to compare at every step."""

    digest: float  # Of the hyperparameters, the call, and whether the optimizer's state was replaced.
    batch: float
    edited_state: float


SUMMARY_LENGTH = len(Summary._fields) + len(ReplicaSummary._fields)
_CALLS = ["step", "backward", "reduce", "optimizer.step"]


class ConsistencyChecker:
    """Raises on all ranks, before an update, if the program has treated them differently.

    Each rank's `summarize` travels in the step's first all-gather, and `check` reads them all. It exchanges
    more only if they differ or show a change.

    Args:
        batch_number: Gives a number that is the same on all ranks that are at the same batch.
    """

    def __init__(
        self,
        replicas: ReplicaChecker,
        optimizers: Sequence[Optimizer],
        state: ManagedState,
        group: Group,
        batch_number: Callable[[], int],
    ) -> None:
        self._replicas = replicas
        self._hyperparameters = Hyperparameters(optimizers)
        self._state = state
        self._group = group
        self._batch_number = batch_number
        self._first_batch = batch_number()
        self._replaced_state = False

    def summarize(self, call: str) -> tuple[float, ...]:
        """This rank's `Summary` and `ReplicaSummary`, at a call of the executor's method `call`."""
        has_new_hyperparameters = self._hyperparameters.refresh()
        changes = self._state.find_changes(has_new_hyperparameters)
        self._replaced_state = changes.replaced_state
        optimizer_digest = 2 * self._hyperparameters.digest + changes.replaced_state
        digest = optimizer_digest * len(_CALLS) + _CALLS.index(call)
        batch = self._batch_number() - self._first_batch
        return Summary(digest, batch, changes.edited_state) + self._replicas.summarize(
            changes.moved_parameters
        )

    def check(self, call: str, columns: Sequence[Sequence[float]]) -> None:
        """Compare the ranks' summaries, given as one column for each field. All ranks call it.

        Raises:
            MismatchError: The ranks differ.
        """
        digests, batches, edited_state, *replica_columns = columns
        if len(set(batches)) > 1:
            raise self._batch_mismatch(batches)
        if len(set(digests)) > 1:
            items = {"The call": call, "The optimizer's state": "loaded" if self._replaced_state else "kept"}
            advice = "Every rank must change its optimizer alike: feed schedulers the loss that step returns."
            agree_on_items(self._group, items | self._hyperparameters.describe(), advice)
        self._replicas.check_step(replica_columns)
        if self._replaced_state or any(edited_state):
            self._state.adopt_changes(self._replaced_state, int(sum(edited_state)))

    def exchange_and_check(self, call: str) -> None:
        """`summarize` and `check`, with an all-gather of their own."""
        own = torch.tensor(self.summarize(call), dtype=torch.float64)
        everyones = own.new_empty(self._group.size, len(own))
        self._group.exchange(call, everyones, own)
        self.check(call, everyones.T.tolist())

    def _batch_mismatch(self, batches: Sequence[float]) -> MismatchError:
        views = {
            rank: f"batch {batch:.0f}" for rank, batch in zip(self._group.global_ranks, batches, strict=True)
        }
        advice = (
            "All ranks must skip the same batches. A share with no labels has a loss of NaN, which is "
            "safe to pass to step: test the joint loss that it returns."
        )
        return MismatchError.between("The batch of this step", views, advice)
