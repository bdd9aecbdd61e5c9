"""The joint gradient, where anything but our own update sees it: optimizers, hooks and clipping."""

import math

import numpy as np
from torch import Tensor, nn

from paceline.executor.context import Arrangement
from paceline.executor.grads.all_reduce import Reduction
from paceline.executor.grads.local import ASIDE, IN_SLOT, Gradients
from paceline.executor.grads.metadata import Tally
from paceline.executor.strategies.sharded.update import FusedUpdate


class Joining:
    """`given` has the parameters that got a `.grad` in this step; `scale` is what clipping multiplies by."""

    def __init__(
        self,
        setup: Arrangement,
        gradients: Gradients,
        reduction: Reduction,
        tally: Tally,
        fused: FusedUpdate | None,
    ) -> None:
        self._setup, self._gradients, self._reduction = setup, gradients, reduction
        self._tally, self._fused = tally, fused
        self.sums_first = setup.compression is not None or not setup.group.shares_memory  # Or in the update.
        self._unfused = sorted(set(range(len(gradients.parameters))) - set(gradients.layout.fused))[::-1]
        self._server_sums = setup.serving is not None and setup.options.max_grad_norm is None
        self.joined: list[int] = []  # The parameters whose joint gradient every rank needs.
        self.given: list[Tensor] = []
        self.scale = 1.0
        self.norm: float | Tensor | None = None

    def join(self, is_kept: bool) -> None:
        """If the user keeps the gradients they are copied, because their slots are written again."""
        gradients, marks, fused = self._gradients, self._tally.marks, self._fused
        if fused:
            fused.begin(is_summed=self.sums_first)
            if self._setup.wire is not self._setup.group:
                self._add_latecomers(fused)
            if gradients.hooked:
                self._run_fused_hooks(fused)
        self.joined = gradients.hooked[::-1] if self._server_sums else self._unfused
        used = np.logical_or.reduce(marks).tolist() if self.joined else []
        for index in self.joined:
            if used[index]:
                if self._server_sums and (marks[:, index] & IN_SLOT).any():
                    self._reduction.reduce_slot(index)
                joint = self._reduction.joint_gradient(index, marks[:, index])
                if index in gradients.hooked:
                    gradient = gradients.run_hooks(index, joint)
                else:
                    gradient = joint.clone() if is_kept else joint
                if gradient is not None:
                    gradients.parameters[index].grad = gradient
                    self.given.append(gradients.parameters[index])

    def clip(self, limit: float) -> None:
        setup, tables = self._setup, self._setup.tables
        if setup.scaling:
            setup.scaling.unscale()
        gradients = [parameter.grad for parameter in self.given if parameter.grad is not None]
        norm = nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        if setup.gpu and gradients and not tables:  # The norm stays on the GPU, so the host goes on.
            self.norm = norm
            nn.utils.clip_grads_with_norm_(self.given, limit, norm)
            return
        squares = norm.item() ** 2 + (self._fused.sum_of_squares() if self._fused else 0)
        self.norm = math.sqrt(squares + (tables.sum_of_squares(self._tally.used_tables()) if tables else 0))
        self.scale = min(limit / (self.norm + 1e-6), 1.0)
        for gradient in gradients if self.scale != 1 else ():
            gradient.mul_(self.scale)
        tables.scale(self.scale)

    def _add_latecomers(self, fused: FusedUpdate) -> None:
        """Gradients that came after their bucket had left."""
        marks = self._tally.marks
        for index in (marks & ASIDE).any(0).nonzero()[0].tolist():
            if index in fused.numbers:
                self._reduction.joint_gradient(index, marks[:, index])

    def _run_fused_hooks(self, fused: FusedUpdate) -> None:
        gradients = self._gradients
        hooked = [i for i in gradients.hooked if i in fused.numbers and self._tally.marks[:, i].any()]
        for index in hooked:
            if not self.sums_first:
                self._reduction.reduce_slot(index)
            left = gradients.run_hooks(index, gradients.slots[index])
            fused.settle(index, left is not None)
            if left is not None:
                gradients.slots[index].copy_(left)
        if hooked:  # They may read what the update writes.
            self._setup.group.barrier("the end of the gradients' hooks")
