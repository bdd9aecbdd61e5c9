"""Files of checksummed records: a line of text, and then records that each have a head and raw parts.

docs/formats.md specifies the format. Each record repeats the file's random *mark*, by which sound records
can be found after a damaged one, and says how much of the file had been synced when it was written.
"""

import contextlib
import io
import mmap
import os
import re
import secrets
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from paceline.fileio.atomic import atomic_write
from paceline.fileio.checksummed import start_writeback
from paceline.values import codec
from paceline.values.recycling import fresh

VERSION = 1

_FIRST_LINE = re.compile(rb"paceline (?P<kind>.+) (?P<version>\d{1,9}) (?P<mark>[0-9a-f]{16})\n")
_FIELDS = struct.Struct("<8sQIIQQ")  # Those of `_Prefix`.
_PREFIX_BYTES = _FIELDS.size + 8  # With their own checksum, which is seeded with the record's offset.
_LENGTH_BYTES = 8  # The body begins with the length of each part.
_BUFFER_BYTES = 64 << 10
_WRITEBACK_BYTES = 2 << 20
_PREALLOCATED_ZEROS = bytes(256 << 10)


class _Prefix(NamedTuple):
    """The fields that begin a record."""

    mark: bytes
    synced: int
    head_bytes: int
    num_parts: int
    body_bytes: int
    body_checksum: int


class DamagedRecord(ValueError):
    """A record is cut short, or is not what was written."""


class RecordWriter:
    """Appends records to an open file.

    Attributes:
        end: Where the next record goes.
        synced: How much of the file is sure to be on the disk.
    """

    def __init__(self, file: BinaryIO, mark: bytes) -> None:
        self._file = file
        self._mark = mark
        self.end = file.tell()
        self.synced = self.end
        self._writeback_end = self.end
        self._preallocated_end = self.end

    def add(self, head: bytes, parts: Sequence[memoryview] = ()) -> None:
        """Append one record. It may be lost until the next `sync`."""
        lengths_and_head = struct.pack(f"<{len(parts)}Q", *map(len, parts)) + head
        digest = xxhash.xxh3_64(lengths_and_head)
        body_bytes = len(lengths_and_head)
        for part in parts:
            digest.update(part)
            body_bytes += len(part)
        fields = _FIELDS.pack(self._mark, self.synced, len(head), len(parts), body_bytes, digest.intdigest())
        self._file.writelines((fields, xxhash.xxh3_64_digest(fields, self.end), lengths_and_head, *parts))
        self.end += _PREFIX_BYTES + body_bytes
        if self.end - self._writeback_end >= _WRITEBACK_BYTES:
            start_writeback(self._file, self._writeback_end)
            self._writeback_end = self.end

    def add_values(self, values: Iterable[Any]) -> None:
        """Append each value as a record of the codec's, and then an empty record that ends them."""
        for value in values:
            self.add(*codec.encode(value))
        self.add(b"")

    def sync(self, preallocate: bool = False) -> None:
        """Wait until all records are on the disk.

        `preallocate` writes zeros ahead of small records: a sync takes half as long if no file has grown.
        """
        self._file.flush()
        is_small = self.end - self.synced < len(_PREALLOCATED_ZEROS) // 16
        if preallocate and is_small and self.end > self._preallocated_end:
            self._preallocated_end = self.end + os.pwrite(self._file.fileno(), _PREALLOCATED_ZEROS, self.end)
        getattr(os, "fdatasync", os.fsync)(self._file.fileno())
        self.synced = self.end
        self._writeback_end = self.end

    def close(self) -> None:
        """Close the file, without raising. What was added since the last `sync` may be lost."""
        with contextlib.suppress(OSError):
            self._file.close()


