"""The observers of `torch.ao.quantization`, and so its fake-quantise modules, over the joint batch.

An observer of a range is shown the joint minimum and maximum in place of its input. A histogram is shown all
ranks' values.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline import job
from paceline.collectives.objects import gather_json, gather_rows
from paceline.executor import watch
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import tracked_like, untracked
from paceline.executor.layers import scope
from paceline.executor.layers.joint_arguments import Checksum
from paceline.kernels.overrides import counted

logger = logging.getLogger(__name__)

Forward = Callable[[Any, Tensor], Tensor]
JointForward = Callable[[Forward, Any, Tensor, ShareContext], Tensor]  # It first takes PyTorch's own.


@contextlib.contextmanager
def joint_ranges(model: nn.Module) -> Iterator[None]:
    """A block in which observers record what they would of the joint batch."""
    with _forwards_replaced(), _open.including(model):
        yield


@counted
@contextlib.contextmanager
def _forwards_replaced() -> Iterator[None]:
    logger.debug("Replacing the forward methods of quantisation observers, to observe the joint batch.")
    with contextlib.ExitStack() as stack:
        for kind, joint in _JOINT_FORWARDS.items():
            stack.enter_context(scope.replaced(kind, "forward", _replacement(kind.forward, joint)))
        yield


def _replacement(original: Forward, joint: JointForward) -> Forward:
    @torch.compiler.disable
    def run(module: nn.Module, x: Tensor) -> Tensor:
        share = scope.share_of(x, module.training and module in _open.layers)
        if share is None:
            return scope.run_locally(functools.partial(original, module), x)
        with scope.hidden():
            y = joint(original, module, x, share)
        if y is not x:
            watch.declare_like(y, x)
        return y

    @functools.wraps(original)
    def forward(module: nn.Module, x: Tensor) -> Tensor:
        if isinstance(x, nn.Parameter) or torch.compiler.is_exporting():
            return original(module, x)
        return run(module, x)

    return forward


def _observe_range(original: Forward, observer: Any, x: Tensor, share: ShareContext) -> Tensor:
    original(observer, _joint_extremes(x, share, axis=None))
    return x


def _observe_channels(original: Forward, observer: Any, x: Tensor, share: ShareContext) -> Tensor:
    original(observer, _joint_extremes(x, share, observer.ch_axis))
    return x


def _observe_histogram(original: Forward, observer: Any, x: Tensor, share: ShareContext) -> Tensor:
    """What all ranks have alike, such as a weight that is folded with batch norm, counts once."""
    group = job.group()
    values = untracked(x).detach().flatten()
    is_share = bool(x.dim()) and len(x) == share.samples
    are_shares, checksums = zip(*gather_json(group, [is_share, Checksum.of(values)]), strict=True)
    if all(are_shares) or not Checksum.are_equal(checksums):
        values, _ = gather_rows(group, values[:0] if share.is_filler else values)
    original(observer, values)
    return x


def _observe_and_quantize(original: Forward, module: Any, x: Tensor, share: ShareContext) -> Tensor:
    """The fused operator runs twice: on the joint extremes to observe them, and on `x` only to quantise."""
    is_enabled = module.observer_enabled
    if not is_enabled.item():
        return original(module, x)
    original(module, _joint_extremes(x, share, module.ch_axis if module.is_per_channel else None))
    with scope.replaced(module, "observer_enabled", torch.zeros_like(is_enabled)):
        return tracked_like(original(module, untracked(x)), x, is_result=True)


def _joint_extremes(x: Tensor, share: ShareContext, axis: int | None) -> Tensor:
    """A small tensor with the joint batch's minimum and maximum, for each channel if `axis` has those."""
    values = untracked(x).detach()
    channels = 1 if axis is None else x.shape[axis]
    extremes = values.new_full((2, channels), -math.inf, dtype=torch.float64)  # The minima are negated.
    if values.numel() and not share.is_filler:
        by_channel = values.reshape(1, -1) if axis is None else values.movedim(axis, 0).reshape(channels, -1)
        extremes[0] = -by_channel.amin(1)
        extremes[1] = by_channel.amax(1)
    job.group().all_reduce(extremes, "max")
    extremes[0].neg_()
    if (extremes[0] > extremes[1]).all():  # No rank has any values.
        return values[:0]
    if axis is None:
        return extremes.flatten().to(x.dtype)
    channels_first = extremes.T.reshape(channels, -1, *[1] * (x.dim() - 2))
    return channels_first.movedim(0, axis).contiguous().to(x.dtype)


def _find_classes(forwards: dict[str, JointForward]) -> dict[Any, JointForward]:
    """PyTorch has deprecated these classes, so a release may lack them."""
    package = getattr(torch.ao, "quantization", None)
    return {getattr(package, name): joint for name, joint in forwards.items() if hasattr(package, name)}


_JOINT_FORWARDS = _find_classes(
    {
        "MinMaxObserver": _observe_range,
        "MovingAverageMinMaxObserver": _observe_range,
        "PerChannelMinMaxObserver": _observe_channels,
        "MovingAveragePerChannelMinMaxObserver": _observe_channels,
        "HistogramObserver": _observe_histogram,
        "FusedMovingAvgObsFakeQuantize": _observe_and_quantize,
    }
)
_open = scope.OpenLayers(lambda module: isinstance(module, tuple(_JOINT_FORWARDS)))
