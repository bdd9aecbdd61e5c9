"""One training step, as a graph in three phases.

    accumulate   Once for each call of `executor.accumulate`: a micro-batch's backward pass.
    reduce       Weights the loss, runs the backward pass, and sums and clips the gradients.
    apply        Updates the parameters.

The operations here are those of every strategy. The strategy, the embedding tables and the model's buffers
add their own. Each takes its inputs as arguments and returns its outputs: see `variables`.
"""

import math
from collections.abc import Sequence
from functools import partial

from torch.optim import Optimizer

from paceline.collectives.objects import agree_on_items
from paceline.executor import profiling, variables
from paceline.executor.consistency import ConsistencyChecker
from paceline.executor.context import ExecutorContext
from paceline.executor.data import batch_context
from paceline.executor.grads.buckets import Bucket, BucketLayout
from paceline.executor.grads.joint import JointGradients
from paceline.executor.grads.local import BucketListener, LocalGradients
from paceline.executor.grads.metadata import StepMetadata
from paceline.executor.grads.placeholders import GradPlaceholders
from paceline.executor.layers.patches import keeps_local_buffers
from paceline.executor.loss.local_loss import Loss
from paceline.executor.loss.weighting import LossNormalizer, LossWeights
from paceline.executor.replicas.broadcast import BufferBroadcaster
from paceline.executor.strategies.base import Strategy
from paceline.graph.scheduler import Scheduler, Values
from paceline.graph.ssa import Graph, Operation


