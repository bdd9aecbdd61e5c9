"""Changes a checkpoint's folder so that, at every moment, it holds a whole checkpoint or does not exist.

A save writes files of new names, then renames its manifest over the old one. A first save does that in a
hidden folder, which it then renames. Only files that bear a save's name are ever deleted.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path

from paceline.checkpoint.storage import manifest, tensor_files
from paceline.errors import PacelineError

_STAGING = ".paceline-unfinished"


class Draft:
    """A save under way. Its files go in `folder`, and count for nothing until `commit`.

    Those left in `unsynced` go to the disk together with the manifest, which spares one wait for it.
    """

    def __init__(self, target: Path, folder: Path, changed: list[Path]) -> None:
        self.folder, self.generation = folder, secrets.token_hex(8)
        self._target, self._changed, self.unsynced = target, changed, contextlib.ExitStack()

    def commit(self, text: bytes) -> None:
        pending = self.folder / manifest.file_name(self.generation, "manifest.pending")
        with tensor_files.creating(pending) as output, self.unsynced:
            output.write([text])
            output.write_back()
        sync_folder(self.folder)
        os.replace(pending, self.folder / manifest.NAME)
        sync_folder(self.folder)
        if self.folder != self._target:
            os.rename(self.folder, self._target)
        for parent in self._changed:
            sync_folder(parent)
        _remove_saves(self._target, keep=self.generation)


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Draft]:
    """Wait for other jobs' use of `target`, clear what killed saves left, and clear up if this one fails."""
    if target.exists() and not target.is_dir():
        raise FileExistsError(errno.EEXIST, "A checkpoint is a folder, but this is a file", str(target))
    changed = [path.parent for path in (target, *target.parents) if not path.exists()]
    staging = target.with_name(f"{_STAGING}-{_tag(socket.gethostname())}-{_tag(target.name)}")
    while True:
        folder = target if target.exists() else staging
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, fcntl.LOCK_EX) as is_in_place:
            if not is_in_place:
                continue
            try:
                if folder == staging:
                    if target.exists():
                        continue
                    _remove_abandoned(staging)
                    (staging / manifest.NAME).unlink(missing_ok=True)
                _remove_unfinished(folder)
                with (draft := Draft(target, folder, changed)).unsynced:
                    yield draft
                return
            finally:
                with contextlib.suppress(OSError):
                    _remove_unfinished(folder) if folder == target else _remove_staging(staging)


@contextlib.contextmanager
def locked(folder: Path, mode: int) -> Iterator[bool]:
    """Lock a folder where its file system has locks. Gives False if it was moved or removed before that."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(_opened(folder))
            try:
                fcntl.flock(descriptor, mode)
            except OSError:
                if mode & fcntl.LOCK_NB:
                    raise
            is_in_place = os.path.samestat(os.fstat(descriptor), folder.stat())
        except (FileNotFoundError, NotADirectoryError):
            is_in_place = False
        yield is_in_place


def _remove_unfinished(folder: Path) -> None:
    """Remove the files of saves that never committed. A manifest that cannot be read leaves that unknown."""
    if not (folder / manifest.NAME).exists():
        _remove_saves(folder, keep=None)
    elif len(set(map(manifest.generation_of, os.listdir(folder))) - {None}) > 1:
        with contextlib.suppress(PacelineError):
            _remove_saves(folder, keep=manifest.read(folder)["generation"])


def _remove_abandoned(staging: Path) -> None:
    """Remove killed first saves nearby. Locks may not reach other hosts: theirs go only for this name."""
    host, name = staging.name.split("-")[-2:]
    for other in staging.parent.glob(f"{_STAGING}-*-*"):
        if other != staging and (other.name.startswith(f"{_STAGING}-{host}") or other.name.endswith(name)):
            with contextlib.suppress(OSError), locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_in_place:
                if is_in_place and not other.is_symlink():
                    _remove_staging(other)


def _remove_staging(staging: Path) -> None:
    (staging / manifest.NAME).unlink(missing_ok=True)
    _remove_saves(staging, keep=None)
    staging.rmdir()


def _remove_saves(folder: Path, keep: str | None) -> None:
    for name in os.listdir(folder):
        if manifest.generation_of(name) not in (None, keep):
            with contextlib.suppress(OSError):  # The next save tries again.
                (folder / name).unlink()


def sync_folder(folder: Path) -> None:
    with _opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
                raise


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _tag(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
