"""The disk cache of compiled kernels.

Numba's own cache misses a change to a callee in another file, and processes that fill it at once can swap
each other's entries. Here an entry is one file, written atomically and named after all that its code
depends on. A cache that cannot be read or written costs only the time to compile.
"""

import ast
import functools
import hashlib
import importlib.util
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from paceline.fileio.atomic import atomic_write

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent.parent
_IMPORTED_AT = time.time()
# Sub-packages that hold nothing that compiled code calls or reads, so that editing them recompiles nothing.
_UNTRACKED_PACKAGES = ("_torch", "fileio")


def folder() -> Path:
    """The folder that holds the cache: `PACELINE_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("PACELINE_CACHE") or platformdirs.user_cache_dir("paceline"))


def _read_source(path: Path) -> bytes:
    """Read a source file. Raises `OSError` if it has changed since this process began.

    Such a file may not be the code that the process runs, so nothing is cached under its digest.
    """
    source = path.read_bytes()
    if path.stat().st_ctime > _IMPORTED_AT:
        raise OSError(f"{path} has changed.")
    return source


def _file_of(module: str) -> Path | None:
    """The source file of one of this package's tracked modules or sub-packages, or None for any other."""
    top, *parts = module.split(".")
    if top != _PACKAGE.name or not parts or parts[0] in _UNTRACKED_PACKAGES:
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
    source = _read_source(path)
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
    """The cache entries of one function, behind the interface that Numba's dispatchers call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _path(self, signature: Any, codegen: Any) -> Path:
        functions = self._function, *getattr(self._function, "inlined_functions", ())  # See `variant`.
        sources = [_source_digest(Path(function.__code__.co_filename)) for function in functions]
        module = self._function.__module__  # Loading an entry imports the module that saved it.
        key = (module, sources, str(signature), codegen.magic_tuple(), numba.__version__, sys.version)
        return folder() / f"{self._function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function for a signature, or None if it must be compiled."""
        # This is all that loaded code needs. Numba's usual `context.refresh()` imports its whole compiler.
        rtsys.initialize(context)
        try:
            entry = pickle.loads(self._path(signature, context.codegen()).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            logger.debug("Compiling %s, which is not in the cache.", self._function.__name__)
            return None
        return compiler.CompileResult._rebuild(context, *entry)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store a newly compiled function, if the cache can be written."""
        if compiled.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__name__} holds an address of this process; pass it instead")
        try:
            path = self._path(signature, compiled.codegen)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(path, durable=False) as temporary:
                temporary.write_bytes(serialize.dumps(compiled._reduce()))
        except OSError as error:
            logger.info("%s is not cached: %s", self._function.__name__, error)
