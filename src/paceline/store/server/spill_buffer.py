"""Holds what a worker has pushed for rounds that other workers have yet to join."""

import os
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from paceline.store.layout import BLOCK_BYTES

MAX_MEMORY_BYTES = 32 << 20


class Spilled(NamedTuple):
    """Bytes that lie in the buffer's file, in slots of `BLOCK_BYTES` at these offsets."""

    nbytes: int
    offsets: tuple[int, ...]


Chunk = bytearray | Spilled


class SpillBuffer:
    """Keeps chunks of bytes in memory up to a fixed budget, and the rest in a nameless file in `folder`.

    A push never waits for other workers, so nothing else bounds how far one worker can get ahead.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._memory_bytes = 0
        self._file: IO[bytes] | None = None
        self._file_bytes = 0
        self._free_offsets: list[int] = []

    def put(self, data: memoryview) -> Chunk:
        """Store a copy of `data`, and return the handle that `peek` and `take` need."""
        if self._memory_bytes + len(data) <= MAX_MEMORY_BYTES or not data:
            self._memory_bytes += len(data)
            return bytearray(data)
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        offsets = []
        for start in range(0, len(data), BLOCK_BYTES):
            offset = self._allocate_slot()
            offsets.append(offset)
            self._file.seek(offset)
            self._file.write(data[start : start + BLOCK_BYTES])
        self._file.flush()
        return Spilled(len(data), tuple(offsets))

    def peek(self, chunk: Chunk) -> memoryview:
        """A chunk's bytes. It stays in the buffer."""
        if isinstance(chunk, bytearray):
            return memoryview(chunk)
        assert self._file
        data = memoryview(bytearray(chunk.nbytes))
        for start, offset in zip(range(0, chunk.nbytes, BLOCK_BYTES), chunk.offsets, strict=True):
            os.preadv(self._file.fileno(), [data[start : start + BLOCK_BYTES]], offset)
        return data

    def take(self, chunk: Chunk) -> memoryview:
        """A chunk's bytes. Its room in the buffer becomes free."""
        data = self.peek(chunk)
        if isinstance(chunk, bytearray):
            self._memory_bytes -= len(chunk)
        else:
            self._free_offsets += chunk.offsets
        return data

    def close(self) -> None:
        """Delete the file."""
        if self._file:
            self._file.close()

    def _allocate_slot(self) -> int:
        if self._free_offsets:
            return self._free_offsets.pop()
        offset = self._file_bytes
        self._file_bytes += BLOCK_BYTES
        return offset
