"""What a caller and a service say to each other. The frames' parts are the codec's.

A caller numbers its requests, and answers come in any order. It has at most `MAX_CALLS` unanswered, and
starts one only while those hold less than `WINDOW` bytes: so one request of any size passes.
"""

import builtins
import functools
import traceback
from collections.abc import Callable, Generator
from typing import Any

from msgspec import Struct

from paceline.errors import PacelineError
from paceline.values import codec
from paceline.wire.connection import BadFrame

SERVICE = "service"
MAX_CALLS = 1024
WINDOW = 256 << 20
_MAX_TEXT = 64 << 10
_SCRAP_BYTES = 1 << 20
_KINDS = (
    *("KeyError", "IndexError", "LookupError", "ValueError", "TypeError", "AttributeError", "AssertionError"),
    *("ZeroDivisionError", "ArithmeticError", "FileNotFoundError", "PermissionError", "NotImplementedError"),
)


class Request(Struct, array_like=True):
    number: int
    header: bytes


class Answer(Struct, array_like=True, tag=0):
    number: int
    header: bytes


class Failure(Struct, array_like=True, tag=1):
    """`kind` is the nearest built-in class that a caller may catch it as."""

    number: int
    kind: str
    summary: str
    trace: str

    @classmethod
    def of(cls, number: int, error: BaseException) -> "Failure":
        kind = next((kind for kind in _KINDS if isinstance(error, getattr(builtins, kind))), "")
        report = traceback.TracebackException.from_exception(error)
        texts = "".join(report.format_exception_only())[:_MAX_TEXT], "".join(report.format())[-_MAX_TEXT:]
        summary, trace = (text.rstrip().encode(errors="backslashreplace").decode() for text in texts)
        return cls(number, kind, summary.partition("\n")[0], trace)


class Closing(Struct, array_like=True, tag=2):
    """The service will not start this request."""

    number: int


class RemoteError(PacelineError):
    """A service's handler raised. Where that was a common built-in error, this is one too."""

    _kind = ""

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> Any:
        return remote_error, (self._kind, str(self))


def remote_error(kind: str, message: str) -> RemoteError:
    return (_mixed_with(kind) if kind in _KINDS else RemoteError)(message)


@functools.cache
def _mixed_with(kind: str) -> type[RemoteError]:
    members = {"_kind": kind, "__module__": "paceline"}
    return type("RemoteError", (RemoteError, getattr(builtins, kind)), members)


def incoming(header: bytes, lengths: list[int]) -> Generator[memoryview, None, Callable[[], Any]]:
    """Yield memory for a value's parts, and return the function that makes it.

    A value that this process cannot make fails only its own call: its bytes are skipped, and that raises.
    """
    try:
        parts, finish = codec.prepare(header, lengths)
    except codec.CodecError as error:
        if (total := sum(lengths)) > codec.MAX_MESSAGE_BYTES:
            raise BadFrame(f"it announced a value of {total:,} bytes") from None
        scrap = memoryview(bytearray(min(total, _SCRAP_BYTES)))
        parts_left = (scrap[: total - start] for start in range(0, total, _SCRAP_BYTES))
        finish = functools.partial(_throw, error)
        yield from parts_left
    else:
        yield from parts
    return finish


def _throw(error: Exception) -> None:
    raise error
