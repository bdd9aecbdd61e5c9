"""Batch norm's statistics over the joint batch, where the host must not wait for a GPU to tell them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.collectives.group import Group
from paceline.kernels.fast.layers.batch_norm import moments


def join_on_gpus(
    group: Group, x: Tensor, counts: Sequence[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance. The hosts have already told each other their `counts`."""
    own = x.new_zeros(3, x.shape[1], dtype=dtype)
    if counts[group.rank]:
        own[0].fill_(counts[group.rank] / sum(counts))
        torch.stack(moments(x, dtype), out=own[1:])
    group.all_gather(ranks := own.new_empty(group.size, *own.shape), own)
    shares, means, variances = ranks.unbind(1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)
