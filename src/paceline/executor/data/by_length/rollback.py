"""Undoes what trial calls of a function do to its state: its counters, logs and random generators.

A collate function cannot be copied in general: it may be a closure, or hold a tokenizer. So the objects that
it can reach are saved and restored in place. That is a best effort: it misses output, files, iterators, the
contents of tensors and arrays, and whatever lies beyond the limits below.
"""

import contextlib
import dis
import functools
import logging
import operator
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from paceline.util.generators import RngState

_MAX_OBJECTS = 128  # The nearest ones. A function may refer to a whole model or data set.
_MAX_ITEMS = 256  # A larger dict is a lookup table, and a longer list can only be cut to its old length.
# Not entered. A logger leads to every other logger of the process, which other threads change.
_SKIPPED = (
    str,
    bytes,
    int,
    float,
    type(None),
    type,
    types.ModuleType,
    logging.Logger,
    torch.Tensor,
    np.ndarray,
)


@contextlib.contextmanager
def rolled_back(*functions: Any) -> Iterator[None]:
    """On exit, restore the random streams and the variables, attributes and generators of `functions`."""
    with contextlib.ExitStack() as undo:
        undo.callback(RngState.capture().install)
        pending: deque[Any] = deque(functions)
        seen: set[int] = set()
        while pending and len(seen) < _MAX_OBJECTS:
            value = pending.popleft()
            if not isinstance(value, _SKIPPED) and id(value) not in seen:
                seen.add(id(value))
                pending.extend(_save(value, undo))
        yield


def _save(value: Any, undo: contextlib.ExitStack) -> Iterable[Any]:
    """Add the restoring of one object to `undo`, and return the objects that it refers to."""
    match value:
        case torch.Generator() | np.random.RandomState():
            undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        case np.random.Generator():
            undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        case random.Random():
            with contextlib.suppress(NotImplementedError):  # The system's generator has no state.
                undo.callback(value.setstate, value.getstate())
        case types.FunctionType():
            scope = value.__globals__
            used = used_globals(value)
            rebound = {name: used[name] for name in _assigned_globals(value.__code__) if name in used}
            undo.callback(scope.update, rebound)
            return [*(value.__closure__ or ()), *used.values(), value.__defaults__, vars(value) or None]
        case types.CellType():
            with contextlib.suppress(ValueError):  # It is empty.
                undo.callback(setattr, value, "cell_contents", value.cell_contents)
                return [value.cell_contents]
        case types.MethodType():
            return [value.__self__, value.__func__]
        case functools.partial():
            return [value.func, *value.args, *value.keywords.values()]
        case list() if len(value) > _MAX_ITEMS:
            undo.callback(value.__delitem__, slice(len(value), None))
        case list():
            undo.callback(value.__setitem__, slice(None), list(value))
            return value
        case set() | deque() if len(value) <= _MAX_ITEMS:
            undo.callback(_restore_members, value, list(value))
        case tuple() if len(value) <= _MAX_ITEMS:
            return value
        case dict() if len(value) <= _MAX_ITEMS:
            undo.callback(_restore_items, value, dict(value))
            return value.values()
        case _:
            return [getattr(value, "__dict__", None)]
    return ()


def used_globals(function: types.FunctionType) -> dict[str, Any]:
    """The global variables that a function may read, by name."""
    scope = function.__globals__
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


def _global_names(code: types.CodeType) -> list[str]:
    """The global names and attributes that code uses, in its comprehensions and inner functions too."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _global_names(each))]


@functools.lru_cache(maxsize=1024)
def _assigned_globals(code: types.CodeType) -> frozenset[str]:
    """The global names that code assigns. Others are not restored, since another thread may change them."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"}
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(names.union(*map(_assigned_globals, inner)))


def _restore_members(collection: Any, saved: list[Any]) -> None:
    if len(collection) != len(saved) or not all(map(operator.is_, collection, saved)):
        collection.clear()
        add_all = collection.update if isinstance(collection, set) else collection.extend
        add_all(saved)


def _restore_items(mapping: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if len(mapping) != len(saved) or not all(map(operator.is_, mapping.values(), saved.values())):
        mapping.clear()
        for key, value in saved.items():
            mapping[key] = value
