"""A server's directory: a snapshot of its keeper, followed in the same file by the changes since."""

import contextlib
import fcntl
import threading
from pathlib import Path
from typing import Self

from msgspec import msgpack

from paceline.checkpoint.folders import locked, sync_folder
from paceline.errors import PacelineError
from paceline.store.persistence import records
from paceline.store.protocol import Change, Hello, Push, PushRows, Refusal
from paceline.store.server import snapshot
from paceline.store.server.state import Keeper

NAME = "state"
KIND = "server state"
MIN_LOG_BYTES = 64 << 20  # A shorter log is not worth a new snapshot.

_pack = msgpack.Encoder().encode
_Logged = tuple[str, int, Change | Refusal, bool]  # Client, number, request, whether it raised.
_unpack = msgpack.Decoder(_Logged).decode


class Journal:
    """Brings `keeper`, which is new, to the state that `folder` holds, and from then on logs its changes."""

    def __init__(self, folder: Path, keeper: Keeper) -> None:
        self._folder, self._path, self._keeper = folder, folder / NAME, keeper
        self._failure: PacelineError | None = None
        self._needs_snapshot = False
        self.expects_more = False  # Whether the last change was part of a push, and not its last.
        with contextlib.ExitStack() as stack:
            made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in made:
                sync_folder(path.parent)
            try:
                stack.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                raise PacelineError(
                    f"Another server is using {folder}. Give each its own directory."
                ) from None
            if self._path.exists():
                self._recover()
            else:
                self._start_afresh()
            for draft in folder.glob(f"{records.UNFINISHED}*"):
                draft.unlink()
            self._lock = stack.pop_all()
        keeper.log = self._log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:  # It may have cut a change short, and a snapshot would keep the half.
            self._fail(error)
        self.close()

    def commit(self) -> None:
        """Put every change so far on the disk. Once this has raised, it always will: send no more answers."""
        if self._failure:
            raise self._failure
        if self._writer.synced != self._writer.end or self._needs_snapshot:
            self.expects_more = False
            logged = self._writer.end - self._snapshot_bytes
            is_long = logged > MIN_LOG_BYTES and logged > 2 * self._snapshot_bytes
            try:
                self._compact() if is_long or self._needs_snapshot else self._writer.sync(reserves=True)
            except Exception as error:
                raise self._fail(error) from error

    def close(self) -> None:
        """Leave a snapshot alone, so that the next start replays nothing."""
        with self._lock:
            try:
                if not self._failure:
                    self._needs_snapshot |= self._writer.end > self._snapshot_bytes
                    self.commit()
            finally:
                self._writer.close()
                self._failure = self._failure or PacelineError(f"The server has closed {self._folder}.")

    def _log(
        self,
        client: str,
        number: int,
        request: Change,
        ids: memoryview,
        data: memoryview,
        error: Exception | None,
    ) -> None:
        self.expects_more = error is None and self._is_midway(client, request)
        # A lack of memory or of disk would not recur in a replay, so only a snapshot can tell what it left.
        self._needs_snapshot |= isinstance(error, MemoryError | OSError)
        if not (self._needs_snapshot or self._failure):
            try:
                self._writer.add(_pack((client, number, request, error is not None)), (ids, data))
            except Exception as failure:
                self._fail(failure)

    def _is_midway(self, client: str, request: Change) -> bool:
        if type(request) is Push:
            return request.block + 1 < self._keeper.roster.members[client].crew.rounds[request.key].blocks
        return type(request) is PushRows and not request.is_last

    def _fail(self, error: BaseException) -> PacelineError:
        self._failure = PacelineError(
            f"The server stops because it cannot write to {self._folder}: {error}. "
            "All that it acknowledged is there. Start it again once that is mended."
        )
        return self._failure

    def _start_afresh(self) -> None:
        self._writer = records.create(self._path, KIND, snapshot.dump(self._keeper))
        self._snapshot_bytes, self._needs_snapshot = self._writer.end, False

    def _compact(self) -> None:
        old = self._writer
        self._start_afresh()
        threading.Thread(target=old.close).start()  # Freeing a file takes a quarter as long as writing it.

    def _recover(self) -> None:
        with open(self._path, "rb") as file:
            try:
                reader = records.Reader(file, KIND)
                snapshot.restore(self._keeper, reader.values())
                self._snapshot_bytes = reader.end
                self._replay(reader)
            except Exception as error:
                cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}."
                raise PacelineError(
                    f"The server cannot start from {self._folder}, and left it as it was. {cause}"
                ) from error
        self._writer = records.resume(self._path, reader)
        sync_folder(self._folder)

    def _replay(self, reader: records.Reader) -> None:
        keeper = self._keeper
        while True:
            try:
                head, (ids, data) = reader.next()
            except records.Damage:
                if reader.was_synced():
                    raise
                return
            client, number, request, raised = _unpack(head)
            snapshot.require_rule(keeper, getattr(request, "rule", None))
            with contextlib.suppress(*[Exception] * raised):
                if isinstance(request, Hello):
                    keeper.roster.admit(request)
                else:
                    keeper.change(keeper.roster.members[client], number, request, ids, data)
