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

LONG_LIST = 16  # A longer list is first tested for holding only scalars, which needs no loop in Python.
ARRAY_KINDS = "biufcmMSU"  # The `dtype.kind`s of NumPy that can be sent: not objects or records.

# Every dtype of PyTorch but the quantized ones, under the name that is sent.
DTYPE_NAMES = {
    dtype: name
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (name := str(dtype).removeprefix("torch.")).startswith("q")
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# The registered types: each one's name and encoder, and each name's decoder.
ENCODERS: dict[type, tuple[str, Callable[[Any], Any]]] = {}
DECODERS: dict[str, Callable[[Any], Any]] = {}
_BUILT_IN_KINDS = ("list", "tuple", "dict", "tensor", "array", "str", "bytes")


class CodecError(PacelineError, ValueError):
    """A header or its parts are not a value within the limits."""


def register(kind: type, name: str, take_apart: Callable[[Any], Any], rebuild: Callable[[Any], Any]) -> None:
    """Let instances of `kind` and its subclasses travel as `take_apart(value)`, itself any value.

    Args:
        name: What stands for the type in a header. It is sent and stored, so it must never change.
        rebuild: The inverse of `take_apart`. It gets what a peer sent, and must check it. Whatever it raises
            becomes a `CodecError`.
    """
    if name in DECODERS or name in _BUILT_IN_KINDS or kind in ENCODERS:
        raise ValueError(f"The codec already has the name {name!r} or the type {kind.__name__}.")
    ENCODERS[kind] = name, take_apart
    DECODERS[name] = rebuild
