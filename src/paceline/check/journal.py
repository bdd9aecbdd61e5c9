"""Undoes what a run does to files, so that it changes neither the next run nor the user's own.

Before a worker first changes a path, it copies what is there and adds the path to a journal. Python's audit
events tell of most changes. The savers of PyTorch and safetensors open files in native code, and are wrapped.

An entry is one file, link or folder, never a tree. So undoing removes only paths that the run is known to
have made, and leaves whatever another program has put beside them.
"""

import atexit
import contextlib
import fcntl
import filecmp
import functools
import getpass
import hashlib
import json
import os
import pkgutil
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paceline.jit import cache

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, the indices of each path that it changes and of that path's folder descriptor.
_CHANGED_NAMES = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
# Each function that writes a file unseen, with the index and the name of the argument that is its path.
_SAVERS = [
    ("torch", "save", 1, "f"),
    ("torch.serialization", "save", 1, "f"),
    ("torch.jit", "save", 1, "f"),
    ("torch.jit:ScriptModule", "save", 1, "f"),
    ("torch.jit:RecursiveScriptModule", "save", 1, "f"),
    ("torch.export", "save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
]
_SQLITE_SUFFIXES = ("", "-journal", "-wal", "-shm")
# A variable may name a folder that holds the user's own files too, as with HF_HOME=/workspace.
_DOWNLOAD_FOLDERS = {"HF_HOME": ("hub", "xet", "modules"), "TORCH_HOME": ("hub",)}
_COMPILER_VARIABLES = ("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_CACHE_NAMES = ("cache", "huggingface", "inductor", "numba", "triton")


class _Entry(NamedTuple):
    """What was at a path. Where there was nothing, the numbers are 0."""

    path: str
    mode: int
    inode: int
    target: str = ""  # Of a symbolic link.

    @classmethod
    def at(cls, path: str) -> "_Entry":
        """What is there now."""
        if not os.path.lexists(path):
            return cls(path, 0, 0)
        status = os.lstat(path)
        target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
        return cls(path, status.st_mode, status.st_ino, target)


class FileJournal:
    """The paths that one run has changed, and copies of what they held, in a folder of its own.

    Args:
        exempt: The folder of the check's own files, which has `folder` in it.
    """

    def __init__(self, folder: Path, exempt: Path) -> None:
        self._folder = folder
        self._index = folder / "journal"
        self._exempt = tuple(os.path.realpath(each) + os.sep for each in (exempt, *_exempt_folders()))
        self._local = threading.local()
        self._has_exited = False

    def watch(self) -> None:
        """In a worker: from now on, keep what this process and those that it forks are about to change."""
        sys.addaudithook(self._audit)
        atexit.register(setattr, self, "_has_exited", True)  # A hook outlives the module's variables.
        for owner_name, name, index, keyword in _SAVERS:
            with contextlib.suppress(ImportError, AttributeError):
                owner = pkgutil.resolve_name(owner_name)
                setattr(owner, name, self._wrap_saver(getattr(owner, name), index, keyword))

    def undo(self) -> None:
        """Once the workers have ended: give every path what it held before them.

        Raises:
            OSError: A path could not be restored. All others have been.
        """
        lines = self._index.read_text().splitlines() if self._index.exists() else []
        entries = sorted(_Entry(*json.loads(line)) for line in lines)  # A folder comes before its contents.
        errors = []
        for action, in_order in ((_remove_if_new, entries[::-1]), (self._restore, entries)):
            for entry in filter(_has_real_folder, in_order):
                try:
                    action(entry)
                except OSError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _restore(self, entry: _Entry) -> None:
        path, copy = entry.path, self._copy_of(entry.path)
        if not entry.mode:
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if stat.S_ISDIR(entry.mode):
            if not os.path.isdir(path):
                os.mkdir(path)
                os.chmod(path, entry.mode)
        elif stat.S_ISLNK(entry.mode):
            if not os.path.islink(path):
                os.symlink(entry.target, path)
        else:
            if not (os.path.isfile(path) and filecmp.cmp(copy, path, shallow=False)):
                shutil.copyfile(copy, path)  # In place, so that its owner and its other names stay.
            with contextlib.suppress(PermissionError):  # It is another user's.
                shutil.copystat(copy, path)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._has_exited:
            return
        if event == "open":
            if arguments[2] & _WRITES:
                self._keep_contents(arguments[0])
        elif event == "os.truncate":
            self._keep_contents(arguments[0])
        elif event == "sqlite3.connect":
            for suffix in _SQLITE_SUFFIXES:
                self._keep_contents(arguments[0], suffix)
        elif event in _CHANGED_NAMES:
            paths = [_absolute(arguments[name], arguments[folder]) for name, folder in _CHANGED_NAMES[event]]
            inner = list(_names_below(paths[0])) if event == "os.rename" else []
            for path in paths:
                self._keep(path)
                for name in inner:
                    self._keep(os.path.join(path, name))

    def _wrap_saver(self, save: Callable[..., Any], index: int, keyword: str) -> Callable[..., Any]:
        @functools.wraps(save)
        def keep_and_save(*arguments: Any, **options: Any) -> Any:
            self._keep_contents(arguments[index] if len(arguments) > index else options.get(keyword))
            return save(*arguments, **options)

        return keep_and_save

    def _keep_contents(self, file: object, suffix: str = "") -> None:
        """Before a write, which follows symbolic links. An open file has been kept already."""
        if isinstance(file, str | bytes | os.PathLike):
            self._keep(os.path.realpath(os.fsdecode(file)) + suffix)

    def _keep(self, path: str) -> None:
        is_exempt = (path + os.sep).startswith(self._exempt) or "__pycache__" in path.split(os.sep)
        if is_exempt or getattr(self._local, "is_keeping", False):
            return
        if os.path.lexists(path) and not (
            os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)
        ):
            return  # A device, a pipe or a socket.
        self._local.is_keeping = True
        try:
            with open(self._index, "a") as index:
                fcntl.flock(index, fcntl.LOCK_EX)  # Another rank must not write before the copy is made.
                marker = Path(self._copy_of(path) + ".kept")
                if not marker.exists():
                    entry = _Entry.at(path)
                    if stat.S_ISREG(entry.mode):
                        shutil.copy2(path, self._copy_of(path))
                    print(json.dumps(entry), file=index, flush=True)
                    marker.touch()
                fcntl.flock(index, fcntl.LOCK_UN)  # A process that was forked meanwhile has the file open.
        finally:
            self._local.is_keeping = False

    def _copy_of(self, path: str) -> str:
        return str(self._folder / hashlib.sha256(os.fsencode(path)).hexdigest())


def _exempt_folders() -> list[str | Path]:
    """The kernel's files, and caches of downloads and compiled code, which other programs may be using."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folders: list[str | Path] = ["/proc", "/sys", cache.folder(), Path.home() / ".triton"]
    folders += [caches / "huggingface", caches / "torch"]
    with contextlib.suppress(KeyError, OSError):  # The user has no name.
        folders.append(Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    for variable in (*_DOWNLOAD_FOLDERS, *_COMPILER_VARIABLES):
        if not os.environ.get(variable):
            continue
        folder = Path(os.environ[variable])
        if any(word in folder.name.lower() for word in _CACHE_NAMES):
            folders.append(folder)
        else:
            folders += [folder / name for name in _DOWNLOAD_FOLDERS.get(variable, ())]
    return folders


def _absolute(name: Any, descriptor: int | None) -> str:
    """The path of a folder's entry, which may itself be a symbolic link."""
    base = "" if descriptor is None or descriptor < 0 else f"/proc/self/fd/{descriptor}"
    folder, entry = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), entry))


def _names_below(folder: str) -> Iterator[str]:
    """The relative paths of all that moves with a folder."""
    if not os.path.islink(folder):
        for parent, folders, files in os.walk(folder):
            for name in (*folders, *files):
                yield os.path.relpath(os.path.join(parent, name), folder)


def _has_real_folder(entry: _Entry) -> bool:
    """Whether no link is in the place of an entry's folder. Its path would lead to another file."""
    folder = os.path.dirname(entry.path)
    return os.path.realpath(folder) == folder


def _remove_if_new(entry: _Entry) -> None:
    """Remove what the run has put in an entry's place, but for a folder that has other programs' files."""
    now = _Entry.at(entry.path)
    if not now.mode:
        return
    if stat.S_ISDIR(now.mode):
        if not stat.S_ISDIR(entry.mode) and not os.listdir(entry.path):
            os.rmdir(entry.path)
    elif now != entry:
        os.remove(entry.path)
