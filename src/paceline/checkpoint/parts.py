"""The parts of a checkpoint: safetensors files, each with a checksum.

The safetensors library wants every tensor contiguous at once, and cannot hash what it writes.
"""

import json
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
import xxhash
from torch import Tensor

Blob = Tensor | np.ndarray  # An array here is a row of bytes, which may be read-only.

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PIECE_BYTES = 1 << 20  # Still in the cache when it is written, after being hashed.
_WRITE_BACK_BYTES = 8 << 20


class Part(TypedDict):
    name: str
    bytes: int
    xxh3_64: str


def write(path: Path, blobs: Mapping[str, Blob]) -> Part:
    """Write a part, and wait until it is on the disk."""
    digest, size, started = xxhash.xxh3_64(), 0, 0
    with open(path, "wb", buffering=_PIECE_BYTES // 4) as file:
        for piece in _pieces(blobs):
            digest.update(piece)
            size += file.write(piece)
            if size - started >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                # Linux starts writing these pages now, and not only at the fsync.
                os.posix_fadvise(file.fileno(), started, size - started, os.POSIX_FADV_DONTNEED)
                started = size
        file.flush()
        os.fsync(file.fileno())
    return {"name": path.name, "bytes": size, "xxh3_64": digest.hexdigest()}


def checksum(blobs: Mapping[str, Blob]) -> str:
    """The checksum that `write` would give."""
    digest = xxhash.xxh3_64()
    for piece in _pieces(blobs):
        digest.update(piece)
    return digest.hexdigest()


def read(folder: Path, part: Part) -> dict[str, Tensor]:
    """A part's tensors, as views of the mapped file. A `ValueError` says how the file is damaged."""
    name = part["name"]
    if not (folder / name).is_file():
        raise ValueError(f"{name} is missing")
    with open(folder / name, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) != part["bytes"]:
            change = "is truncated" if size < part["bytes"] else "has grown"
            raise ValueError(f"{name} {change}: it has {size} bytes, not {part['bytes']}")
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if xxhash.xxh3_64_hexdigest(mapped) != part["xxh3_64"]:
        raise ValueError(f"{name} does not match its checksum")
    start = 8 + int.from_bytes(mapped[:8], "little")
    tensors = {}
    for key, entry in json.loads(mapped[8:start]).items():
        dtype, (begin, end) = DTYPES[entry["dtype"]], entry["data_offsets"]
        if count := (end - begin) // dtype.itemsize:
            flat = torch.frombuffer(mapped, dtype=dtype, count=count, offset=start + begin)
        else:
            flat = torch.empty(0, dtype=dtype)
        tensors[key] = flat if entry["shape"] == [count] else flat.view(entry["shape"])
    return tensors


def _pieces(blobs: Mapping[str, Blob]) -> Iterator[memoryview]:
    """The bytes of a safetensors file. The widest elements come first, which aligns them all."""
    ordered = sorted(blobs.items(), key=lambda item: -item[1].itemsize)
    entries, end = {}, 0
    for key, blob in ordered:
        begin, end = end, end + blob.nbytes
        dtype = DTYPE_NAMES[blob.dtype] if isinstance(blob, Tensor) else "U8"
        entries[key] = {"dtype": dtype, "shape": blob.shape, "data_offsets": (begin, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)
    yield memoryview(len(header).to_bytes(8, "little") + header)
    for _, blob in ordered:
        for row in _rows(blob) if isinstance(blob, Tensor) else (blob,):
            for start in range(0, len(row), _PIECE_BYTES):
                yield row.data[start : start + _PIECE_BYTES]


def _rows(tensor: Tensor) -> Iterator[np.ndarray]:
    """A tensor's bytes in row-major order. Where they lie otherwise, they are copied a little at a time."""
    if not tensor.nbytes:
        return
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
        yield tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    elif tensor.nbytes <= _PIECE_BYTES:
        yield from _rows(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor))
    else:
        rows = _PIECE_BYTES * len(tensor) // tensor.nbytes
        for piece in tensor.split(rows) if rows else tensor.unbind():
            yield from _rows(piece)
