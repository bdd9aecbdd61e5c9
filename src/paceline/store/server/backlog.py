"""What a worker has pushed for rounds that others have yet to join."""

import os
import tempfile
from pathlib import Path
from typing import IO

from paceline.store.layout import BLOCK_BYTES

MEMORY_BYTES = 32 << 20

Held = bytearray | tuple[int, int, tuple[int, ...]]  # The bytes, or their length and places in the file.


class Backlog:
    """A push never waits for other workers, so what does not fit a fixed budget goes to a nameless file."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._in_memory = folder, 0
        self._file: IO[bytes] | None = None
        self._slots, self._free = 0, list[int]()

    def keep(self, data: memoryview) -> Held:
        if self._in_memory + len(data) <= MEMORY_BYTES or not data:
            self._in_memory += len(data)
            return bytearray(data)
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        places = []
        for start in range(0, len(data), BLOCK_BYTES):
            if not self._free:
                self._free.append(self._slots * BLOCK_BYTES)
                self._slots += 1
            places.append(self._free.pop())
            self._file.seek(places[-1])
            self._file.write(data[start : start + BLOCK_BYTES])
        self._file.flush()
        return len(data), self._file.fileno(), tuple(places)

    def peek(self, held: Held) -> memoryview:
        if isinstance(held, bytearray):
            return memoryview(held)
        nbytes, descriptor, places = held
        data = memoryview(bytearray(nbytes))
        for start, place in zip(range(0, nbytes, BLOCK_BYTES), places, strict=True):
            os.preadv(descriptor, [data[start : start + BLOCK_BYTES]], place)
        return data

    def take(self, held: Held) -> memoryview:
        data = self.peek(held)
        if isinstance(held, bytearray):
            self._in_memory -= len(held)
        else:
            self._free += held[2]
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()
