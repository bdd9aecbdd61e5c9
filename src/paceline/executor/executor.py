"""`ParallelExecutor`: the training step as users call it."""

import contextlib
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import job
from paceline._torch.training.batch_norm import is_batch_norm
from paceline.collectives.objects import agree_on_items
from paceline.errors import PacelineError
from paceline.executor import gather, profiling
from paceline.executor.config import ExecutorConfig
from paceline.executor.context import ExecutorContext
from paceline.executor.data import batch_context
from paceline.executor.data.batches import Batches
from paceline.executor.data.repeated_work import RepeatedWorkDetector
from paceline.executor.data.totals import reductions
from paceline.executor.draws.seeds import SEEDS
from paceline.executor.grads.local import add_gradients
from paceline.executor.loss.joint_loss import JointLoss
from paceline.executor.loss.local_loss import Loss, Weight
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.optimizers import StepHook, parameters_of
from paceline.executor.replicas.broadcast import BufferBroadcaster, broadcast_model
from paceline.executor.step import Step
from paceline.executor.strategies.base import CHANGED_WHILE_ASYNC
from paceline.executor.strategies.registry import find_strategy
from paceline.executor.watched_steps.coordinator import WATCHING
from paceline.graph.ssa import Graph
from paceline.kernels.fast.allocator import limit_growth
from paceline.tables.modules import TableOptimizer

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Summable = TypeVar("Summable", int, float, Tensor, np.ndarray)

_open: "weakref.WeakSet[ParallelExecutor]" = weakref.WeakSet()
_backward_passes = 0  # Of all executors.


