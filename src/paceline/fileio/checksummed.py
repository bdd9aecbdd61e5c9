"""Writing a large file to the disk while hashing it."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

_BUFFER_BYTES = 256 << 10
_WRITEBACK_BYTES = 8 << 20


class ChecksummedFile:
    """A file that is being written, with the size and the checksum of all that `write` was given.

    Attributes:
        name: The file's name, without its folder.
        size: The number of bytes written so far.
    """

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self.size = 0
        self._file = file
        self._digest = xxhash.xxh3_64()
        self._written_back = 0

    @property
    def checksum(self) -> str:
        """The XXH3-64 digest, in hexadecimal, of the bytes in the order in which they were written."""
        return self._digest.hexdigest()

    def write(self, chunks: Iterable[bytes | memoryview]) -> None:
        """Hash and write each chunk."""
        for chunk in chunks:
            self._digest.update(chunk)
            self.size += self._file.write(chunk)
            if self.size - self._written_back >= _WRITEBACK_BYTES:
                self.flush()

    def seek(self, offset: int) -> None:
        """Make the next `write` start at `offset`."""
        self._file.seek(offset)

    def flush(self) -> None:
        """Have the disk start on what was written, without waiting for it."""
        self._file.flush()
        start_writeback(self._file, self._written_back)
        self._written_back = self.size


@contextlib.contextmanager
def create_synced(path: Path) -> Iterator[ChecksummedFile]:
    """Create a file whose contents are on the disk when the block ends."""
    with open(path, "wb", buffering=_BUFFER_BYTES) as file:
        yield ChecksummedFile(path.name, file)
        file.flush()
        os.fsync(file.fileno())


def start_writeback(file: BinaryIO, offset: int) -> None:
    """Have Linux start writing the file's pages from `offset` on now, and not only at the next sync."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)
