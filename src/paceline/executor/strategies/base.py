"""`Strategy`: the interface between a step and one way of reducing gradients and updating parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline import job
from paceline.errors import PacelineError
from paceline.executor import variables
from paceline.executor.config import ExecutorConfig
from paceline.executor.consistency import ProgramChanges
from paceline.executor.context import ExecutorContext
from paceline.executor.grads.all_reduce import GradientAllReduce
from paceline.executor.grads.buckets import Bucket
from paceline.executor.grads.joint import JointGradients, ShardedGradients, run_hooks
from paceline.executor.grads.local import LocalGradients
from paceline.executor.grads.metadata import StepMetadata
from paceline.executor.grads.reducers import BucketReducer, StreamReducer, ThreadReducer
from paceline.graph.ssa import Operation
from paceline.kernels.compress import Compression

# Tensors by their name, and then by the index of their parameter in the layout.
StrategyState = Mapping[str, Mapping[int, Tensor]]

CHANGED_WHILE_ASYNC = (
    "The program has changed the parameters or the optimizer's state, which would undo the other ranks' "
    "asynchronous steps. Change them on all ranks, then call executor.synchronize() or begin a loop over "
    "batches."
)
_UNCHANGED = ProgramChanges()


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """The `strategy_options` of a strategy that has none."""


class Strategy:
    """One way to turn the ranks' gradients into updated parameters. It lasts as long as its executor.

    A subclass must give `apply_operations`. By default the rest all-reduces every gradient into `.grad`.
    The executor calls, on all ranks:

    1. `validate` and `is_async`, before any collective.
    2. The constructor.
    3. `build`, `reduce_operations` and `apply_operations`, for the parameters' first layout. When that
       changes, as by `add_param_group`, it calls `release` and then these again.
    4. `release`, when it closes. That may be on one rank alone.

    Class attributes:
        Options: A dataclass whose fields are the keys of `strategy_options`.
        calls: The executor's methods that may end a step.
        supports_gpu, supports_scaler, supports_async: Whether it takes CUDA parameters, a `scaler`, and
            `synchronous=False`.
        state_is_per_rank: Whether `state_dict` differs between ranks. If not, a checkpoint holds one copy,
            which any number of ranks can load.
    """

    Options: ClassVar[type] = NoOptions
    calls: ClassVar[Sequence[str]] = ("step", "reduce", "backward")
    supports_gpu: ClassVar[bool] = True
    supports_scaler: ClassVar[bool] = True
    supports_async: ClassVar[bool] = False
    state_is_per_rank: ClassVar[bool] = True

    gradients: LocalGradients
    all_reduce: GradientAllReduce

    @classmethod
    def validate(cls, config: ExecutorConfig) -> None:
        """Raise a `ValueError` for arguments that this strategy cannot honour."""
        label = f'strategy="{config.strategy}"'
        cls.parse_options(config)
        if not config.synchronous and not cls.supports_async:
            raise ValueError(f'synchronous=False needs strategy="parameter_server", not {config.strategy!r}.')
        if not cls.supports_scaler:
            config.refuse_scaler(label)
        if config.find_gpu() and not cls.supports_gpu:
            raise ValueError(f'{label} is for CPUs. On a GPU use "auto" or "all_reduce".')

    @classmethod
    def parse_options(cls, config: ExecutorConfig) -> Any:
        """The `strategy_options`, as an instance of `Options`."""
        known = [field.name for field in dataclasses.fields(cls.Options)]
        for name in config.strategy_options:
            if name not in known:
                offered = ", ".join(known) or "none"
                raise ValueError(f'strategy="{config.strategy}" has no option {name!r}. It has: {offered}.')
        return cls.Options(**config.strategy_options)

    @classmethod
    def is_async(cls, config: ExecutorConfig) -> bool:
        """Whether each rank steps by itself. Then `context.group` is this rank alone: see `synchronize`."""
        return False

    def __init__(self, context: ExecutorContext) -> None:
        self.context = context
        self.reducer = self.make_reducer()

    @property
    def name(self) -> str:
        """What `executor.strategy` shows."""
        return self.context.config.strategy

    # Building a step.

    def make_reducer(self) -> BucketReducer:
        """The reducer that suits the way in which the ranks are connected."""
        context = self.context
        if context.group.size > 1 and context.gpu:
            return StreamReducer(context.group, context.gpu)
        if context.group.size > 1 and not context.group.shares_memory:
            return ThreadReducer(context.stack.enter_context(closing(job.another_group())))
        return BucketReducer(context.group)

    def can_fuse(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's parameters go in fused buckets, whose gradients never reach `.grad`."""
        return False

    def bucket_compression(self) -> Compression | None:
        """How the all-reduce compresses buckets."""
        return self.context.config.parsed_compression

    def build(self, gradients: LocalGradients, metadata: StepMetadata) -> None:
        """Set up for a layout of the parameters, which is `gradients.layout`."""
        self.gradients = gradients
        self.all_reduce = GradientAllReduce(
            gradients, self.context.group, self.reducer.group, self.bucket_compression()
        )

    def release(self) -> None:
        """Undo `build`, without any collective. It may be called again, or after `build` has failed."""

    def is_current(self) -> bool:
        """Whether what `build` made still fits the parameters and optimizers."""
        return True

    def reduce_operations(self) -> list[Operation]:
        """The operations from the buckets of a backward pass to the clipped `JOINT_GRADIENTS`."""
        buckets = self.buckets_to_all_reduce()
        operations = self.reducer.operations(buckets, self.all_reduce.reduce_bucket) if buckets else []
        finalize = Operation(
            "finalize gradients",
            self.finalize,
            arguments=(variables.LOCAL_GRADIENTS, variables.METADATA),
            results=(variables.JOINT_GRADIENTS,),
            reads=tuple(bucket.name for bucket in self.gradients.layout.buckets),
            writes=(variables.COLLECTIVES,),
            inline=True,
        )
        clip = Operation(
            "clip",
            self._clip,
            arguments=(variables.JOINT_GRADIENTS, variables.METADATA),
            results=(variables.JOINT_GRADIENTS,),
            writes=(*self.context.tables.gradient_variables, variables.COLLECTIVES),
            inline=True,
        )
        operations.append(finalize)
        if self.context.config.max_grad_norm is not None:
            operations.append(clip)
        return operations

    def apply_operations(self) -> list[Operation]:
        """The operations from `JOINT_GRADIENTS` to updated parameters. They clear each `.grad` they use."""
        raise NotImplementedError

    # Parts of `reduce_operations`.

    def buckets_to_all_reduce(self) -> list[Bucket]:
        """The buckets that are summed whole."""
        has_work = self.context.group.size > 1 or self.bucket_compression()
        return self.gradients.layout.buckets if has_work else []

    def finalize(self, gradients: LocalGradients, metadata: StepMetadata) -> JointGradients:
        """Make the joint gradients, once the buckets are summed."""
        return self.assign_grads(range(len(gradients.parameters)), metadata)

    def assign_grads(
        self, indices: Sequence[int], metadata: StepMetadata, sharded: Sequence[ShardedGradients] = ()
    ) -> JointGradients:
        """Put these parameters' joint gradients in `.grad`, through their hooks, from summed slots."""
        tables = self.context.tables
        joint = JointGradients([], [*sharded, tables] if tables else sharded)
        if not indices:
            return joint
        used = metadata.used_parameters()
        for index in reversed(indices):
            if not used[index]:
                continue
            parameter = self.gradients.parameters[index]
            gradient = self.all_reduce.joint_gradient(index, metadata.flags[:, index])
            parameter.grad = run_hooks(parameter, gradient) if index in self.gradients.hooked else gradient
            joint.parameters.append(parameter)
        return joint

    def _clip(self, joint: JointGradients, metadata: StepMetadata) -> JointGradients:
        context = self.context
        assert context.config.max_grad_norm is not None
        if context.scaler:
            context.scaler.unscale()
        joint.clip(context.config.max_grad_norm, metadata, on_gpu=context.gpu is not None)
        return joint

    # What the program does between steps.

    def require_call(self, call: str) -> None:
        """Raise a `PacelineError` unless the executor's method `call` is among `calls`."""
        if call not in self.calls:
            raise PacelineError(
                f'{call} leaves the update to you, which strategy="{self.context.config.strategy}" cannot. '
                'Use "auto".'
            )

    def adapt_to(self, call: str) -> bool:
        """Get ready for the executor's method `call`. Return whether the step must be rebuilt for it."""
        return False

    def check_optimizer_step(self, optimizer: Optimizer) -> None:
        """Raise if the program must not call this optimizer's `step` by itself."""

    def find_changes(self, has_new_hyperparameters: bool) -> ProgramChanges:
        """See `consistency.ManagedState`."""
        return _UNCHANGED

    def adopt_changes(self, replaced_state: bool, editing_ranks: int) -> None:
        """See `consistency.ManagedState`."""

    @property
    def is_broken(self) -> bool:
        """Whether a step has failed in a way after which `synchronize` would wait in vain."""
        return False

    def synchronize(self, occasion: str) -> None:
        """If `is_async`: wait for all ranks, and give them the same parameters. `occasion` names the call.

        It runs at the start and the end of each loop over `batches`, and at `synchronize` and `close`.
        """

    def state_dict(self) -> StrategyState:
        """The tensors, not copies, that a checkpoint holds for this rank and that a new layout takes over."""
        return {"residuals": self.all_reduce.residuals()}

    def load_state_dict(self, saved: StrategyState) -> None:
        """Copy saved values into the tensors of `state_dict`, and zero those that have none."""
        pairs = [
            (name, tensor, saved.get(name, {}).get(index))
            for name, tensors in self.state_dict().items()
            for index, tensor in tensors.items()
        ]
        for name, tensor, value in pairs:
            if value is not None and value.shape != tensor.shape:
                raise ValueError(f"These {name} are those of an executor with other parameters.")
        for _, tensor, value in pairs:
            tensor.copy_(torch.zeros(()) if value is None else value)
