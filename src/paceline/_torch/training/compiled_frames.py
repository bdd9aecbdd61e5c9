"""Tells which functions run under `torch.compile`, and keeps chosen ones out of its graphs."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from paceline._torch.probe import PrivateApi

_OWN_MODULES = ("paceline._torch.", "paceline.executor.", "paceline.kernels.")


def _wrapper_code() -> CodeType:
    """The code of the function through which every compiled function is called."""
    context = sys.modules["torch._dynamo"].eval_frame._TorchDynamoContext
    for constant in context.__call__.__code__.co_consts:
        if isinstance(constant, CodeType) and constant.co_name == "compile_wrapper":
            return constant
    raise AttributeError("no function is named compile_wrapper")


EAGER_FRAMES = PrivateApi(
    "Compiling the parts of a function around its loss",
    "torch._dynamo.eval_frame:skip_code",
    "torch._dynamo.eval_frame:reset_code",
    "torch._dynamo.utils:counters",
    probe=_wrapper_code,
)


class CompiledFrames(NamedTuple):
    """The functions between a call of a compiled function and the code that is running."""

    codes: tuple[CodeType, ...]
    is_full_graph: bool


def running() -> CompiledFrames | None:
    """The running functions that `torch.compile` would trace, or None if there are none."""
    if "torch._dynamo" not in sys.modules or not EAGER_FRAMES.is_available:
        return None
    wrapper = _wrapper_code()
    found = None
    codes: list[CodeType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is wrapper:
            is_full_graph = getattr(frame.f_locals.get("self"), "fullgraph", True)
            found = CompiledFrames(tuple(codes), is_full_graph or bool(found and found.is_full_graph))
        if not frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
            codes.append(frame.f_code)
        frame = frame.f_back
    return found


def has_compiled() -> bool:
    """Whether `torch.compile` has compiled anything in this process, as far as that can be told."""
    if "torch._dynamo" not in sys.modules or not EAGER_FRAMES.is_available:
        return False
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@contextlib.contextmanager
def kept_eager(codes: Iterable[CodeType]) -> Iterator[None]:
    """A block in which these functions run eagerly. Those that they call are compiled each by itself."""
    frames: Any = sys.modules["torch._dynamo"].eval_frame
    codes = list(codes)
    for code in codes:
        frames.reset_code(code)
        frames.skip_code(code)
    try:
        yield
    finally:
        for code in codes:
            frames.reset_code(code)


@contextlib.contextmanager
def compilation_off() -> Iterator[None]:
    """A block in which compiled functions run eagerly, and scripted ones run operator by operator."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
