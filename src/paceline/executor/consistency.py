"""What the program has done between steps that all ranks must have done alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items
from paceline.errors import MismatchError, PacelineError
from paceline.executor.data import batch_context
from paceline.executor.loss.weighting import Columns
from paceline.executor.optimizers import Settings
from paceline.executor.strategies.server.strategy import RemoteUpdate
from paceline.executor.strategies.sharded.update import FusedUpdate

NOTES = 4


class Vigil:
    """`notes` ride on the step's first exchange. Only when they show something does `check` exchange more."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        settings: Settings,
        update: FusedUpdate | RemoteUpdate | None,
        group: Group,
    ) -> None:
        self._parameters, self._settings, self._update, self._group = parameters, settings, update, group
        self._versions: list[int] | None = None
        self._first_turn, self._updates, self._is_replaced = batch_context.begun, True, False

    def notes(self, updates: bool) -> tuple[float, ...]:
        has_changed, update, is_edited = self._settings.read(), self._update, False
        is_touched = self._versions is not None and self._versions != self._read_versions()
        if isinstance(update, FusedUpdate):
            is_touched |= update.state.attach()
        if update:
            if has_changed:
                update.read_settings()
            self._is_replaced, is_edited = update.state.inspect()
        self._updates = updates
        digest = 4 * self._settings.digest + 2 * self._is_replaced + updates
        return digest, batch_context.begun - self._first_turn, is_touched, is_edited

    def check(self, notes: Columns) -> None:
        digests, turn_numbers, touched, edited = notes
        if len(set(turn_numbers)) > 1:
            views = {
                name: f"batch {number:.0f}"
                for name, number in zip(self._group.names, turn_numbers, strict=True)
            }
            advice = (
                "All ranks must skip the same batches. A share with no labels has a loss of NaN, which is "
                "safe to pass to step: test the joint loss that it returns."
            )
            raise MismatchError.between("The batch of this step", views, advice)
        if len(set(digests)) > 1:
            calls = {
                "The call": "step" if self._updates else "backward",
                "The optimizer's state": "loaded" if self._is_replaced else "kept",
            }
            advice = "Every rank must change its optimizer alike: feed schedulers the loss that step returns."
            agree_on_items(self._group, calls | self._settings.listed(), advice)
        is_remote = isinstance(self._update, RemoteUpdate)  # Then each rank has edited a copy of its own.
        if sum(edited) > 1 and not is_remote:
            raise PacelineError(
                "Several ranks changed the optimizer's state in place, and they share it. Change it inside "
                'paceline.once, or use strategy="all_reduce".'
            )
        if any(touched) and self._group.size > 1:
            self._compare_replicas()
        if self._update and (self._is_replaced or (is_remote and any(edited))):
            self._update.adopt_state()

    def settle(self) -> None:
        """After a step. Where the program updates the parameters itself, their versions tell nothing."""
        self._versions = self._read_versions() if self._updates else None

    def _read_versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters]

    @torch.no_grad()
    def _compare_replicas(self) -> None:
        own = torch.tensor(
            [[p.sum().real.item(), p.norm().item()] for p in self._parameters], dtype=torch.float64
        )
        everyones = own.new_empty(self._group.size, *own.shape)
        self._group.all_gather(everyones, own)
        differs = ((everyones - everyones[0]).abs() > 1e-4 * everyones[0, :, 1:]).any(2).any(0)
        for index in differs.nonzero().flatten().tolist()[:1]:
            sums = everyones[:, index, 0].tolist()
            views = {name: f"sum {total:.6g}" for name, total in zip(self._group.names, sums, strict=True)}
            advice = "Change parameters alike on all ranks. Draw random values outside the loop over batches."
            raise MismatchError.between(
                f"The parameter of shape {list(self._parameters[index].shape)}", views, advice
            )
