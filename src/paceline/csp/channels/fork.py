"""Which channels a child that is being forked was meant to have.

A fork copies them all. But a pool's or a DataLoader's worker that never uses a channel is no holder of it:
its death must raise nothing, and its life must not hide another's death.
"""

import gc
import sys
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from types import FrameType, FunctionType, ModuleType
from typing import Any

from paceline.csp.channels.core.refs import Hold

_DEPTH, _MAX_OBJECTS = 8, 20_000


def handed_to_child(every: list[Hold]) -> set[Hold]:
    """Those within easy reach of a `multiprocessing` process's target and arguments. Of a bare fork, all."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "multiprocessing.popen_fork":
        frame = frame.f_back
    if not (frame and isinstance(process := frame.f_locals.get("process_obj"), BaseProcess)):
        return set(every)
    found, seen, level = set[Hold](), set[int](), list[Any]([process])
    for _ in range(_DEPTH):
        level, last = [], level
        for thing in last:
            if type(thing) is Hold:
                found.add(thing)
            elif id(thing) not in seen and len(seen) < _MAX_OBJECTS:
                seen.add(id(thing))
                level.extend(filter(gc.is_tracked, _referents(thing)))
    return found


def _referents(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if kind is FunctionType:
        return thing.__closure__, thing.__defaults__, *map(thing.__globals__.get, thing.__code__.co_names)
    if issubclass(kind, type | ModuleType) or (kind in (list, tuple, dict) and len(thing) > _MAX_OBJECTS):
        return ()
    return gc.get_referents(thing)