class ParallelExecutor:
    """Trains `model` on all ranks of the job as one process would on their joint batch.

    Every rank makes one, and runs the same loop. Rank 0's parameters and buffers become everyone's.

    Args:
        model: The model itself, not wrapped in `DistributedDataParallel`.
        optimizer: An optimizer, or a list of them. Embedding tables have their own, and need none.
        strategy: Where gradients are summed and the optimizer runs. "reduce" sums and updates a slice on each
            rank in one pass, for `torch.optim`'s common optimizers. "all_reduce" runs any optimizer on every
            rank. "auto" takes "reduce" wherever it can. docs/strategies.md lists the others.
        strategy_options: The options of that strategy, if it has any.
        max_grad_norm: Clips the joint gradient, like `torch.nn.utils.clip_grad_norm_`.
        gradient_scale: "sum" adds up the ranks' losses, even if they are means.
        batch_norm: "global" normalises over the joint batch, "local" over each rank's share.
        exact: If False, each rank's loss and buffers stand for its share, as in DDP, and nothing is refused
            for mixing samples.
        kernels: Whether `fast_kernels` is on while the executor is open.
        compression: `{"type": "fp16"}`, `{"type": "bf16"}` or `{"type": "2bit", "threshold": 0.5}`.
        synchronous: If False, a parameter server applies each rank's gradient as it comes, and no step waits.
        staleness: How many asynchronous steps a rank may be ahead of the slowest. None sets no bound.
        scaler: Scales the loss for float16. `step` scales, unscales, steps and updates it.

    Raises:
        TypeError, ValueError: An argument is wrong, or does not suit the strategy.
        MismatchError: The ranks' arguments or models differ.
    """

    _context: ExecutorContext
    _step: Step

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        *,
        strategy: str = "auto",
        strategy_options: Mapping[str, Any] | None = None,
        max_grad_norm: float | None = None,
        gradient_scale: str = "mean",
        batch_norm: str = "global",
        exact: bool = True,
        kernels: bool = True,
        compression: Mapping[str, Any] | None = None,
        synchronous: bool = True,
        staleness: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        given: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        config = ExecutorConfig(
            model=model,
            optimizers=[each for each in given if not isinstance(each, TableOptimizer | None)],
            strategy=strategy,
            strategy_options={} if strategy_options is None else strategy_options,
            max_grad_norm=max_grad_norm,
            gradient_scale=gradient_scale,
            batch_norm=batch_norm,
            exact=exact,
            compression=compression,
            synchronous=synchronous,
            staleness=staleness,
            scaler=scaler,
        )
        strategy_class = find_strategy(strategy)
        strategy_class.validate(config)
        world = job.group()
        agree_on_items(world, config.describe(), "Every rank must make the same executor.")
        broadcast_model(model, parameters_of(config.optimizers), world)
        for other in list(_open):
            if any(each in other._context.config.optimizers for each in config.optimizers):
                other.close()

        self.state_is_per_rank = strategy_class.state_is_per_rank  # For `paceline.save`.
        self._is_async = strategy_class.is_async(config)
        with contextlib.ExitStack() as cleanup:
            context_cleanup = cleanup.enter_context(contextlib.ExitStack())
            self._context = ExecutorContext(config, self._is_async, context_cleanup)
            self._strategy = strategy_class(self._context)
            self._step_cleanup = cleanup.enter_context(contextlib.ExitStack())
            self._build_step()
            patches = cleanup.enter_context(contextlib.ExitStack())
            self._kernels = self._context.install_patches(kernels, patches)
            weakref.finalize(self, patches.close)  # Also at exit, before Python clears the modules they need.
            hook = StepHook(self._before_optimizer_step)
            self._hooked_optimizers = [each for each in config.optimizers if hook.register(each, cleanup)]
            self._close = weakref.finalize(self, cleanup.pop_all().close)
        self._close.atexit = False

        self._step.gradients.clear_grad_attributes()
        self._repeated_work = RepeatedWorkDetector(self._context.group)
        self._steps = 0
        self._loss = JointLoss(math.nan)  # What the last step returned.
        self._grad_norm: float | Tensor | None = None
        self._had_filler = False  # As the last loss.
        self._returned_at: float | None = None  # When the last backward pass returned to the program.
        self._is_updating = False
        self._has_failed = False
        self._passes_seen = _backward_passes
        _open.add(self)

    def batches(
        self,
        data: Iterable[Any],
        *,
        sharded: bool = False,
        prefetch: Callable[[Any], object] | None = None,
        dim: int = 0,
        cost: Callable[[Any], float] | Literal[False] | None = None,
    ) -> Batches:
        """This rank's share of each batch of the loader that one process would use.

        A rank that has no samples left gets a filler batch, which counts for nothing. Where a `DataLoader`'s
        samples differ in length, ranks get shares of similar lengths and equal work.

        Args:
            data: A `DataLoader`, or any iterable of batches.
            sharded: Whether each rank brings its own data. A `DistributedSampler` implies it.
            prefetch: A function that is shown each share one iteration early. It may pass the ids to a
                table's `prefetch`.
            dim: The sample axis of ready-made batches, such as 1 for [time, batch].
            cost: A function that gives a sample's length, or False to keep shares in order.

        Returns:
            An iterable with the length of `data`. Like a `DataLoader`, it can be gone through many times.

        Raises:
            TypeError: An argument is not of the kind described.
        """
        config = self._context.config
        if cost is None and config.batch_norm == "local" and any(map(is_batch_norm, config.model.modules())):
            cost = False  # Each rank's statistics would depend on its samples' length.
        synchronize = self._synchronize if self._is_async else None
        replicas = self._context.replicas
        self._repeated_work.stop()
        WATCHING.note_idle()
        return Batches(
            data,
            self._context.world,
            sharded,
            synchronize,
            prefetch,
            cost,
            dim,
            config.exact,
            replicas,
            WATCHING,
        )

    def step(self, loss: Tensor | None = None, weight: Weight = None) -> JointLoss:
        """Backpropagate, reduce, clip, update and clear the gradients. All ranks call it.

        Args:
            loss: This rank's loss. Without one, the step is made of what has been accumulated.
            weight: The count that this rank's loss is a mean over, or "samples". It is needed only where
                the loss cannot be recorded as a function of sums over samples.

        Returns:
            The joint loss, which is the same on all ranks.

        Raises:
            PacelineError: The step would not give one process's result. The message has the line at fault.
            MismatchError: The ranks differ in their batch, hyperparameters, parameters or form of the loss.
            PeerError: Another rank has died or failed.
        """
        with WATCHING.paused(loss, self._context.normalizer.is_accumulating):
            last = self._last_loss(loss, weight)
            self._prepare()
            self._refuse_foreign_gradients()
            return self._run_backward(self._reduce_and_apply, last)

    def accumulate(self, loss: Tensor, weight: Weight = None) -> None:
        """Add a micro-batch to the next step, which is that of one batch with them all. Do not divide.

        It needs no other rank. The arguments are those of `step`.

        Raises:
            PacelineError: The loss's terms have other factors or proportions than earlier micro-batches'.
        """
        with WATCHING.paused(loss, is_micro_batch=True):
            micro_batch = self._read_loss(loss, weight, is_micro_batch=True)
            self._prepare()
            self._refuse_foreign_gradients()
            self._run_backward(self._step.accumulate, micro_batch)

    def reduce(self, loss: Tensor | None = None, weight: Weight = None) -> JointLoss:
        """Like `step`, but the update waits for the program's `optimizer.step()`, which must follow.

        Unlike `backward` it keeps the strategy, so most gradients are not in `.grad`, and a use of it raises.
        It may be called in the closure of `optimizer.step`. Its arguments and result are those of `step`.

        Raises:
            PacelineError: The executor has several optimizers, one that takes no step hooks, or a scaler; or
                its strategy must make the update itself.
        """
        if len(self._context.config.optimizers) != 1:
            raise PacelineError(
                "reduce leaves the update to one optimizer's step, so the executor must have exactly one. "
                "Use step or backward."
            )
        if not self._hooked_optimizers:
            name = type(self._context.config.optimizers[0]).__name__
            raise PacelineError(
                f"reduce needs a hook on the optimizer's step, and this {name} takes none. Give the executor "
                "the optimizer that it wraps, or use step or backward."
            )
        with WATCHING.paused(loss, self._context.normalizer.is_accumulating):
            last = self._last_loss(loss, weight)
            self._prepare_for("reduce")
            self._refuse_foreign_gradients()
            joint_loss = self._run_backward(self._reduce, last, "reduce")
            self._step.wait_for_optimizer_step()
        return joint_loss

    def backward(self, loss: Tensor | None = None, weight: Weight = None) -> JointLoss:
        """Like `step`, but only add the joint gradient to `.grad`, for the program's `optimizer.step()`.

        From then on the strategy is "all_reduce". The arguments and the result are those of `step`.

        Raises:
            PacelineError: The executor has a scaler, or a strategy that must make the update itself.
        """
        with WATCHING.paused(loss, self._context.normalizer.is_accumulating), contextlib.ExitStack() as stack:
            last = self._last_loss(loss, weight)
            self._prepare_for("backward")
            step = self._step
            tables = self._context.tables
            earlier = {p: p.grad for p in step.layout.parameters if p.grad is not None}
            step.gradients.clear_grad_attributes()
            stack.callback(_add_to_grads, earlier)
            if not self._context.normalizer.is_accumulating:
                if step.layout.parameters and not earlier:
                    tables.warn_of_unapplied_gradients()
                stack.enter_context(tables.earlier_gradients_set_aside())
            return self._run_backward(self._reduce_into_grads, last)

    def fetch(self, tensor: Tensor, *, dim: int | None = None, padding_value: float | None = None) -> Tensor:
        """Join the ranks' tensors along their sample axis, in the joint batch's order and without fillers.

        Args:
            tensor: This rank's rows. All ranks call it.
            dim: The sample axis. By default it is 0, or the `dim` of `batches` if the samples are there.
            padding_value: Pads the other dimensions, at their end, to the largest rank's. By default it is 0,
                or for integers that are no attention mask -100, the label that losses ignore.

        Returns:
            All ranks' rows, on every rank, outside autograd. `paceline.gather` is the differentiable form.

        Raises:
            MismatchError: The ranks' tensors cannot be joined.
            PacelineError: The tensor depends on how far its share is padded.
        """
        WATCHING.check_result(tensor, self._context.world)
        return gather.fetch(self._context.world, tensor, dim, padding_value)

    def sum(self, value: Summable) -> Summable:
        """The sum of a number, a tensor or an array over the ranks, without fillers. All ranks call it.

        Inside a loop, pass the value of one batch, as in `correct += executor.sum(hits.sum())`.

        Returns:
            The same on all ranks, outside autograd. Booleans are counted.

        Raises:
            PacelineError: It follows a loop that had a filler, which the ranks' totals would include. Or the
                value depends on how far its share is padded.
        """
        WATCHING.check_result(value, self._context.world)
        return reductions.sum_over_ranks(self._context.world, value)

    @property
    def batch_size(self) -> int:
        """The number of samples in the joint batch of the loop that advanced last.

        Raises:
            PacelineError: There has been no batch, or it is not known which is in use, or how large.
        """
        return batch_context.joint_size()

    def synchronize(self) -> None:
        """After asynchronous steps: wait for the other ranks, and take the same parameters. All call it.

        It also takes over what the program has changed. A loop over `batches` begins and ends with this.
        Where ranks step together it does nothing.
        """
        self._require_open()
        if self._is_async:
            self._synchronize("executor.synchronize")

    def state_dict(self) -> dict[str, Any]:
        """The strategy's state on this rank, such as what two-bit compression has left unsent."""
        return dict(self._step.strategy_state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict`. What it lacks starts from zero.

        Raises:
            ValueError: It is that of an executor with other parameters.
        """
        self._strategy.load_state_dict(state)

    @property
    def strategy(self) -> str:
        """The strategy in use. "auto" has become "reduce" if any parameter is updated that way."""
        return self._strategy.name

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`, the last joint gradient's norm before it was clipped."""
        return None if self._grad_norm is None else float(self._grad_norm)

    @property
    def graph(self) -> Graph:
        """The SSA graph that a step runs. It prints as text, draws itself in a notebook, and has `dot()`."""
        return self._step.graph

    def summary(self) -> str:
        """A table of where a step's time goes, and which rank the others wait for. Any rank may ask alone."""
        waits = self._step.metadata.waits.tolist()
        return profiling.summary(self._context.timeline, self._steps, waits, self._context.world.rank)

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Write all ranks' latest steps to one file, for https://ui.perfetto.dev. All ranks call it."""
        profiling.write_trace(self._context.timeline, self._context.world, path)

    def close(self) -> None:
        """Give the model and optimizers private memory again, and PyTorch its kernels.

        Any rank may alone, but an asynchronous executor is closed by all, since they first `synchronize`.
        """
        try:
            if self._is_async:
                self._synchronize("executor.close")
            if not self._has_failed:
                self._context.tables.wait_for_pushes()
        finally:
            self._close()
            _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._has_failed |= kind is not None
        self.close()

    def _read_loss(self, loss: Tensor, weight: Weight, is_micro_batch: bool) -> Loss:
        context = self._context
        config = context.config
        has_peers = context.group.size > 1
        scale = context.scaler.scale if context.scaler else None
        read = Loss(loss, weight, config, not (has_peers or is_micro_batch), is_micro_batch, scale)
        if config.exact:
            WATCHING.review(read, loss, config.model if has_peers else None)
        self._had_filler = read.is_filler
        context.replicas.outside.note_loss(loss)
        if RECORDER.watcher:
            context.replicas.outside.note_modules(RECORDER.watcher.modules.values())
        return read

    def _last_loss(self, loss: Tensor | None, weight: Weight) -> Loss | None:
        if loss is not None:
            return self._read_loss(loss, weight, self._context.normalizer.is_accumulating)
        if not self._context.normalizer.is_accumulating:
            raise ValueError("A loss is needed, since nothing has been accumulated.")
        return None

    def _require_open(self) -> None:
        if not self._close.alive:
            raise PacelineError("This executor is closed.")

    def _prepare(self, has_synchronized: bool = False) -> None:
        """Before a backward pass: rebuild the step, if the program has changed the parameters' layout."""
        self._require_open()
        if self._step.joint is not None:
            raise PacelineError("The last executor.reduce still waits for its optimizer.step().")
        if self._context.normalizer.is_accumulating or (self._is_built and self._step.is_current()):
            return
        if self._is_async and not has_synchronized:
            raise PacelineError(CHANGED_WHILE_ASYNC)
        known = set(self._step.layout.parameters)
        self._rebuild_step()
        added = [parameter for parameter in self._step.layout.parameters if parameter not in known]
        broadcast_model(nn.Module(), added, self._context.world)

    def _prepare_for(self, call: str) -> None:
        """`_prepare`, for a call that leaves the update to the program."""
        self._strategy.require_call(call)
        if self._context.scaler:
            raise PacelineError(
                f"{call} leaves the update to you, and so the scaler too: make the executor without it, and "
                "call executor.backward(scaler.scale(loss))."
            )
        self._prepare()
        if self._strategy.adapt_to(call):
            self._rebuild_step()

    def _build_step(self) -> None:
        self._is_built = False  # If building fails, the next call tries again.
        self._step_cleanup.close()
        self._step_cleanup.callback(self._strategy.release)
        self._step = self._step_cleanup.enter_context(contextlib.closing(Step(self._context, self._strategy)))
        self._is_built = True
        layout = self._step.layout
        self._step_cleanup.enter_context(SEEDS.training(layout.parameters))
        logger.info(
            'Built a step with strategy "%s": %d parameters, %d of them fused, in %d buckets.',
            self.strategy,
            len(layout.parameters),
            len(layout.fused),
            len(layout.buckets),
        )

    def _rebuild_step(self) -> None:
        old = self._step
        self._build_step()
        self._step.take_over(old)

    def _refuse_foreign_gradients(self) -> None:
        """A gradient that did not come through the executor is on one rank only, and has no weight."""
        context = self._context
        foreign = [p.grad for p in self._step.layout.parameters if p.grad is not None]
        in_table = not context.normalizer.is_accumulating and any(context.tables.have_gradients())
        # Another executor's loss may leave some, as a generator's does in its discriminator.
        is_unexplained = foreign and self._passes_seen == _backward_passes
        if in_table or (is_unexplained and any(gradient.to_dense().any() for gradient in foreign)):
            raise PacelineError(
                "A parameter has a gradient from outside this step. Pass every loss to executor.accumulate "
                f"or executor.step, or call {'table' if in_table else 'optimizer'}.zero_grad() first."
            )
        if foreign:
            self._step.gradients.clear_grad_attributes()

    def _run_backward(self, run: Callable[..., Result], loss: Loss | None, *arguments: object) -> Result:
        """Call `run`, which makes a backward pass, with the bookkeeping that every such call needs."""
        global _backward_passes
        if self._returned_at is not None:
            self._context.timeline.record(profiling.BETWEEN_STEPS, self._returned_at, time.perf_counter())
        batch_context.begin_backward()
        try:
            return run(loss, *arguments)
        finally:
            batch_context.end_backward()
            if loss:
                loss.release()
            WATCHING.note_idle()
            _backward_passes += 1
            self._passes_seen = _backward_passes
            self._returned_at = time.perf_counter()

    def _reduce(self, loss: Loss | None, call: str) -> JointLoss:
        if call != "backward":
            self._context.normalizer.refuse(WATCHING.take_refusal())
        joint_loss = self._step.reduce(loss, call)
        if refusal := WATCHING.agree_on_refusal(self._context.group):
            self._step.discard()
            raise PacelineError(refusal)
        assert self._step.joint is not None
        self._grad_norm = self._step.joint.norm
        self._steps += 1
        if self._repeated_work.is_on:
            self._repeated_work.note_step(loss.value if loss else None, loss.context if loss else None)
        self._kernels.end_step()
        limit_growth()
        # A rank that steps by itself has no loss on a filler, and gives its last one again.
        if not (self._is_async and self._had_filler and math.isnan(joint_loss)):
            self._loss = JointLoss(joint_loss, loss.context if loss else None)
        return self._loss

    def _reduce_and_apply(self, loss: Loss | None) -> JointLoss:
        joint_loss = self._reduce(loss, "step")
        self._is_updating = True
        try:
            self._step.apply(self._context.config.optimizers)
        finally:
            self._is_updating = False
        return joint_loss

    def _reduce_into_grads(self, loss: Loss | None) -> JointLoss:
        joint_loss = self._reduce(loss, "backward")
        self._step.leave_gradients()
        return joint_loss

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._is_updating:
            return
        if self._step.joint is None:
            self._strategy.check_optimizer_step(optimizer)
            if refusal := WATCHING.take_refusal():
                raise PacelineError(refusal)
            if self._steps:
                self._context.replicas.check_gradients(optimizer)
        else:
            with WATCHING.paused():
                self._step.apply_in_optimizer_step()

    def _synchronize(self, occasion: str) -> None:
        """After a failure this rank waits for nobody, so that the error is seen at once."""
        if not self._close.alive or self._has_failed or self._strategy.is_broken:
            return
        context = self._context
        context.tables.wait_for_pushes()
        self._strategy.synchronize(occasion)
        BufferBroadcaster(context.config.model.modules(), context.world).broadcast(0)
        self._prepare(has_synchronized=True)


def _add_to_grads(earlier: Mapping[Tensor, Tensor]) -> None:
    for parameter, gradient in earlier.items():
        parameter.grad = gradient if parameter.grad is None else add_gradients(gradient, parameter.grad)
