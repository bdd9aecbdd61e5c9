"""`listen_and_do` and `call`."""

import gc
import os
import pickle
import signal
import socket
import threading
import time
import weakref
from queue import SimpleQueue

import pytest
import torch
from support.endpoints import TRANSPORTS, child
from support.waiting import eventually

from paceline import Channel, Endpoint, PeerError, RemoteError, call, go, listen_and_do, parallel_for
from paceline.csp.services import client, protocol
from paceline.values import codec
from paceline.wire.address import Address

transports = pytest.mark.parametrize("transport", TRANSPORTS)


def client_of(service):
    return client._connection_pool().clients[Address.parse(service.address)]


@transports
def test_many_callers_share_one_connection_and_each_gets_its_own_answer(transport, request):
    if transport == "shm":
        request.getfixturevalue("shared_memory")
    barrier = threading.Barrier(20, timeout=60)

    def double(value):
        barrier.wait()
        return {"twice": value * 2}

    with listen_and_do(double, TRANSPORTS[transport]) as service:
        sent = [torch.randn(1 << size) for size in range(20)]
        answers = parallel_for(sent, lambda tensor: call(service.address, tensor))
        assert all(torch.equal(got["twice"], 2 * own) for got, own in zip(answers, sent, strict=True))
        assert client_of(service).connection.stream.transport == transport
        eventually(lambda: len(service._loop.connections) == 1)


@transports
def test_a_failure_reaches_its_caller_and_the_service_lives_on(transport):
    def fragile(request):
        if request == "exit":
            raise SystemExit("\udc80")
        return {"unsendable": print, "fine": None}[request]

    with listen_and_do(fragile, TRANSPORTS[transport]) as service:
        with pytest.raises(
            KeyError, match=rf"(?s){service.address} failed with KeyError: 7\n.*in fragile"
        ) as got:
            call(service.address, 7)
        copy = pickle.loads(pickle.dumps(got.value))
        assert isinstance(copy, RemoteError) and isinstance(copy, KeyError) and str(copy) == str(got.value)
        with pytest.raises(RemoteError, match="SystemExit"):
            call(service.address, "exit")
        with pytest.raises(TypeError, match="Cannot send value"):
            call(service.address, "unsendable")
        assert call(service.address, "fine") is None


def die_on_request(parent, address):
    service = listen_and_do(lambda dies: dies and os.kill(os.getpid(), signal.SIGKILL), address)
    call(parent, service.address)
    service.wait()


@transports
def test_a_dead_service_is_named_and_its_successor_is_reached(transport):
    news = SimpleQueue()
    with (
        listen_and_do(news.put) as parent,
        child(die_on_request, parent.address, TRANSPORTS[transport]) as process,
    ):
        address = news.get(timeout=60)
        assert call(address, False) is False
        with pytest.raises(PeerError, match=f"Lost the service at {address} .* may have acted"):
            call(address, True)
        process.join()
    with listen_and_do(abs, address):
        assert call(address, -1) == 1


def exit_during_a_request(parent):
    began = threading.Event()

    def answer_slowly(_):
        began.set()
        time.sleep(0.1)
        return "answered"

    call(parent, listen_and_do(answer_slowly).address)
    began.wait(60)


def test_a_child_process_answers_the_requests_under_way_before_it_exits():
    addresses = SimpleQueue()
    with listen_and_do(addresses.put) as parent, child(exit_during_a_request, parent.address) as process:
        assert call(addresses.get(timeout=60), None) == "answered"
        process.join(60)
        assert process.exitcode == 0


def serve_while_a_thread_runs(parent):
    began = threading.Event()

    def answer_slowly(_):
        began.set()
        time.sleep(0.1)
        return "answered"

    def outlive_the_main_thread():
        threading.main_thread().join()
        call(parent, services[0].address)
        began.wait(10)

    services = [listen_and_do(answer_slowly) for _ in range(2)]  # Neither may wait for the other's end.
    threading.Thread(target=outlive_the_main_thread).start()


def test_a_child_process_serves_until_its_last_thread_has_ended():
    addresses = SimpleQueue()
    with listen_and_do(addresses.put) as parent, child(serve_while_a_thread_runs, parent.address) as process:
        assert call(addresses.get(timeout=60), None) == "answered"
        process.join(60)
        assert process.exitcode == 0


def test_a_channel_in_a_request_that_was_not_sent_is_let_go():
    with listen_and_do(abs) as service:
        pass
    replies = Channel(1)
    ref = weakref.ref(replies._ref)
    with pytest.raises(PeerError, match="was not sent"):
        call(service.address, {"replies": replies})
    del replies
    eventually(lambda: gc.collect() >= 0 and ref() is None)  # The thread that connected may still hold it.


def test_what_is_no_service_is_named():
    with socket.socket() as silent, Endpoint() as endpoint:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(PeerError, match=r"No service answers at 127.* not sent"):
            call(f"127.0.0.1:{silent.getsockname()[1]}", 1)
        with pytest.raises(PeerError, match="endpoint, not its service"):
            call(endpoint.address, 1)


def test_requests_past_the_bound_wait_with_their_callers_and_late_answers_are_dropped(monkeypatch):
    gate, seen = threading.Event(), []
    monkeypatch.setattr(protocol, "MAX_CALLS", 2)
    with listen_and_do(lambda value: (seen.append(value), value and gate.wait(60), value)[2]) as service:
        call(service.address, 0)
        for value, fate in [(1, "may have acted"), (2, "may have acted"), (3, "was not sent")]:
            with pytest.raises(TimeoutError, match=f"within 0.02 s.*{fate}"):
                call(service.address, value, timeout=0.02)
        patient = go(call, service.address, 4)
        gate.set()
        assert patient.result(60) == 4
    assert sorted(seen) == [0, 1, 2, 4]


def test_a_tensor_may_be_changed_after_a_timeout():
    sums, tensor = [], torch.ones(4 << 20)
    with listen_and_do(lambda value: sums.append(float(value.sum()))) as service:
        call(service.address, torch.zeros(1))
        with service._loop.lock:
            with pytest.raises(TimeoutError, match="did not answer"):
                call(service.address, tensor, timeout=0)
            tensor.zero_()
        eventually(lambda: sums == [0, 4 << 20])


def test_a_value_that_the_service_cannot_make_fails_one_call(monkeypatch):
    with listen_and_do(abs) as service:
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="'novel' is not a kind"):
            patch.setattr(codec, "encode", lambda _: (b"\x92\xa5novel\x01", [memoryview(bytes(3 << 20))]))
            call(service.address, 0)
        assert call(service.address, -2) == 2


def test_a_handler_may_call_and_close_its_own_service():
    def count(n):
        if n:
            return 1 + call(service.address, n - 1)
        service.close()
        time.sleep(0.02)
        return 0

    service = listen_and_do(count)
    assert call(service.address, 10) == 10 and service.wait(60)
    with pytest.raises(PeerError, match=service.address):
        call(service.address, 0)


def test_closing_gives_up_on_a_handler_that_never_ends():
    began, gate = threading.Event(), threading.Event()
    service = listen_and_do(lambda _: (began.set(), gate.wait(60)))
    stuck = go(call, service.address, 0)
    began.wait(60)
    service.close(timeout=0.01)
    assert isinstance(stuck.exception(60), PeerError)
    gate.set()


def test_handlers_inherit_the_grad_mode():
    with torch.no_grad():
        service = listen_and_do(lambda _: torch.is_grad_enabled())
    with service:
        assert call(service.address, None) is False
