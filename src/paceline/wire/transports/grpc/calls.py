"""The gRPC carrier: each stream is one call of wire.proto's `Connect`."""

import contextlib
import functools
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

from paceline.errors import PacelineError
from paceline.wire import handshake
from paceline.wire.address import Address
from paceline.wire.stream import READS, Stream
from paceline.wire.transports.grpc import tls as grpc_tls
from paceline.wire.transports.grpc.stream import MAX_CHUNK_BYTES, GrpcStream

_METHOD = "/paceline.v1.Wire/Connect"
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_CHUNK_BYTES + 5,  # With its tag and length.
    # A peer that answers nothing is given up after about ten seconds, as over TCP.
    "grpc.keepalive_time_ms": 4000,
    "grpc.keepalive_timeout_ms": 6000,
    "grpc.http2.ping_timeout_ms": 6000,
    "grpc.http2.max_pings_without_data": 0,
}
_CALLER_OPTIONS = _OPTIONS | {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.service_config_disable_resolution": 1,
    "grpc.use_local_subchannel_pool": 1,  # Or a new call would wait out the backoff of a failed one.
}
_LISTENER_OPTIONS = _OPTIONS | {
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.max_concurrent_streams": 16,  # On one connection. Each has threads before it has proved anything.
}
_PATIENCE = "grpc.server_handshake_timeout_ms", "grpc.max_connection_idle_ms"  # For a caller with no call.
# gRPC's fork handlers would pause our calls around each fork, and it logs what we raise.
_SETTINGS = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}


def call(address: Address, seconds: float) -> Stream:
    """A stream on which the listener has begun to speak."""
    grpc, target, options = _grpc(), f"dns:///{address._replace(scheme='')}", list(_CALLER_OPTIONS.items())
    if is_secure := grpc_tls.is_needed(address):
        credentials = grpc.ssl_channel_credentials(grpc_tls.authority(address))
        channel = grpc.secure_channel(target, credentials, options)
    else:
        channel = grpc.insecure_channel(target, options)
    stream = GrpcStream(lambda: answers.cancel())
    answers = channel.stream_stream(_METHOD, response_deserializer=stream.deliver)(stream.outgoing())

    def listen() -> None:
        with channel:
            stream.take_in(_with_os_errors(answers))
        stream.finish()

    _Daemons().submit(listen)
    with contextlib.ExitStack() as stack:
        stack.callback(stream.close)
        stack.callback(answers.cancel)
        poll = select.poll()
        poll.register(stream.fileno(), stream.want(READS))
        if not poll.poll(1000 * seconds):
            raise TimeoutError(f"it did not answer within {seconds:g} s")
        if stream.failure:
            raise _diagnosis(address, stream.failure, is_secure)
        stack.pop_all()
    return stream


class Server:
    """Gives `welcome` a stream for each call. gRPC adopts no socket, so it takes the place of `bind`'s."""

    def __init__(
        self, address: Address, bind: Callable[[], socket.socket], welcome: Callable[[Stream], None]
    ) -> None:
        grpc, credentials = _grpc(), None
        if grpc_tls.is_needed(address):
            credentials = grpc.ssl_server_credentials([grpc_tls.identity(address)])
        options = _LISTENER_OPTIONS | dict.fromkeys(_PATIENCE, int(1000 * handshake.SECONDS))
        self._server = grpc.server(_Daemons(), [_Wire(welcome)], options=list(options.items()))
        with bind() as placeholder:
            self.place = Address("", *placeholder.getsockname()[:2])
        try:
            if credentials:
                self._server.add_secure_port(str(self.place), credentials)
            else:
                self._server.add_insecure_port(str(self.place))
        except RuntimeError:
            raise OSError(
                f"gRPC cannot listen on {self.place}. Set GRPC_VERBOSITY=ERROR to see why."
            ) from None
        self._server.start()
        self._process = os.getpid()

    def close(self) -> None:
        """Free the port. Calls go on until their streams are closed."""
        if self._process == os.getpid() and threading.main_thread().is_alive():
            # `stop` starts a thread to wait for them, which is a daemon only if its starter is.
            _Daemons().submit(self._server.stop, threading.TIMEOUT_MAX).result()


class _Daemons(Executor):
    """A thread for each task. Those of a `ThreadPoolExecutor` would keep the process from exiting."""

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()

        def run() -> None:
            try:
                future.set_result(task(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
                raise

        threading.Thread(target=run, name="paceline-grpc", daemon=True).start()
        return future


class _Wire:
    """The service, as a `grpc.GenericRpcHandler`."""

    def __init__(self, welcome: Callable[[Stream], None]) -> None:
        self._welcome = welcome

    def service(self, details: Any) -> Any:
        if details.method != _METHOD:
            return None
        stream: GrpcStream

        def answer(requests: Iterator[object], context: Any) -> Iterator[bytes]:
            nonlocal stream
            stream = GrpcStream(context.cancel)
            if not context.add_callback(stream.finish):
                stream.finish()
            _Daemons().submit(stream.take_in, _with_os_errors(requests))
            self._welcome(stream)
            return stream.outgoing()

        return _grpc().stream_stream_rpc_method_handler(answer, lambda chunk: stream.deliver(chunk))


def _with_os_errors(messages: Iterator[object]) -> Iterator[object]:
    try:
        yield from messages
    except _grpc().RpcError as error:
        cause = f"{error.code().name}: {error.details()}" if hasattr(error, "code") else "it went away"
        raise ConnectionResetError(cause) from None


def _diagnosis(address: Address, failure: OSError, is_secure: bool) -> Exception:
    """Why a call ended before its first byte. gRPC tells the causes apart only in its words."""
    words = str(failure).lower()
    if "connection refused" in words:
        return ConnectionRefusedError("nothing listens there")
    if words.startswith("unimplemented"):
        return handshake.Refused(f"Cannot talk to {address}: it serves gRPC, but is not Paceline.")
    if "verif" in words or "peer name" in words:
        return handshake.Refused(
            f"Cannot talk to {address}: its certificate must be in date, name {address.host} "
            f"and be signed by the authority in {grpc_tls.CA} ({failure})."
        )
    tls = "with TLS" if is_secure else f"without TLS (else set {grpc_tls.CA})"
    return ConnectionError(f"it must listen on grpc:// {tls}, and the call failed with {failure}")


def _grpc() -> Any:
    grpc, process = _started()
    if process != os.getpid():
        raise PacelineError(
            "grpc:// was in use before this process was forked, and gRPC does not survive a fork. "
            'Start the process with the "spawn" method, or use tcp://.'
        )
    return grpc


@functools.cache
def _started() -> tuple[Any, int]:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        import grpc
    except ImportError:
        raise PacelineError("grpc:// needs gRPC. Install it with `pip install grpcio`.") from None
    return grpc, os.getpid()
