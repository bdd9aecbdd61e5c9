"""Asks a server how it is. This needs no PyTorch, so that `paceline status` starts quickly."""

import contextlib
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any

from paceline.errors import PacelineError
from paceline.store.protocol import SERVICE, Answers, Status
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.dial import dial
from paceline.wire.loop import Loop

RATES = ("pushes", "pulls", "bytes_in", "bytes_out")


def status(address: Address, interval: float, timeout: float) -> dict[str, Any]:
    """The server's figures, with rates between two samples; or the `problems` that make it unreachable."""
    try:
        with contextlib.closing(_Probe(address, timeout)) as probe:
            before = probe.sample()
            sleep(interval)
            after = probe.sample()
    except (OSError, UnicodeError, BadFrame, PacelineError, ImportError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        return {"address": str(address), "health": "unreachable", "problems": [cause]}
    seconds = after["seconds"] - before["seconds"]
    return {
        "address": str(address),
        "health": "degraded" if after["problems"] else "ok",
        **after,
        "mean_staleness": after["total_staleness"] / max(after["async_pushes"], 1),
        "per_second": {name: (after[name] - before[name]) / seconds for name in RATES},
    }


class _Probe:
    """A connection that joins no crew, so that the server's workers never wait for it."""

    def __init__(self, address: Address, timeout: float) -> None:
        stream = dial(address._replace(scheme=address.scheme or "tcp"), SERVICE, timeout)
        self._timeout, self._loop = timeout, Loop()
        self._outcomes: list[Any] = []
        with self._loop.lock:
            self._connection = Connection(stream, self._loop, self, Answers)

    def sample(self) -> dict[str, Any]:
        deadline = monotonic() + self._timeout
        with self._loop.lock:
            self._connection.send([(0, Status())], [b"", b""])
        while not self._outcomes:
            if (left := deadline - monotonic()) <= 0:
                raise TimeoutError(f"it did not answer within {self._timeout:g} s")
            self._loop.turn(left)
        if isinstance(outcome := self._outcomes.pop(0), BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        self._loop.close()

    def receive(self, message: Answers, lengths: list[int]) -> Iterator[memoryview]:
        if any(lengths):
            raise BadFrame("it sent data that was not asked for")
        self._outcomes += [failure.error() if failure else result for _, failure, result in message]
        return iter(())

    def drained(self) -> None:
        pass

    def lost(self, cause: BaseException) -> None:
        self._outcomes.append(cause)
