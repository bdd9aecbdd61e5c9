"""The pieces of streamed objects, many to a safetensors file, with one piece in memory at a time.

A file starts with room for its header, which is written last, and so comes last in the checksum too. The
header's metadata has a JSON list with one item for each piece: its label, its tensors' names, and its
encoded tree.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from paceline.checkpoint.storage import manifest, tensor_files
from paceline.checkpoint.storage.encoding import TreeDecoder, TreeEncoder
from paceline.checkpoint.storage.manifest import PieceFileEntry
from paceline.fileio import safetensors
from paceline.fileio.checksummed import ChecksummedFile, create_synced
from paceline.fileio.safetensors import Blob, HeaderEntry, SafetensorsReader, compact_json

_HEADER_BYTES = 256 << 10  # The room for a header, unless the first piece alone needs more.
_FILE_BYTES = 256 << 20  # A file that has reached this size takes no more pieces.
_EMPTY_HEADER_BYTES = 44  # A bound on a header's length field and text, without any piece.


def write(stem: Path, pieces: Iterable[tuple[str, Any]]) -> list[PieceFileEntry]:
    """Write pairs of an object's label and a piece to files named `stem-N`, and wait for the disk."""
    written: list[PieceFileEntry] = []
    writer: _PieceFileWriter | None = None
    with contextlib.ExitStack() as open_file:
        for number, (label, tree) in enumerate(pieces):
            encoder = TreeEncoder()
            node = encoder.encode(tree, f"{label}/{number}")
            if writer:
                if writer.try_add(label, node, encoder.blobs):
                    continue
                written.append(writer.finish())
                open_file.close()
            path = Path(f"{stem}-{len(written)}.safetensors")
            writer = _PieceFileWriter(open_file.enter_context(create_synced(path)))
            writer.try_add(label, node, encoder.blobs)
        if writer:
            written.append(writer.finish())
    return written


class _PieceFileWriter:
    """Fills one file with pieces."""

    def __init__(self, output: ChecksummedFile) -> None:
        self._output = output
        self._counts = Counter[str]()
        self._piece_texts: list[str] = []
        self._entries: dict[str, HeaderEntry] = {}
        self._header_bytes = _EMPTY_HEADER_BYTES
        self._reserved_bytes = 0

    def try_add(self, label: str, node: Any, blobs: Mapping[str, Blob]) -> bool:
        """Write a piece, unless the file or its header is full. The first piece always fits."""
        text = compact_json([label, list(blobs), node])
        entries = safetensors.header_entries(blobs, offset=self._output.size)
        header_bytes = self._header_bytes + _header_growth(text, entries)
        if not self._reserved_bytes:
            self._reserved_bytes = max(_HEADER_BYTES, safetensors.aligned(header_bytes))
            self._output.seek(self._reserved_bytes)
        elif header_bytes > self._reserved_bytes or self._output.size >= _FILE_BYTES:
            return False
        self._header_bytes = header_bytes
        self._counts[label] += 1
        self._piece_texts.append(text)
        self._entries |= entries
        self._output.write(safetensors.data_chunks(blobs))
        return True

    def finish(self) -> PieceFileEntry:
        """Write the header, and return what the manifest lists for the file."""
        metadata = {"pieces": f"[{','.join(self._piece_texts)}]"}
        self._output.seek(0)
        self._output.write([safetensors.encode_header(self._entries, metadata, self._reserved_bytes)])
        return {**tensor_files.entry_for(self._output), "pieces": self._counts}


def _header_growth(piece_text: str, entries: Mapping[str, HeaderEntry]) -> int:
    """The bytes that a piece adds to a header. A comma replaces each pair of quotes or braces."""
    growth = len(json.dumps(piece_text)) - 1  # It is escaped, since it lies inside a string.
    if entries:
        growth += len(compact_json(entries)) - 1
    return growth


def verify(folder: Path, entry: PieceFileEntry) -> None:
    """Check a file's size and checksum. A `ValueError` says how it is damaged."""
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(safetensors.CHUNK_BYTES))
    with tensor_files.open_listed(folder, entry) as file:
        data_start = min(safetensors.read_data_start(file), entry["bytes"])
        for begin, end in ((data_start, entry["bytes"]), (0, data_start)):
            file.seek(begin)
            for offset in range(begin, end, len(buffer)):
                nbytes = file.readinto(buffer[: end - offset])
                digest.update(buffer[:nbytes])
    tensor_files.require_checksum(entry, digest.hexdigest())


def read(
    folder: Path,
    files: Sequence[PieceFileEntry],
    label: str,
    *,
    start: int = 0,
    stride: int = 1,
    skip_floats: bool = False,
) -> Iterator[Any]:
    """The pieces `[start::stride]` of one object. They are read, since mapped pages would stay resident.

    With `skip_floats`, their floating-point tensors are left uninitialised.
    """
    for entry in files:
        count = entry["pieces"].get(label)
        if not count:
            continue
        name = entry["name"]
        with manifest.reporting_corruption(folder, name), tensor_files.open_listed(folder, entry) as file:
            reader = SafetensorsReader(file, name)
            listed = json.loads(reader.metadata["pieces"])
            pieces = [(names, node) for owner, names, node in listed if owner == label]
            if len(pieces) != count:
                raise ValueError(f"{name} has {len(pieces)} pieces of {label}, not {count}")
            for names, node in pieces[start::stride]:
                tensors = {key: reader.read_tensor(key, skip_floats) for key in names}
                yield TreeDecoder(tensors, borrow=True).decode(node)
        start = (start - count) % stride
