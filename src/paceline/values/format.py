"""The codec's format: its limits, its dtypes and its registered types.

A message is a MessagePack header and raw parts. In the header, nil, booleans, 64-bit integers, floats, short
strings and short bytes stand for themselves. Anything else is an array that starts with its kind:

    ["list", item, ...]    ["tuple", item, ...]    ["dict", key, item, ...]
    ["tensor", "float32", [2, 3]]    ["array", "<f4", [2, 3]]    ["str", length]    ["bytes", length]
    [registered name, contents]

Each kind on the second line takes the next part: row-major elements, UTF-8, or bytes.
"""

from collections.abc import Callable
from typing import Any

import torch

from paceline.errors import PacelineError

MAX_HEADER_BYTES = 16 << 20
MAX_MESSAGE_BYTES = 64 << 30
MAX_PARTS = 1 << 20
MAX_NESTING = 100
MAX_DIMENSIONS = 64

LONG = 16  # A list with more items than this is first looked at whole.
ARRAY_KINDS = "biufcmMSU"  # Not objects or records.
DTYPE_NAMES = {
    dtype: name
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (name := str(dtype).removeprefix("torch.")).startswith("q")
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

TAKE_APART: dict[type, tuple[str, Callable[[Any], Any]]] = {}
REBUILD: dict[str, Callable[[Any], Any]] = {}
_KINDS = ("list", "tuple", "dict", "tensor", "array", "str", "bytes")


class CodecError(PacelineError, ValueError):
    """A header or its parts are not a value within the limits."""


def register(kind: type, name: str, take_apart: Callable[[Any], Any], rebuild: Callable[[Any], Any]) -> None:
    """Let instances of `kind` and its subclasses travel as `take_apart(value)`, itself any value.

    `rebuild` gets what a peer sent, and must check it. Whatever it raises becomes a `CodecError`.
    """
    if name in REBUILD or name in _KINDS or kind in TAKE_APART:
        raise ValueError(f"The codec already has the name {name!r} or the type {kind.__name__}.")
    TAKE_APART[kind], REBUILD[name] = (name, take_apart), rebuild
