"""The messages between a service and its callers. A value's codec parts are the frame's parts.

A caller numbers its requests, and replies come in any order. It has at most `MAX_CALLS` unanswered, and
starts one only while those hold less than `WINDOW_BYTES`: so one request of any size passes.
"""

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
WINDOW_BYTES = 256 << 20
_MAX_TEXT = 64 << 10
_SCRAP_BYTES = 1 << 20

# The built-in errors that a caller can catch as such, by the names that are sent. Subclasses come first.
_CATCHABLE: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        KeyError,
        IndexError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        AssertionError,
        ZeroDivisionError,
        ArithmeticError,
        FileNotFoundError,
        PermissionError,
        NotImplementedError,
    )
}


class CallRequest(Struct, array_like=True):
    """Asks for the service's function of a value."""

    number: int
    header: bytes


class CallResult(Struct, array_like=True, tag=0):
    """What the function returned."""

    number: int
    header: bytes


class CallFailure(Struct, array_like=True, tag=1):
    """What the function raised. `kind` names the nearest built-in class that it can be caught as, if any."""

    number: int
    kind: str
    summary: str
    trace: str

    @classmethod
    def of(cls, number: int, error: BaseException) -> "CallFailure":
        """The reply to the request `number`, which ended with `error`."""
        kind = next((name for name, base in _CATCHABLE.items() if isinstance(error, base)), "")
        report = traceback.TracebackException.from_exception(error)
        summary, _, _ = _sendable("".join(report.format_exception_only())[:_MAX_TEXT]).partition("\n")
        trace = _sendable("".join(report.format())[-_MAX_TEXT:])
        return cls(number, kind, summary, trace)


class CallRejected(Struct, array_like=True, tag=2):
    """The service is closing, and will not start this request."""

    number: int


CallReply = CallResult | CallFailure | CallRejected


class RemoteError(PacelineError):
    """A service's handler raised. The message has the remote traceback.

    If that was a common built-in error, such as `KeyError` or `ValueError`, this is an instance of it too.
    """

    _kind = ""

    def __str__(self) -> str:
        return str(self.args[0])  # A `KeyError` would add quotes.

    def __reduce__(self) -> Any:
        return remote_error, (self._kind, str(self))


def remote_error(kind: str, message: str) -> RemoteError:
    """The error for a `CallFailure` of this kind. Pickles refer to this function by name."""
    error_class = _remote_error_class(kind) if kind in _CATCHABLE else RemoteError
    return error_class(message)


def receive_value(header: bytes, lengths: list[int]) -> Generator[memoryview, None, Callable[[], Any]]:
    """Yield memory for a value's parts, and return the function that makes the value.

    A value that this process cannot make fails only its own call: its bytes are skipped, and that raises.
    """
    try:
        parts, finish = codec.prepare(header, lengths)
    except codec.CodecError as error:
        total = sum(lengths)
        if total > codec.MAX_MESSAGE_BYTES:
            raise BadFrame(f"it announced a value of {total:,} bytes") from None
        scrap = memoryview(bytearray(min(total, _SCRAP_BYTES)))
        for start in range(0, total, _SCRAP_BYTES):
            yield scrap[: total - start]
        return functools.partial(_raise, error)
    yield from parts
    return finish


@functools.cache
def _remote_error_class(kind: str) -> type[RemoteError]:
    return type("RemoteError", (RemoteError, _CATCHABLE[kind]), {"_kind": kind, "__module__": "paceline"})


def _sendable(text: str) -> str:
    """Text with no lone surrogates, which MessagePack cannot hold."""
    return text.rstrip().encode(errors="backslashreplace").decode()


def _raise(error: Exception) -> None:
    raise error
