"""A training step for one layout of the parameters: what the operations of its graph do."""

import contextlib
import math
import time
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from paceline.collectives.objects import agree_on_items
from paceline.executor.consistency import Vigil
from paceline.executor.context import Arrangement
from paceline.executor.data import batch_context
from paceline.executor.grads.all_reduce import Reduction
from paceline.executor.grads.buckets import Bucket, Layout
from paceline.executor.grads.joint import Joining
from paceline.executor.grads.local import IN_SLOT, Gradients
from paceline.executor.grads.metadata import Tally
from paceline.executor.grads.reducers import BucketStream
from paceline.executor.loss.local_loss import Loss
from paceline.executor.loss.weighting import LossWeights
from paceline.executor.optimizers import Settings
from paceline.executor.replicas import Buffers
from paceline.executor.strategies import base
from paceline.executor.strategies.server.strategy import RemoteUpdate
from paceline.executor.strategies.sharded.sparse_update import update_tables
from paceline.executor.strategies.sharded.update import FusedUpdate
from paceline.graph.scheduler import Scheduler


class Step:
    def __init__(self, setup: Arrangement, fuses: bool) -> None:
        self._setup, self._group, self._overlaps = setup, setup.group, setup.wire is not setup.group
        self.tables, self.max_grad_norm = setup.tables, setup.options.max_grad_norm
        self.layout, self._fuses = Layout(setup.model, setup.optimizers, fuses, setup.trained), fuses
        layout, group, optimizers = self.layout, setup.group, setup.optimizers
        forms = {"The parameters": f"{len(layout.parameters)}, of which {len(layout.fused)} fused"}
        forms |= {f"Parameter {index} from the end": f"at byte {at}" for index, at in layout.offsets.items()}
        agree_on_items(group, forms, "Every rank must train the same parameters with the same optimizers.")
        self.gradients = gradients = Gradients(layout, setup.wire, setup.gpu)
        self.buffers = Buffers(setup.model, group)
        self.reduction = Reduction(gradients, group, setup.wire, setup.compression)
        summed = layout.buckets if group.size > 1 or setup.compression else []
        self._stream = setup.gpu and BucketStream(setup.gpu, summed, self.reduction.reduce_bucket)
        self.tally = tally = Tally(group, gradients, setup.tables, setup.timeline)
        self._fused = FusedUpdate(gradients, optimizers, group, tally.marks) if layout.fused else None
        self.remote = setup.serving and RemoteUpdate(
            gradients, optimizers, setup.trained, setup.serving, tally.marks
        )
        self.joining = Joining(setup, gradients, self.reduction, tally, self._fused)
        self._vigil = Vigil(layout.parameters, Settings(optimizers), self._fused or self.remote, group)
        self.schedulers = {updates: self._schedule(updates) for updates in (True, False)}
        # Of the run under way.
        self._loss: Loss | None = None
        self._weighing, self._updates = LossWeights([], 0.0, True, 0, []), True

    def accumulate(self, loss: Loss) -> None:
        start = time.perf_counter()
        shares, matters = self._setup.scales.accumulate(loss), loss.matters()
        with self.tables.hearing(matters):
            self.gradients.collect(partial(loss.backward, shares), matters)
        self._setup.timeline.record("backward", start, time.perf_counter())

    def run(self, loss: Loss | None, updates: bool) -> float:
        """Finish the step and return the joint loss. Without `updates`, leave the gradient in `.grad`."""
        self._loss, self._updates, self.joining.given = loss, updates, []
        try:
            self.schedulers[updates].run()
            self._vigil.settle()
        except BaseException:
            self.tables.clear_gradients()
            raise
        finally:
            self._loss = None
            if self._stream:
                self._stream.join()
            self.gradients.clear()
            self._setup.scales.reset()
            if updates:
                for parameter in self.joining.given:
                    parameter.grad = None
        return math.nan if self._weighing.is_empty else sum(self.tally.losses.tolist())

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
        self.tally.own_loss = self._setup.scales.accumulated_loss * weighing.unit
        if self._setup.scales.is_accumulating and weighing.unit != 1:
            self.gradients.scale(weighing.unit)
            self.tables.scale(weighing.unit)
        if loss:
            ready, moved = self._release if self._overlaps else None, None
            # Collectives inside the pass would fall between the buckets differently on each rank.
            if self._stream and self._group.size > 1 and not batch_context.entangled:
                ready, moved = self._release, self._stream.note_source
            with self.tables.hearing(matters := loss.matters(weighing.is_empty)):
                self.gradients.collect(partial(loss.backward, weighing.shares), matters, ready, moved)
        if self._stream:
            self._stream.release(*self.layout.buckets)
        if loss:
            self.tally.own_loss += loss.part(weighing.shares)

    def reduce(self, bucket: Bucket) -> None:
        if self._stream:
            self._stream.join()
        elif self._overlaps or (self.tally.marks[:, bucket.members] & IN_SLOT).any():
            self.reduction.reduce_bucket(bucket)

    def push(self) -> None:
        self.tables.push(self.tally.used_tables())

    def update(self) -> None:
        assert self._fused is not None
        self._fused.update(self.joining.scale)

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
        self.remote.send(set(self.joining.joined))

    def synchronise(self) -> None:
        self.buffers.synchronise(self._weighing.source)

    def _release(self, bucket: Bucket) -> None:
        if self._stream:
            self._stream.release(bucket)
        else:
            self.schedulers[self._updates].release(base.variable(self, bucket))

    def _schedule(self, updates: bool) -> Scheduler:
        graph = base.all_reduce(self, updates)
        if self._fused:
            graph = base.reduce(self, graph)
        if self.remote:
            graph = base.parameter_server(self, self.remote, graph)
        return Scheduler(base.overlap(graph) if self._overlaps else graph, timeline=self._setup.timeline)
