"""Nested values as JSON, with their tensors and bytes set aside under names.

JSON's scalars and lists stand for themselves. Any other value is an object whose one key is a tag from the
tables here, so a manifest cannot ask for a class.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.checkpoint.storage.tensor_files import DTYPE_NAMES, Blob

MAX_DEPTH = 64

# A subclass comes before its base. Each is rebuilt from the list of its items, or from its text.
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_TEXTS: dict[str, Any] = {"float": float, "complex": complex, "path": Path, "device": torch.device}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}
_FLAT = frozenset([int, str, bool, type(None)])
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Encoder:
    """Turns values into JSON. `blobs` gathers their tensors, uncopied, and a tied one only once."""

    def __init__(self) -> None:
        self.blobs: dict[str, Blob] = {}
        self._names: dict[tuple, str] = {}

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"{where[:60]}... holds itself, or is nested more than {MAX_DEPTH} deep.")
        if type(value) in _FLAT or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is dict:
            return {"dict": self._pairs(value, where, depth + 1)}
        if isinstance(value, list):
            if depth < MAX_DEPTH and _is_flat(value):
                return list(value)
            return [self.encode(item, f"{where}/{at}", depth + 1) for at, item in enumerate(value)]
        if isinstance(value, Tensor):
            return self._tensor(value, where)
        if isinstance(value, np.generic) or type(value) in (np.ndarray, np.memmap):
            return self._array(value, where)
        if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, bytes):
            return {"bytes": self._set_aside(np.frombuffer(value, np.uint8), where)}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, deque):
            return {"deque": [self.encode(list(value), where, depth), value.maxlen]}
        if tag := _tag(value, _MAPPINGS):
            pairs = self._pairs(value, where, depth + 1)
            if (metadata := getattr(value, "_metadata", None)) is None:
                return {tag: pairs}
            return {"state_dict": [pairs, self.encode(metadata, f"{where}/_metadata", depth + 1)]}
        if tag := _tag(value, _COLLECTIONS):
            return {tag: self.encode(list(value), where, depth)}
        if tag := _tag(value, _TEXTS):
            return {tag: str(value)}
        advice = "Pass it under a name of its own." if hasattr(value, "state_dict") else "Nothing is pickled."
        raise TypeError(f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. {advice}")

    def _pairs(self, mapping: Mapping[Any, Any], where: str, depth: int) -> list[list[Any]]:
        return [
            [self.encode(key, where, depth), self.encode(item, f"{where}/{key}", depth)]
            for key, item in mapping.items()
        ]

    def _tensor(self, tensor: Tensor, where: str) -> Any:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_nested:
            kind = "meta tensor" if tensor.is_meta else "nested tensor" if tensor.is_nested else None
            raise TypeError(f"{where} is a {kind or type(tensor).__name__}, which a checkpoint cannot hold.")
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.layout != torch.strided:
            return self._sparse(tensor, where)
        if tensor.dtype not in DTYPE_NAMES:
            if tensor.is_complex():
                return {"complex_tensor": self._tensor(torch.view_as_real(tensor.resolve_conj()), where)}
            raise TypeError(f"{where} is a tensor of {tensor.dtype}, which a checkpoint cannot hold.")
        place = (
            tensor.device,
            tensor.data_ptr(),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.is_neg(),
        )
        name = self._names.get(place) if tensor.numel() else None
        if name is None:
            name = self._names[place] = self._set_aside(tensor, where)
        if tensor.is_contiguous():
            return {"tensor": name}
        strides = [stride or math.inf for stride in tensor.stride()]
        outermost_first = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return {"permuted_tensor": [name, outermost_first]}

    def _sparse(self, tensor: Tensor, where: str) -> Any:
        if tensor.layout == torch.sparse_coo:
            fields = [tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced()]
            return {"sparse_coo": self.encode(fields, where)}
        if tensor.layout == torch.sparse_csr:
            fields = [tensor.crow_indices(), tensor.col_indices(), tensor.values(), tensor.shape]
            return {"sparse_csr": self.encode(fields, where)}
        raise TypeError(f"{where} has the layout {tensor.layout}, which a checkpoint cannot hold.")

    def _array(self, value: Any, where: str) -> Any:
        array = np.asarray(value, order="C")
        if array.dtype.kind not in "biufcmMSU":
            raise TypeError(f"{where} is an array of {array.dtype}, which a checkpoint cannot hold.")
        name = self._set_aside(array.reshape(-1).view(np.uint8), where)
        return {"scalar" if isinstance(value, np.generic) else "array": [name, array.dtype.str, array.shape]}

    def _set_aside(self, blob: Blob, where: str) -> str:
        name = where
        while name in self.blobs or name == "__metadata__":  # Safetensors keeps that name for itself.
            name = f"{name}#{len(self.blobs)}"
        self.blobs[name] = blob
        return name


class Decoder:
    """Turns JSON back into values. They own their memory, unless they may `borrow` that of `tensors`."""

    def __init__(self, tensors: Mapping[str, Tensor], borrow: bool = False) -> None:
        self._tensors, self._borrow = tensors, borrow
        self._owned: dict[str, Tensor] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(node) if _is_flat(node) else [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in _DECODERS:
            return _DECODERS[tag](self, body)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.decode(body)))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(body))
        if tag in _TEXTS:
            return _TEXTS[tag](body)
        raise ValueError(f"its manifest has the unknown tag {tag!r}")

    def _tensor(self, name: str, order: list[int] | None = None) -> Tensor:
        stored = self._tensors[name]
        if self._borrow:
            return stored
        if name not in self._owned:
            self._owned[name] = (
                torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device="cpu").copy_(stored)
                if order
                else stored.clone()
            )
        return self._owned[name]

    def _complex(self, node: Any) -> Tensor:
        pairs = self.decode(node)
        return torch.view_as_complex(
            pairs.clone() if self._borrow else pairs
        )  # A file aligns single numbers.

    def _array(self, name: str, dtype: str, shape: list[int]) -> np.ndarray:
        return np.frombuffer(self._tensors[name].numpy(), np.dtype(dtype)).reshape(shape).copy()

    def _state_dict(self, pairs: list[Any], metadata: Any) -> Any:
        state: Any = OrderedDict(self.decode(pairs))
        state._metadata = self.decode(metadata)
        return state

    def _sparse_coo(self, body: list[Any]) -> Tensor:
        indices, values, shape, is_coalesced = self.decode(body)
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
        )


_DECODERS: dict[str, Callable[[Decoder, Any], Any]] = {
    "tensor": Decoder._tensor,
    "permuted_tensor": lambda self, body: self._tensor(*body),
    "complex_tensor": Decoder._complex,
    "sparse_coo": Decoder._sparse_coo,
    "sparse_csr": lambda self, body: torch.sparse_csr_tensor(*self.decode(body), check_invariants=True),
    "array": lambda self, body: self._array(*body),
    "scalar": lambda self, body: self._array(*body)[()],
    "bytes": lambda self, body: self._tensors[body].numpy().tobytes(),
    "dtype": lambda self, body: _DTYPES[body],
    "deque": lambda self, body: deque(*self.decode(body)),
    "state_dict": lambda self, body: self._state_dict(*body),
}


def _is_flat(items: list[Any]) -> bool:
    """Such lists skip the walk, which is slow for long ones like the state of `random`."""
    return _FLAT.issuperset(map(type, items))


def _tag(value: Any, classes: Mapping[str, type]) -> str | None:
    return next((tag for tag, kind in classes.items() if isinstance(value, kind)), None)
