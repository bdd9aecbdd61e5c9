"""The types that travel as other values."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from paceline.values.format import DTYPE_NAMES, DTYPES, register
from paceline.values.ragged import Ragged
from paceline.values.sparse_rows import SparseRows


def _only(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def _scalar(array: Any) -> Any:
    return _only(np.ndarray, array).reshape(())[()]


def register_extras() -> None:
    register(
        int,
        "int",
        lambda big: big.to_bytes(big.bit_length() // 8 + 1, "little", signed=True),
        lambda raw: int.from_bytes(_only(bytes, raw), "little", signed=True),
    )
    register(complex, "complex", lambda z: (z.real, z.imag), lambda pair: complex(*_only(tuple, pair)))
    register(bytearray, "bytearray", bytes, lambda raw: bytearray(_only(bytes, raw)))
    register(OrderedDict, "ordered_dict", dict, lambda items: OrderedDict(_only(dict, items)))
    register(np.generic, "scalar", np.asarray, _scalar)
    register(torch.Size, "size", tuple, lambda sizes: torch.Size(_only(tuple, sizes)))
    register(torch.dtype, "dtype", DTYPE_NAMES.__getitem__, DTYPES.__getitem__)
    register(Ragged, "ragged", lambda it: (it.values, it.levels), lambda got: Ragged(*_only(tuple, got)))
    register(
        SparseRows,
        "sparse_rows",
        lambda it: (it.ids, it.values, it.height),
        lambda got: SparseRows(*_only(tuple, got)),
    )
