"""The one codec: a value is a small typed header and raw parts. `format` describes both.

This module is the codec's whole interface: `encode` makes a message, and `prepare` or `view` reads one. It
also registers the types that travel as other values.
"""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from paceline.values.decoding import prepare, view
from paceline.values.encoding import encode
from paceline.values.format import (
    DTYPE_NAMES,
    DTYPES,
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_NESTING,
    MAX_PARTS,
    CodecError,
    register,
)
from paceline.values.ragged import Ragged
from paceline.values.sparse_rows import SparseRows

__all__ = [
    "MAX_DIMENSIONS",
    "MAX_HEADER_BYTES",
    "MAX_MESSAGE_BYTES",
    "MAX_NESTING",
    "MAX_PARTS",
    "CodecError",
    "encode",
    "prepare",
    "register",
    "view",
]


def _expect(kind: type, value: Any) -> Any:
    """`value`, which a peer sent, if it is of exactly this type."""
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


register(
    int,  # One that does not fit in 64 bits.
    "int",
    lambda big: big.to_bytes(big.bit_length() // 8 + 1, "little", signed=True),
    lambda raw: int.from_bytes(_expect(bytes, raw), "little", signed=True),
)
register(complex, "complex", lambda z: (z.real, z.imag), lambda pair: complex(*_expect(tuple, pair)))
register(bytearray, "bytearray", bytes, lambda raw: bytearray(_expect(bytes, raw)))
register(OrderedDict, "ordered_dict", dict, lambda items: OrderedDict(_expect(dict, items)))
register(np.generic, "scalar", np.asarray, lambda array: _expect(np.ndarray, array).reshape(())[()])
register(torch.Size, "size", tuple, lambda sizes: torch.Size(_expect(tuple, sizes)))
register(torch.dtype, "dtype", DTYPE_NAMES.__getitem__, DTYPES.__getitem__)
register(
    Ragged,
    "ragged",
    lambda ragged: (ragged.values, ragged.levels),
    lambda fields: Ragged(*_expect(tuple, fields)),
)
register(
    SparseRows,
    "sparse_rows",
    lambda rows: (rows.ids, rows.values, rows.height),
    lambda fields: SparseRows(*_expect(tuple, fields)),
)
