"""`ParallelExecutor`: the training step as users call it."""

import contextlib
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import job
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.errors import PacelineError
from paceline.executor import joint, replicas, report, turns
from paceline.executor.batch_norm import joint_statistics
from paceline.executor.batches import Batches
from paceline.executor.losses import Loss, Weight
from paceline.executor.optimizers import obstacle, parameters_of
from paceline.executor.shared_state import would_strand_views
from paceline.executor.step import Setup, Step
from paceline.executor.term_values import remembering
from paceline.executor.vigil import NOTES
from paceline.executor.weights import Scales
from paceline.graph.ssa import Graph
from paceline.kernels.compress import Compression
from paceline.kernels.fast import fast_kernels

_open: "weakref.WeakSet[ParallelExecutor]" = weakref.WeakSet()


class ParallelExecutor:
    """Trains `model` on all ranks of the job as one process would on their joint batch.

    Every rank makes one, and runs the same loop. Rank 0's parameters and buffers become everyone's.

    Args:
        optimizer: An optimizer, or a list of them.
        strategy: "reduce" sums and updates a slice on each rank in one pass, for SGD, Adam, AdamW, Adagrad
            and RMSprop. "all_reduce" runs any optimizer on every rank. "auto" takes "reduce" wherever it can.
        max_grad_norm: Clips the joint gradient, like `torch.nn.utils.clip_grad_norm_`.
        gradient_scale: "mean" for a loss that is a mean; "sum" adds up the ranks' losses.
        batch_norm: "global" normalises over the joint batch, "local" over each rank's share.
        kernels: Whether `fast_kernels` is on while the executor is open.
        compression: `{"type": "fp16"}`, `{"type": "bf16"}` or `{"type": "2bit", "threshold": 0.5}`.
    """

    state_is_per_rank = True
    _setup: Setup
    _step: Step

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        strategy: str = "auto",
        max_grad_norm: float | None = None,
        gradient_scale: str = "mean",
        batch_norm: str = "global",
        kernels: bool = True,
        compression: Mapping[str, Any] | None = None,
        synchronous: bool = True,
    ) -> None:
        optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        _check_arguments(model, optimizers, strategy, max_grad_norm, gradient_scale, batch_norm)
        if not synchronous:
            raise ValueError("synchronous=False needs a parameter server, which this release does not have.")
        compressed = None if compression is None else Compression.parse(compression)
        group = job.group()
        options = repr((strategy, max_grad_norm, gradient_scale, batch_norm, compression))
        subject = "(strategy, max_grad_norm, gradient_scale, batch_norm, compression)"
        agree_on_items(group, {subject: options}, "Every rank must make the same executor.")
        replicas.equalise(model, parameters_of(optimizers), group)
        for other in list(_open):
            if any(each in other._setup.optimizers for each in optimizers):
                other.close()
        with contextlib.ExitStack() as stack:
            wire = group
            if group.size > 1 and not group.shares_memory:
                wire = stack.enter_context(contextlib.closing(job.another_group()))
            self._is_sum = gradient_scale == "sum"
            scales = Scales(group, self._is_sum, NOTES)
            self._setup = Setup(model, optimizers, group, wire, scales, max_grad_norm, compressed)
            can_move = not any(gather_json(group, would_strand_views(parameters_of(optimizers))))
            self._asked, self._fuses = strategy, strategy != "all_reduce" and group.shares_memory and can_move
            self._layout_stack = stack.enter_context(contextlib.ExitStack())
            self._lay_out()
            if kernels:
                stack.enter_context(fast_kernels())
            if group.size > 1:
                stack.enter_context(remembering())
            if group.size > 1 and batch_norm == "global":
                stack.enter_context(joint_statistics(model))
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._close.atexit = False
        self._step.gradients.forget_grads()
        self._steps, self._may_have_strays = 0, False
        self._returned: float | None = None
        _open.add(self)

    def batches(self, data: Iterable[Any], *, sharded: bool = False) -> Batches:
        """This rank's share of each batch of the loader that one process would use.

        With `sharded`, or a `DistributedSampler`, each rank brings its own data. A rank that has no samples
        left gets a filler batch, which counts for nothing.
        """
        return Batches(data, self._setup.group, sharded)

    def step(self, loss: Tensor | None = None, weight: Weight = None) -> float:
        """Backpropagate, reduce, clip, update and clear the gradients; return the joint loss.

        `weight` is the count that this rank's loss is a mean over, or "samples". By default it is read from
        the loss's autograd graph. With no `loss`, the step is made of what has been accumulated.
        """
        measured = self._measure_last(loss, weight)
        self._prepare()
        self._refuse_strays()
        with self._passing():
            return self._finish(measured, updates=True)

    def accumulate(self, loss: Tensor, weight: Weight = None) -> None:
        """Add a micro-batch to the next step, which takes the weighted mean of them all. Do not divide."""
        measured = self._measure(loss, weight)
        self._prepare()
        self._refuse_strays()
        with self._passing():
            start = time.perf_counter()
            self._step.accumulate(measured)
            self._setup.timeline.record("backward", start, time.perf_counter())

    def backward(self, loss: Tensor | None = None, weight: Weight = None) -> float:
        """Like `step`, but only add the joint gradient to `.grad`, for the caller's `optimizer.step()`."""
        measured = self._measure_last(loss, weight)
        if self._asked == "reduce":
            raise PacelineError(
                'backward leaves the update to you, which strategy="reduce" cannot. Use "auto".'
            )
        self._prepare()
        if self._fuses:
            self._stop_fusing()
        earlier = {p: p.grad for p in self._step.layout.parameters if p.grad is not None}
        self._step.gradients.forget_grads()
        try:
            with self._passing():
                return self._finish(measured, updates=False)
        finally:
            for parameter, gradient in earlier.items():
                new = parameter.grad
                parameter.grad = (
                    gradient if new is None else new + gradient if gradient.is_sparse else gradient.add_(new)
                )

    def fetch(self, tensor: Tensor) -> Tensor:
        """Join the ranks' tensors along dimension 0, without fillers: what one process would have."""
        return joint.fetch(self._setup.group, tensor)

    def state_dict(self) -> dict[str, Any]:
        """What two-bit compression has left unsent on this rank. An executor has no other state."""
        return {"residuals": self._step.reduction.residuals_by_parameter()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step.reduction.load_residuals(state["residuals"])

    @property
    def strategy(self) -> str:
        """The strategy in use: "reduce" if any parameter is updated that way, else "all_reduce"."""
        return "reduce" if self._step.layout.fused else "all_reduce"

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`, the last joint gradient's norm before it was clipped."""
        return self._step.grad_norm

    @property
    def graph(self) -> Graph:
        """The step's SSA graph. It prints as text, draws itself in a notebook, and has `dot()`."""
        return self._step.schedulers[True].graph

    def summary(self) -> str:
        """Where a step's time goes, and which rank the others wait for. Any rank may ask alone."""
        waits = self._step.figures[:, 1].tolist()
        return report.summary(self._setup.timeline, self._steps, waits, self._setup.group.rank)

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Called by all ranks: write their latest steps to one file, for https://ui.perfetto.dev."""
        report.write_trace(self._setup.timeline, self._setup.group, path)

    def close(self) -> None:
        """Give the model and optimizers private memory again, and PyTorch its kernels. Any rank may."""
        self._close()
        _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _measure(self, loss: Tensor, weight: Weight) -> Loss:
        return Loss(loss, weight, self._is_sum)

    def _measure_last(self, loss: Tensor | None, weight: Weight) -> Loss | None:
        if loss is None and not self._setup.scales.is_accumulating:
            raise ValueError("A loss is needed, since nothing has been accumulated.")
        return None if loss is None else self._measure(loss, weight)

    def _prepare(self) -> None:
        if not self._close.alive:
            raise PacelineError("This executor is closed.")
        if not self._setup.scales.is_accumulating and not self._step.layout.is_current():
            old, known = self._step, set(self._step.layout.parameters)
            self._lay_out()
            self._step.take_over(old)
            replicas.equalise(
                nn.Module(), [p for p in self._step.layout.parameters if p not in known], self._setup.group
            )

    def _lay_out(self) -> None:
        self._layout_stack.close()
        self._step = self._layout_stack.enter_context(contextlib.closing(Step(self._setup, self._fuses)))

    def _stop_fusing(self) -> None:
        old, self._fuses = self._step, False
        if old.layout.fused:
            self._lay_out()
            self._step.take_over(old)

    def _refuse_strays(self) -> None:
        """A gradient that did not come through here is on one rank only, and has no weight."""
        strays = [p.grad for p in self._step.layout.parameters if p.grad is not None]
        # Another executor's loss may leave some, as a generator's does in its discriminator.
        if not self._may_have_strays and any(stray.to_dense().any() for stray in strays):
            raise PacelineError(
                "A parameter has a gradient from outside this step. Pass every loss to executor.accumulate "
                "or executor.step, or call optimizer.zero_grad() first."
            )
        if strays:
            self._step.gradients.forget_grads()

    @contextlib.contextmanager
    def _passing(self) -> Iterator[None]:
        """Around a backward pass."""
        if self._returned is not None:
            self._setup.timeline.record(report.OUTSIDE, self._returned, time.perf_counter())
        try:
            yield
        finally:
            turns.entangled = False
            for executor in _open:
                executor._may_have_strays = executor is not self
            self._returned = time.perf_counter()

    def _finish(self, loss: Loss | None, updates: bool) -> float:
        joint_loss = self._step.run(loss, updates)
        self._steps += 1
        return joint_loss


def _check_arguments(
    model: object,
    optimizers: list[Any],
    strategy: str,
    max_grad_norm: object,
    gradient_scale: str,
    batch_norm: str,
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("Pass the model itself: the executor takes the place of DistributedDataParallel.")
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizers!r}.")
    for name, value, choices in (
        ("strategy", strategy, ("auto", "reduce", "all_reduce")),
        ("gradient_scale", gradient_scale, ("mean", "sum")),
        ("batch_norm", batch_norm, ("global", "local")),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    if max_grad_norm is not None and not (isinstance(max_grad_norm, int | float) and max_grad_norm > 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {max_grad_norm!r}.")
    if strategy == "reduce" and (reason := next(filter(None, map(obstacle, optimizers)), None)):
        raise ValueError(f'strategy="reduce" cannot be used, because {reason}. Use "auto" or "all_reduce".')
