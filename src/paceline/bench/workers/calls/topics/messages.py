"""Endpoints, services and the codec, beside pickle on a Unix socket."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Client, Listener
from typing import Any

import torch.distributed as dist

import paceline
from paceline.bench.workers.calls.inputs import records, small_tensors
from paceline.bench.workers.calls.pairs import Calls, pair
from paceline.cluster.address import LOOPBACK

_of_two = partial(pair, peer="pickle, socket", ranks=2)


def _exchange(value: Any) -> Any:
    """Give the other rank a value, and return the one that it gives."""
    both = [None, None]
    dist.all_gather_object(both, value)
    return both[1 - dist.get_rank()]


@contextlib.contextmanager
def _connected(is_ours: bool) -> Iterator[tuple[Callable[[int, Any], None], Callable[[int], Any]]]:
    """Connect the two ranks, and give the functions that send and receive by key."""
    if is_ours:
        with paceline.Endpoint() as endpoint:
            yield partial(endpoint.send, _exchange(endpoint.address)), endpoint.recv
        return
    with Listener(family="AF_UNIX") as listener:
        address = _exchange(listener.address)
        early: dict[int, Any] = {}  # What has come before it was asked for.
        connection = listener.accept() if dist.get_rank() == 0 else Client(address)
        with connection:

            def recv(key: int) -> Any:
                while key not in early:
                    early.update(pickle.loads(connection.recv_bytes()))
                return early.pop(key)

            yield lambda key, value: connection.send_bytes(pickle.dumps({key: value}, protocol=5)), recv


def _round_trips(is_ours: bool, value: Any) -> Calls:
    with _connected(is_ours) as (send, recv):

        def round_trip() -> Any:
            if dist.get_rank():
                received = recv(0)
                send(0, received)
                return received
            send(0, value)
            return recv(0)

        yield round_trip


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
    with _connected(is_ours) as (send, recv):

        def call() -> list[int]:
            if dist.get_rank():
                received = [recv(key) for key in reversed(range(count))]
                send(-1, received)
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
        address = _exchange(service.address)
        if dist.get_rank() == 0:
            yield partial(paceline.call, address, value)
        else:
            yield lambda: value  # This rank's service answers on threads of its own.


@pair("Endpoint: make, send and close", peer="a TCP socket", unit="endpoints", small=1, large=2)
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

    call = ours if is_ours else theirs
    yield lambda: list(map(call, range(count)))
