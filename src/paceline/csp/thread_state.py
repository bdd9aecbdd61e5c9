"""What PyTorch keeps for each thread, carried to the thread that works on another's behalf."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """A snapshot of one thread's grad mode, inference mode, autocast and CUDA stream."""

    is_grad_enabled: bool
    is_inference: bool
    autocasts: list[tuple[str, torch.dtype]]  # For each type of device on which it is on.
    stream: torch.cuda.Stream | None  # It names the CUDA device too.

    @classmethod
    def current(cls) -> Self:
        """This thread's."""
        autocast_devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            [(device, torch.get_autocast_dtype(device)) for device in autocast_devices],
            torch.cuda.current_stream() if torch.cuda.is_initialized() else None,
        )

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call `fn(*args)` in this state, and then restore the calling thread's own."""
        if not (self.is_inference or self.autocasts or self.stream):  # The common case, in fewer steps.
            with torch.set_grad_enabled(self.is_grad_enabled):
                return fn(*args)
        with contextlib.ExitStack() as stack:
            if self.is_inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for device, dtype in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype))
            if self.stream is not None:
                stack.enter_context(torch.cuda.device(self.stream.device))
                stack.enter_context(torch.cuda.stream(self.stream))
            return fn(*args)
