"""From a header and parts, which may hold anything, to a value or a `CodecError`."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from msgspec import msgpack

from paceline.values import format
from paceline.values.format import ARRAY_KINDS, DTYPES, LONG, MAX_NESTING, REBUILD, CodecError
from paceline.values.recycling import fresh

_SCALARS = frozenset([type(None), bool, int, float, str, bytes])
_ARRAY_DTYPE = re.compile(rf"[<>|][{ARRAY_KINDS}]\d{{1,10}}(\[\w{{1,16}}\])?", re.ASCII)
_REMEMBERED_BYTES = 96
_unpack = msgpack.Decoder().decode


def prepare(header: bytes, lengths: Sequence[int]) -> tuple[list[memoryview], Callable[[], Any]]:
    """New memory for a message's parts, and the function that makes the value once they are filled.

    Nothing is allocated unless the header is sound and calls for exactly these lengths.
    """
    tree = _checked(header, lengths)
    try:
        parts = [fresh(length) for length in lengths]
    except (MemoryError, OSError):
        raise CodecError(f"There is no memory for a message of {sum(lengths):,} bytes.") from None
    return parts, partial(_finish, tree, parts)


def view(header: bytes, parts: Sequence[memoryview]) -> Any:
    """The value whose tensors and arrays lie in `parts`, which are flat views of bytes.

    A part that is read-only, or not aligned for a tensor's elements, is copied.
    """
    return _finish(_checked(header, [len(part) for part in parts]), parts)


def _checked(header: bytes, lengths: Sequence[int]) -> Any:
    if len(header) <= _REMEMBERED_BYTES and len(lengths) == 1:
        tree, expected = _remembered(bytes(header))
    else:
        tree, expected = _parse(header)
    if expected != list(lengths):
        if len(expected) != len(lengths):
            raise _bad(f"its header calls for {len(expected)} parts, not {len(lengths)}")
        at = next(at for at, length in enumerate(lengths) if length != expected[at])
        raise _bad(f"its header calls for {expected[at]:,} bytes in part {at}, not {lengths[at]}")
    return tree


def _bad(cause: str) -> CodecError:
    return CodecError(f"The message is not a valid value: {cause}.")


def _parse(header: bytes) -> tuple[Any, list[int]]:
    if len(header) > format.MAX_HEADER_BYTES:
        raise _bad(f"its header has {len(header):,} bytes, and the limit is {format.MAX_HEADER_BYTES:,}")
    try:
        tree = _unpack(header)
    except Exception as error:
        raise _bad(f"its header is not MessagePack ({error})") from None
    lengths: list[int] = []
    if type(tree) not in _SCALARS:
        _check(tree, lengths, 0)
        if len(lengths) > format.MAX_PARTS:
            raise _bad(f"it has {len(lengths):,} parts, and the limit is {format.MAX_PARTS:,}")
        if sum(lengths) > format.MAX_MESSAGE_BYTES:
            raise _bad(f"it has {sum(lengths):,} bytes, and the limit is {format.MAX_MESSAGE_BYTES:,}")
    return tree, lengths


_remembered = lru_cache(maxsize=1024)(_parse)


def _check(node: Any, lengths: list[int], depth: int) -> None:
    """Check a node that is not a scalar, and note the lengths of its parts."""
    if type(node) is not list or not node or type(kind := node[0]) is not str:
        raise _bad(f"its header has a {type(node).__name__} that names no kind of value")
    if kind == "tensor" or kind == "array":
        if len(node) != 3 or type(node[1]) is not str or type(node[2]) is not list:
            raise _bad(f"a {kind} lacks its dtype or shape")
        dtype = DTYPES.get(node[1]) if kind == "tensor" else _array_dtype(node[1])
        if dtype is None:
            raise _bad(f"{node[1]!r:.40} is not a known {kind} dtype")
        if len(node[2]) > format.MAX_DIMENSIONS:
            raise _bad(f"a shape has {len(node[2])} dimensions, and the limit is {format.MAX_DIMENSIONS}")
        for size in node[2]:
            if type(size) is not int or not 0 <= size < 1 << 63:
                raise _bad("a shape has something other than sizes")
        lengths.append(math.prod(node[2]) * dtype.itemsize)
    elif kind == "str" or kind == "bytes":
        if len(node) != 2 or type(node[1]) is not int or node[1] < 0:
            raise _bad(f"a long {kind} lacks its length")
        lengths.append(node[1])
    else:
        if kind != "tuple" and kind != "list":
            if kind != "dict" and kind not in REBUILD:
                raise _bad(f"{kind!r:.40} is not a kind of value that this process knows")
            if len(node) % 2 == 0 if kind == "dict" else len(node) != 2:
                raise _bad(f"a {kind} cannot have {len(node) - 1} members")
        if depth == MAX_NESTING:
            raise _bad(f"it is nested more than {MAX_NESTING} deep")
        for item in () if len(node) > LONG and _is_flat(node) else node:
            if type(item) not in _SCALARS:
                _check(item, lengths, depth + 1)


def _is_flat(items: list[Any]) -> bool:
    return _SCALARS.issuperset(map(type, items))


def _array_dtype(name: str) -> np.dtype | None:
    try:
        dtype = np.dtype(name) if _ARRAY_DTYPE.fullmatch(name) else None
    except (TypeError, ValueError, OverflowError):
        return None
    return dtype if dtype is not None and dtype.itemsize > 0 else None


def _finish(tree: Any, parts: Sequence[memoryview]) -> Any:
    if type(tree) is not list:
        return tree
    try:
        return _build(tree, iter(parts))
    except Exception as error:
        raise _bad(f"{type(error).__name__}: {str(error).rstrip('.'):.300}") from error


def _build(node: list[Any], parts: Iterator[memoryview]) -> Any:
    kind = node[0]
    if kind == "tensor":
        return _tensor(next(parts), DTYPES[node[1]], node[2])
    if kind == "array":
        return _array(next(parts), np.dtype(node[1]), node[2])
    if kind == "str":
        return str(next(parts), "utf-8", "surrogatepass")
    if kind == "bytes":
        return bytes(next(parts))
    items = node[1:]
    if len(items) < LONG or not _is_flat(items):
        items = [_build(item, parts) if type(item) is list else item for item in items]
    if kind == "list":
        return items
    if kind == "tuple":
        return tuple(items)
    if kind == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    return REBUILD[kind](items[0])


def _tensor(part: memoryview, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    if not part:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if part.readonly or (flat := torch.frombuffer(part, dtype=dtype)).data_ptr() % dtype.itemsize:
        flat = torch.frombuffer(_copy(part), dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)


def _array(part: memoryview, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    array = np.frombuffer(_copy(part) if part.readonly else part, dtype)
    # NumPy raises SystemError on reading such a string.
    if dtype.kind == "U" and array.view(f"{dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("an array of strings has a character outside Unicode")
    return array.reshape(shape)


def _copy(part: memoryview) -> memoryview:
    copy = fresh(len(part))
    copy[:] = part
    return copy
