"""Replaces ATen's kernels with Python functions, in the whole process.

A device's kernel is the dispatcher's last stop, so a replacement sees plain tensors: autograd, autocast,
`torch.func`, fake tensors and dispatch modes have all been handled before it.
"""

import contextlib
import functools
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from paceline._torch.operators import dispatch

Kernel = Callable[..., Any]
ContextFactory = Callable[[], contextlib.AbstractContextManager[None]]

# How many removed registrations of an operator stay alive. Making so many takes several times as long as a
# thread may hold the GIL.
_KEPT_REGISTRATIONS = 256

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def is_available() -> bool:
    """Whether this release of PyTorch lets us replace kernels. If not, `replaced` does nothing."""
    return dispatch.KERNEL_OVERRIDES.is_available


@contextlib.contextmanager
def replaced(kernels: Mapping[str, Kernel], device: str = "CPU") -> Iterator[None]:
    """Within the block, run `kernels[name](original, *arguments, **options)` in place of each named kernel.

    Blocks may overlap and end in any order. Where two replace one kernel, the later one's `original` is the
    earlier one. Unless `is_available()`, nothing is replaced.

    Args:
        kernels: By the name of an ATen overload, such as "mm" or "sum.dim_IntList". A call leaves out the
            trailing arguments that are at their defaults.
        device: The dispatch key, "CPU" or "CUDA".
    """
    owner = object()

    def restore(operator: _OverriddenOperator) -> None:
        with _lock:
            operator.remove(owner)

    with contextlib.ExitStack() as stack:
        if is_available():
            with _lock:
                for name, replacement in kernels.items():
                    operator = _operator(name, device)
                    operator.add(owner, replacement)
                    stack.callback(restore, operator)
        yield


def counted(context: ContextFactory) -> ContextFactory:
    """Make a process-wide context reference-counted: the first block enters it, and the last one exits it."""
    users = 0
    stack = contextlib.ExitStack()

    @contextlib.contextmanager
    @functools.wraps(context)
    def enter() -> Iterator[None]:
        nonlocal users
        with _lock:
            if not users:
                stack.enter_context(context())
            users += 1
        try:
            yield
        finally:
            with _lock:
                users -= 1
                if not users:
                    stack.close()

    return enter


class _OverriddenOperator:
    """The replacements of one operator. They share one registration, so that they can end in any order."""

    def __init__(self, name: str, device: str) -> None:
        self._name = name
        self._device = device
        self._original = dispatch.registered_kernel(name, device)
        self._kernel = self._original  # The chain of all replacements.
        self._replacements: dict[object, Kernel] = {}  # By owner, the earliest first.
        self._without_torch_function = dispatch.torch_function_guard()
        # A thread that has entered a registration may still be waiting for the GIL when that is removed.
        self._kept_alive: deque[object] = deque(maxlen=_KEPT_REGISTRATIONS)
        # Dynamo would otherwise trace a replacement that the eager part of a compiled function reaches.
        dispatch.hide_from_dynamo(self.run.__code__)

    def run(self, *arguments: Any, **options: Any) -> Any:
        """What the dispatcher calls."""
        with self._without_torch_function():
            return self._kernel(*arguments, **options)

    def add(self, owner: object, replacement: Kernel) -> None:
        """Put a replacement in front of the others."""
        if not self._replacements:
            self._library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self._library.impl(self._name, self.run, self._device)
            self._kept_alive.append(dispatch.registration(self._name, self._device))
        self._replacements[owner] = replacement
        self._rebuild_chain()

    def remove(self, owner: object) -> None:
        """Take out an owner's replacement. After the last, PyTorch's kernel is called directly again."""
        del self._replacements[owner]
        self._rebuild_chain()
        if not self._replacements:
            dispatch.unregister(self._library)

    def _rebuild_chain(self) -> None:
        kernel = self._original
        for replacement in self._replacements.values():
            kernel = functools.partial(replacement, kernel)
        self._kernel = kernel


_operator = functools.cache(_OverriddenOperator)
