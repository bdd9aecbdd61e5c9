"""The candidates between threads in `paceline bench channel`."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

import paceline
from paceline.bench.harness.worker import seconds_per_call

_STREAM_CAPACITY = 128
_MIN_CALLS = {"stream": 20_000, "round trip": 1000}  # So that starting a thread counts for little.


class ThreadsWorker:
    """Passes values between two of its threads, for both candidates."""

    def time(self, candidate: str, pattern: str, kind: str, calls: int) -> float:
        """The seconds for one value.

        Args:
            candidate: `"Channel"` or `"queue.Queue"`.
            pattern: `"stream"` or `"round trip"`.
            kind: `"int"` or `"moved tensor"`.
            calls: How many values to pass, at least.
        """
        value = 7 if kind == "int" else torch.empty(1 << 18)
        is_stream = pattern == "stream"
        calls = max(calls, _MIN_CALLS[pattern])
        put, get = _open(candidate, _STREAM_CAPACITY if is_stream else 1)
        put_back, get_back = _open(candidate, 1)

        def produce() -> None:
            put(value)

        def round_trip() -> None:
            put(value)
            get_back()

        def echo() -> None:
            put_back(get())

        in_this_thread = get if is_stream else round_trip
        in_other_thread = produce if is_stream else echo
        thread = threading.Thread(target=seconds_per_call, args=(in_other_thread, calls))
        start = time.perf_counter()
        thread.start()
        seconds_per_call(in_this_thread, calls)
        thread.join()
        return (time.perf_counter() - start) / calls


def _open(candidate: str, capacity: int) -> tuple[Callable[[Any], None], Callable[[], Any]]:
    """The functions that put and get. Both candidates put through a lambda, which costs them the same."""
    if candidate == "Channel":
        channel = paceline.Channel(capacity)
        return lambda value: channel.send(value, move=True), channel.recv
    fifo: queue.Queue = queue.Queue(capacity)
    return lambda value: fifo.put(value), fifo.get
