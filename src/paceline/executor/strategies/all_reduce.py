"""The "all_reduce" strategy: every rank gets the joint gradient and runs the optimizers, as in DDP."""

from collections.abc import Sequence

from torch.optim import Optimizer

from paceline.executor import variables
from paceline.executor.grads.joint import JointGradients
from paceline.executor.strategies.base import Strategy
from paceline.graph.ssa import Operation


class AllReduceStrategy(Strategy):
    """Works with any optimizer, on CPUs and GPUs. Each rank holds all of the optimizer's state."""

    def apply_operations(self) -> list[Operation]:
        """One operation, which calls each optimizer's `step`."""
        operation = Operation(
            "optimizer",
            self._step_optimizers,
            arguments=(variables.JOINT_GRADIENTS, variables.OPTIMIZERS),
            reads=(variables.PARAMETERS, variables.OPTIMIZER_STATE),
            writes=(variables.PARAMETERS, variables.OPTIMIZER_STATE),
            inline=True,
        )
        return [operation]

    def step_optimizer(self, optimizer: Optimizer) -> None:
        """Update the parameters of one optimizer that have a `.grad`."""
        optimizer.step()

    def _step_optimizers(self, joint: JointGradients, optimizers: Sequence[Optimizer]) -> None:
        if not optimizers:  # The program is calling `optimizer.step` itself, and that needs `.grad`.
            return
        if self.context.scaler:
            self.context.scaler.step()
        else:
            for optimizer in optimizers:
                self.step_optimizer(optimizer)
        for parameter in joint.parameters:
            parameter.grad = None
