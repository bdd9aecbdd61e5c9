"""A hash of what a data set can read in this process, by which ranks compare it without loading a sample."""

import gc
import os
import sys
import types
from collections import deque
from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np
import torch
import xxhash

from paceline.executor.data import digests
from paceline.executor.data.by_length.rollback import used_globals
from paceline.util.callsite import is_installed, is_runtime

_MAX_OBJECTS = 512
_MAX_ITEMS = 16  # Looked at in a list.
_AS_TEXT = (str, bytes, Number, range, os.PathLike, torch.dtype, type(None))
_WITHOUT_DATA = (types.BuiltinFunctionType, types.GetSetDescriptorType)


class _Plain:
    """An instance of a class that is no larger than this one has all of its state in its `__dict__`."""


def fingerprint(dataset: Any) -> int | None:
    """A hash of a data set's attributes, and of the variables that its methods use. Large ones are sampled.

    Returns:
        None if some of them cannot be seen, as in a data frame or a random generator, or are too many.
    """
    state = xxhash.xxh3_64()
    pending = deque([dataset])
    seen: dict[int, Any] = {}
    while pending:
        value = pending.popleft()
        if isinstance(value, _AS_TEXT):
            state.update(repr(value).encode())
        elif isinstance(value, torch.Tensor | np.ndarray):
            state.update(str(digests.digest(value)).encode())
        elif id(value) not in seen:
            seen[id(value)] = value
            parts = _parts(value)
            if parts is None or len(seen) > _MAX_OBJECTS:
                return None
            pending.extend(parts)
    return state.intdigest()


def _parts(value: Any) -> Iterable[Any] | None:
    """What an object refers to, or None if that cannot be seen. A library's code is the same on all ranks."""
    kind = type(value)
    if kind is list or kind is tuple:
        return value[:: len(value) // _MAX_ITEMS + 1]
    if kind is dict:
        return [*value, *value.values()] if len(value) <= _MAX_OBJECTS else None
    if isinstance(value, types.ModuleType):
        return () if _is_library(value.__name__) else None
    if isinstance(value, type):
        classes = (each for each in value.__mro__ if not _is_library(each.__module__))
        return [member for each in classes for member in vars(each).values()]
    if isinstance(value, types.FunctionType):
        if _is_library(value.__module__) and not value.__closure__:
            return ()
        return [*(value.__closure__ or ()), *used_globals(value).values(), value.__defaults__]
    if isinstance(value, types.CellType):
        return gc.get_referents(value)  # Its contents, if it has any.
    if isinstance(value, _WITHOUT_DATA):
        return ()
    if kind.__basicsize__ <= _Plain.__basicsize__ and hasattr(value, "__dict__"):
        return [vars(value), kind]
    return None


def _is_library(module: str) -> bool:
    if module.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and (is_runtime(file) or is_installed(file))