class RecordReader:
    """Reads and verifies the records of a file, in order.

    Attributes:
        mark: The file's mark.
        end: Where the last sound record that was read ends.

    Raises:
        ValueError: The file is not of this `kind`, or not of this version.
    """

    def __init__(self, file: io.BufferedReader, kind: str) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        line = _FIRST_LINE.fullmatch(file.readline(256))
        if not line:
            raise ValueError(f"{file.name} is not a Paceline file of {kind}, or its start is damaged.")
        found_kind = line["kind"].decode(errors="replace")
        if found_kind != kind:
            raise ValueError(f"{file.name} holds {found_kind}, not {kind}.")
        version = int(line["version"])
        if version != VERSION:
            raise ValueError(
                f"{file.name} has format {version}, but this Paceline reads format {VERSION}. "
                "Open it with a newer one."
            )
        self.mark = bytes.fromhex(line["mark"].decode())
        self.end = line.end()

    def read(self) -> tuple[bytes, list[memoryview]]:
        """The next record's head and parts, in new memory. Raises `DamagedRecord`, also at the file's end."""
        raw_prefix = self._file.read(_PREFIX_BYTES)
        if len(raw_prefix) < _PREFIX_BYTES:
            raise self._damage("is cut short")
        prefix = self._parse_prefix(raw_prefix, self.end)
        if prefix is None:
            raise self._damage("fails its checksum")
        head_start = _LENGTH_BYTES * prefix.num_parts
        head_end = head_start + prefix.head_bytes
        if max(prefix.body_bytes, head_end) > self._size - self.end - _PREFIX_BYTES:
            raise self._damage("is cut short")

        lengths_and_head = self._file.read(head_end)
        lengths = struct.unpack_from(f"<{prefix.num_parts}Q", lengths_and_head)
        if len(lengths_and_head) + sum(lengths) != prefix.body_bytes:
            raise self._damage("fails its checksum")
        digest = xxhash.xxh3_64(lengths_and_head)
        parts = [fresh(length) for length in lengths]
        for part in parts:
            self._file.readinto(part)
            digest.update(part)
        if digest.intdigest() != prefix.body_checksum:
            raise self._damage("fails its checksum")
        self.end += _PREFIX_BYTES + prefix.body_bytes
        return lengths_and_head[head_start:], parts

    def values(self) -> Iterator[Any]:
        """The values of one `add_values`, up to its empty record."""
        while True:
            head, parts = self.read()
            if not head:
                return
            try:
                yield codec.view(head, parts)
            except codec.CodecError as error:
                raise ValueError(f"{self._file.name} cannot be read. {error}") from None

    def next_was_synced(self) -> bool:
        """Whether the record at `end` had reached the disk, by the word of any sound record after it.

        If so, a fault in it is damage. If not, it may be a write that was cut short.
        """
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            offset = memory.find(self.mark, self.end + 1)
            while offset >= 0:
                prefix = self._parse_prefix(memory[offset : offset + _PREFIX_BYTES], offset)
                if prefix and prefix.synced > self.end:
                    return True
                offset = memory.find(self.mark, offset + 1)
        return False

    def _parse_prefix(self, raw: bytes, offset: int) -> _Prefix | None:
        """The fields of the record at `offset`, or None if they are not sound."""
        fields = raw[: _FIELDS.size]
        checksum = raw[_FIELDS.size :]
        if fields.startswith(self.mark) and xxhash.xxh3_64_digest(fields, offset) == checksum:
            return _Prefix._make(_FIELDS.unpack(fields))
        return None

    def _damage(self, cause: str) -> DamagedRecord:
        return DamagedRecord(f"{self._file.name} is damaged: the record at byte {self.end:,} {cause}.")


def create(path: Path, kind: str, values: Iterable[Any]) -> RecordWriter:
    """Put a file of these values in the place of `path`, whole or not at all, and leave it open for more."""
    mark = secrets.token_bytes(8)
    with contextlib.ExitStack() as on_error:
        with atomic_write(path) as temporary:
            file = io.BufferedWriter(io.FileIO(temporary, "x"), _BUFFER_BYTES)
            file.write(f"paceline {kind} {VERSION} {mark.hex()}\n".encode())
            writer = RecordWriter(file, mark)
            on_error.callback(writer.close)
            writer.add_values(values)
            writer.sync()
        on_error.pop_all()
    return writer


def resume(path: Path, reader: RecordReader) -> RecordWriter:
    """Cut off all that follows the records which `reader` has read, and open the file to go on from there."""
    os.truncate(path, reader.end)
    file = io.BufferedWriter(io.FileIO(path, "r+"), _BUFFER_BYTES)
    file.seek(reader.end)
    writer = RecordWriter(file, reader.mark)
    writer.sync()  # A killed process may have left its last records in the page cache.
    return writer


def write_records(path: str | os.PathLike[str], kind: str, values: Iterable[Any]) -> None:
    """Write values one at a time. At every moment `path` is the old file or the whole new one."""
    create(Path(path), kind, values).close()


def read_records(path: str | os.PathLike[str], kind: str) -> Iterator[Any]:
    """The values of `write_records`, one at a time. A file that is not sound raises `ValueError`."""
    with open(path, "rb") as file:
        yield from RecordReader(file, kind).values()
