"""The parts of a checkpoint: safetensors files, each with a checksum.

The safetensors library wants every tensor contiguous at once, and cannot hash what it writes.
"""

import contextlib
import io
import json
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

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
CHUNK_BYTES = 1 << 20  # Still in the cache when it is written, after being hashed.
_WRITE_BACK_BYTES = 8 << 20


class Part(TypedDict):
    name: str
    bytes: int
    xxh3_64: str


class PiecePart(Part):
    pieces: dict[str, int]  # How many it holds of each streamed object.


class Output:
    """A new file, and the size and checksum of what `write` has put in it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.file, self.size = file, 0
        self._name, self._digest, self._started = path.name, xxhash.xxh3_64(), 0

    def write(self, chunks: Iterable[bytes | memoryview]) -> None:
        for chunk in chunks:
            self._digest.update(chunk)
            self.size += self.file.write(chunk)
            if self.size - self._started >= _WRITE_BACK_BYTES:
                self.write_back()

    def write_back(self) -> None:
        """Linux starts writing these pages now, and not only at the fsync."""
        self.file.flush()
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.file.fileno(), self._started, 0, os.POSIX_FADV_DONTNEED)
        self._started = self.size

    def part(self) -> Part:
        return {"name": self._name, "bytes": self.size, "xxh3_64": self._digest.hexdigest()}


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Output]:
    """The file is on the disk when the block ends."""
    with open(path, "wb", buffering=CHUNK_BYTES // 4) as file:
        yield Output(path, file)
        file.flush()
        os.fsync(file.fileno())


def write(files: Mapping[Path, Mapping[str, Blob]], later: contextlib.ExitStack | None = None) -> list[Part]:
    """Write parts, and wait until they are on the disk, which works on one while the next is written.

    With `later`, the wait comes when that closes.
    """
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(creating(path)) for path in files]
        for output, blobs in zip(outputs, files.values(), strict=True):
            output.write(whole(blobs))
            output.write_back()
        if later:
            later.push(stack.pop_all())
    return [output.part() for output in outputs]


def checksum(blobs: Mapping[str, Blob]) -> str:
    """The checksum that `write` would give."""
    digest = xxhash.xxh3_64()
    for chunk in whole(blobs):
        digest.update(chunk)
    return digest.hexdigest()


def opened(folder: Path, part: Part) -> io.BufferedReader:
    """A part's file, if it has the right size."""
    name = part["name"]
    if not (folder / name).is_file():
        raise ValueError(f"{name} is missing")
    if (size := (folder / name).stat().st_size) != part["bytes"]:
        change = "is truncated" if size < part["bytes"] else "has grown"
        raise ValueError(f"{name} {change}: it has {size} bytes, not {part['bytes']}")
    return open(folder / name, "rb")


def check_digest(part: Part, digest: str) -> None:
    if digest != part["xxh3_64"]:
        raise ValueError(f"{part['name']} does not match its checksum")


def read(folder: Path, part: Part) -> dict[str, Tensor]:
    """A part's tensors, as views of the mapped file. A `ValueError` says how the file is damaged."""
    with opened(folder, part) as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    check_digest(part, xxhash.xxh3_64_hexdigest(mapped))
    start = 8 + int.from_bytes(mapped[:8], "little")
    return views(mapped, start, json.loads(mapped[8:start]))


def views(mapped: mmap.mmap, start: int, described: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors that a header's entries describe, in a file whose header ends at `start`."""
    tensors = {}
    for key, entry in described.items():
        dtype, (begin, end) = DTYPES[entry["dtype"]], entry["data_offsets"]
        if count := (end - begin) // dtype.itemsize:
            flat = torch.frombuffer(mapped, dtype=dtype, count=count, offset=start + begin)
        else:
            flat = torch.empty(0, dtype=dtype)
        tensors[key] = flat if entry["shape"] == [count] else flat.view(entry["shape"])
    return tensors


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def entries(blobs: Mapping[str, Blob], end: int = 0) -> dict[str, Any]:
    """What a safetensors header says of blobs that follow `end` bytes of others."""
    described = {}
    for key, blob in blobs.items():
        begin, end = end, end + blob.nbytes
        dtype = DTYPE_NAMES[blob.dtype] if isinstance(blob, Tensor) else "U8"
        described[key] = {"dtype": dtype, "shape": blob.shape, "data_offsets": (begin, end)}
    return described


def chunks(blobs: Mapping[str, Blob]) -> Iterator[memoryview]:
    for blob in blobs.values():
        for row in _rows(blob) if isinstance(blob, Tensor) else (blob,):
            for start in range(0, len(row), CHUNK_BYTES):
                yield row.data[start : start + CHUNK_BYTES]


def bytes_of(contiguous: Tensor) -> np.ndarray:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy()


def whole(blobs: Mapping[str, Blob], metadata: Mapping[str, str] | None = None) -> Iterator[memoryview]:
    """The bytes of a safetensors file. The widest elements come first, which aligns them all."""
    ordered = dict(sorted(blobs.items(), key=lambda item: -item[1].itemsize))
    header = compact(({"__metadata__": metadata} if metadata else {}) | entries(ordered)).encode()
    header += b" " * (-(8 + len(header)) % 64)
    yield memoryview(len(header).to_bytes(8, "little") + header)
    yield from chunks(ordered)


def _rows(tensor: Tensor) -> Iterator[np.ndarray]:
    """A tensor's bytes in row-major order. Where they lie otherwise, they are copied a little at a time."""
    if not tensor.nbytes:
        return
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
        yield bytes_of(tensor)
    elif tensor.nbytes <= CHUNK_BYTES:
        yield from _rows(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor))
    else:
        rows = CHUNK_BYTES * len(tensor) // tensor.nbytes
        for piece in tensor.split(rows) if rows else tensor.unbind():
            yield from _rows(piece)
