"""What PyTorch keeps for each thread, carried to the thread that works on another's behalf."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    has_grad: bool
    is_inference: bool
    autocasts: list[tuple[str, torch.dtype]]
    stream: Any  # It names the CUDA device too.

    @classmethod
    def current(cls) -> Self:
        casting = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            [(device, torch.get_autocast_dtype(device)) for device in casting],
            torch.cuda.current_stream() if torch.cuda.is_initialized() else None,
        )

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        if not (self.is_inference or self.autocasts or self.stream):  # The common case, in fewer steps.
            with torch.set_grad_enabled(self.has_grad):
                return fn(*args)
        with contextlib.ExitStack() as stack:
            if self.is_inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for device, dtype in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype))
            if self.stream is not None:
                stack.enter_context(torch.cuda.device(self.stream.device))
                stack.enter_context(torch.cuda.stream(self.stream))
            return fn(*args)
