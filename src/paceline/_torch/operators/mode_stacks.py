"""Dispatch and function modes that are put on and taken off PyTorch's stacks out of `with` order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from paceline._torch.operators import dispatch
from paceline._torch.probe import PrivateApi

MODES = PrivateApi(
    "Following samples through a step",
    "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo",
    "torch:_GLOBAL_DEVICE_CONTEXT",
    "torch._C:DisableTorchFunction",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_get_dispatch_stack_at",
    "torch._C:_push_on_torch_dispatch_stack",
    "torch._C:_pop_torch_dispatch_stack",
    "torch._C:_len_torch_function_stack",
    "torch._C:_get_function_stack_at",
    "torch._C:_push_on_torch_function_stack",
    "torch._C:_pop_torch_function_stack",
)

# It gets the function or operator, its positional arguments and its keyword arguments.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class StackedMode:
    """A mode that lies below the program's own, whose `with` blocks therefore each pop what they pushed."""

    def __init__(
        self,
        mode: object,
        depth: Callable[[], int],
        at: Callable[[int], Any],
        push: Callable[[Any], None],
        pop: Callable[[], Any],
    ) -> None:
        self._mode = mode
        self._depth = depth
        self._at = at
        self._push = push
        self._pop = pop

    def insert(self) -> None:
        """Put it on this thread's stack, above only what PyTorch requires to be lowest."""
        above = []
        while self._depth() and not _must_be_lowest(self._at(self._depth() - 1)):
            above.append(self._pop())
        for mode in (self._mode, *reversed(above)):
            self._push(mode)

    def remove(self) -> bool:
        """Take it off this thread's stack, and say whether it was there. It is not while its handler runs."""
        for index in range(self._depth()):
            if self._at(index) is self._mode:
                above = [self._pop() for _ in range(self._depth() - index)]
                for mode in reversed(above[:-1]):
                    self._push(mode)
                return True
        return False


def dispatch_mode(handler: Handler) -> StackedMode:
    """A mode that gives `handler` each operator, below autograd. Higher-order operators come whole."""
    MODES.require()
    return StackedMode(
        _dispatch_mode_class()(handler),
        torch._C._len_torch_dispatch_stack,
        torch._C._get_dispatch_stack_at,
        torch._C._push_on_torch_dispatch_stack,
        functools.partial(torch._C._pop_torch_dispatch_stack, None),
    )


def function_mode(handler: Handler) -> StackedMode:
    """A mode that gives `handler` each outermost call of PyTorch's Python API."""
    MODES.require()
    return _on_function_stack(_FunctionMode(handler))


@contextlib.contextmanager
def function_modes_off() -> Iterator[None]:
    """A block without this thread's modes from `function_mode`. The program's own stay."""
    stack = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    modes = [_on_function_stack(mode) for mode in stack if isinstance(mode, _FunctionMode)]
    for mode in modes:
        mode.remove()
    try:
        yield
    finally:
        for mode in reversed(modes):
            mode.insert()


def _on_function_stack(mode: object) -> StackedMode:
    return StackedMode(
        mode,
        torch._C._len_torch_function_stack,
        torch._C._get_function_stack_at,
        torch._C._push_on_torch_function_stack,
        torch._C._pop_torch_function_stack,
    )


class _FunctionMode(TorchFunctionMode):
    """Passes each call to a handler."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(function, args, kwargs or {})


@functools.cache
def _dispatch_mode_class() -> Callable[[Handler], object]:
    from torch.utils._python_dispatch import TorchDispatchMode

    class DispatchMode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self._handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # PyTorch's way to skip it imports Dynamo, which takes a second.

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunction():
                return self._handler(op, args, kwargs or {})

    if dispatch.KERNEL_OVERRIDES.is_available:
        dispatch.hide_from_dynamo(DispatchMode.__torch_dispatch__.__code__)
    return DispatchMode


def _must_be_lowest(mode: Any) -> bool:
    """The mode of `torch.set_default_device` must, and those of `torch.compile` have places of their own."""
    return mode is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) or hasattr(mode, "_mode_key")
