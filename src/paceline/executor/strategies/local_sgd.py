"""The "local_sgd" strategy, for slow networks: DiLoCo (Douillard et al., 2023).

Each rank trains alone on its shares for a round of `local_steps`, with the program's optimizer. The mean of
what the ranks' parameters have moved by is then the gradient of an outer step of SGD with Nesterov momentum.
So ranks communicate once a round, and the result is not one process's.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.collectives.objects import gather_json
from paceline.executor import variables
from paceline.executor.config import ExecutorConfig
from paceline.executor.context import ExecutorContext
from paceline.executor.grads.local import LocalGradients
from paceline.executor.grads.metadata import StepMetadata
from paceline.executor.replicas import comparison
from paceline.executor.replicas.broadcast import BufferBroadcaster
from paceline.executor.strategies.base import StrategyState
from paceline.executor.strategies.sharded.strategy import AutoStrategy
from paceline.graph.ssa import Operation

_OUTER_PARAMETERS = "outer parameters"


@dataclass(frozen=True)
class LocalSgdOptions:
    """The length of a round, and the outer optimizer's learning rate and momentum."""

    local_steps: int = 30
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    def __post_init__(self) -> None:
        if type(self.local_steps) is not int or self.local_steps < 1:
            raise ValueError(f"local_steps must be a whole number from 1, not {self.local_steps!r}.")
        if not (isinstance(self.outer_lr, int | float) and 0 < self.outer_lr < math.inf):
            raise ValueError(f"outer_lr must be a positive number, not {self.outer_lr!r}.")
        if not (isinstance(self.outer_momentum, int | float) and 0 <= self.outer_momentum < 1):
            raise ValueError(f"outer_momentum must be from 0 to below 1, not {self.outer_momentum!r}.")


class LocalSgdStrategy(AutoStrategy):
    """The "auto" strategy on each rank alone, with an outer step after each round."""

    Options = LocalSgdOptions
    calls = ("step",)
    state_is_per_rank = False

    @classmethod
    def validate(cls, config: ExecutorConfig) -> None:
        """Also refuse compression, since no gradient travels."""
        super().validate(config)
        if config.compression is not None:
            raise ValueError('strategy="local_sgd" sends no gradients, and so takes no compression.')

    @classmethod
    def is_async(cls, config: ExecutorConfig) -> bool:
        """Always: within a round no rank waits for another."""
        return True

    def __init__(self, context: ExecutorContext) -> None:
        super().__init__(context)
        self._options: LocalSgdOptions = self.parse_options(context.config)
        self._buffers = BufferBroadcaster(context.config.model.modules(), context.world)
        self._steps = 0  # This rank's, in the current round.
        self._has_trained = False  # Whether any of them had a gradient, which a filler's has not.

    @property
    def name(self) -> str:
        """Its own, however the local steps update."""
        return self.context.config.strategy

    def build(self, gradients: LocalGradients, metadata: StepMetadata) -> None:
        """Also make the outer optimizer's state, in at least float32."""
        super().build(gradients, metadata)
        trained = {i: p for i, p in enumerate(gradients.parameters) if p in self.context.trained}
        self._parameters = list(trained.values())
        self._outer = [_zeros_like(parameter) for parameter in self._parameters]
        self._momenta = {index: _zeros_like(parameter) for index, parameter in trained.items()}

    def apply_operations(self) -> list[Operation]:
        """The local update, between the start and the end of a round. Those act only when they are due."""
        begin = Operation(
            "begin round",
            self._begin_round,
            reads=(variables.PARAMETERS,),
            writes=(_OUTER_PARAMETERS,),
            inline=True,
        )
        end = Operation(
            "outer step",
            self._count_step,
            arguments=(variables.METADATA,),
            reads=(_OUTER_PARAMETERS, variables.PARAMETERS, variables.BUFFERS),
            writes=(variables.PARAMETERS, variables.BUFFERS, variables.COLLECTIVES),
            inline=True,
        )
        return [begin, *super().apply_operations(), end]

    def synchronize(self, occasion: str) -> None:
        """End the round early, and take part in those of ranks that have more batches until all are here."""
        while not self._end_round(occasion):
            pass
        self.context.world.barrier(occasion)  # It raises if the ranks have come for different occasions.

    def state_dict(self) -> StrategyState:
        """Also the outer optimizer's momentum."""
        return {**super().state_dict(), "outer_momenta": self._momenta}

    def load_state_dict(self, saved: StrategyState) -> None:
        """The next step begins a round, from the parameters that were loaded with this."""
        super().load_state_dict(saved)
        self._reset_round()

    def _reset_round(self) -> None:
        self._steps = 0
        self._has_trained = False

    @torch.no_grad()
    def _begin_round(self) -> None:
        """Copied now, and not at the last round's end, so that what the program changes in between stays."""
        if self._steps == 0:
            for outer, parameter in zip(self._outer, self._parameters, strict=True):
                outer.copy_(parameter)

    def _count_step(self, metadata: StepMetadata) -> None:
        self._steps += 1
        self._has_trained = self._has_trained or bool(metadata.flags.any())
        if self._steps == self._options.local_steps:
            self._end_round(None)

    def _end_round(self, occasion: str | None) -> bool:
        """Take the outer step, if any rank has trained. Return whether all ranks are in `synchronize`."""
        self._begin_round()
        own = [self._has_trained, occasion]
        self._reset_round()  # Before anything can raise, or the next round would never end.
        have_trained, occasions = zip(*gather_json(self.context.world, own), strict=True)
        if any(have_trained):
            self._outer_step(contributors=sum(have_trained))
        return all(occasions)

    @torch.no_grad()
    def _outer_step(self, contributors: int) -> None:
        world = self.context.world
        options = self._options
        names = comparison.name_parameters(self.context.config.model, self._parameters)
        advice = "Change parameters alike on all ranks. Draw random values outside the loop over batches."
        comparison.require_equal(dict(zip(names, self._outer, strict=True)), world, "The parameter", advice)
        deltas = [outer - parameter for outer, parameter in zip(self._outer, self._parameters, strict=True)]
        for work in [world.all_reduce(delta, async_op=True) for delta in deltas]:
            work.wait()
        rows = zip(self._parameters, self._outer, self._momenta.values(), deltas, strict=True)
        for parameter, outer, momentum, delta in rows:
            if delta.any():  # As in `torch.optim`, momentum does not move a parameter that has no gradient.
                delta /= contributors
                momentum.mul_(options.outer_momentum).add_(delta)
                outer.sub_(delta.add_(momentum, alpha=options.outer_momentum), alpha=options.outer_lr)
            parameter.copy_(outer)
        self._buffers.broadcast(0)


def _zeros_like(parameter: Tensor) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
