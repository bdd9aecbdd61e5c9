"""Decides which calls of a layer involve the other ranks.

A call on a tensor from a loop over `batches` does, whichever model the layer is in. Outside such a loop, only
the layers of an open executor's model do, in training: ranks may have brought their own data, or may all have
the same. Any other call is local, so that one rank can evaluate alone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from paceline import job
from paceline.executor import watch
from paceline.executor.data import attribution
from paceline.executor.data.loop import Use
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import tracked_like
from paceline.executor.gather import hidden_input
from paceline.executor.loss.recording.recorder import RECORDER


class OpenLayers:
    """The layers of one kind in the models of all open executors.

    Attributes:
        layers: In the same order on all ranks, so that an index names a layer.
        is_joint: Whether any open executor has layers of this kind see the joint batch.
    """

    def __init__(self, is_of_kind: Callable[[nn.Module], bool]) -> None:
        self._is_of_kind = is_of_kind
        self._blocks = 0
        self.layers: list[Any] = []
        self.is_joint = False

    @contextlib.contextmanager
    def including(self, model: nn.Module) -> Iterator[None]:
        """A block in which the model's layers are among them."""
        added = list(filter(self._is_of_kind, model.modules()))
        self.layers.extend(added)
        self._blocks += 1
        self.is_joint = True
        try:
            yield
        finally:
            self._blocks -= 1
            self.is_joint = self._blocks > 0
            for layer in added:
                self.layers.remove(layer)


def share_of(x: Tensor, is_training_the_model: bool) -> ShareContext | None:
    """The share that a layer's input is from, or None if the call is local.

    Args:
        is_training_the_model: Whether the layer is in an open executor's model, and in training.
    """
    if job.is_alone() or not (is_training_the_model or attribution.is_in_batch(x)):
        return None
    return attribution.context_of(x, Use.FORWARD)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """A block of work on the joint batch, whose reductions are not sums over this rank's samples."""
    with watch.unwatched(), RECORDER.nested():
        yield


def run_locally(layer: Callable[..., Tensor], x: Tensor, *arguments: object) -> Tensor:
    """Call a layer's function on this rank's rows alone, which a watched step is not to take for a fault."""
    if not watch.active():
        return layer(x, *arguments)
    with hidden():
        y = layer(hidden_input(x), *arguments)
    watch.declare_like(y, x)
    return tracked_like(y, x, is_result=True)


@contextlib.contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """A block in which an attribute of one of PyTorch's modules or classes is `replacement`."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
