"""The codec's decoder: from a header and parts, which may hold anything, to a value or a `CodecError`.

The header is checked whole first, before any memory is allocated for its parts.
"""

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from msgspec import msgpack

from paceline.values import format
from paceline.values.format import ARRAY_KINDS, DECODERS, DTYPES, LONG_LIST, MAX_NESTING, CodecError
from paceline.values.recycling import copy_of, fresh

_SCALARS = frozenset([type(None), bool, int, float, str, bytes])
_ARRAY_DTYPE = re.compile(rf"[<>|][{ARRAY_KINDS}]\d{{1,10}}(\[\w{{1,16}}\])?", re.ASCII)
_MAX_CACHED_BYTES = 96  # The short header of a lone tensor recurs, so its check is cached.
_unpack = msgpack.Decoder().decode


def prepare(header: bytes, lengths: Sequence[int]) -> tuple[list[memoryview], Callable[[], Any]]:
    """New memory for a message's parts, and the function that makes the value once they are filled.

    Nothing is allocated unless the header is sound and calls for exactly these lengths.
    """
    tree = _checked_tree(header, lengths)
    try:
        parts = [fresh(length) for length in lengths]
    except (MemoryError, OSError):
        raise CodecError(f"There is no memory for a message of {sum(lengths):,} bytes.") from None
    return parts, partial(_finish, tree, parts)


def view(header: bytes, parts: Sequence[memoryview]) -> Any:
    """The value whose tensors and arrays lie in `parts`, which are flat views of bytes.

    A part that is read-only, or not aligned for a tensor's elements, is copied.
    """
    return _finish(_checked_tree(header, [len(part) for part in parts]), parts)


def _checked_tree(header: bytes, lengths: Sequence[int]) -> Any:
    """The header's tree, if it is sound and calls for parts of exactly these lengths."""
    if len(header) <= _MAX_CACHED_BYTES and len(lengths) == 1:
        tree, expected = _cached_parse(bytes(header))
    else:
        tree, expected = _parse(header)
    if expected != list(lengths):
        if len(expected) != len(lengths):
            raise _invalid(f"its header calls for {len(expected)} parts, not {len(lengths)}")
        at = next(at for at, length in enumerate(lengths) if length != expected[at])
        raise _invalid(f"its header calls for {expected[at]:,} bytes in part {at}, not {lengths[at]}")
    return tree


def _invalid(cause: str) -> CodecError:
    return CodecError(f"The message is not a valid value: {cause}.")


def _parse(header: bytes) -> tuple[Any, list[int]]:
    """The header's tree, and the lengths of the parts that it calls for."""
    if len(header) > format.MAX_HEADER_BYTES:
        raise _invalid(f"its header has {len(header):,} bytes, and the limit is {format.MAX_HEADER_BYTES:,}")
    try:
        tree = _unpack(header)
    except Exception as error:
        raise _invalid(f"its header is not MessagePack ({error})") from None
    lengths: list[int] = []
    if type(tree) not in _SCALARS:
        _check(tree, lengths, 0)
        if len(lengths) > format.MAX_PARTS:
            raise _invalid(f"it has {len(lengths):,} parts, and the limit is {format.MAX_PARTS:,}")
        if sum(lengths) > format.MAX_MESSAGE_BYTES:
            raise _invalid(f"it has {sum(lengths):,} bytes, and the limit is {format.MAX_MESSAGE_BYTES:,}")
    return tree, lengths


_cached_parse = lru_cache(maxsize=1024)(_parse)


def _check(node: Any, lengths: list[int], depth: int) -> None:
    """Check a node that is not a scalar, and note the lengths of its parts."""
    if type(node) is not list or not node or type(kind := node[0]) is not str:
        raise _invalid(f"its header has a {type(node).__name__} that names no kind of value")
    if kind == "tensor" or kind == "array":
        _, dtype_name, shape = node if len(node) == 3 else (kind, None, None)
        if type(dtype_name) is not str or type(shape) is not list:
            raise _invalid(f"a {kind} lacks its dtype or shape")
        dtype = DTYPES.get(dtype_name) if kind == "tensor" else _array_dtype(dtype_name)
        if dtype is None:
            raise _invalid(f"{dtype_name!r:.40} is not a known {kind} dtype")
        if len(shape) > format.MAX_DIMENSIONS:
            raise _invalid(f"a shape has {len(shape)} dimensions, and the limit is {format.MAX_DIMENSIONS}")
        for size in shape:
            if type(size) is not int or not 0 <= size < 1 << 63:
                raise _invalid("a shape has something other than sizes")
        lengths.append(math.prod(shape) * dtype.itemsize)
    elif kind == "str" or kind == "bytes":
        length = node[1] if len(node) == 2 else None
        if type(length) is not int or length < 0:
            raise _invalid(f"a long {kind} lacks its length")
        lengths.append(length)
    else:
        if kind != "tuple" and kind != "list":
            if kind != "dict" and kind not in DECODERS:
                raise _invalid(f"{kind!r:.40} is not a kind of value that this process knows")
            members = len(node) - 1
            is_well_formed = members % 2 == 0 if kind == "dict" else members == 1
            if not is_well_formed:
                raise _invalid(f"a {kind} cannot have {members} members")
        if depth == MAX_NESTING:
            raise _invalid(f"it is nested more than {MAX_NESTING} deep")
        if len(node) > LONG_LIST and _is_flat(node):
            return
        for item in node:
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
        raise _invalid(f"{type(error).__name__}: {str(error).rstrip('.'):.300}") from error


def _build(node: list[Any], parts: Iterator[memoryview]) -> Any:
    """The value of a checked node that is not a scalar."""
    kind = node[0]
    if kind == "tensor":
        _, dtype_name, shape = node
        return _tensor(next(parts), DTYPES[dtype_name], shape)
    if kind == "array":
        _, dtype_name, shape = node
        return _array(next(parts), np.dtype(dtype_name), shape)
    if kind == "str":
        return str(next(parts), "utf-8", "surrogatepass")
    if kind == "bytes":
        return bytes(next(parts))
    items = node[1:]
    if len(items) < LONG_LIST or not _is_flat(items):
        items = [_build(item, parts) if type(item) is list else item for item in items]
    if kind == "list":
        return items
    if kind == "tuple":
        return tuple(items)
    if kind == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    return DECODERS[kind](items[0])


def _tensor(part: memoryview, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    if not part:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if part.readonly or (flat := torch.frombuffer(part, dtype=dtype)).data_ptr() % dtype.itemsize:
        flat = torch.frombuffer(copy_of(part), dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)


def _array(part: memoryview, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    array = np.frombuffer(copy_of(part) if part.readonly else part, dtype)
    # NumPy raises SystemError on reading such a string.
    if dtype.kind == "U" and array.view(f"{dtype.byteorder}u4").max(initial=0) > sys.maxunicode:
        raise ValueError("an array of strings has a character outside Unicode")
    return array.reshape(shape)
