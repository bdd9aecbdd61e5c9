"""The joint gradients, summed over all ranks: their hooks, and their clipping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn

from paceline._torch.training import grad_hooks
from paceline.executor.grads.metadata import StepMetadata


class ShardedGradients(Protocol):
    """A part of the joint gradient that no rank has whole: the sharded optimizer's, or the tables'."""

    def sum_of_squares(self, metadata: StepMetadata) -> float:
        """Its squared norm. All ranks call it."""

    def scale(self, factor: float) -> None:
        """Multiply it."""


@dataclass
class JointGradients:
    """The gradient of the joint loss.

    Attributes:
        parameters: Those that have their gradient in `.grad`, which usually views a bucket.
        sharded: The rest of it.
        norm: Its norm before clipping, if it was clipped.
    """

    parameters: list[Tensor] = field(default_factory=list)
    sharded: Sequence[ShardedGradients] = ()
    norm: float | Tensor | None = None

    def clip(self, max_norm: float, metadata: StepMetadata, on_gpu: bool) -> None:
        """Clip as `clip_grad_norm_` does. All ranks call it."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        if on_gpu and gradients and not self.sharded:  # The norm stays on the GPU, so the host goes on.
            self.norm = norm
            nn.utils.clip_grads_with_norm_(self.parameters, max_norm, norm)
            return
        self.norm = math.sqrt(norm.item() ** 2 + sum(part.sum_of_squares(metadata) for part in self.sharded))
        factor = min(max_norm / (self.norm + 1e-6), 1.0)
        if factor != 1:
            for gradient in gradients:
                gradient.mul_(factor)
            for part in self.sharded:
                part.scale(factor)

    def copy_out_of_buckets(self) -> None:
        """Replace each `.grad` with a copy, which the next backward pass will not overwrite."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()


def run_hooks(parameter: Tensor, gradient: Tensor) -> Tensor | None:
    """Show a parameter's hooks its joint gradient, as one process would, and return what they leave."""
    gradient = gradient.clone()
    for hook in grad_hooks.tensor_hooks(parameter):
        replacement = hook(gradient)
        if replacement is not None:
            gradient = replacement
    parameter.grad = gradient
    for hook in grad_hooks.post_accumulate_hooks(parameter):
        hook(parameter)
    left = parameter.grad
    parameter.grad = None
    return left
