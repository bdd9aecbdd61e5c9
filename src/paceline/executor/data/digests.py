"""Compares the contents of batches and samples between ranks, from a few of their values.

A `digest` is cheap enough for every batch. Where digests differ, `excerpts` tell which field does, and
whether by more than rounding.
"""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
import xxhash

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.executor.data.containers import fields
from paceline.executor.data.tracked_tensor import untracked

Excerpt = list[float] | str
Excerpts = dict[str, Excerpt]  # By each field's path.

_MAX_BYTES = 4096  # A smaller array is hashed whole, which is faster than picking from it.
_VALUES = 61  # Picked from a larger one.
_MAX_ITEMS = 64  # Looked at in a list.
_MAX_DEPTH = 6  # Objects may refer to each other.
_TOLERANCE = 1e-4  # Hosts with different CPUs round differently.


def digest(value: Any) -> int:
    """A 64-bit hash of some of the values in a batch or a sample of any form."""
    result = 0
    items: Any = [value]
    if type(value) in (list, tuple, dict) and len(value) <= _MAX_ITEMS:
        items = value.values() if type(value) is dict else value
    for item in items:
        if type(item) is torch.Tensor:  # The usual batch needs no walk.
            result = xxhash.xxh3_64_intdigest(_picked(item), result)
            continue
        for _, leaf in _leaves(item, "", _MAX_DEPTH):
            data = leaf.encode(errors="replace") if isinstance(leaf, str) else _picked(leaf)
            result = xxhash.xxh3_64_intdigest(data, result)
    return result


def excerpts(value: Any, name: str) -> Excerpts:
    """The values that `digest` hashes, in a form that JSON can carry. Paths begin with `name`."""
    return {
        path: leaf if isinstance(leaf, str) else _picked(leaf).real.astype(float).ravel().tolist()
        for path, leaf in _leaves(value, name, _MAX_DEPTH)
    }


def differing_paths(all_excerpts: Sequence[Excerpts]) -> list[str]:
    """The fields that are not the same in all of these, but for rounding."""
    first, *others = all_excerpts
    paths = dict.fromkeys(path for each in all_excerpts for path in each)
    return [path for path in paths if not all(_are_close(first.get(path), each.get(path)) for each in others)]


def is_same_everywhere(value: Any, group: Group) -> bool:
    """Whether all ranks have this value. All call it."""
    return not differing_paths(gather_json(group, excerpts(value, "")))


def show(excerpt: Excerpt | None) -> str:
    """An excerpt as an error shows it."""
    if excerpt is None:
        return "absent"
    if isinstance(excerpt, str):
        return f"{excerpt!r:.60}"
    shown = ", ".join(f"{number:.5g}" for number in excerpt[:4])
    return f"{shown}, ... (digest {digest(np.array(excerpt)) >> 48:04x})" if len(excerpt) > 4 else shown


def _are_close(first: Excerpt | None, second: Excerpt | None) -> bool:
    if not (isinstance(first, list) and isinstance(second, list)) or len(first) != len(second):
        return first == second
    values = np.array([first, second])
    finite = values[np.isfinite(values)]
    if (finite == finite.round()).all():
        return np.array_equal(first, second, equal_nan=True)
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE * finite.std(), equal_nan=True)


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and texts in a value, each with its path."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, str):
        is_path = "/" in value and " " not in value  # Hosts may keep the same files in different folders.
        yield path, value.rpartition("/")[2] if is_path else value
    elif isinstance(value, bytes):
        yield path, np.frombuffer(value, np.uint8)
    elif isinstance(value, Real) or hasattr(type(value), "__array_interface__"):  # As an image has.
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            yield path, array
        elif array.dtype.kind in "OSU" and array.ndim:
            yield from _leaves(array.flat[:: array.size // _MAX_ITEMS + 1].tolist(), path, depth - 1)
    elif depth <= 0 or isinstance(value, torch.nn.Module | type):
        return
    elif isinstance(value, list | tuple):
        if value and set(map(type, value)) <= {int, float}:
            yield path, np.array(value, float)
            return
        for index in range(0, len(value), len(value) // _MAX_ITEMS + 1):
            yield from _leaves(value[index], f"{path}[{index}]", depth - 1)
    else:
        for key, field in fields(value).items():
            yield from _leaves(field, f"{path}[{key!r}]", depth - 1)


def _picked(values: torch.Tensor | np.ndarray) -> Any:
    """A contiguous array of all of a few values, or of some that are spread over many."""
    array: Any = values
    if type(values) is torch.Tensor:
        try:
            array = values.numpy()
        except (TypeError, RuntimeError):  # NumPy lacks its dtype, layout or device, or it needs a gradient.
            return _picked_from_tensor(values)
    elif isinstance(values, torch.Tensor):
        return _picked_from_tensor(values)
    return array.ravel() if array.nbytes <= _MAX_BYTES else array.flat[:: _stride(array.size)]


def _picked_from_tensor(tensor: Any) -> np.ndarray:
    tensor = untracked(tensor).detach()
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return np.zeros(0)
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    flat = tensor.reshape(-1)
    if flat.nbytes > _MAX_BYTES:
        flat = flat[:: _stride(len(flat))]
    return flat.real.cpu().double().numpy()


def _stride(count: int) -> int:
    """One that is no multiple of 2, 3 or 5, as rows' lengths are: else it would pick from one column."""
    return count // _VALUES // 30 * 30 + 7
