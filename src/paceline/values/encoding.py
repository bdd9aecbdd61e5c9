"""The codec's encoder: from a value to a header and parts."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from paceline.values import format
from paceline.values.format import ARRAY_KINDS, DTYPE_NAMES, ENCODERS, LONG_LIST, MAX_NESTING
from paceline.values.memory import NOTHING, bytes_of, plain

_MAX_INLINE_LENGTH = 4096  # Longer strings and bytes are parts.
_MIN_INT = -(1 << 63)
_MAX_INT = (1 << 64) - 1
_pack = msgpack.Encoder().encode


class _Unsendable(Exception):
    """Part of a value cannot be encoded.

    Attributes:
        what: That part, in words. None if it is nested too deeply.
        path: The containers that this has passed on its way out, and the step that was taken into each.
    """

    def __init__(self, what: str | None) -> None:
        self.what = what
        self.path: list[tuple[Any, str]] = []

    def user_error(self) -> Exception:
        """The error to show, which says where in the value the fault lies."""
        seen = set()
        place = "value"
        for container, step in reversed(self.path):
            if id(container) in seen:
                return ValueError(f"Cannot send a value that contains itself, as it does at {place}.")
            seen.add(id(container))
            place += step
        if self.what is None:
            return ValueError(f"Cannot send a value that is nested more than {MAX_NESTING} deep.")
        return TypeError(
            f"Cannot send {place}: it is {self.what}. Send dense tensors, NumPy arrays, Ragged, SparseRows, "
            "numbers, strings, bytes, None, and lists, tuples and dicts of these."
        )


def encode(value: Any) -> tuple[bytes, list[memoryview]]:
    """A value's header and parts. The parts of contiguous CPU tensors and arrays are their own memory.

    Raises:
        TypeError: Something in the value cannot be sent.
        ValueError: The value contains itself, or is past one of the limits in `format`.
    """
    parts: list[memoryview] = []
    try:
        if type(value) is Tensor:
            part = _tensor_part(value)
            return _tensor_header(value.dtype, value.shape), [part]
        header = _pack(_node(value, parts, 0))
    except _Unsendable as unsendable:
        raise unsendable.user_error() from None
    if len(header) > format.MAX_HEADER_BYTES:
        raise _too_large(len(header), "bytes outside its tensors and arrays", format.MAX_HEADER_BYTES)
    if parts:
        if len(parts) > format.MAX_PARTS:
            raise _too_large(len(parts), "tensors and arrays", format.MAX_PARTS)
        size = sum(map(len, parts))
        if size > format.MAX_MESSAGE_BYTES:
            raise _too_large(size, "bytes", format.MAX_MESSAGE_BYTES)
    return header, parts


def _too_large(count: int, unit: str, limit: int) -> ValueError:
    return ValueError(
        f"Cannot send a value with {count:,} {unit}: the limit is {limit:,}. Send it in pieces."
    )


@lru_cache(maxsize=1024)
def _tensor_header(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return _pack(("tensor", DTYPE_NAMES[dtype], tuple(shape)))


def _tensor_part(tensor: Tensor) -> memoryview:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise _Unsendable("a sparse or nested tensor (see SparseRows.from_sparse and Ragged.from_nested)")
    if tensor.is_meta or tensor.dtype not in DTYPE_NAMES:
        raise _Unsendable("a meta or quantized tensor")
    if tensor.dim() > format.MAX_DIMENSIONS:
        raise _too_large(tensor.dim(), "dimensions", format.MAX_DIMENSIONS)
    if tensor.nbytes > format.MAX_MESSAGE_BYTES:
        raise _too_large(tensor.nbytes, "bytes", format.MAX_MESSAGE_BYTES)
    if tensor.itemsize == 1 and not tensor.is_contiguous():
        tensor = tensor.view(torch.uint8)  # PyTorch cannot copy types such as uint4.
    return bytes_of(plain(tensor))


def _node(value: Any, parts: list[memoryview], depth: int) -> Any:
    """What stands for `value` in the header. Its parts are appended to `parts`."""
    kind = type(value)
    if kind is int:
        if _MIN_INT <= value <= _MAX_INT:
            return value
    elif kind is float or kind is bool or value is None:
        return value
    elif kind is str or kind is bytes:
        # MessagePack cannot hold a lone surrogate, and no printable string has one.
        if len(value) <= _MAX_INLINE_LENGTH and (kind is bytes or value.isascii() or value.isprintable()):
            return value
        raw = value if kind is bytes else value.encode("utf-8", "surrogatepass")
        parts.append(memoryview(raw))
        return kind.__name__, len(raw)
    elif kind is Tensor or kind is torch.nn.Parameter:
        parts.append(_tensor_part(value))
        return "tensor", DTYPE_NAMES[value.dtype], tuple(value.shape)
    elif kind is np.ndarray or kind is np.memmap:
        if value.dtype.kind not in ARRAY_KINDS:
            raise _Unsendable(f"an array of dtype {value.dtype}")
        if value.nbytes > format.MAX_MESSAGE_BYTES:
            raise _too_large(value.nbytes, "bytes", format.MAX_MESSAGE_BYTES)
        flat = np.ascontiguousarray(value).reshape(-1)
        parts.append(flat.view(np.uint8).data if flat.nbytes else NOTHING)
        return "array", value.dtype.str, value.shape
    if depth == MAX_NESTING:
        raise _Unsendable(None)
    if kind is list or kind is tuple or kind is dict:
        return _container(value, parts, depth + 1)
    # A subclass of a built-in type, such as an IntEnum, is refused: it would arrive as its base.
    for base in kind.__mro__:
        if base in ENCODERS and (base is kind or base.__module__ not in ("builtins", "collections")):
            name, take_apart = ENCODERS[base]
            try:
                return name, _node(take_apart(value), parts, depth + 1)
            except _Unsendable as unsendable:
                unsendable.path.append((value, ""))
                raise
    if getattr(kind, "saves_as_plain", False):  # A subclass that asks to travel as a plain float or tensor.
        return _node(float(value) if isinstance(value, float) else value.as_subclass(Tensor), parts, depth)
    raise _Unsendable(f"of type {kind.__qualname__}")


def _are_numbers(items: Any) -> bool:
    """Whether all are floats, or all 64-bit integers, found without a loop in Python."""
    kinds = set(map(type, items))
    return kinds == {float} or (kinds == {int} and min(items) >= _MIN_INT and max(items) <= _MAX_INT)


def _container(value: Any, parts: list[memoryview], depth: int) -> list[Any]:
    node: list[Any] = [type(value).__name__]
    try:
        if type(value) is dict:
            for key, item in value.items():
                node.append(_node(key, parts, depth))
                node.append(_node(item, parts, depth))
        elif len(value) > LONG_LIST and _are_numbers(value):
            node += value
        else:
            for item in value:
                node.append(_node(item, parts, depth))
    except _Unsendable as unsendable:
        if type(value) is dict:  # The node has its kind, and then keys and items alternately.
            step = f"'s key {key!r:.80}" if len(node) % 2 else f"[{key!r:.80}]"
        else:
            step = f"[{len(node) - 1}]"
        unsendable.path.append((value, step))
        raise
    return node
