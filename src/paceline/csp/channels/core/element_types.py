"""What a typed channel carries. It is kept as names, so that it can travel with the channel."""

import functools
import typing
from collections import OrderedDict
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any

import numpy as np
import torch

from paceline.values.format import DTYPES
from paceline.values.ragged import Ragged
from paceline.values.sparse_rows import SparseRows

_PLAIN = (object, NoneType, bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, OrderedDict)
NAMED: dict[str, Any] = {
    **{kind.__name__: kind for kind in (*_PLAIN, torch.Tensor, np.ndarray, Ragged, SparseRows)},
    **{f"numpy.{kind.__name__}": kind for kind in np.sctypeDict.values()},
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
}


class Kinds:
    """With no names, anything."""

    def __init__(self, names: tuple[str, ...]) -> None:
        kinds = [NAMED[name] for name in names]
        self.names = names
        self._classes = tuple(kind for kind in kinds if isinstance(kind, type))
        self._dtypes = [kind for kind in kinds if isinstance(kind, torch.dtype)]

    def __str__(self) -> str:
        return " or ".join(self.names)

    def check(self, value: Any) -> None:
        if not isinstance(value, self._classes):
            is_tensor = isinstance(value, torch.Tensor)
            if not (is_tensor and value.dtype in self._dtypes):
                given = f"a tensor of {value.dtype}" if is_tensor else type(value).__name__
                raise TypeError(f"This channel carries {self}, not {given}.")


@functools.lru_cache(maxsize=256)
def named(names: tuple[str, ...]) -> Kinds:
    return Kinds(names)


def kinds_of(given: Any) -> Kinds:
    if given is None:
        return named(())
    is_union = typing.get_origin(given) in (UnionType, typing.Union)
    members: Sequence[Any] = (
        typing.get_args(given) if is_union else given if type(given) is tuple else [given]
    )
    names = [next((name for name, kind in NAMED.items() if kind is member), "") for member in members]
    if not (names and all(names)):
        raise TypeError(
            "A channel's type is a class that it can carry, such as int or torch.Tensor, a tensor's dtype, "
            f"or a tuple or union of these; not {given!r}."
        )
    return named(tuple(names))
