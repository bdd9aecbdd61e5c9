"""Replacing a file atomically, and syncing and locking the folder that holds it."""

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_PREFIX = ".paceline-unfinished-"  # A write that is under way, or one that was killed.


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = True, temporary: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` when the block ends.

    At every moment, `path` is the old file or the whole new one. If the block raises, the temporary file is
    removed. The file may stay open across the rename.

    Args:
        path: The file to create or replace.
        durable: Whether to wait until the rename is on the disk. The block must then sync what it wrote,
            or a power cut could leave the new name on an incomplete file.
        temporary: Where to write. By default, a random name beside `path` that has `TEMPORARY_PREFIX`.
    """
    if temporary is None:
        temporary = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))
    try:
        yield temporary
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Wait until the names that were created, renamed or removed in `folder` are on the disk."""
    with _open_folder(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
                raise


@contextlib.contextmanager
def locked(folder: Path, mode: int) -> Iterator[bool]:
    """Hold an advisory lock on `folder`. If its file system has no locks, a blocking mode goes on without.

    Args:
        folder: The folder to lock.
        mode: As for `fcntl.flock`: `LOCK_SH` or `LOCK_EX`, with or without `LOCK_NB`.

    Yields:
        Whether the locked folder is still at that path. It may be moved or removed during the wait.

    Raises:
        OSError: `mode` has `LOCK_NB` and the lock was not taken: `BlockingIOError` if another holds it.
    """
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(_open_folder(folder))
            try:
                fcntl.flock(descriptor, mode)
            except OSError:
                if mode & fcntl.LOCK_NB:
                    raise
            is_in_place = os.path.samestat(os.fstat(descriptor), folder.stat())
        except (FileNotFoundError, NotADirectoryError):
            is_in_place = False
        yield is_in_place


@contextlib.contextmanager
def _open_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
