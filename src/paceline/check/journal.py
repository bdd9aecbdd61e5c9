"""Undoes what a run does to files, so that it changes neither the next run nor the user's own.

Before a worker first changes a path, it copies what is there and adds the path to a journal. Python's audit
events tell of most changes. The savers of PyTorch and safetensors open files in native code, and are wrapped.
"""

import atexit
import contextlib
import fcntl
import functools
import getpass
import hashlib
import importlib
import json
import os
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.jit import cache

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, the indices of each path that it changes and of that path's folder descriptor.
_CHANGED_NAMES = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
# Each function that writes a file unseen, with the index and the name of the argument that is its path.
_SAVERS = [
    ("torch", "save", 1, "f"),
    ("torch.jit", "save", 1, "f"),
    ("torch.export", "save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
]
_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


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
        for module_name, name, index, keyword in _SAVERS:
            with contextlib.suppress(ImportError, AttributeError):
                module = importlib.import_module(module_name)
                setattr(module, name, self._wrap_saver(getattr(module, name), index, keyword))

    def undo(self) -> None:
        """Once the workers have ended: give every path what it held before them."""
        lines = self._index.read_text().splitlines() if self._index.exists() else []
        for path in reversed([json.loads(line) for line in lines]):
            copy = self._copy_of(path)
            if _is_file(copy) and _is_file(path):  # In place, so that its owner and its other names stay.
                if _version(copy) != _version(path):
                    shutil.copy2(copy, path)
                continue
            _remove(path)
            if os.path.lexists(copy):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.move(copy, path)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._has_exited:
            return
        if event == "open":
            if arguments[2] & _WRITES:
                self._keep_contents(arguments[0])
        elif event in ("os.truncate", "sqlite3.connect"):
            self._keep_contents(arguments[0])
        elif event == "os.mkdir":
            if not os.path.lexists(path := _absolute(arguments[0], arguments[2])):
                self._keep(path)
        elif event in _CHANGED_NAMES:
            for name, descriptor in _CHANGED_NAMES[event]:
                self._keep(_absolute(arguments[name], arguments[descriptor]))

    def _wrap_saver(self, save: Callable[..., Any], index: int, keyword: str) -> Callable[..., Any]:
        @functools.wraps(save)
        def keep_and_save(*arguments: Any, **options: Any) -> Any:
            self._keep_contents(arguments[index] if len(arguments) > index else options.get(keyword))
            return save(*arguments, **options)

        return keep_and_save

    def _keep_contents(self, file: object) -> None:
        """Before a write, which follows symbolic links. An open file has been kept already."""
        if isinstance(file, str | bytes | os.PathLike):
            path = os.path.realpath(os.fsdecode(file))
            if not os.path.isdir(path):
                self._keep(path)

    def _keep(self, path: str) -> None:
        is_exempt = (path + os.sep).startswith(self._exempt) or "__pycache__" in path.split(os.sep)
        if is_exempt or getattr(self._local, "is_keeping", False):
            return
        if os.path.lexists(path) and not (_is_file(path) or os.path.isdir(path) or os.path.islink(path)):
            return  # A device, a pipe or a socket.
        self._local.is_keeping = True
        try:
            with open(self._index, "a") as index:
                fcntl.flock(index, fcntl.LOCK_EX)  # Another rank must not write before the copy is made.
                marker = Path(self._copy_of(path) + ".kept")
                if not marker.exists():
                    _copy(path, self._copy_of(path))
                    print(json.dumps(path), file=index, flush=True)
                    marker.touch()
                fcntl.flock(index, fcntl.LOCK_UN)  # A process that was forked meanwhile has the file open.
        finally:
            self._local.is_keeping = False

    def _copy_of(self, path: str) -> str:
        return str(self._folder / hashlib.sha256(os.fsencode(path)).hexdigest())


def _exempt_folders() -> list[str | Path]:
    """Devices, and the caches of downloads and compiled code, which other programs may be using."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folders: list[str | Path] = ["/dev", "/proc", "/sys", cache.folder(), Path.home() / ".triton"]
    folders += [caches / "huggingface", caches / "torch"]
    with contextlib.suppress(KeyError, OSError):  # The user has no name.
        folders.append(Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    return folders + list(filter(None, map(os.environ.get, _CACHE_VARIABLES)))


def _absolute(name: Any, descriptor: int | None) -> str:
    """The path of a folder's entry, which may itself be a symbolic link."""
    base = "" if descriptor is None or descriptor < 0 else f"/proc/self/fd/{descriptor}"
    folder, entry = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), entry))


def _is_file(path: str) -> bool:
    return os.path.lexists(path) and stat.S_ISREG(os.lstat(path).st_mode)


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _copy(path: str, copy: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.copytree(path, copy, symlinks=True, dirs_exist_ok=True)
    elif os.path.lexists(path):
        shutil.copy2(path, copy, follow_symlinks=False)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)
