"""Files of checksummed records. docs/formats.md describes the format."""

import contextlib
import io
import mmap
import os
import re
import secrets
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from paceline.checkpoint.folders import sync_folder
from paceline.values import codec
from paceline.values.recycling import fresh

VERSION = 1
UNFINISHED = ".paceline-unfinished-"

_TITLE = re.compile(rb"paceline (.+) (\d{1,9}) ([0-9a-f]{16})\n")
# The file's mark and synced length; the head's length, the number of parts, the body's length and checksum.
_FIELDS = struct.Struct("<8sQIIQQ")
_PREFIX_BYTES = _FIELDS.size + 8
_BUFFER_BYTES = 64 << 10
_WRITE_BACK_BYTES = 2 << 20
_RESERVE = bytes(256 << 10)


class Damage(ValueError):
    """A record is cut short or is not what was written."""


class Writer:
    """Adds records at `end`. Nothing is sure to be on the disk until `sync`."""

    def __init__(self, file: BinaryIO, mark: bytes) -> None:
        self.file, self.mark = file, mark
        self.end = self.synced = self._started = self._reserved = file.tell()

    def add(self, head: bytes, parts: Sequence[memoryview] = ()) -> None:
        front = struct.pack(f"<{len(parts)}Q", *map(len, parts)) + head
        digest, nbytes = xxhash.xxh3_64(front), len(front)
        for part in parts:
            digest.update(part)
            nbytes += len(part)
        fields = _FIELDS.pack(self.mark, self.synced, len(head), len(parts), nbytes, digest.intdigest())
        self.file.writelines((fields, xxhash.xxh3_64_digest(fields, self.end), front, *parts))
        self.end += _PREFIX_BYTES + nbytes
        if self.end - self._started >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts writing these pages now, and not only at the sync.
            os.posix_fadvise(self.file.fileno(), self._started, 0, os.POSIX_FADV_DONTNEED)
            self._started = self.end

    def add_values(self, trees: Iterable[Any]) -> None:
        """Each tree as a record, and then an empty record."""
        for tree in trees:
            self.add(*codec.encode(tree))
        self.add(b"")

    def sync(self, reserves: bool = False) -> None:
        """`reserves` writes zeros ahead of small records: a sync takes half as long if no file has grown."""
        self.file.flush()
        if reserves and self.end > self._reserved and self.end - self.synced < len(_RESERVE) // 16:
            self._reserved = self.end + os.pwrite(self.file.fileno(), _RESERVE, self.end)
        getattr(os, "fdatasync", os.fsync)(self.file.fileno())
        self.synced = self._started = self.end

    def close(self) -> None:
        """What was added since the last `sync` may be lost."""
        with contextlib.suppress(OSError):
            self.file.close()


class Reader:
    """`end` is where the last sound record ends."""

    def __init__(self, file: io.BufferedReader, kind: str) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        title = _TITLE.fullmatch(file.readline(256))
        if not title:
            raise ValueError(f"{file.name} is not a Paceline file of {kind}, or its start is damaged.")
        if (found := title[1].decode(errors="replace")) != kind:
            raise ValueError(f"{file.name} holds {found}, not {kind}.")
        if int(title[2]) != VERSION:
            raise ValueError(
                f"{file.name} has format {int(title[2])}, but this Paceline reads format {VERSION}. "
                "Open it with a newer one."
            )
        self.mark, self.end = bytes.fromhex(title[3].decode()), title.end()

    def next(self) -> tuple[bytes, list[memoryview]]:
        """The next record's head and parts, in new memory."""
        file, prefix = self._file, self._file.read(_PREFIX_BYTES)
        if len(prefix) < _PREFIX_BYTES:
            raise self._damage("is cut short")
        if not (fields := self._fields(prefix, self.end)):
            raise self._damage("fails its checksum")
        _, _, head_bytes, count, nbytes, checksum = fields
        if max(nbytes, 8 * count + head_bytes) > self.size - self.end - _PREFIX_BYTES:
            raise self._damage("is cut short")
        front = file.read(8 * count + head_bytes)
        lengths, digest = struct.unpack_from(f"<{count}Q", front), xxhash.xxh3_64(front)
        if len(front) + sum(lengths) != nbytes:
            raise self._damage("fails its checksum")
        parts = [fresh(length) for length in lengths]
        for part in parts:
            file.readinto(part)
            digest.update(part)
        if digest.intdigest() != checksum:
            raise self._damage("fails its checksum")
        self.end += _PREFIX_BYTES + nbytes
        return front[8 * count :], parts

    def values(self) -> Iterator[Any]:
        """What `add_values` was given."""
        while (record := self.next())[0]:
            try:
                yield codec.view(*record)
            except codec.CodecError as error:
                raise ValueError(f"{self._file.name} cannot be read. {error}") from None

    def was_synced(self) -> bool:
        """Whether any later record was written after the one at `end` had reached the disk."""
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            at = self.end
            while (at := memory.find(self.mark, at + 1)) >= 0:
                if (fields := self._fields(memory[at : at + _PREFIX_BYTES], at)) and fields[1] > self.end:
                    return True
        return False

    def _fields(self, prefix: bytes, at: int) -> tuple[Any, ...] | None:
        fields, checksum = prefix[: _FIELDS.size], prefix[_FIELDS.size :]
        is_sound = fields.startswith(self.mark) and xxhash.xxh3_64_digest(fields, at) == checksum
        return _FIELDS.unpack(fields) if is_sound else None

    def _damage(self, cause: str) -> Damage:
        return Damage(f"{self._file.name} is damaged: the record at byte {self.end:,} {cause}.")


def create(path: Path, kind: str, trees: Iterable[Any]) -> Writer:
    """Put a file of these values in the place of `path`, whole or not at all, and leave it open for more."""
    mark = secrets.token_bytes(8)
    draft = path.with_name(UNFINISHED + mark.hex())
    file = io.BufferedWriter(io.FileIO(draft, "x"), _BUFFER_BYTES)
    file.write(f"paceline {kind} {VERSION} {mark.hex()}\n".encode())
    writer = Writer(file, mark)
    try:
        writer.add_values(trees)
        writer.sync()
        os.replace(draft, path)
        sync_folder(path.parent)
    except BaseException:
        writer.close()
        draft.unlink(missing_ok=True)
        raise
    return writer


def resume(path: Path, reader: Reader) -> Writer:
    """Drop all that follows the records which `reader` has read, and go on from there."""
    os.truncate(path, reader.end)
    file = io.BufferedWriter(io.FileIO(path, "r+"), _BUFFER_BYTES)
    file.seek(reader.end)
    writer = Writer(file, reader.mark)
    writer.sync()  # A killed process may have left its last records in the page cache.
    return writer


def write_records(path: str | os.PathLike[str], kind: str, trees: Iterable[Any]) -> None:
    """Write values one at a time. At every moment `path` is the old file or the whole new one."""
    create(Path(path), kind, trees).close()


def read_records(path: str | os.PathLike[str], kind: str) -> Iterator[Any]:
    """The values of `write_records`, one at a time. A file that is not sound raises `ValueError`."""
    with open(path, "rb") as file:
        yield from Reader(file, kind).values()
