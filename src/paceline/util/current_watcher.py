"""The watcher that is running, for Paceline's own code. These calls are nearly free when there is none."""

import contextlib
import threading
from typing import Any, Protocol

from torch import Tensor


class RunningWatcher(Protocol):
    """What this module needs of a `Watcher`."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """See `unwatched`."""

    def declare_common(self, tensor: Tensor) -> None:
        """See `declare_common`."""

    def declare_like(self, tensor: Tensor, source: Tensor) -> None:
        """See `declare_like`."""


# By thread, as PyTorch's modes are.
RUNNING: dict[int, RunningWatcher] = {}

_NOTHING = contextlib.nullcontext()


def active() -> Any:
    """The `Watcher` that has been started in this thread, or None."""
    return RUNNING.get(threading.get_ident()) if RUNNING else None


def unwatched() -> contextlib.AbstractContextManager[None]:
    """A block whose operators no watcher sees. Its results count as common until they are declared."""
    if RUNNING and (watcher := active()):
        return watcher.paused()
    return _NOTHING


def declare_common(tensor: Tensor) -> None:
    """Record that a tensor does not depend on this rank's share, as gathered rows do not."""
    if RUNNING and (watcher := active()):
        watcher.declare_common(tensor)


def declare_like(tensor: Tensor, source: Tensor) -> None:
    """Record that a tensor has the samples of `source`, in the same dimension. Others may differ."""
    if RUNNING and (watcher := active()):
        watcher.declare_like(tensor, source)
