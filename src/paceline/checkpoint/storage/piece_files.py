"""The pieces of streamed objects, many to a safetensors file, with one piece in memory at a time.

A file starts with room for its header, which is written last, and so comes last in the checksum too.
"""

import contextlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from torch import Tensor

from paceline.checkpoint.storage import manifest, tensor_files
from paceline.checkpoint.storage.encoding import Decoder, Encoder
from paceline.checkpoint.storage.tensor_files import Blob, PiecePart

_HEADER_BYTES = 256 << 10
_FILE_BYTES = 256 << 20
_FRAME = '{"__metadata__":{"pieces":"[%s]"}%s}'


def write(stem: Path, pieces: Iterable[tuple[str, Any]]) -> list[PiecePart]:
    """Write pairs of an object's label and a piece to files named `stem-N`, and wait for the disk."""
    written: list[PiecePart] = []
    with contextlib.ExitStack() as stack:
        batch = None
        for number, (label, tree) in enumerate(pieces):
            encoder = Encoder()
            node = encoder.encode(tree, f"{label}/{number}")
            if batch and not batch.add(label, node, encoder.blobs):
                written.append(batch.finish())
                stack.close()
                batch = None
            if not batch:
                batch = _Batch(
                    stack.enter_context(tensor_files.creating(Path(f"{stem}-{len(written)}.safetensors")))
                )
                batch.add(label, node, encoder.blobs)
        return [*written, batch.finish()] if batch else []


class _Batch:
    """One file being filled. Its first piece always fits."""

    def __init__(self, output: tensor_files.Output) -> None:
        self._output, self._counts = output, Counter[str]()
        self._trees: list[str] = []
        self._entries: list[str] = []
        self._room, self._used = 0, 8 + len(_FRAME)

    def add(self, label: str, node: Any, blobs: Mapping[str, Blob]) -> bool:
        tree = json.dumps(tensor_files.compact([label, list(blobs), node]))[1:-1]
        entries = (
            f",{tensor_files.compact(tensor_files.entries(blobs, self._output.size))[1:-1]}" if blobs else ""
        )
        used = self._used + len(tree) + 1 + len(entries)
        if not self._room:
            self._room = max(_HEADER_BYTES, used + -used % 64)
            self._output.file.seek(self._room)
        elif used > self._room or self._output.size >= _FILE_BYTES:
            return False
        self._used = used
        self._counts[label] += 1
        self._trees.append(tree)
        self._entries.append(entries)
        self._output.write(tensor_files.chunks(blobs))
        return True

    def finish(self) -> PiecePart:
        header = (_FRAME % (",".join(self._trees), "".join(self._entries))).encode().ljust(self._room - 8)
        self._output.file.seek(0)
        self._output.write([len(header).to_bytes(8, "little") + header])
        return {**self._output.part(), "pieces": self._counts}


def verify(folder: Path, part: PiecePart) -> None:
    """A `ValueError` says how the file is damaged."""
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(tensor_files.CHUNK_BYTES))
    with tensor_files.opened(folder, part) as file:
        start = min(_data_start(file), part["bytes"])
        for begin, end in ((start, part["bytes"]), (0, start)):
            file.seek(begin)
            for at in range(begin, end, len(buffer)):
                digest.update(buffer[: file.readinto(buffer[: end - at])])
    tensor_files.check_digest(part, digest.hexdigest())


def read(
    folder: Path, files: Sequence[PiecePart], label: str, rank: int = 0, size: int = 1, skims: bool = False
) -> Iterator[Any]:
    """Every `size`-th piece of one object. They are read, since mapped pages would stay resident.

    With `skims`, tensors of floats are left unfilled.
    """
    for part in files:
        if not (count := part["pieces"].get(label)):
            continue
        with manifest.refusing_damage(folder, part["name"]), tensor_files.opened(folder, part) as file:
            data = range(min(_data_start(file), part["bytes"]), part["bytes"])
            header = json.loads(file.read(data.start - 8))
            trees = [tree for tree in json.loads(header["__metadata__"]["pieces"]) if tree[0] == label]
            if len(trees) != count:
                raise ValueError(f"{part['name']} has {len(trees)} pieces of {label}, not {count}")
            for _, names, node in trees[rank::size]:
                tensors = {name: _tensor(file, data, header[name], skims) for name in names}
                yield Decoder(tensors, borrow=True).decode(node)
        rank = (rank - count) % size


def _data_start(file: BinaryIO) -> int:
    return 8 + int.from_bytes(file.read(8), "little")


def _tensor(file: Any, data: range, entry: Any, skims: bool) -> Tensor:
    dtype, shape, (begin, end) = tensor_files.DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
    place = data[begin:end]
    if not len(place) == end - begin == math.prod(map(int, shape)) * dtype.itemsize:
        raise ValueError(f"{os.path.basename(file.name)} has no room for the tensor {entry}")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if place and not (skims and dtype.is_floating_point):
        file.seek(place.start)
        if file.readinto(tensor_files.bytes_of(tensor)) != len(place):
            raise ValueError(f"{os.path.basename(file.name)} was truncated during the load")
    return tensor
