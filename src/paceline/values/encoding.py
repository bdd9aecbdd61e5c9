"""From a value to a header and parts."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from paceline.values import format
from paceline.values.format import ARRAY_KINDS, DTYPE_NAMES, LONG, MAX_NESTING, TAKE_APART
from paceline.values.memory import NOTHING, bytes_of, plain

_INLINE = 4096  # Longer strings and bytes are parts.
_MIN_INT, _MAX_INT = -(1 << 63), (1 << 64) - 1
_pack = msgpack.Encoder().encode


class _Refused(Exception):
    """On its way out it gathers the containers that it passes, and the step taken into each."""

    def __init__(self, what: str | None) -> None:
        self.what = what
        self.trail: list[tuple[Any, str]] = []

    def explained(self) -> Exception:
        seen, place = set(), "value"
        for container, step in reversed(self.trail):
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

    Raises `TypeError` for what cannot travel, and `ValueError` for a cycle or a value past the limits.
    """
    parts: list[memoryview] = []
    try:
        if type(value) is Tensor:
            part = _tensor_part(value)
            return _tensor_header(value.dtype, value.shape), [part]
        header = _pack(_node(value, parts, 0))
    except _Refused as refused:
        raise refused.explained() from None
    if len(header) > format.MAX_HEADER_BYTES:
        raise _too_large(len(header), "bytes outside its tensors and arrays", format.MAX_HEADER_BYTES)
    if parts:
        if len(parts) > format.MAX_PARTS:
            raise _too_large(len(parts), "tensors and arrays", format.MAX_PARTS)
        if (size := sum(map(len, parts))) > format.MAX_MESSAGE_BYTES:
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
        raise _Refused("a sparse or nested tensor (see SparseRows.from_sparse and Ragged.from_nested)")
    if tensor.is_meta or tensor.dtype not in DTYPE_NAMES:
        raise _Refused("a meta or quantized tensor")
    if tensor.dim() > format.MAX_DIMENSIONS:
        raise _too_large(tensor.dim(), "dimensions", format.MAX_DIMENSIONS)
    if tensor.nbytes > format.MAX_MESSAGE_BYTES:
        raise _too_large(tensor.nbytes, "bytes", format.MAX_MESSAGE_BYTES)
    if tensor.itemsize == 1 and not tensor.is_contiguous():
        tensor = tensor.view(torch.uint8)  # PyTorch cannot copy types such as uint4.
    return bytes_of(plain(tensor))


def _node(value: Any, parts: list[memoryview], depth: int) -> Any:
    kind = type(value)
    if kind is int:
        if _MIN_INT <= value <= _MAX_INT:
            return value
    elif kind is float or kind is bool or value is None:
        return value
    elif kind is str or kind is bytes:
        if len(value) <= _INLINE and (kind is bytes or value.isascii() or value.isprintable()):
            return value
        raw = value if kind is bytes else value.encode("utf-8", "surrogatepass")
        parts.append(memoryview(raw))
        return kind.__name__, len(raw)
    elif kind is Tensor or kind is torch.nn.Parameter:
        parts.append(_tensor_part(value))
        return "tensor", DTYPE_NAMES[value.dtype], tuple(value.shape)
    elif kind is np.ndarray or kind is np.memmap:
        if value.dtype.kind not in ARRAY_KINDS:
            raise _Refused(f"an array of dtype {value.dtype}")
        if value.nbytes > format.MAX_MESSAGE_BYTES:
            raise _too_large(value.nbytes, "bytes", format.MAX_MESSAGE_BYTES)
        flat = np.ascontiguousarray(value).reshape(-1)
        parts.append(flat.view(np.uint8).data if flat.nbytes else NOTHING)
        return "array", value.dtype.str, value.shape
    if depth == MAX_NESTING:
        raise _Refused(None)
    if kind is list or kind is tuple or kind is dict:
        return _container(value, parts, depth + 1)
    # A subclass of int is not an int that was too big: it would arrive as something else.
    for base in kind.__mro__:
        if base in TAKE_APART and (base is kind or base.__module__ not in ("builtins", "collections")):
            name, take_apart = TAKE_APART[base]
            try:
                return name, _node(take_apart(value), parts, depth + 1)
            except _Refused as refused:
                refused.trail.append((value, ""))
                raise
    raise _Refused(f"of type {kind.__qualname__}")


def _are_numbers(items: Any) -> bool:
    """Whether they all stand for themselves, found without a loop in Python."""
    kinds = set(map(type, items))
    return kinds == {float} or (kinds == {int} and min(items) >= _MIN_INT and max(items) <= _MAX_INT)


def _container(value: Any, parts: list[memoryview], depth: int) -> list[Any]:
    node: list[Any] = [type(value).__name__]
    try:
        if type(value) is dict:
            for key, item in value.items():
                node.append(_node(key, parts, depth))
                node.append(_node(item, parts, depth))
        elif len(value) > LONG and _are_numbers(value):
            node += value
        else:
            for item in value:
                node.append(_node(item, parts, depth))
    except _Refused as refused:
        if type(value) is dict:
            step = f"'s key {key!r:.80}" if len(node) % 2 else f"[{key!r:.80}]"
        else:
            step = f"[{len(node) - 1}]"
        refused.trail.append((value, step))
        raise
    return node
