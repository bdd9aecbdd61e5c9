"""Changes a checkpoint's folder so that, at every moment, it holds a whole checkpoint or does not exist.

Each save has a random id, its generation, in the names of all its files. It writes those, and then renames
its manifest over the old one. A first save does that in a hidden staging folder, which it then renames.
Only files whose names have a generation are ever deleted.
"""

import contextlib
import errno
import fcntl
import logging
import os
import secrets
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path

from paceline.checkpoint.storage import manifest
from paceline.errors import PacelineError
from paceline.fileio.atomic import TEMPORARY_PREFIX, atomic_write, locked, sync_folder
from paceline.fileio.checksummed import create_synced

logger = logging.getLogger(__name__)


class SaveTransaction:
    """A save under way. Its files count for nothing until `commit`.

    Args:
        target: The checkpoint's path.
        folder: Where the files go: `target`, or on a first save the staging folder.
        changed_parents: The folders that gain an entry because `target` and its parents are new.

    Attributes:
        generation: The id of this save.
        deferred_syncs: Open files that `commit` syncs together with the manifest, which spares one wait
            for the disk.
    """

    def __init__(self, target: Path, folder: Path, changed_parents: list[Path]) -> None:
        self.folder = folder
        self.generation = secrets.token_hex(8)
        self.deferred_syncs = contextlib.ExitStack()
        self._target = target
        self._changed_parents = changed_parents

    def commit(self, manifest_text: bytes) -> None:
        """Make this save the checkpoint, durably, and remove the files of the one before."""
        pending = self.folder / manifest.file_name(self.generation, "manifest.pending")
        with atomic_write(self.folder / manifest.NAME, temporary=pending):
            with create_synced(pending) as file, self.deferred_syncs:
                file.write([manifest_text])
                file.flush()
            sync_folder(self.folder)  # The files must have their names before a manifest lists them.
        if self.folder != self._target:
            os.rename(self.folder, self._target)
        for parent in self._changed_parents:
            sync_folder(parent)
        _remove_generations(self._target, keep=self.generation)


@contextlib.contextmanager
def save_transaction(target: Path) -> Iterator[SaveTransaction]:
    """Lock `target` against other jobs and begin a save. Clears up after killed saves, and after this one."""
    if target.exists() and not target.is_dir():
        raise FileExistsError(errno.EEXIST, "A checkpoint is a folder, but this is a file", str(target))
    changed_parents = [path.parent for path in (target, *target.parents) if not path.exists()]
    with _locked_destination(target) as folder:
        try:
            if folder != target:
                _remove_abandoned_staging(near=folder)
                (folder / manifest.NAME).unlink(missing_ok=True)
            _remove_uncommitted(folder)
            transaction = SaveTransaction(target, folder, changed_parents)
            with transaction.deferred_syncs:
                yield transaction
        finally:
            with contextlib.suppress(OSError):
                if folder == target:
                    _remove_uncommitted(folder)
                else:
                    _remove_staging(folder)


@contextlib.contextmanager
def _locked_destination(target: Path) -> Iterator[Path]:
    """The folder to write in, locked: `target` if that exists, or else its staging folder.

    While this waits for the lock, another job's first save may rename the staging folder or create `target`.
    """
    staging = target.with_name(f"{TEMPORARY_PREFIX}{_tag(socket.gethostname())}-{_tag(target.name)}")
    while True:
        folder = target if target.exists() else staging
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, fcntl.LOCK_EX) as is_in_place:
            if not is_in_place:
                continue
            if folder == target or not target.exists():
                yield folder
                return
            with contextlib.suppress(OSError):
                _remove_staging(staging)


def _remove_uncommitted(folder: Path) -> None:
    """Remove the files of saves that never committed. If the manifest is unreadable, those are unknown."""
    if not (folder / manifest.NAME).exists():
        _remove_generations(folder, keep=None)
        return
    generations = set(map(manifest.generation_of, os.listdir(folder))) - {None}
    if len(generations) > 1:
        with contextlib.suppress(PacelineError):
            _remove_generations(folder, keep=manifest.read(folder)["generation"])


def _remove_abandoned_staging(near: Path) -> None:
    """Remove the staging folders that killed first saves left beside this one.

    Locks may not reach other hosts, so another host's folder goes only if it was for the same checkpoint.
    """
    host_tag, name_tag = near.name.removeprefix(TEMPORARY_PREFIX).split("-")
    for other in near.parent.glob(f"{TEMPORARY_PREFIX}*-*"):
        is_this_hosts = other.name.startswith(TEMPORARY_PREFIX + host_tag)
        if other == near or not (is_this_hosts or other.name.endswith(name_tag)):
            continue
        with contextlib.suppress(OSError), locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_in_place:
            if is_in_place and not other.is_symlink():
                _remove_staging(other)
                logger.info("Removed %s, which a killed save left.", other)


def _remove_staging(staging: Path) -> None:
    (staging / manifest.NAME).unlink(missing_ok=True)
    _remove_generations(staging, keep=None)
    staging.rmdir()


def _remove_generations(folder: Path, keep: str | None) -> None:
    for name in os.listdir(folder):
        if manifest.generation_of(name) not in (None, keep):
            with contextlib.suppress(OSError):  # The next save tries again.
                (folder / name).unlink()


def _tag(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
