"""The "auto" and "reduce" strategies: the sharded optimizer where it applies, and all-reduce for the rest."""

import logging

from torch.optim import Optimizer

from paceline.collectives.objects import gather_json
from paceline.errors import PacelineError
from paceline.executor import variables
from paceline.executor.config import ExecutorConfig
from paceline.executor.consistency import ProgramChanges
from paceline.executor.context import ExecutorContext
from paceline.executor.grads.buckets import Bucket
from paceline.executor.grads.joint import JointGradients, run_hooks
from paceline.executor.grads.local import ASIDE, LocalGradients
from paceline.executor.grads.metadata import StepMetadata
from paceline.executor.optimizers import parameters_of, why_unsupported
from paceline.executor.strategies.all_reduce import AllReduceStrategy
from paceline.executor.strategies.sharded.shared_state import can_share
from paceline.executor.strategies.sharded.sparse_update import update_sparse_parameters
from paceline.executor.strategies.sharded.update import FusedUpdate
from paceline.graph.ssa import Operation

logger = logging.getLogger(__name__)


class AutoStrategy(AllReduceStrategy):
    """Fuses the update of every parameter that allows it. The program's optimizers update the others."""

    def __init__(self, context: ExecutorContext) -> None:
        super().__init__(context)
        group = context.group
        is_able = group.has_shm and can_share(parameters_of(context.config.optimizers))
        self._fuses = all(gather_json(group, is_able)) and not (context.gpu or context.scaler)
        # In shared memory the kernel reads all ranks' gradients, and sums them itself.
        self._kernel_sums = group.shares_memory and context.config.compression is None
        self._update: FusedUpdate | None = None
        self._unfused: list[int] = []

    @property
    def name(self) -> str:
        """The name "reduce" if any parameter is fused, and otherwise "all_reduce"."""
        return "reduce" if self.gradients.layout.fused else "all_reduce"

    def can_fuse(self, optimizer: Optimizer) -> bool:
        """Whether one of our update rules can take the place of its `step`."""
        return self._fuses and not why_unsupported(optimizer)

    def build(self, gradients: LocalGradients, metadata: StepMetadata) -> None:
        """Also move the fused parameters and their optimizer state to shared memory."""
        super().build(gradients, metadata)
        layout = gradients.layout
        optimizers = self.context.config.optimizers
        self._unfused = sorted(set(range(len(layout.parameters))) - set(layout.fused))
        if layout.fused:
            self._update = FusedUpdate(gradients, optimizers, self.context.group, metadata.flags)
        for reason in filter(None, map(why_unsupported, optimizers)):
            logger.info("An optimizer runs on every rank, because %s.", reason)

    def release(self) -> None:
        """Give the parameters and their state private memory again."""
        if self._update:
            self._update.state.release()
            self._update = None

    def buckets_to_all_reduce(self) -> list[Bucket]:
        """Not those that the kernel sums."""
        buckets = super().buckets_to_all_reduce()
        return [bucket for bucket in buckets if not (bucket.is_fused and self._kernel_sums)]

    def finalize(self, gradients: LocalGradients, metadata: StepMetadata) -> JointGradients:
        """Only unfused parameters get a `.grad`."""
        update = self._update
        if update is None:
            return super().finalize(gradients, metadata)
        update.begin(is_summed=not self._kernel_sums)
        if not self._kernel_sums:
            self._add_late_gradients(update, metadata)
        if gradients.hooked:
            self._run_fused_hooks(update, metadata)
        return self.assign_grads(self._unfused, metadata, [update])

    def apply_operations(self) -> list[Operation]:
        """The fused update, and the optimizers' own `step` if any parameter is left for it."""
        if self._update is None:
            return super().apply_operations()
        state = (variables.PARAMETERS, variables.OPTIMIZER_STATE)
        buckets = [bucket.name for bucket in self.gradients.layout.buckets if bucket.is_fused]
        fused = Operation(
            "reduce and update",
            self._update.apply,
            reads=(*buckets, variables.JOINT_GRADIENTS, *state),
            writes=(*state, variables.COLLECTIVES),
            inline=True,
        )
        return [fused, *super().apply_operations()] if self._unfused else [fused]

    def step_optimizer(self, optimizer: Optimizer) -> None:
        """Fused parameters have no `.grad`, so the optimizer's own step passes over them."""
        if self._fuses:
            update_sparse_parameters(optimizer)
        optimizer.step()

    def adapt_to(self, call: str) -> bool:
        """`backward` must leave every gradient in `.grad`, so from then on nothing is fused."""
        if call != "backward" or not self._fuses:
            return False
        self._fuses = False
        return True

    def check_optimizer_step(self, optimizer: Optimizer) -> None:
        """Each rank would update the state that they share."""
        if self._update and optimizer in self._update.optimizers:
            raise PacelineError(
                "This optimizer's state is shared by all ranks, and executor.step has already updated it. "
                "Leave out optimizer.step(), or call executor.reduce(loss) or executor.backward(loss) in "
                "place of executor.step(loss)."
            )

    def find_changes(self, has_new_hyperparameters: bool) -> ProgramChanges:
        """Also move back to shared memory the parameters that the program has moved out."""
        update = self._update
        if update is None:
            return super().find_changes(has_new_hyperparameters)
        moved_parameters = update.state.attach()
        if has_new_hyperparameters:
            update.read_hyperparameters()
        return ProgramChanges(moved_parameters, *update.state.inspect())

    def adopt_changes(self, replaced_state: bool, editing_ranks: int) -> None:
        """An edit by one rank is in shared memory already."""
        if editing_ranks > 1:
            raise PacelineError(
                "Several ranks changed the optimizer's state in place, and they share it. Change it inside "
                'paceline.once, or use strategy="all_reduce".'
            )
        if self._update and replaced_state:
            self._update.adopt_state()

    def _add_late_gradients(self, update: FusedUpdate, metadata: StepMetadata) -> None:
        """Add to their slots the gradients that came after their bucket had left."""
        for index in (metadata.flags & ASIDE).any(0).nonzero()[0].tolist():
            if update.has(index):
                self.all_reduce.joint_gradient(index, metadata.flags[:, index])

    def _run_fused_hooks(self, update: FusedUpdate, metadata: StepMetadata) -> None:
        gradients = self.gradients
        hooked = [i for i in gradients.hooked if update.has(i) and metadata.flags[:, i].any()]
        for index in hooked:
            if self._kernel_sums:
                self.all_reduce.reduce_slot(index)
            gradient = run_hooks(gradients.parameters[index], gradients.slots[index])
            update.mark_summed(index, has_gradient=gradient is not None)
            if gradient is not None:
                gradients.slots[index].copy_(gradient)
        if hooked:  # They may read what the update writes.
            self.context.group.barrier("the end of the gradients' hooks")


class ReduceStrategy(AutoStrategy):
    """Like "auto", but it refuses the arguments and calls with which nothing would be fused."""

    calls = ("step", "reduce")
    supports_gpu = False
    supports_scaler = False

    @classmethod
    def validate(cls, config: ExecutorConfig) -> None:
        """Also refuse an optimizer that has no update rule of ours."""
        super().validate(config)
        for reason in filter(None, map(why_unsupported, config.optimizers)):
            raise ValueError(
                f'strategy="reduce" cannot be used, because {reason}. Use "auto" or "all_reduce".'
            )
