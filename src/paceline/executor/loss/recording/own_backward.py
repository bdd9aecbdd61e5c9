"""A backward pass that the program runs itself, as for an adversarial example, through joint batch norm.

Such a layer adds up the ranks' gradients, so each rank's mean must first be weighted by its count. The pass
is a collective already, so exchanging the counts makes no rank wait that did not before.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline import job
from paceline.errors import PacelineError
from paceline.executor.data import attribution, batch_context
from paceline.executor.data.loop import Use
from paceline.executor.loss.recording.nodes import Call, SampleSum, node_of
from paceline.util import callsite


def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `Tensor.backward`, `autograd.backward` or `autograd.grad` on a recorded loss.

    Raises:
        PacelineError: The shares differ in size, and the loss is a function of sums that is no single one.
    """
    outputs, *others = args
    loss = outputs if isinstance(outputs, Tensor) else outputs[0]
    node = node_of(loss)
    is_mean = isinstance(node, SampleSum) and node.reduction.mean_over is not None
    is_joint = batch_context.is_unweighted_backward() and batch_context.has_cross_rank_grad()
    if not is_joint or not (is_mean or isinstance(node, Call)) or job.is_alone():
        return function(*args, **kwargs)
    share = attribution.context_of(loss, Use.FORWARD)
    if isinstance(node, SampleSum) and (loss is outputs or len(outputs) == 1):
        weighted = loss * _relative_count(0.0 if share.is_filler else float(node.reduction.mean_over or 0))
        return function(weighted if loss is outputs else (weighted,), *others, **kwargs)
    if len(set(share.sizes)) > 1:
        raise PacelineError(
            f"{callsite.caller()} differentiates a loss of this rank's share through layers that see the "
            "joint batch, and the shares differ in size. Differentiate one mean or one sum over the samples."
        )
    return function(*args, **kwargs)


def _relative_count(count: float) -> float:
    """This rank's count over the mean of those of all ranks that have any."""
    group = job.group()
    counts = torch.empty(group.size, dtype=torch.float64, device="cpu")
    group.exchange("a backward pass of the program's own", counts, counts.new_tensor([count]))
    counted = [each for each in counts.tolist() if each]
    return count * len(counted) / sum(counted) if counted else 1.0
