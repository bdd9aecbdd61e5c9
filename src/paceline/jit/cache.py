"""The disk cache of compiled kernels.

Numba's own cache misses a change to a callee in another file, and processes that fill it at once can swap
each other's entries. Here an entry is one file, written atomically and named after all that its code
depends on. A cache that cannot be read or written costs only the time to compile.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

_PACKAGE = Path(__file__).parent.parent
_IMPORTED_AT = time.time()


def folder() -> Path:
    return Path(os.environ.get("PACELINE_CACHE") or platformdirs.user_cache_dir("paceline"))


def _read(path: Path) -> bytes:
    """A file that has changed under this process may not be the code that it runs: that is not cached."""
    source = path.read_bytes()
    if path.stat().st_ctime > _IMPORTED_AT:
        raise OSError(f"{path} has changed.")
    return source


def _file_of(module: str) -> Path | None:
    """The source file of one of this package's modules or sub-packages, or None for any other name."""
    top, *parts = module.split(".")
    if top != _PACKAGE.name or not parts:
        return None
    stem = _PACKAGE.joinpath(*parts)
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.exists()), None)


def _imported_modules(path: Path, source: bytes) -> Iterator[str]:
    """Every name that a file imports and that may be a module, absolute or relative, at any depth."""
    package = ".".join([_PACKAGE.name, *Path(os.path.relpath(path.parent, _PACKAGE)).parts])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


@functools.cache
def _scan(path: Path) -> tuple[bytes, frozenset[Path]]:
    """The digest of one file, and the files of this package that it imports."""
    source = _read(path)
    imported = frozenset(filter(None, map(_file_of, _imported_modules(path, source))))
    return hashlib.sha256(source).digest(), imported


@functools.cache
def _source_digest(path: Path) -> str:
    """A digest of a file and of all the files of this package that it imports, directly or not.

    A package's `__init__.py` is followed like any other file, so a re-exported name is tracked too.
    """
    seen = {path}
    pending = [path]
    while pending:
        _, imported = _scan(pending.pop())
        pending += imported - seen
        seen |= imported
    return hashlib.sha256(b"".join(_scan(file)[0] for file in sorted(seen))).hexdigest()


class KernelCache(caching.NullCache):
    """One function's entries, behind the interface that Numba's dispatchers call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _path(self, signature: Any, codegen: Any) -> Path:
        source = _source_digest(Path(self._function.__code__.co_filename))
        module = self._function.__module__  # Loading an entry imports the module that saved it.
        key = (module, source, str(signature), codegen.magic_tuple(), numba.__version__, sys.version)
        return folder() / f"{self._function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # All that loaded code needs. Numba's `refresh` imports its whole compiler.
        try:
            entry = pickle.loads(self._path(signature, context.codegen()).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return compiler.CompileResult._rebuild(context, *entry)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__name__} holds an address of this process; pass it instead")
        with contextlib.suppress(OSError):
            path = self._path(signature, compiled.codegen)
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                draft.write_bytes(serialize.dumps(compiled._reduce()))
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
