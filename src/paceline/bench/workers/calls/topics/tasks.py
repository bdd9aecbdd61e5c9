"""Channels and tasks in one process, beside the standard library's."""

import contextlib
import multiprocessing.connection
import operator
import pickle
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import paceline
from paceline.bench.workers.calls.pairs import Calls, case, records

_THREADS = 32  # As many as a loop of ours starts with.


@case("Channel: make, send and recv", "queue.Queue", "channels", 1, 211)
def _making(is_ours: bool, count: int) -> Calls:
    def ours(value: int) -> int:
        (channel := paceline.Channel(1)).send(value)
        return channel.recv()

    def theirs(value: int) -> int:
        (line := queue.Queue[int](1)).put(value)
        return line.get()

    yield lambda: list(map(ours if is_ours else theirs, range(count)))


@case("Channel: fill and drain", "queue.Queue", "values", 3, 1_013)
def _buffer(is_ours: bool, count: int) -> Calls:
    channel, line = paceline.Channel(count), queue.Queue[int](count)
    put, get = (channel.send, channel.recv) if is_ours else (line.put, line.get)

    def call() -> list[int]:
        for value in range(count):
            put(value)
        return [get() for _ in range(count)]

    yield call


@case("Channel: nested plain values", "queue.Queue, pickle", "records", 1, 503)
def _nested(is_ours: bool, count: int) -> Calls:
    """Both give the receiver a copy of its own."""
    value, channel, line = records(count), paceline.Channel(1), queue.Queue[bytes](1)

    def ours() -> Any:
        channel.send(value)
        return channel.recv()

    def theirs() -> Any:
        line.put(pickle.dumps(value))
        return pickle.loads(line.get())

    yield ours if is_ours else theirs


@case("Channel: select with one ready", "connection.wait", "channels", 2, 37)
def _select(is_ours: bool, count: int) -> Calls:
    if is_ours:
        channels = [paceline.Channel(1) for _ in range(count)]

        def ours() -> Any:
            channels[-1].send(7)
            return paceline.select(*(channel.receiving() for channel in channels))[1]

        yield ours
        return
    with contextlib.ExitStack() as stack:
        pipes = [list(map(stack.enter_context, multiprocessing.Pipe())) for _ in range(count)]

        def theirs() -> Any:
            pipes[-1][1].send(7)
            ready: Any = multiprocessing.connection.wait([receiver for receiver, _ in pipes])
            return ready[0].recv()

        yield theirs


@case("tasks: go", "ThreadPoolExecutor", "tasks", 1, 53)
def _go(is_ours: bool, count: int) -> Calls:
    with ThreadPoolExecutor(_THREADS) as pool:
        start: Any = paceline.go if is_ours else pool.submit
        yield lambda: [task.result() for task in [start(abs, n) for n in range(count)]]


@case("tasks: parallel_for", "ThreadPoolExecutor", "items", 3, 211)
def _parallel_for(is_ours: bool, count: int) -> Calls:
    with ThreadPoolExecutor(_THREADS) as pool:
        yield (
            lambda: paceline.parallel_for(range(count), abs) if is_ours else list(pool.map(abs, range(count)))
        )


@case("tasks: parallel_do of 1 ms waits", "ThreadPoolExecutor", "tasks", 2, 53)
def _parallel_do(is_ours: bool, count: int) -> Calls:
    def wait(value: int) -> int:
        time.sleep(0.001)
        return value

    waits = [partial(wait, n) for n in range(count)]
    with ThreadPoolExecutor(_THREADS) as pool:
        yield lambda: paceline.parallel_do(*waits) if is_ours else list(pool.map(operator.call, waits))
