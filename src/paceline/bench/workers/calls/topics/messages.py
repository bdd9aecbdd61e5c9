"""Endpoints, services and the codec, beside pickle on a Unix socket."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Client, Listener
from typing import Any

import torch.distributed as dist

import paceline
from paceline.bench.workers.calls.pairs import Calls, case, records, small_tensors
from paceline.cluster.address import LOOPBACK

_of_two = partial(case, peer="pickle, socket", ranks=2)


def _theirs(value: Any) -> Any:
    """What the other rank gives."""
    dist.all_gather_object(both := [None, None], value)
    return both[1 - dist.get_rank()]


@contextlib.contextmanager
def _line(is_ours: bool) -> Iterator[tuple[Callable[[int, Any], None], Callable[[int], Any]]]:
    """What sends to the other rank by key, and what receives from it."""
    if is_ours:
        with paceline.Endpoint() as endpoint:
            yield partial(endpoint.send, _theirs(endpoint.address)), endpoint.recv
        return
    with Listener(family="AF_UNIX") as listener:
        address, early = _theirs(listener.address), dict[int, Any]()
        with Client(address) if dist.get_rank() else listener.accept() as line:

            def recv(key: int) -> Any:
                while key not in early:
                    early.update(pickle.loads(line.recv_bytes()))
                return early.pop(key)

            yield lambda key, value: line.send_bytes(pickle.dumps({key: value}, 5)), recv


def _round_trips(is_ours: bool, value: Any) -> Calls:
    with _line(is_ours) as (send, recv):

        def trip() -> Any:
            if dist.get_rank():
                send(0, received := recv(0))
                return received
            send(0, value)
            return recv(0)

        yield trip


@_of_two("Endpoint: nested plain values", unit="records", small=1, large=503)
def _nested(is_ours: bool, count: int) -> Calls:
    return _round_trips(is_ours, records(count))


@_of_two("Endpoint: a list of floats", unit="floats", small=7, large=5_003)
def _floats(is_ours: bool, count: int) -> Calls:
    return _round_trips(is_ours, [n / 7 for n in range(count)])


@_of_two("Endpoint: a dict of small arrays", unit="arrays", small=3, large=113)
def _arrays(is_ours: bool, count: int) -> Calls:
    return _round_trips(is_ours, {str(n): each.numpy() for n, each in enumerate(small_tensors(count))})


@_of_two("Endpoint: a dict of small tensors", unit="tensors", small=3, large=31)
def _tensors(is_ours: bool, count: int) -> Calls:
    return _round_trips(is_ours, {str(n): each for n, each in enumerate(small_tensors(count))})


@_of_two("Endpoint: many keys, received backwards", unit="keys", small=3, large=113)
def _keys(is_ours: bool, count: int) -> Calls:
    with _line(is_ours) as (send, recv):

        def call() -> list[int]:
            if dist.get_rank():
                send(-1, received := [recv(key) for key in reversed(range(count))])
                return received
            for key in range(count):
                send(key, key)
            return recv(-1)

        yield call


@_of_two("service: call", unit="records", small=1, large=503)
def _call(is_ours: bool, count: int) -> Calls:
    value = records(count)
    if not is_ours:
        yield from _round_trips(is_ours, value)
        return
    with paceline.listen_and_do(lambda given: given) as service:
        address = _theirs(service.address)
        yield (lambda: value) if dist.get_rank() else partial(paceline.call, address, value)


@case("Endpoint: make, send and close", "a TCP socket", "endpoints", 1, 2)
def _making(is_ours: bool, count: int) -> Calls:
    def ours(value: int) -> int:
        with paceline.Endpoint() as endpoint:
            endpoint.send(endpoint.address, 0, value)
            return endpoint.recv(0)

    def theirs(value: int) -> int:
        with (
            Listener((LOOPBACK, 0)) as listener,
            Client(listener.address) as sender,
            listener.accept() as receiver,
        ):
            sender.send(value)
            return receiver.recv()

    yield lambda: list(map(ours if is_ours else theirs, range(count)))
