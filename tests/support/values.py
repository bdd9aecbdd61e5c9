"""Random values of every kind that the codec carries, and a comparison that knows nothing of the codec."""

import pickle
from collections import OrderedDict

import numpy as np
import torch

from paceline import Ragged, SparseRows
from paceline.values import codec

DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype) and "torch.q" not in str(each)},
    key=str,
)
ARRAY_DTYPES = [
    "?",
    "i1",
    "<u2",
    ">i4",
    "<i8",
    "<f2",
    ">f4",
    "<f8",
    "<c8",
    ">c16",
    "<M8[ns]",
    ">m8[25s]",
    "S3",
]
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def random_value(rng, depth=3):
    kind = rng.randrange(10 if depth else 6)
    if kind < 2:
        return _scalar(rng)
    if kind < 6:
        return (_tensor, _array, _ragged, _sparse_rows)[kind - 2](rng)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind < 8:
        return (list, tuple)[kind - 6](items)
    keys = [None, True, -7, 1 << 70, 2.5, 1j, "key", b"key", (1, ("a", b"")), np.int8(3), torch.int8]
    return (dict, OrderedDict)[kind - 8](zip(rng.sample(keys, len(items)), items, strict=True))


def _scalar(rng):
    edge = rng.choice([1, -1]) * (1 << rng.choice([0, 7, 31, 63, 64, 200])) + rng.randrange(-1, 2)
    text = "".join(rng.choices("a\n\0é😀\ud800", k=rng.randrange(4))) * rng.choice([1, 3000])
    raw = rng.randbytes(rng.choice([0, 5, 5000]))
    numbers = [edge, rng.random(), -0.0, float("nan"), float("inf"), complex(rng.random(), -0.0)]
    others = [None, True, False, text, "list", raw, bytearray(raw), torch.Size([2, 0]), rng.choice(DTYPES)]
    from_numpy = [np.float64(0.1), np.float16(2), np.bool_(True), np.uint64(2**64 - 1), np.str_("é")]
    return rng.choice([*numbers, *others, *from_numpy, np.datetime64("2001-02-03"), np.array(["a", "😀b"])])


def _shape(rng):
    return [rng.choice([0, 1, 2, 3, 3, 5]) for _ in range(rng.randrange(4))]


def _tensor(rng):
    dtype, shape = rng.choice(DTYPES), _shape(rng)
    raw = torch.tensor(list(rng.randbytes(256 * dtype.itemsize)), dtype=torch.uint8)
    flat = (raw % 2 if dtype is torch.bool else raw).view(dtype)
    strides = [rng.randrange(12) for _ in shape] if rng.random() < 0.5 else torch.empty(shape).stride()
    return flat.as_strided(shape, strides, rng.randrange(4))


def _array(rng):
    dtype, shape = np.dtype(rng.choice(ARRAY_DTYPES)), _shape(rng)
    raw = np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize), np.uint8)
    array = (raw % 2 if dtype.kind == "b" else raw).view(dtype).reshape(shape)
    return rng.choice([array, array.T, array[::-2] if shape else array])


def _ragged(rng):
    levels = [[rng.randrange(3) for _ in range(rng.randrange(4))]]
    while rng.random() < 0.4:
        levels.append([rng.randrange(3) for _ in range(sum(levels[-1]))])
    return Ragged.from_lengths(torch.arange(2.0 * sum(levels[-1])).view(-1, 2), levels)


def _sparse_rows(rng):
    ids = [rng.randrange(9) for _ in range(rng.randrange(4))]
    return SparseRows(ids, torch.arange(3.0 * len(ids)).view(-1, 3), 9)


def described(value):
    """Plain data that is equal for two values only if their types, shapes and bits are."""
    kind = type(value)
    if kind is torch.Tensor:
        bits = value.detach().resolve_conj().resolve_neg().view(_SAME_WIDTH[value.itemsize])
        return kind, value.dtype, value.shape, bits.numpy().tobytes()
    if kind is np.ndarray:
        return kind, value.dtype.str, value.shape, value.tobytes()
    if kind in (list, tuple):
        return kind, [described(item) for item in value]
    if kind in (dict, OrderedDict):
        return kind, described(list(value.items()))
    if kind is Ragged:
        return kind, described([value.values, *value.levels])
    if kind is SparseRows:
        return kind, described([value.ids, value.values, value.height])
    return kind, pickle.dumps(value)


def received(header, parts):
    """The value that a receiver gets, from a copy of the message."""
    destinations, finish = codec.prepare(header, [len(part) for part in parts])
    for destination, part in zip(destinations, parts, strict=True):
        destination[:] = part
    return finish()
