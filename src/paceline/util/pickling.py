"""Pickles functions by value as cloudpickle does, but so that another process still finds their source.

cloudpickle gives such code the file name `<dynamic-code>`. Tracebacks and refusals could then name no line.
"""

import io
import linecache
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    """`cloudpickle.dumps`, keeping the name of each function's file, and the text of a notebook's cell."""
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """cloudpickle's, but for code objects."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not CodeType:
            return super().reducer_override(value)
        file = value.co_filename
        lines = [] if os.path.exists(file) else linecache.getlines(file)
        return _load_code, (*self.dispatch_table[CodeType](value), file, lines)


def _load_code(make: Callable[..., CodeType], arguments: tuple, file: str, lines: list[str]) -> CodeType:
    if lines:
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return make(*arguments).replace(co_filename=file)
