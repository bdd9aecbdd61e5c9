"""The contenders between threads in `paceline bench channel`."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

import paceline
from paceline.bench.harness.worker import seconds_each

_STREAM_CAPACITY = 128
_MIN_REPEATS = {"stream": 20_000, "round trip": 1000}  # So that starting a thread counts for little.


def _line(name: str, capacity: int) -> tuple[Callable[[Any], None], Callable[[], Any]]:
    if name == "Channel":
        channel = paceline.Channel(capacity)
        return lambda value: channel.send(value, move=True), channel.recv
    peer: queue.Queue = queue.Queue(capacity)
    return lambda value: peer.put(value), peer.get


class Player:
    def time(self, name: str, pattern: str, kind: str, repeats: int) -> float:
        value, is_stream = 7 if kind == "int" else torch.empty(1 << 18), pattern == "stream"
        repeats = max(repeats, _MIN_REPEATS[pattern])
        put, get = _line(name, _STREAM_CAPACITY if is_stream else 1)
        put_back, get_back = _line(name, 1)

        def trip() -> None:
            put(value)
            get_back()

        ours, theirs = (get, lambda: put(value)) if is_stream else (trip, lambda: put_back(get()))
        other = threading.Thread(target=seconds_each, args=(theirs, repeats))
        start = time.perf_counter()
        other.start()
        seconds_each(ours, repeats)
        other.join()
        return (time.perf_counter() - start) / repeats
