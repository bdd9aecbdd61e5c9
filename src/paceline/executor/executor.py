"""`ParallelExecutor`: the training step as users call it."""

import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import job
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.errors import PacelineError
from paceline.executor import gather, profiling, replicas
from paceline.executor.config import Options, check_arguments, gpu_of
from paceline.executor.context import Arrangement
from paceline.executor.data import batch_context
from paceline.executor.data.batches import Batches
from paceline.executor.loss.local_loss import Loss, Weight
from paceline.executor.optimizers import parameters_of
from paceline.executor.step import Step
from paceline.executor.strategies.server.strategy import CHANGED
from paceline.executor.strategies.sharded.shared_state import would_strand_views
from paceline.graph.ssa import Graph
from paceline.kernels.fast.allocator import limit_growth
from paceline.tables.modules import TableOptimizer

_open: "weakref.WeakSet[ParallelExecutor]" = weakref.WeakSet()


class ParallelExecutor:
    """Trains `model` on all ranks of the job as one process would on their joint batch.

    Every rank makes one, and runs the same loop. Rank 0's parameters and buffers become everyone's.

    Args:
        optimizer: An optimizer, or a list of them. Embedding tables have their own, and need none.
        strategy: "reduce" sums and updates a slice on each rank in one pass, for SGD, Adam, AdamW, Adagrad
            and RMSprop. "all_reduce" runs any optimizer on every rank. "auto" takes "reduce" wherever it can.
            "parameter_server" sends gradients to the job's servers, which update the parameters.
        max_grad_norm: Clips the joint gradient, like `torch.nn.utils.clip_grad_norm_`.
        gradient_scale: "mean" for a loss that is a mean; "sum" adds up the ranks' losses.
        batch_norm: "global" normalises over the joint batch, "local" over each rank's share.
        kernels: Whether `fast_kernels` is on while the executor is open.
        compression: `{"type": "fp16"}`, `{"type": "bf16"}` or `{"type": "2bit", "threshold": 0.5}`.
        synchronous: If False, a parameter server applies each rank's gradient as it comes, and no step waits.
        staleness: How many asynchronous steps a rank may be ahead of the slowest. None sets no bound.
        scaler: Scales the loss for float16. `step` scales, unscales, steps and updates it.
    """

    state_is_per_rank = True
    _setup: Arrangement
    _step: Step

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        *,
        strategy: str = "auto",
        max_grad_norm: float | None = None,
        gradient_scale: str = "mean",
        batch_norm: str = "global",
        kernels: bool = True,
        compression: Mapping[str, Any] | None = None,
        synchronous: bool = True,
        staleness: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [each for each in optimizers if not isinstance(each, TableOptimizer | None)]
        options = Options(
            strategy, max_grad_norm, gradient_scale, batch_norm, compression, synchronous, staleness
        )
        check_arguments(model, optimizers, options, scaler)
        device, scaler = gpu_of(optimizers, strategy), scaler if scaler and scaler.is_enabled() else None
        self._group = group = job.group()
        items = {
            f"({', '.join(Options._fields)})": repr(tuple(options)),
            "Training on a GPU": str(bool(device)),
            "The loss scale": str(scaler and scaler.get_scale()),
        }
        agree_on_items(group, items, "Every rank must make the same executor.")
        replicas.equalise(model, parameters_of(optimizers), group)
        for other in list(_open):
            if any(each in other._setup.optimizers for each in optimizers):
                other.close()
        with contextlib.ExitStack() as stack:
            self._setup = Arrangement(model, optimizers, options, device, scaler, stack)
            self._asked, self._is_free = strategy, self._setup.is_free
            is_stuck = not group.has_memory or would_strand_views(parameters_of(optimizers))
            can_move = not any(gather_json(group, is_stuck))
            self._fuses = strategy in ("auto", "reduce") and can_move and not (device or scaler)
            self._layout_stack = stack.enter_context(contextlib.ExitStack())
            self._lay_out()
            self._setup.stand_in(kernels, stack)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._close.atexit = False
        self._step.gradients.forget_grads()
        self._steps, self._passes, self._has_failed, self._loss = 0, batch_context.passes, False, math.nan
        self._returned: float | None = None
        _open.add(self)

    def batches(
        self,
        data: Iterable[Any],
        *,
        sharded: bool = False,
        prefetch: Callable[[Any], object] | None = None,
        cost: Callable[[Any], float] | Literal[False] | None = None,
    ) -> Batches:
        """This rank's share of each batch of the loader that one process would use.

        With `sharded`, or a `DistributedSampler`, each rank brings its own data. A rank that has no samples
        left gets a filler batch, which counts for nothing. With `prefetch`, each batch is loaded a turn early
        and shown to that function, which may pass its ids to a table's `prefetch`.

        Where a `DataLoader`'s samples differ in length, ranks get shares of similar lengths and equal work.
        `cost` is a function that gives a sample's length, or False to keep shares in order.
        """
        if cost is None and self._setup.has_local_batch_norm():  # Its statistics would depend on length.
            cost = False
        return Batches(data, self._group, sharded, self._meet if self._is_free else None, prefetch, cost)

    def step(self, loss: Tensor | None = None, weight: Weight = None) -> float:
        """Backpropagate, reduce, clip, update and clear the gradients; return the joint loss.

        `weight` is the count that this rank's loss is a mean over, or "samples". By default it is read from
        the loss's autograd graph. With no `loss`, the step is made of what has been accumulated.
        """
        measured = self._measure_last(loss, weight)
        self._prepare()
        self._refuse_strays()
        return self._pass(self._finish, measured, True)

    def accumulate(self, loss: Tensor, weight: Weight = None) -> None:
        """Add a micro-batch to the next step, which takes the weighted mean of them all. Do not divide."""
        measured = self._measure(loss, weight)
        self._prepare()
        self._refuse_strays()
        self._pass(self._step.accumulate, measured)

    def backward(self, loss: Tensor | None = None, weight: Weight = None) -> float:
        """Like `step`, but only add the joint gradient to `.grad`, for the caller's `optimizer.step()`."""
        measured = self._measure_last(loss, weight)
        if self._asked in ("reduce", "parameter_server"):
            raise PacelineError(
                f'backward leaves the update to you, which strategy="{self._asked}" cannot. Use "auto".'
            )
        if self._setup.scaling:
            raise PacelineError(
                "backward leaves the update to you, and so the scaler too: make the executor without it, and "
                "call executor.backward(scaler.scale(loss))."
            )
        self._prepare()
        if self._fuses:
            self._stop_fusing()
        earlier = {p: p.grad for p in self._step.layout.parameters if p.grad is not None}
        self._step.gradients.forget_grads()
        tables = self._setup.tables
        if self._step.layout.parameters and not earlier and not self._setup.scales.is_accumulating:
            tables.warn_of_leftovers()
        try:
            with contextlib.nullcontext() if self._setup.scales.is_accumulating else tables.set_aside():
                return self._pass(self._finish, measured, False)
        finally:
            for parameter, gradient in earlier.items():
                new = parameter.grad
                parameter.grad = (
                    gradient if new is None else new + gradient if gradient.is_sparse else gradient.add_(new)
                )

    def fetch(self, tensor: Tensor, *, padding_value: float | None = None) -> Tensor:
        """Join the ranks' tensors along dimension 0, in the joint batch's order and without fillers.

        Other dimensions are padded at their end to the largest rank's, with `padding_value`. By default that
        is 0, or for integers that are no attention mask -100, the label that losses ignore.
        """
        return gather.fetch(self._group, tensor, padding_value)

    def synchronize(self) -> None:
        """Called by all ranks after asynchronous steps: wait for the others, and take the same parameters.

        What the program has changed reaches the servers. A loop over `batches` begins and ends with this.
        """
        self._require_open()
        if self._is_free:
            self._meet("executor.synchronize")

    def state_dict(self) -> dict[str, Any]:
        """What two-bit compression has left unsent on this rank. An executor has no other state."""
        return {"residuals": self._step.residuals()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step.load_residuals(state["residuals"])

    @property
    def strategy(self) -> str:
        """The strategy in use. "auto" has become "reduce" if any parameter is updated that way."""
        return self._asked if self._step.remote else "reduce" if self._step.layout.fused else "all_reduce"

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`, the last joint gradient's norm before it was clipped."""
        return None if self._step.joining.norm is None else float(self._step.joining.norm)

    @property
    def graph(self) -> Graph:
        """The step's SSA graph. It prints as text, draws itself in a notebook, and has `dot()`."""
        return self._step.schedulers[True].graph

    def summary(self) -> str:
        """Where a step's time goes, and which rank the others wait for. Any rank may ask alone."""
        waits = self._step.tally.waits.tolist()
        return profiling.summary(self._setup.timeline, self._steps, waits, self._group.rank)

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Called by all ranks: write their latest steps to one file, for https://ui.perfetto.dev."""
        profiling.write_trace(self._setup.timeline, self._group, path)

    def close(self) -> None:
        """Give the model and optimizers private memory again, and PyTorch its kernels.

        Any rank may alone, but an asynchronous executor is closed by all, since they first `synchronize`.
        """
        try:
            if self._is_free:
                self._meet("executor.close")
            if not self._has_failed:
                self._setup.tables.settle()
        finally:
            self._close()
            _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._has_failed |= kind is not None
        self.close()

    def _measure(self, loss: Tensor, weight: Weight) -> Loss:
        scaling = self._setup.scaling
        return Loss(loss, weight, self._setup.is_sum, scaling.scale if scaling else None)

    def _measure_last(self, loss: Tensor | None, weight: Weight) -> Loss | None:
        if loss is None and not self._setup.scales.is_accumulating:
            raise ValueError("A loss is needed, since nothing has been accumulated.")
        return None if loss is None else self._measure(loss, weight)

    def _meet(self, occasion: str) -> None:
        """After a failure this rank waits for nobody, so that the error is seen at once."""
        remote = self._step.remote
        if self._close.alive and remote and not (self._has_failed or remote.is_broken):
            self._setup.tables.settle()
            if self._is_laid_out:
                remote.meet(occasion)
            replicas.Buffers(self._setup.model, self._group).synchronise(0)
            self._prepare(has_met=True)

    def _require_open(self) -> None:
        if not self._close.alive:
            raise PacelineError("This executor is closed.")

    def _prepare(self, has_met: bool = False) -> None:
        self._require_open()
        if not self._setup.scales.is_accumulating and not (self._is_laid_out and self._step.is_current()):
            if self._is_free and not has_met:
                raise PacelineError(CHANGED)
            old, known = self._step, set(self._step.layout.parameters)
            self._lay_out()
            self._step.take_over(old)
            replicas.equalise(
                nn.Module(), [p for p in self._step.layout.parameters if p not in known], self._group
            )

    def _lay_out(self) -> None:
        self._is_laid_out = False
        self._layout_stack.close()
        self._step = self._layout_stack.enter_context(contextlib.closing(Step(self._setup, self._fuses)))
        self._is_laid_out = True

    def _stop_fusing(self) -> None:
        old, self._fuses = self._step, False
        if old.layout.fused:
            self._lay_out()
            self._step.take_over(old)

    def _refuse_strays(self) -> None:
        """A gradient that did not come through here is on one rank only, and has no weight."""
        strays = [p.grad for p in self._step.layout.parameters if p.grad is not None]
        tables = self._setup.tables
        is_in_table = tables and not self._setup.scales.is_accumulating and any(tables.marks())
        # Another executor's loss may leave some, as a generator's does in its discriminator.
        is_own = strays and self._passes == batch_context.passes
        if is_in_table or (is_own and any(stray.to_dense().any() for stray in strays)):
            raise PacelineError(
                "A parameter has a gradient from outside this step. Pass every loss to executor.accumulate "
                f"or executor.step, or call {'table' if is_in_table else 'optimizer'}.zero_grad() first."
            )
        if strays:
            self._step.gradients.forget_grads()

    def _pass(self, run: Callable[..., Any], *arguments: object) -> Any:
        """Call what makes a backward pass."""
        if self._returned is not None:
            self._setup.timeline.record(profiling.OUTSIDE, self._returned, time.perf_counter())
        try:
            return run(*arguments)
        finally:
            batch_context.entangled = False
            self._passes = batch_context.passes = batch_context.passes + 1
            self._returned = time.perf_counter()

    def _finish(self, loss: Loss | None, updates: bool) -> float:
        joint_loss = self._step.run(loss, updates)
        self._steps += 1
        self._setup.kernels.end_step()
        limit_growth()
        if not (self._is_free and math.isnan(joint_loss) and batch_context.is_filler()):
            self._loss = joint_loss
        return self._loss