class Step:
    """The graph of a step, for one layout of the parameters. All ranks make it, and anew if that changes.

    Attributes:
        graph: The three phases, one after another.
        strategy_state: The strategy's `state_dict` in this layout.
        joint: The joint gradients, from `reduce` until `apply` or `leave_gradients`. Otherwise None.
    """

    def __init__(self, context: ExecutorContext, strategy: Strategy) -> None:
        config = context.config
        self._tables = context.tables
        self._normalizer = context.normalizer
        self._timeline = context.timeline
        self._strategy = strategy
        self._reducer = strategy.reducer
        self.layout = BucketLayout(config.model, config.optimizers, strategy.can_fuse, context.trained)
        advice = "Every rank must train the same parameters with the same optimizers."
        agree_on_items(context.group, self.layout.describe(), advice)
        self.gradients = LocalGradients(self.layout, self._reducer.group, context.gpu)
        self.metadata = StepMetadata(context.group, len(self.layout.parameters), len(context.tables))
        strategy.build(self.gradients, self.metadata)
        self.strategy_state = strategy.state_dict()
        self._replicas = context.replicas
        self._replicas.track(self.layout.parameters)
        self._checker = ConsistencyChecker(
            self._replicas, config.optimizers, strategy, context.group, batch_context.position
        )
        self._placeholders = GradPlaceholders(self.layout.parameters)
        self._listener = BucketListener(self._reducer.note_gradient, self._release)
        self._values: Values = {
            variables.COUNTS: context.normalizer,
            variables.LOCAL_GRADIENTS: self.gradients,
        }
        self.joint: JointGradients | None = None

        buffers = BufferBroadcaster(
            filter(partial(keeps_local_buffers, config), config.model.modules()), context.group
        )
        accumulate = self._accumulate_operations()
        reduce = [*self._backward_operations(), *strategy.reduce_operations(), *buffers.operations()]
        apply = [*context.tables.operations(), *strategy.apply_operations()]
        self.graph = Graph([*accumulate, *reduce, *apply])
        self._accumulate = Scheduler(Graph(accumulate), timeline=context.timeline)
        self._reduce = Scheduler(Graph(reduce), timeline=context.timeline, start=self._reducer.start)
        self._apply = Scheduler(Graph(apply), timeline=context.timeline)

    def accumulate(self, loss: Loss) -> None:
        """Add a micro-batch's gradients to the step's. It needs no other rank."""
        self._values[variables.MICRO_BATCH_LOSS] = loss
        try:
            self._accumulate.run(self._values)
        finally:
            del self._values[variables.MICRO_BATCH_LOSS]

    def reduce(self, loss: Loss | None, call: str) -> float:
        """Compute the joint gradients, and return the joint loss. `call` names the executor's method."""
        values = self._values
        values[variables.LOSS] = loss
        values[variables.CALL] = call
        try:
            self._reduce.run(values)
        except BaseException:
            self.discard()
            raise
        finally:
            del values[variables.LOSS]
            self._normalizer.reset()
        self.joint = values[variables.JOINT_GRADIENTS]
        return math.nan if values[variables.LOSS_WEIGHTS].is_empty else self.metadata.joint_loss()

    def apply(self, optimizers: Sequence[Optimizer]) -> None:
        """Update the parameters by the joint gradients. The `step` of these `optimizers` is called here."""
        self._values[variables.OPTIMIZERS] = optimizers
        try:
            self._apply.run(self._values)
        except BaseException:
            self.discard()
            raise
        self._end(has_updated=self._values[variables.CALL] == "step")

    def wait_for_optimizer_step(self) -> None:
        """After `reduce`: refuse the program's use of the gradients that are not in `.grad`."""
        self._placeholders.install(self.metadata.used_parameters())

    def apply_in_optimizer_step(self) -> None:
        """`apply`, from a hook of the optimizer's own `step`, which then updates what has a `.grad`.

        The program has run since `reduce`, and may have changed the learning rate. The check also keeps a
        rank from writing to a replica that another is still reading.
        """
        try:
            self._checker.exchange_and_check("optimizer.step")
            self._placeholders.require_untouched()
        except BaseException:
            self.discard()
            raise
        finally:
            self._placeholders.remove()
        self.apply([])

    def leave_gradients(self) -> None:
        """In place of `apply`: leave the joint gradients in `.grad`, as copies that the program may keep."""
        assert self.joint is not None
        self.joint.copy_out_of_buckets()
        self._end(has_updated=False)

    def is_current(self) -> bool:
        """Whether the parameters and optimizers are still those that this step was built for."""
        return self.layout.is_current() and self._strategy.is_current()

    def take_over(self, old: "Step") -> None:
        """Go on with the strategy's state and the accumulated gradients of a step in another layout."""
        indices = {parameter: index for index, parameter in enumerate(self.layout.parameters)}
        kept: dict[str, dict] = {}
        for name, tensors in old.strategy_state.items():
            by_parameter = {old.layout.parameters[index]: tensor for index, tensor in tensors.items()}
            kept[name] = {
                indices[p]: t for p, t in by_parameter.items() if p in indices and t.shape == p.shape
            }
        self._strategy.load_state_dict(kept)
        if self._normalizer.is_accumulating:  # Then the parameters are the same.
            self.gradients.copy_from(old.gradients)

    def close(self) -> None:
        """Let the schedulers' threads end, and leave no placeholder in `.grad`."""
        self._placeholders.remove()
        for scheduler in (self._accumulate, self._reduce, self._apply):
            scheduler.close()

    def _accumulate_operations(self) -> list[Operation]:
        accumulate = Operation(
            "accumulate",
            self._add_micro_batch,
            arguments=(variables.MICRO_BATCH_LOSS, variables.COUNTS, variables.LOCAL_GRADIENTS),
            results=(variables.COUNTS, variables.LOCAL_GRADIENTS),
            reads=(variables.PARAMETERS,),
            writes=self._tables.gradient_variables,
            inline=True,
        )
        return [accumulate]

    def _backward_operations(self) -> list[Operation]:
        buckets = tuple(bucket.name for bucket in self.layout.buckets)
        compute_weights = Operation(
            profiling.COMPUTE_LOSS_WEIGHTS,
            self._compute_loss_weights,
            arguments=(variables.LOSS, variables.COUNTS, variables.CALL),
            results=(variables.LOSS_WEIGHTS,),
            reads=(variables.PARAMETERS,),
            writes=(variables.OPTIMIZER_STATE, variables.COLLECTIVES),
            inline=True,
        )
        backward = Operation(
            "backward",
            self._backward,
            arguments=(variables.LOSS, variables.LOSS_WEIGHTS, variables.COUNTS, variables.LOCAL_GRADIENTS),
            results=(variables.LOCAL_GRADIENTS, *buckets),
            reads=(variables.PARAMETERS,),
            writes=(*self._tables.gradient_variables, variables.COLLECTIVES),  # Batch norm's, and gather's.
            inline=True,
        )
        gather_metadata = Operation(
            profiling.GATHER_METADATA,
            self._gather_metadata,
            arguments=(variables.LOSS, variables.LOSS_WEIGHTS, variables.COUNTS, variables.LOCAL_GRADIENTS),
            results=(variables.METADATA,),
            reads=self._tables.gradient_variables,
            writes=(variables.COLLECTIVES,),
            inline=True,
        )
        return [compute_weights, backward, gather_metadata]

    def _add_micro_batch(
        self, loss: Loss, counts: LossNormalizer, gradients: LocalGradients
    ) -> tuple[LossNormalizer, LocalGradients]:
        """The joint count is not known yet, so the pass is seeded with the micro-batch's own."""
        seeds = counts.accumulate(loss)
        contributes = loss.contributes()
        with self._tables.collecting(contributes):
            gradients.collect(partial(loss.backward, seeds), contributes)
        return counts, gradients

    def _compute_loss_weights(self, loss: Loss | None, counts: LossNormalizer, call: str) -> LossWeights:
        """All-gather the ranks' counts. The consistency check's summaries travel with them."""
        return counts.compute_weights(loss, self._checker.summarize(call), partial(self._checker.check, call))

    def _backward(
        self, loss: Loss | None, weights: LossWeights, counts: LossNormalizer, gradients: LocalGradients
    ) -> LocalGradients | tuple[LocalGradients | Bucket, ...]:
        """Backpropagate the loss times its weight, so that the ranks' gradients need only be summed."""
        if counts.is_accumulating and weights.accumulated_scale != 1:
            gradients.scale(weights.accumulated_scale)
            self._tables.scale(weights.accumulated_scale)
        if loss:
            contributes = loss.contributes(weights.is_empty)
            overlaps = self._reducer.can_overlap(batch_context.has_cross_rank_grad())
            with self._tables.collecting(contributes):
                backward = partial(loss.backward, weights.seeds)
                gradients.collect(backward, contributes, self._listener if overlaps else None)
        return (gradients, *self.layout.buckets) if self.layout.buckets else gradients

    def _release(self, bucket: Bucket) -> None:
        """During the backward pass: a bucket is complete, and its all-reduce may start."""
        self._reduce.release(bucket.name, bucket)

    def _gather_metadata(
        self, loss: Loss | None, weights: LossWeights, counts: LossNormalizer, gradients: LocalGradients
    ) -> StepMetadata:
        own_loss = weights.known_part
        if loss and weights.last_weight:
            own_loss += weights.last_weight * loss.value
        waited = profiling.seconds_waited(self._timeline)
        self.metadata.all_gather(own_loss, waited, gradients.flags, self._tables.have_gradients())
        return self.metadata

    def _end(self, has_updated: bool) -> None:
        self._replicas.end_step(has_updated)
        self._clear()

    def discard(self) -> None:
        """After a failure: drop all of this step's gradients, so that the next step starts clean."""
        self._reducer.wait()
        self._tables.clear_gradients()
        self.gradients.clear_grad_attributes()
        self._clear()

    def _clear(self) -> None:
        self.gradients.clear()
        self.joint = self._values[variables.JOINT_GRADIENTS] = None
