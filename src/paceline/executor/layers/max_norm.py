"""`nn.Embedding` and `nn.EmbeddingBag` with `max_norm`: every rank rescales the rows that any looks up."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from paceline import job
from paceline.collectives.objects import gather_rows
from paceline.executor.data.tracked_tensor import untracked
from paceline.executor.layers import scope
from paceline.kernels.overrides import counted

logger = logging.getLogger(__name__)

_local_renorm = torch.embedding_renorm_
_open = scope.OpenLayers(lambda module: isinstance(module, nn.Embedding | nn.EmbeddingBag))


@contextlib.contextmanager
def joint_lookups(model: nn.Module) -> Iterator[None]:
    """A block in which a lookup with `max_norm` rescales the joint batch's rows."""
    with _function_replaced(), _open.including(model):
        yield


@counted
@contextlib.contextmanager
def _function_replaced() -> Iterator[None]:
    logger.debug("Replacing torch.embedding_renorm_, to rescale the rows that any rank looks up.")
    with scope.replaced(torch, "embedding_renorm_", _renorm):
        yield


def _renorm(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    if torch.compiler.is_compiling():
        return _local_renorm(input, indices, max_norm, norm_type)
    is_training = any(layer.training and input.is_set_to(layer.weight) for layer in _open.layers)
    share = scope.share_of(indices, is_training)
    if share is None:
        return _local_renorm(input, indices, max_norm, norm_type)
    with scope.hidden():
        own = untracked(indices).unique()
        joint, _ = gather_rows(job.group(), own[:0] if share.is_filler else own)
        return _local_renorm(input, joint, max_norm, norm_type)
