"""What a typed channel accepts. It is kept as names, so that it can travel with the channel."""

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

_BUILTINS = (object, NoneType, bool, int, float, complex, str, bytes, bytearray, list, tuple, dict)

# Other processes get these names, so they must not change. `channel.py` adds "Channel".
TYPES_BY_NAME: dict[str, type | torch.dtype] = {
    **{kind.__name__: kind for kind in _BUILTINS},
    "OrderedDict": OrderedDict,
    "Tensor": torch.Tensor,
    "ndarray": np.ndarray,
    "Ragged": Ragged,
    "SparseRows": SparseRows,
    **{f"numpy.{kind.__name__}": kind for kind in np.sctypeDict.values()},
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
}


class ElementTypes:
    """The classes and tensor dtypes that a channel accepts. With no `names` the channel is untyped."""

    def __init__(self, names: tuple[str, ...]) -> None:
        kinds = [TYPES_BY_NAME[name] for name in names]
        self.names = names
        self._classes = tuple(kind for kind in kinds if isinstance(kind, type))
        self._dtypes = [kind for kind in kinds if isinstance(kind, torch.dtype)]

    def __str__(self) -> str:
        return " or ".join(self.names)

    def check(self, value: Any) -> None:
        """Raise `TypeError` unless `value` has one of the types."""
        if not isinstance(value, self._classes):
            is_tensor = isinstance(value, torch.Tensor)
            if not (is_tensor and value.dtype in self._dtypes):
                given = f"a tensor of {value.dtype}" if is_tensor else type(value).__name__
                raise TypeError(f"This channel carries {self}, not {given}.")


@functools.lru_cache(maxsize=256)
def from_names(names: tuple[str, ...]) -> ElementTypes:
    """The types with these names. Channels of the same types share the object."""
    return ElementTypes(names)


def from_argument(given: Any) -> ElementTypes:
    """The types that the `type` argument of `Channel` stands for."""
    if given is None:
        return from_names(())
    members: Sequence[Any]
    if typing.get_origin(given) in (UnionType, typing.Union):
        members = typing.get_args(given)
    else:
        members = given if type(given) is tuple else [given]
    names = tuple(map(_name_of, members))
    if not (names and all(names)):
        raise TypeError(
            "A channel's type is a class that it can carry, such as int or torch.Tensor, a tensor's dtype, "
            f"or a tuple or union of these; not {given!r}."
        )
    return from_names(names)


def _name_of(member: Any) -> str:
    return next((name for name, kind in TYPES_BY_NAME.items() if kind is member), "")
