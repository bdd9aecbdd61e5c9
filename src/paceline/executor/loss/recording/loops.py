"""Tells which iteration of a `for` loop computes a term, so that ranks may skip different iterations."""

import dis
import functools
import itertools
import sys
from numbers import Integral
from types import CodeType, FrameType

from torch import Tensor

from paceline.util.callsite import is_runtime, local_variables

_FRAMES = 4  # Of the program's own, in which a loop is looked for.
_IN_TARGET = ("STORE_", "UNPACK_", "EXTENDED_ARG")


def current_position() -> str | None:
    """The first integer or string among the variables of the innermost running loop, or None."""
    frame: FrameType | None = sys._getframe()
    remaining = _FRAMES
    while frame and remaining:
        if not is_runtime(frame.f_code.co_filename):
            remaining -= 1
            if names := _loop_variables(frame.f_code, frame.f_lasti):
                positions = map(_as_position, map(local_variables(frame).get, names))
                return next(filter(None, positions), None)
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def _loop_variables(code: CodeType, offset: int) -> list[str]:
    """The targets of the innermost `for` loop around an instruction."""
    instructions = list(dis.get_instructions(code))
    names: list[str] = []
    for index, loop in enumerate(instructions):
        if loop.opname == "FOR_ITER" and loop.offset < offset < loop.argval:
            body = instructions[index + 1 :]
            target = itertools.takewhile(lambda each: each.opname.startswith(_IN_TARGET), body)
            stored = [each.argval for each in target if each.opname.startswith("STORE_")]
            # From Python 3.13 one instruction may name two variables.
            names = [name for each in stored for name in (each if isinstance(each, tuple) else [each])]
    return names


def _as_position(value: object) -> str | None:
    if isinstance(value, Tensor) and not value.dim() and not value.is_floating_point():
        return str(value.item())
    return str(value) if isinstance(value, Integral | str) else None
