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
from paceline.bench.workers.calls.inputs import records
from paceline.bench.workers.calls.pairs import Calls, pair

_THREADS = 32  # As many as `parallel_for` starts with.


@pair("Channel: make, send and recv", peer="queue.Queue", unit="channels", small=1, large=211)
def _making(is_ours: bool, count: int) -> Calls:
    def ours(value: int) -> int:
        channel = paceline.Channel(1)
        channel.send(value)
        return channel.recv()

    def theirs(value: int) -> int:
        fifo = queue.Queue[int](1)
        fifo.put(value)
        return fifo.get()

    call = ours if is_ours else theirs
    yield lambda: list(map(call, range(count)))


@pair("Channel: fill and drain", peer="queue.Queue", unit="values", small=3, large=1_013)
def _buffer(is_ours: bool, count: int) -> Calls:
    channel = paceline.Channel(count)
    fifo = queue.Queue[int](count)
    put = channel.send if is_ours else fifo.put
    get = channel.recv if is_ours else fifo.get

    def call() -> list[int]:
        for value in range(count):
            put(value)
        return [get() for _ in range(count)]

    yield call


@pair("Channel: nested plain values", peer="queue.Queue, pickle", unit="records", small=1, large=503)
def _nested(is_ours: bool, count: int) -> Calls:
    """Both give the receiver a copy of its own."""
    value = records(count)
    channel = paceline.Channel(1)
    fifo = queue.Queue[bytes](1)

    def ours() -> Any:
        channel.send(value)
        return channel.recv()

    def theirs() -> Any:
        fifo.put(pickle.dumps(value))
        return pickle.loads(fifo.get())

    yield ours if is_ours else theirs


@pair("Channel: select with one ready", peer="connection.wait", unit="channels", small=2, large=37)
def _select(is_ours: bool, count: int) -> Calls:
    if is_ours:
        channels = [paceline.Channel(1) for _ in range(count)]

        def ours() -> Any:
            channels[-1].send(7)
            _, value = paceline.select(*(channel.receiving() for channel in channels))
            return value

        yield ours
        return
    with contextlib.ExitStack() as stack:
        pipes = [list(map(stack.enter_context, multiprocessing.Pipe())) for _ in range(count)]
        _, last_sender = pipes[-1]

        def theirs() -> Any:
            last_sender.send(7)
            ready: Any = multiprocessing.connection.wait([receiver for receiver, _ in pipes])
            return ready[0].recv()

        yield theirs


@pair("tasks: go", peer="ThreadPoolExecutor", unit="tasks", small=1, large=53)
def _go(is_ours: bool, count: int) -> Calls:
    with ThreadPoolExecutor(_THREADS) as pool:
        start: Any = paceline.go if is_ours else pool.submit

        def call() -> list[int]:
            tasks = [start(abs, n) for n in range(count)]
            return [task.result() for task in tasks]

        yield call


@pair("tasks: parallel_for", peer="ThreadPoolExecutor", unit="items", small=3, large=211)
def _parallel_for(is_ours: bool, count: int) -> Calls:
    with ThreadPoolExecutor(_THREADS) as pool:
        if is_ours:
            yield lambda: paceline.parallel_for(range(count), abs)
        else:
            yield lambda: list(pool.map(abs, range(count)))


@pair("tasks: parallel_do of 1 ms waits", peer="ThreadPoolExecutor", unit="tasks", small=2, large=53)
def _parallel_do(is_ours: bool, count: int) -> Calls:
    def wait(value: int) -> int:
        time.sleep(0.001)
        return value

    waits = [partial(wait, n) for n in range(count)]
    with ThreadPoolExecutor(_THREADS) as pool:
        if is_ours:
            yield lambda: paceline.parallel_do(*waits)
        else:
            yield lambda: list(pool.map(operator.call, waits))
