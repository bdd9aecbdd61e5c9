"""A training step for one layout of the parameters: what the operations of its graph do."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items
from paceline.executor import strategies, turns
from paceline.executor.fused import FusedUpdate
from paceline.executor.gpu_buckets import BucketStream
from paceline.executor.gradients import ASIDE, IN_SLOT, Gradients
from paceline.executor.layout import Bucket, Layout
from paceline.executor.losses import Loss
from paceline.executor.optimizers import Settings
from paceline.executor.reduction import Reduction
from paceline.executor.remote import RemoteUpdate, Serving
from paceline.executor.replicas import Buffers
from paceline.executor.scaling import Scaling
from paceline.executor.sparse_update import update_tables
from paceline.executor.tables import Tables
from paceline.executor.vigil import Vigil
from paceline.executor.weights import Scales, Weighing
from paceline.graph.scheduler import Scheduler
from paceline.graph.timeline import Timeline
from paceline.kernels.compress import Compression
from paceline.shm.segment import aligned


@dataclass
class Setup:
    """What an executor was made with. `group` steps together, and `compression` is that of its collectives.

    Buckets overlap the backward pass if `wire` is not `group`.
    """

    model: nn.Module
    optimizers: Sequence[Optimizer]
    group: Group
    wire: Group
    scales: Scales
    max_grad_norm: float | None
    compression: Compression | None
    serving: Serving | None
    tables: Tables
    timeline: Timeline = field(default_factory=Timeline)
    trained: set[Tensor] = field(default_factory=set)
    gpu: torch.device | None = None
    scaling: Scaling | None = None


class Step:
    def __init__(self, setup: Setup, fuses: bool) -> None:
        self._setup, self._group, self._overlaps = setup, setup.group, setup.wire is not setup.group
        self.layout, self._fuses = Layout(setup.model, setup.optimizers, fuses, setup.trained), fuses
        layout, group, count = self.layout, setup.group, len(self.layout.parameters)
        forms = {"The parameters": f"{count}, of which {len(layout.fused)} fused"}
        forms |= {f"Parameter {index} from the end": f"at byte {at}" for index, at in layout.offsets.items()}
        agree_on_items(group, forms, "Every rank must train the same parameters with the same optimizers.")
        self.gradients, self.buffers = Gradients(layout, setup.wire, setup.gpu), Buffers(setup.model, group)
        self.reduction = Reduction(self.gradients, group, setup.wire, setup.compression)
        summed = layout.buckets if group.size > 1 or setup.compression else []
        self._stream = setup.gpu and BucketStream(setup.gpu, summed, self.reduction.reduce_bucket)
        self.tables = setup.tables
        self.max_grad_norm = setup.max_grad_norm
        self.sums_first = (
            setup.compression is not None or not group.shares_memory
        )  # Not in the update's pass.
        # After the backward pass each rank tells its part of the loss, how long it has waited, and its marks.
        self._heard = torch.zeros(group.size, 16 + aligned(count + len(self.tables), 8), dtype=torch.uint8)
        self._told = torch.zeros_like(self._heard[0])
        heard, told = self._heard.numpy(), self._told.numpy()
        self.figures, self._marks = heard[:, :16].view(np.float64), heard[:, 16:][:, :count]
        self._told_figures, self._told_marks = told[:16].view(np.float64), told[16:][:count]
        self._table_marks, self._told_tables = (
            each[..., 16 + count :][..., : len(self.tables)] for each in (heard, told)
        )
        self._fused = (
            FusedUpdate(self.gradients, setup.optimizers, group, self._marks) if layout.fused else None
        )
        self._unfused = sorted(set(range(count)) - set(layout.fused), reverse=True)
        self.remote = setup.serving and RemoteUpdate(
            self.gradients, setup.optimizers, setup.trained, setup.serving, self._marks
        )
        self._vigil = Vigil(layout.parameters, Settings(setup.optimizers), self._fused or self.remote, group)
        self.schedulers = {updates: self._schedule(updates) for updates in (True, False)}
        self.grad_norm: float | Tensor | None = None
        # Of the run under way.
        self._loss: Loss | None = None
        self._weighing = Weighing([], 0.0, True, 0, [])
        self._updates, self._scale = True, 1.0
        self._joint: list[Tensor] = []  # The parameters that have been given a `.grad`.

    def accumulate(self, loss: Loss) -> None:
        shares, matters = self._setup.scales.accumulate(loss), loss.matters()
        with self.tables.hearing(matters):
            self.gradients.collect(partial(loss.backward, shares), matters)

    def run(self, loss: Loss | None, updates: bool) -> float:
        """Finish the step and return the joint loss. Without `updates`, leave the gradient in `.grad`."""
        self._loss, self._updates, self._scale, self._joint = loss, updates, 1.0, []
        try:
            self.schedulers[updates].run()
            self._vigil.settle()
        except BaseException:
            self.tables.clear()
            raise
        finally:
            self._loss = None
            if self._stream:
                self._stream.join()
            self.gradients.clear()
            self._setup.scales.reset()
            if updates:
                for parameter in self._joint:
                    parameter.grad = None
        return math.nan if self._weighing.is_empty else sum(self.figures[:, 0].tolist())

    def is_current(self) -> bool:
        return self.layout.is_current() and (not self.remote or self.remote.is_current())

    def residuals(self) -> dict[int, Tensor]:
        """What two-bit compression has left unsent, by parameter."""
        return self.reduction.residuals_by_parameter() or (self.remote.residuals if self.remote else {})

    def load_residuals(self, saved: Mapping[int, Tensor]) -> None:
        own = self.residuals()
        if any(index in own and own[index].shape != residual.shape for index, residual in saved.items()):
            raise ValueError("These residuals are those of an executor with other parameters.")
        for index, residual in own.items():
            residual.copy_(saved.get(index, torch.zeros(())))

    def take_over(self, old: "Step") -> None:
        """Go on with what a step in another layout has accumulated, and with what it has left unsent."""
        unsent = {old.layout.parameters[i]: part for i, part in old.residuals().items()}
        parameters = self.layout.parameters
        self.load_residuals(
            {i: unsent[p] for i, p in enumerate(parameters) if p in unsent and unsent[p].shape == p.shape}
        )
        if self._setup.scales.is_accumulating:  # Then the parameters are the same.
            self.gradients.aside = old.gradients.aside
            self.gradients.marks[:] = old.gradients.marks
            for index in self.gradients.held():
                self.gradients.slots[index].copy_(old.gradients.slots[index])

    def close(self) -> None:
        if self._fused:
            self._fused.close()
        if self.remote:
            self.remote.close()
        for scheduler in self.schedulers.values():
            scheduler.close()

    def weigh(self) -> None:
        self._weighing = self._setup.scales.weigh(self._loss, self._vigil.notes(self._updates))
        self._vigil.check(self._weighing.notes)

    def backward(self) -> None:
        loss, weighing = self._loss, self._weighing
        self._told_figures[0] = self._setup.scales.accumulated_loss * weighing.unit
        if self._setup.scales.is_accumulating and weighing.unit != 1:
            self.gradients.scale(weighing.unit)
            self.tables.scale(weighing.unit)
        if loss:
            ready, moved = self._release if self._overlaps else None, None
            # Collectives inside the pass would fall between the buckets differently on each rank.
            if self._stream and self._group.size > 1 and not turns.entangled:
                ready, moved = self._release, self._stream.note_source
            with self.tables.hearing(matters := loss.matters(weighing.is_empty)):
                self.gradients.collect(partial(loss.backward, weighing.shares), matters, ready, moved)
        if self._stream:
            self._stream.release(*self.layout.buckets)
        if loss:
            self._told_figures[0] += loss.part(weighing.shares)

    def meet(self) -> None:
        seconds = self._setup.timeline.seconds
        self._told_figures[1] = sum(map(seconds.__getitem__, strategies.WAITS))
        self._told_marks[:] = self.gradients.marks
        if self.tables:
            self._told_tables[:] = self.tables.marks()
        self._group.exchange("the end of a backward pass", self._heard, self._told)

    def reduce(self, bucket: Bucket) -> None:
        if self._stream:
            self._stream.join()
        elif self._overlaps or (self._marks[:, bucket.members] & IN_SLOT).any():
            self.reduction.reduce_bucket(bucket)

    def join(self) -> None:
        """Put together the joint gradients that the optimizers' own steps or the user's hooks will see."""
        gradients, fused = self.gradients, self._fused
        if fused:
            fused.begin(is_summed=self.sums_first)
            for index in (self._marks & ASIDE).any(0).nonzero()[0].tolist() if self._overlaps else ():
                if index in fused.numbers:  # It came after its bucket had left.
                    self.reduction.joint_gradient(index, self._marks[:, index])
            if hooked := [i for i in gradients.hooked if i in fused.numbers and self._marks[:, i].any()]:
                self._run_fused_hooks(fused, hooked)
        joined = self._joined()
        used = np.logical_or.reduce(self._marks).tolist() if joined else []
        for index in joined:
            if used[index]:
                if joined is not self._unfused and (self._marks[:, index] & IN_SLOT).any():
                    self.reduction.reduce_slot(index)
                joint = self.reduction.joint_gradient(index, self._marks[:, index])
                if index in gradients.hooked:
                    gradient = gradients.run_hooks(index, joint)
                else:  # The user may keep what `backward` leaves, and the slot is written again.
                    gradient = joint if self._updates else joint.clone()
                if gradient is not None:
                    gradients.parameters[index].grad = gradient
                    self._joint.append(gradients.parameters[index])

    def clip(self) -> None:
        assert self.max_grad_norm is not None
        if self._setup.scaling:
            self._setup.scaling.unscale()
        gradients = [parameter.grad for parameter in self._joint if parameter.grad is not None]
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        if self._stream and values and not self.tables:  # The norm stays on the GPU, so the host goes on.
            self.grad_norm = norm = nn.utils.get_total_norm(values)
            nn.utils.clip_grads_with_norm_(self._joint, self.max_grad_norm, norm)
            return
        squares = nn.utils.get_total_norm(values).item() ** 2 + (
            self._fused.sum_of_squares() if self._fused else 0
        )
        self.grad_norm = math.sqrt(squares + (self.tables.sum_of_squares(self._used()) if self.tables else 0))
        self._scale = min(self.max_grad_norm / (self.grad_norm + 1e-6), 1.0)
        for gradient in gradients if self._scale != 1 else ():
            gradient.mul_(self._scale)
        self.tables.scale(self._scale)

    def push(self) -> None:
        self.tables.push(self._used())

    def update(self) -> None:
        assert self._fused is not None
        self._fused.update(self._scale)

    def optimize(self) -> None:
        """Fused parameters have no `.grad`, so their optimizer's own step passes over them."""
        if self._setup.scaling:
            self._setup.scaling.step()
            return
        with self._fused.guard.opened() if self._fused else contextlib.nullcontext():
            for optimizer in self._setup.optimizers:
                if self._fuses:
                    update_tables(optimizer)
                optimizer.step()

    def send(self) -> None:
        assert self.remote is not None
        self.remote.send(set(self._joined()))

    def receive(self) -> None:
        assert self.remote is not None
        self.remote.receive()

    def synchronise(self) -> None:
        self.buffers.synchronise(self._weighing.source)

    def _used(self) -> list[bool]:
        """Which tables have a gradient on any rank."""
        return np.logical_or.reduce(self._table_marks).tolist()

    def _joined(self) -> list[int]:
        """The parameters whose joint gradient every rank needs. A server sums the others by itself."""
        return self.gradients.hooked[::-1] if self.remote and self.max_grad_norm is None else self._unfused

    def _run_fused_hooks(self, fused: FusedUpdate, hooked: list[int]) -> None:
        for index in hooked:
            if not self.sums_first:
                self.reduction.reduce_slot(index)
            left = self.gradients.run_hooks(index, self.gradients.slots[index])
            fused.settle(index, left is not None)
            if left is not None:
                self.gradients.slots[index].copy_(left)
        self._group.barrier("the end of the gradients' hooks")  # They may read what the update writes.

    def _release(self, bucket: Bucket) -> None:
        if self._stream:
            self._stream.release(bucket)
        else:
            self.schedulers[self._updates].release(strategies.variable(self, bucket))

    def _schedule(self, updates: bool) -> Scheduler:
        graph = strategies.all_reduce(self, updates)
        if self._fused:
            graph = strategies.reduce(self, graph)
        if self.remote:
            graph = strategies.parameter_server(self, graph)
        return Scheduler(
            strategies.overlap(graph) if self._overlaps else graph, timeline=self._setup.timeline
        )
