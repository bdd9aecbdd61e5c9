"""A durable server's write-ahead log: one file with a snapshot, followed by the changes since.

This module knows the file. server/recovery.py explains how a server uses it.
"""

import contextlib
import fcntl
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec import msgpack

from paceline.errors import PacelineError
from paceline.fileio.atomic import TEMPORARY_PREFIX, locked, sync_folder
from paceline.store.persistence import records
from paceline.store.protocol import Change, Refusal

logger = logging.getLogger(__name__)

FILE_NAME = "state"
MIN_LOG_BYTES = 64 << 20  # A shorter log is not worth a new snapshot.
_KIND = "server state"

# The head of a change's record is the first four fields of `LoggedChange`, and its parts are the other two.
_encode_head = msgpack.Encoder().encode
_decode_head = msgpack.Decoder(tuple[str, int, Change | Refusal, bool]).decode


class LoggedChange(NamedTuple):
    """A change as it is read back from a journal."""

    client_id: str
    number: int
    request: Change | Refusal
    raised: bool  # Whether applying it raised an exception.
    ids: memoryview
    data: memoryview


# Rebuilds a state from the values of a snapshot and then the changes since. It must use up both, in order.
Loader = Callable[[Iterator[Any], Iterator[LoggedChange]], None]


class Journal:
    """The open journal of a folder, which it keeps locked. A change is on the disk after the next `commit`.

    Args:
        folder: The server's directory. It is made if it does not exist.
        load: Is given the file's contents, if there is a file, before the constructor returns.
        take_snapshot: Gives the present state as values, for a new file and for each compaction.

    Raises:
        PacelineError: Another server has the folder, the file is damaged, or `load` raised. The file is
            then left as it was.
    """

    def __init__(self, folder: Path, load: Loader, take_snapshot: Callable[[], Iterable[Any]]) -> None:
        self._folder = folder
        self._path = folder / FILE_NAME
        self._take_snapshot = take_snapshot
        self._snapshot_bytes = 0
        self._needs_snapshot = False
        self._failure: PacelineError | None = None
        _make_folder(folder)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                raise PacelineError(
                    f"Another server is using {folder}. Give each its own directory."
                ) from None
            if self._path.exists():
                self._open_existing(load)
            else:
                self._write_snapshot()
            for leftover in folder.glob(f"{TEMPORARY_PREFIX}*"):  # Of a compaction that was killed.
                leftover.unlink()
            self._folder_lock = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:  # It may have cut a change short, and a snapshot would keep the half.
            self._fail(error)
        self.close()

    def append(
        self,
        client_id: str,
        number: int,
        request: Change | Refusal,
        ids: memoryview,
        data: memoryview,
        error: Exception | None,
    ) -> None:
        """Log a change that has just been applied, with what that raised. If this fails, `commit` raises."""
        # A lack of memory or of disk would not recur in a replay, so only a snapshot can tell what it left.
        self._needs_snapshot |= isinstance(error, MemoryError | OSError)
        if self._needs_snapshot or self._failure:
            return
        try:
            self._writer.add(_encode_head((client_id, number, request, error is not None)), (ids, data))
        except Exception as failure:
            self._fail(failure)

    def commit(self) -> None:
        """Put every change so far on the disk: by a sync, or by a new snapshot if the log has grown long.

        Raises:
            PacelineError: The disk failed. Every later commit raises too, and no more replies may be sent.
        """
        if self._failure:
            raise self._failure
        if self._writer.synced == self._writer.end and not self._needs_snapshot:
            return
        log_bytes = self._writer.end - self._snapshot_bytes
        try:
            if self._needs_snapshot or log_bytes > max(MIN_LOG_BYTES, 2 * self._snapshot_bytes):
                self._compact()
            else:
                self._writer.sync(preallocate=True)
        except Exception as error:
            raise self._fail(error) from error

    def close(self) -> None:
        """Compact the file, so that the next start replays nothing, and unlock the folder."""
        with self._folder_lock:
            try:
                if not self._failure:
                    self._needs_snapshot |= self._writer.end > self._snapshot_bytes
                    self.commit()
            finally:
                self._writer.close()
                self._failure = self._failure or PacelineError(f"The server has closed {self._folder}.")

    def _open_existing(self, load: Loader) -> None:
        with open(self._path, "rb") as file:
            try:
                reader = records.RecordReader(file, _KIND)
                load(self._read_snapshot(reader), _read_changes(reader))
            except Exception as error:
                cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}."
                raise PacelineError(
                    f"The server cannot start from {self._folder}, and left it as it was. {cause}"
                ) from error
        self._writer = records.resume(self._path, reader)
        sync_folder(self._folder)

    def _read_snapshot(self, reader: records.RecordReader) -> Iterator[Any]:
        yield from reader.values()
        self._snapshot_bytes = reader.end

    def _write_snapshot(self) -> None:
        """Atomically replace the file by one that has a snapshot and no changes."""
        self._writer = records.create(self._path, _KIND, self._take_snapshot())
        self._snapshot_bytes = self._writer.end
        self._needs_snapshot = False
        logger.debug("Wrote a snapshot of %d bytes to %s.", self._snapshot_bytes, self._path)

    def _compact(self) -> None:
        old = self._writer
        self._write_snapshot()
        threading.Thread(target=old.close).start()  # Freeing a file takes a quarter as long as writing it.

    def _fail(self, error: BaseException) -> PacelineError:
        self._failure = PacelineError(
            f"The server stops because it cannot write to {self._folder}: {error}. "
            "All that it acknowledged is there. Start it again once that is mended."
        )
        return self._failure


def _make_folder(folder: Path) -> None:
    """Create a folder and its parents, so that they survive a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def _read_changes(reader: records.RecordReader) -> Iterator[LoggedChange]:
    """The changes up to the end of the file or a torn last write. Damage to a synced record raises."""
    while True:
        try:
            head, (ids, data) = reader.read()
        except records.DamagedRecord:
            if reader.next_was_synced():
                raise
            return
        client_id, number, request, raised = _decode_head(head)
        yield LoggedChange(client_id, number, request, raised, ids, data)
