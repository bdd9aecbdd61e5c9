"""Nested values as JSON, with their tensors and bytes set aside under names.

JSON's scalars and lists stand for themselves. Any other value is an object whose one key is a tag. The tags
are a fixed set, so a manifest cannot ask for a class. They are stored, and cannot change.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from paceline._torch import module_state
from paceline._torch.tensors import sparse_parts
from paceline.fileio.safetensors import DTYPE_NAMES, METADATA_KEY, Blob

MAX_DEPTH = 64

# Classes by tag, a subclass before its base. Each is rebuilt from the list of its items, or from its text.
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, type] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_TEXTS: dict[str, type] = {"float": float, "complex": complex, "path": Path, "device": torch.device}

_JSON_SCALARS = frozenset([int, str, bool, type(None)])  # Without float, which may not be finite.
_ARRAY_KINDS = "biufcmMSU"  # NumPy's booleans, numbers, durations, dates and fixed-width strings.
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class TreeEncoder:
    """Turns nested values into JSON.

    Attributes:
        blobs: The tensors and bytes that were set aside, by name. They are not copied, and a tied tensor
            is there once.
    """

    def __init__(self) -> None:
        self.blobs: dict[str, Blob] = {}
        self._names_by_view: dict[tuple, str] = {}

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        """The JSON for `value`. Its `path`, such as `optimizer/state/0`, names its blobs and any error.

        Raises:
            TypeError: It holds something that cannot be stored.
            ValueError: It is nested too deeply.
        """
        if depth > MAX_DEPTH:
            raise ValueError(f"{path[:60]}... holds itself, or is nested more than {MAX_DEPTH} deep.")
        if type(value) in _JSON_SCALARS or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is dict:
            return {"dict": self._encode_items(value, path, depth + 1)}
        if isinstance(value, list):
            if depth < MAX_DEPTH and _is_flat(value):
                return list(value)
            return [self.encode(item, f"{path}/{index}", depth + 1) for index, item in enumerate(value)]
        if isinstance(value, Tensor):
            return self._encode_tensor(value, path)
        return self._encode_other(value, path, depth)

    def _encode_other(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, np.generic) or type(value) in (np.ndarray, np.memmap):
            return self._encode_array(value, path)
        if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value  # A subclass, such as an enum.
        if isinstance(value, bytes):
            return {"bytes": self._set_aside(np.frombuffer(value, np.uint8), path)}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, deque):
            return {"deque": [self.encode(list(value), path, depth), value.maxlen]}
        if tag := _tag_of(value, _MAPPINGS):
            items = self._encode_items(value, path, depth + 1)
            metadata = module_state.get_metadata(value)
            if metadata is None:
                return {tag: items}
            return {"state_dict": [items, self.encode(metadata, f"{path}/_metadata", depth + 1)]}
        if tag := _tag_of(value, _COLLECTIONS):
            return {tag: self.encode(list(value), path, depth)}
        if tag := _tag_of(value, _TEXTS):
            return {tag: str(value)}
        advice = "Pass it under a name of its own." if hasattr(value, "state_dict") else "Nothing is pickled."
        raise TypeError(f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. {advice}")

    def _encode_items(self, mapping: Mapping[Any, Any], path: str, depth: int) -> list[list[Any]]:
        return [
            [self.encode(key, path, depth), self.encode(item, f"{path}/{key}", depth)]
            for key, item in mapping.items()
        ]

    def _encode_tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_meta:
            raise _unstorable(path, "is a meta tensor")
        if tensor.is_nested:
            raise _unstorable(path, "is a nested tensor")
        if getattr(tensor, "saves_as_plain", False):  # A subclass that asks to be saved as a plain tensor.
            tensor = tensor.as_subclass(Tensor)
        if type(tensor) not in (Tensor, nn.Parameter):
            raise _unstorable(path, f"is a {type(tensor).__name__}")
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.layout != torch.strided:
            return self._encode_sparse(tensor, path)
        if tensor.dtype not in DTYPE_NAMES:
            if not tensor.is_complex():
                raise _unstorable(path, f"is a tensor of {tensor.dtype}")
            return {"complex_tensor": self._encode_tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        # Tensors that agree in all of this are tied. Empty ones have no memory to tell them apart.
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()
        name = self._names_by_view.get(view) if tensor.numel() else None
        if name is None:
            name = self._set_aside(tensor, path)
            self._names_by_view[view] = name
        if tensor.is_contiguous():
            return {"tensor": name}
        strides = [stride or math.inf for stride in tensor.stride()]
        outermost_first = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return {"permuted_tensor": [name, outermost_first]}

    def _encode_sparse(self, tensor: Tensor, path: str) -> Any:
        if tensor.layout == torch.sparse_coo:
            fields = [*sparse_parts(tensor), tensor.shape, tensor.is_coalesced()]
            return {"sparse_coo": self.encode(fields, path)}
        if tensor.layout == torch.sparse_csr:
            fields = [tensor.crow_indices(), tensor.col_indices(), tensor.values(), tensor.shape]
            return {"sparse_csr": self.encode(fields, path)}
        raise _unstorable(path, f"has the layout {tensor.layout}")

    def _encode_array(self, value: np.ndarray | np.generic, path: str) -> Any:
        array = np.asarray(value, order="C")
        if array.dtype.kind not in _ARRAY_KINDS:
            raise _unstorable(path, f"is an array of {array.dtype}")
        name = self._set_aside(array.reshape(-1).view(np.uint8), path)
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return {tag: [name, array.dtype.str, array.shape]}

    def _set_aside(self, blob: Blob, path: str) -> str:
        name = path
        while name in self.blobs or name == METADATA_KEY:
            name = f"{name}#{len(self.blobs)}"
        self.blobs[name] = blob
        return name


class TreeDecoder:
    """Turns the JSON of a `TreeEncoder` back into values.

    Args:
        tensors: The blobs that were set aside, by name.
        borrow: Whether to return those tensors themselves. Otherwise each value owns its memory, and has
            its dimensions in memory in the order that they had when it was saved.
    """

    def __init__(self, tensors: Mapping[str, Tensor], borrow: bool = False) -> None:
        self._tensors = tensors
        self._borrow = borrow
        self._copies: dict[str, Tensor] = {}

    def decode(self, node: Any) -> Any:
        """The value that `node` stands for."""
        if isinstance(node, list):
            return list(node) if _is_flat(node) else [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in self._DECODERS:
            return self._DECODERS[tag](self, body)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.decode(body)))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(body))
        if tag in _TEXTS:
            return _TEXTS[tag](body)
        raise ValueError(f"its manifest has the unknown tag {tag!r}")

    def _decode_tensor(self, name: str, outermost_first: list[int] | None = None) -> Tensor:
        stored = self._tensors[name]
        if self._borrow:
            return stored
        if name not in self._copies:
            if outermost_first:
                empty = torch.empty_permuted(stored.shape, outermost_first, dtype=stored.dtype, device="cpu")
                self._copies[name] = empty.copy_(stored)
            else:
                self._copies[name] = stored.clone()
        return self._copies[name]

    def _decode_complex(self, node: Any) -> Tensor:
        pairs = self.decode(node)
        if self._borrow:
            pairs = pairs.clone()  # A file aligns single numbers, and not pairs of them.
        return torch.view_as_complex(pairs)

    def _decode_array(self, name: str, dtype: str, shape: list[int]) -> np.ndarray:
        return np.frombuffer(self._tensors[name].numpy(), np.dtype(dtype)).reshape(shape).copy()

    def _decode_state_dict(self, items: list[Any], metadata: Any) -> OrderedDict:
        state = OrderedDict(self.decode(items))
        module_state.set_metadata(state, self.decode(metadata))
        return state

    def _decode_sparse_coo(self, body: list[Any]) -> Tensor:
        indices, values, shape, is_coalesced = self.decode(body)
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
        )

    _DECODERS: ClassVar[dict[str, Callable[["TreeDecoder", Any], Any]]] = {
        "tensor": _decode_tensor,
        "permuted_tensor": lambda self, body: self._decode_tensor(*body),
        "complex_tensor": _decode_complex,
        "sparse_coo": _decode_sparse_coo,
        "sparse_csr": lambda self, body: torch.sparse_csr_tensor(*self.decode(body), check_invariants=True),
        "array": lambda self, body: self._decode_array(*body),
        "scalar": lambda self, body: self._decode_array(*body)[()],
        "bytes": lambda self, body: self._tensors[body].numpy().tobytes(),
        "dtype": lambda self, body: _DTYPES[body],
        "deque": lambda self, body: deque(*self.decode(body)),
        "state_dict": lambda self, body: self._decode_state_dict(*body),
    }


def _is_flat(items: list[Any]) -> bool:
    """Whether a list is its own JSON. Walking it is slow for long ones, such as the state of `random`."""
    return _JSON_SCALARS.issuperset(map(type, items))


def _tag_of(value: Any, classes: Mapping[str, type]) -> str | None:
    return next((tag for tag, kind in classes.items() if isinstance(value, kind)), None)


def _unstorable(path: str, description: str) -> TypeError:
    return TypeError(f"{path} {description}, which a checkpoint cannot hold.")
