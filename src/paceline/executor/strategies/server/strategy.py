"""The "parameter_server" strategy's part of a step."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from paceline import job
from paceline.errors import PacelineError
from paceline.executor import variables
from paceline.executor.config import ExecutorConfig
from paceline.executor.consistency import ProgramChanges
from paceline.executor.context import ExecutorContext
from paceline.executor.grads.buckets import Bucket
from paceline.executor.grads.joint import JointGradients
from paceline.executor.grads.local import IN_SLOT, LocalGradients
from paceline.executor.grads.metadata import StepMetadata
from paceline.executor.grads.reducers import BucketReducer
from paceline.executor.strategies.base import Strategy, StrategyState
from paceline.executor.strategies.server.update import ServerUpdate
from paceline.graph.ssa import Operation
from paceline.kernels.compress import Compression

_TRANSFERS = "transfers"


class ParameterServerStrategy(Strategy):
    """Each rank pushes its own gradients, and the servers sum them and run the optimizer.

    Clipping and a parameter's hooks need the joint gradient first. Then the ranks all-reduce it, and one of
    them pushes it.
    """

    calls = ("step", "reduce")
    supports_gpu = False
    supports_scaler = False
    supports_async = True

    _update: ServerUpdate

    @classmethod
    def is_async(cls, config: ExecutorConfig) -> bool:
        """With `synchronous=False`, in a job of several ranks."""
        return not config.synchronous and job.world_size() > 1

    def __init__(self, context: ExecutorContext) -> None:
        super().__init__(context)
        self._clips = context.config.max_grad_norm is not None
        self._is_built = False

    def make_reducer(self) -> BucketReducer:
        """No overlap, since most steps all-reduce nothing."""
        return BucketReducer(self.context.group)

    def bucket_compression(self) -> Compression | None:
        """Gradients are compressed once, wherever they are first summed."""
        return None if self._push_compression() else super().bucket_compression()

    def build(self, gradients: LocalGradients, metadata: StepMetadata) -> None:
        """Also open a store, and put the parameters and their optimizer state in it."""
        super().build(gradients, metadata)
        self._update = ServerUpdate(self.context, gradients, self._push_compression())
        self._is_built = True

    def release(self) -> None:
        """Fetch the optimizer's state, and close the store."""
        if self._is_built:
            self._is_built = False
            self._update.close()

    def is_current(self) -> bool:
        """Whether the store's keys still fit the parameters."""
        return self._update.is_current()

    def buckets_to_all_reduce(self) -> list[Bucket]:
        """None, unless the joint gradient is clipped."""
        return super().buckets_to_all_reduce() if self._clips else []

    def finalize(self, gradients: LocalGradients, metadata: StepMetadata) -> JointGradients:
        """Unless the joint gradient is clipped, only parameters with hooks get a `.grad`."""
        if self._clips:
            return super().finalize(gradients, metadata)
        for index in gradients.hooked:
            if (metadata.flags[:, index] & IN_SLOT).any():
                self.all_reduce.reduce_slot(index)
        return self.assign_grads(gradients.hooked, metadata)

    def apply_operations(self) -> list[Operation]:
        """Push the gradients, and pull the parameters."""
        buckets = [bucket.name for bucket in self.gradients.layout.buckets]
        send = Operation(
            "send",
            self._update.send,
            arguments=(variables.JOINT_GRADIENTS, variables.METADATA),
            results=(_TRANSFERS,),
            reads=(*buckets, variables.PARAMETERS),
            writes=(variables.COLLECTIVES,),
            inline=True,
        )
        receive = Operation(
            "recv",
            self._update.receive,
            arguments=(_TRANSFERS,),
            writes=(variables.PARAMETERS, variables.OPTIMIZER_STATE),
            inline=True,
        )
        return [send, receive]

    def check_optimizer_step(self, optimizer: Optimizer) -> None:
        """Its state is on the servers."""
        raise PacelineError(
            "This optimizer's state is shared by all ranks, and executor.step has the parameter server "
            "update it. Leave out optimizer.step()."
        )

    def find_changes(self, has_new_hyperparameters: bool) -> ProgramChanges:
        """Also give the servers new hyperparameters."""
        if has_new_hyperparameters:
            self._update.send_hyperparameters()
        return ProgramChanges(False, *self._update.state.inspect())

    def adopt_changes(self, replaced_state: bool, editing_ranks: int) -> None:
        """Write the state to the servers. Each rank has edited a copy of its own, so several may have."""
        self._update.adopt_state()

    @property
    def is_broken(self) -> bool:
        """Whether a step has failed between its push and its pull."""
        return self._update.is_broken

    def synchronize(self, occasion: str) -> None:
        """Give the servers what the program has changed, and pull all parameters."""
        if self._is_built:
            self._update.synchronize(occasion)

    def state_dict(self) -> StrategyState:
        """The residuals of two-bit compression, wherever that is done."""
        return {"residuals": self.all_reduce.residuals() or self._update.residuals}

    def _push_compression(self) -> Mapping[str, Any] | None:
        context = self.context
        ranks_sum = self._clips and context.group is context.world
        return None if ranks_sum else context.config.compression
