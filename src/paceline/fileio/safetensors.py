"""The reader and the writer of the safetensors format.

A file is the length of its header in 8 bytes, then the header, then the tensors' bytes. The header is a JSON
object with an entry for each tensor, and optional texts under `__metadata__`.

The safetensors library wants every tensor contiguous at once, and can neither stream nor hash what it writes.
"""

import io
import json
import math
import mmap
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
import torch
import xxhash
from torch import Tensor

Blob = Tensor | np.ndarray  # An array here is a vector of bytes, which may be read-only.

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

METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8
ALIGNMENT = 64  # Of the first tensor.
CHUNK_BYTES = 1 << 20  # A chunk is still in the cache when it is written, after being hashed.


class HeaderEntry(TypedDict):
    """What a header says of one tensor. Its offsets count from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def serialize(blobs: Mapping[str, Blob], metadata: Mapping[str, str] | None = None) -> Iterator[memoryview]:
    """The bytes of a whole file: first the header, then the tensors in chunks.

    The widest elements come first, which aligns them all.
    """
    ordered = dict(sorted(blobs.items(), key=lambda item: -item[1].itemsize))
    yield memoryview(encode_header(header_entries(ordered), metadata))
    yield from data_chunks(ordered)


def checksum(blobs: Mapping[str, Blob]) -> str:
    """The XXH3-64 digest, in hexadecimal, of the file that `serialize` makes of `blobs`."""
    digest = xxhash.xxh3_64()
    for chunk in serialize(blobs):
        digest.update(chunk)
    return digest.hexdigest()


def header_entries(blobs: Mapping[str, Blob], offset: int = 0) -> dict[str, HeaderEntry]:
    """The entries for `blobs`, if they are written in order after `offset` bytes of other tensors."""
    entries: dict[str, HeaderEntry] = {}
    for name, blob in blobs.items():
        end = offset + blob.nbytes
        dtype = DTYPE_NAMES[blob.dtype] if isinstance(blob, Tensor) else "U8"
        entries[name] = {"dtype": dtype, "shape": blob.shape, "data_offsets": (offset, end)}
        offset = end
    return entries


def encode_header(
    entries: Mapping[str, HeaderEntry], metadata: Mapping[str, str] | None = None, min_bytes: int = 0
) -> bytes:
    """All that precedes the tensors, padded with spaces to `ALIGNMENT` and to at least `min_bytes`."""
    fields = {METADATA_KEY: metadata, **entries} if metadata else entries
    text = compact_json(fields).encode()
    text = text.ljust(max(aligned(LENGTH_BYTES + len(text)), min_bytes) - LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def data_chunks(blobs: Mapping[str, Blob]) -> Iterator[memoryview]:
    """The bytes of `blobs` in order, at most `CHUNK_BYTES` at a time."""
    for blob in blobs.values():
        arrays = _row_major_bytes(blob) if isinstance(blob, Tensor) else (blob,)
        for array in arrays:
            for start in range(0, len(array), CHUNK_BYTES):
                yield array.data[start : start + CHUNK_BYTES]


def aligned(nbytes: int) -> int:
    """`nbytes`, rounded up to a multiple of `ALIGNMENT`."""
    return nbytes + -nbytes % ALIGNMENT


def compact_json(value: Any) -> str:
    """JSON without spaces. Stored checksums cover this exact text."""
    return json.dumps(value, separators=(",", ":"), check_circular=False)


class SafetensorsReader:
    """Reads the tensors of an open file: all as views of a mapping, or one at a time into new memory.

    The header is not trusted. A malformed one raises `ValueError`, or whatever error its wrong types cause.

    Args:
        file: It must stay open while the reader is used. Mapped tensors outlive it.
        name: What error messages call the file.

    Attributes:
        metadata: The header's texts.
        entries: The header's entries, by the tensors' names.
        data_start: The offset in the file of the first tensor.
        file_bytes: The size of the file.
    """

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self._file = file
        self._name = name
        self.file_bytes = file.seek(0, io.SEEK_END)
        self.data_start = read_data_start(file)
        if self.data_start > self.file_bytes:
            raise ValueError(f"{name} is truncated")
        header = json.loads(file.read(self.data_start - LENGTH_BYTES))
        self.metadata: dict[str, str] = header.pop(METADATA_KEY, {})
        self.entries: dict[str, HeaderEntry] = header

    def declared_bytes(self) -> int:
        """The size that the file should have, going by its header."""
        offsets = (entry["data_offsets"] for entry in self.entries.values())
        return self.data_start + sum(abs(end - begin) for begin, end in offsets)

    def map_tensors(self, mapping: mmap.mmap) -> dict[str, Tensor]:
        """Every tensor, as a view of `mapping`, which is the result of `map_file` for this file."""
        data_start = self.data_start
        data_bytes = self.file_bytes - data_start
        tensors = {}
        for name, entry in self.entries.items():
            dtype = DTYPES[entry["dtype"]]
            begin, end = entry["data_offsets"]
            if not 0 <= begin <= end <= data_bytes:  # The check in `frombuffer` overflows.
                raise self._no_room(entry)
            if count := (end - begin) // dtype.itemsize:
                tensor = torch.frombuffer(mapping, dtype=dtype, count=count, offset=data_start + begin)
            else:
                tensor = torch.empty(0, dtype=dtype)
            try:
                tensors[name] = tensor if entry["shape"] == [count] else tensor.view(entry["shape"])
            except RuntimeError as error:  # The shape has another number of elements.
                raise self._no_room(entry) from error
        return tensors

    def read_tensor(self, name: str, skip_floats: bool = False) -> Tensor:
        """One tensor, in new memory. With `skip_floats`, a floating-point one is left uninitialised."""
        entry = self.entries[name]
        dtype = DTYPES[entry["dtype"]]
        begin, end = entry["data_offsets"]
        nbytes = math.prod(map(int, entry["shape"])) * dtype.itemsize
        if not 0 <= begin <= end <= self.file_bytes - self.data_start or end - begin != nbytes:
            raise self._no_room(entry)
        tensor = torch.empty(entry["shape"], dtype=dtype, device="cpu")
        if nbytes and not (skip_floats and dtype.is_floating_point):
            self._file.seek(self.data_start + begin)
            if self._file.readinto(_bytes_view(tensor).data) != nbytes:
                raise ValueError(f"{self._name} was truncated during the load")
        return tensor

    def _no_room(self, entry: HeaderEntry) -> ValueError:
        return ValueError(f"{self._name} has no room for the tensor {entry}")


def read_data_start(file: io.BufferedReader) -> int:
    """The offset at which the file says that its header ends. Leaves the file at the header's first byte."""
    file.seek(0)
    return LENGTH_BYTES + int.from_bytes(file.read(LENGTH_BYTES), "little")


def map_file(file: io.BufferedReader) -> mmap.mmap:
    """Map a whole file copy-on-write, so that writing to its tensors does not change it."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _row_major_bytes(tensor: Tensor) -> Iterator[np.ndarray]:
    """A tensor's bytes in row-major order. Where they lie otherwise, they are copied a chunk at a time."""
    if not tensor.nbytes:
        return
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
        yield _bytes_view(tensor)
    elif tensor.nbytes <= CHUNK_BYTES:
        yield _bytes_view(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor))
    else:
        rows_per_chunk = CHUNK_BYTES * len(tensor) // tensor.nbytes
        slices = tensor.split(rows_per_chunk) if rows_per_chunk else tensor.unbind()
        for rows in slices:
            yield from _row_major_bytes(rows)


def _bytes_view(contiguous: Tensor) -> np.ndarray:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy()
