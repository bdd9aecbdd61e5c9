"""Replaces ATen's CPU kernels with Python functions, in the whole process.

A CPU kernel is the dispatcher's last stop, so a replacement sees plain tensors: autograd, autocast,
`torch.func`, fake tensors and dispatch modes have all had their turn.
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
from torch._C._dynamo import eval_frame

Kernel = Callable[..., Any]
Setting = Callable[[], contextlib.AbstractContextManager[None]]

_KEPT_REGISTRATIONS = 256  # Making so many takes several times as long as a thread may hold the GIL.

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Operator:
    """One operator's replacements. They share one registration, so that they can end in any order."""

    def __init__(self, name: str, device: str) -> None:
        self._name, self._device = name, device
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
        self._original = functools.partial(torch.library.get_kernel(f"aten::{name}", device).call_boxed, keys)
        self._replacements: tuple[tuple[object, Kernel], ...] = ()
        self._kernel: Kernel = self._original
        # A thread that has entered a registration may still be waiting for the GIL when that is removed.
        self._kept_alive: deque[object] = deque(maxlen=_KEPT_REGISTRATIONS)

    def run(self, *arguments: Any, **options: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self._kernel(*arguments, **options)

    def add(self, owner: object, replacement: Kernel) -> None:
        if not self._replacements:
            self._library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self._library.impl(self._name, self.run, self._device)
            self._kept_alive.append(torch.library.get_kernel(f"aten::{self._name}", self._device))
        self._chain((*self._replacements, (owner, replacement)))

    def remove(self, owner: object) -> None:
        self._chain(tuple(entry for entry in self._replacements if entry[0] is not owner))
        if not self._replacements:
            self._library._destroy()

    def _chain(self, replacements: tuple[tuple[object, Kernel], ...]) -> None:
        kernel: Kernel = self._original
        for _, replacement in replacements:
            kernel = functools.partial(replacement, kernel)
        self._replacements = replacements
        self._kernel = kernel


# Dynamo would otherwise trace a replacement that the eager part of a compiled function reaches.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(_Operator.run.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))

_operator = functools.cache(_Operator)


@contextlib.contextmanager
def replaced(kernels: Mapping[str, Kernel], device: str = "CPU") -> Iterator[None]:
    """Run `kernels[name](original, *arguments, **options)` in place of each named kernel of a device.

    A name is an overload, such as "mm" or "sum.dim_IntList". Trailing arguments at their defaults are left
    out of a call. Where two blocks replace one kernel, the later one's `original` is the earlier one.
    """
    owner = object()

    def restore(operator: _Operator) -> None:
        with _lock:
            operator.remove(owner)

    with contextlib.ExitStack() as stack:
        with _lock:
            for name, replacement in kernels.items():
                _operator(name, device).add(owner, replacement)
                stack.callback(restore, _operator(name, device))
        yield


def counted(context: Setting) -> Setting:
    """Make a process-wide setting re-entrant: the first block to begin sets it, the last resets it."""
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
