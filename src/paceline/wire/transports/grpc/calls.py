"""Starts and accepts the gRPC calls that carry streams."""

import contextlib
import functools
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

from paceline.errors import PacelineError
from paceline.util.threads import start_daemon
from paceline.wire import handshake
from paceline.wire.address import Address, bind
from paceline.wire.stream import READABLE, Stream
from paceline.wire.transports.grpc import tls
from paceline.wire.transports.grpc.stream import MAX_CHUNK_BYTES, MAX_PREFIX_BYTES, GrpcStream

_METHOD = "/paceline.v1.Wire/Connect"
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_CHUNK_BYTES + MAX_PREFIX_BYTES,
    # A peer that answers nothing is given up after about ten seconds, as over TCP.
    "grpc.keepalive_time_ms": 4000,
    "grpc.keepalive_timeout_ms": 6000,
    "grpc.http2.ping_timeout_ms": 6000,
    "grpc.http2.max_pings_without_data": 0,
}
_CLIENT_OPTIONS = _OPTIONS | {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.service_config_disable_resolution": 1,
    "grpc.use_local_subchannel_pool": 1,  # Or a new call would wait out the backoff of a failed one.
}
_SERVER_OPTIONS = _OPTIONS | {
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.max_concurrent_streams": 16,  # On one connection. Each has threads before it has proved anything.
}
# These bound how long a client that has started no call may stay.
_IDLE_OPTIONS = ("grpc.server_handshake_timeout_ms", "grpc.max_connection_idle_ms")
# gRPC's fork handlers would pause our calls around each fork, and it logs what we raise.
_ENVIRONMENT = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}


def connect(address: Address, seconds: float) -> Stream:
    """Start a call, and return its stream once the server has begun to speak.

    Raises:
        OSError: Nothing answered within `seconds`.
        Refused: The server is not Paceline's, or its certificate is not trusted.
    """
    grpc = _grpc()
    target = f"dns:///{address._replace(scheme='')}"
    options = list(_CLIENT_OPTIONS.items())
    is_secure = tls.is_needed(address)
    if is_secure:
        credentials = grpc.ssl_channel_credentials(tls.trusted_certificates(address))
        channel = grpc.secure_channel(target, credentials, options)
    else:
        channel = grpc.insecure_channel(target, options)
    stream = GrpcStream(lambda: call.cancel())
    call = channel.stream_stream(_METHOD, response_deserializer=stream.deliver)(stream.outgoing())

    def receive_all() -> None:
        with channel:
            stream.pull_incoming(_with_os_errors(call))
        stream.finish()

    start_daemon(receive_all, "grpc")
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(stream.close)
        on_failure.callback(call.cancel)
        poll = select.poll()
        poll.register(stream.fileno(), stream.set_interest(READABLE))
        if not poll.poll(1000 * seconds):
            raise TimeoutError(f"it did not answer within {seconds:g} s")
        if stream.failure:
            raise _explain(address, stream.failure, is_secure)
        on_failure.pop_all()
    return stream


class GrpcListener:
    """A gRPC server that passes `on_stream` a stream for each call.

    gRPC cannot adopt a socket. So `bound`, or a new socket, only reserves the port until gRPC binds it.

    Attributes:
        address: The numeric host and the port on which it listens.
    """

    def __init__(
        self, address: Address, bound: socket.socket | None, on_stream: Callable[[Stream], None]
    ) -> None:
        grpc = _grpc()
        credentials = None
        if tls.is_needed(address):
            credentials = grpc.ssl_server_credentials([tls.server_identity(address)])
        options = _SERVER_OPTIONS | dict.fromkeys(_IDLE_OPTIONS, int(1000 * handshake.TIMEOUT_SECONDS))
        self._server = grpc.server(_DaemonExecutor(), [_Servicer(on_stream)], options=list(options.items()))
        with bound or bind(address) as placeholder:
            host, port, *_ = placeholder.getsockname()
        self.address = Address("", host, port)
        try:
            if credentials:
                self._server.add_secure_port(str(self.address), credentials)
            else:
                self._server.add_insecure_port(str(self.address))
        except RuntimeError:
            advice = "Set GRPC_VERBOSITY=ERROR to see why."
            raise OSError(f"gRPC cannot listen on {self.address}. {advice}") from None
        self._server.start()
        self._pid = os.getpid()

    def close(self) -> None:
        """Free the port. Calls go on until their streams are closed."""
        if self._pid == os.getpid() and threading.main_thread().is_alive():
            # `stop` starts a thread to wait for the calls, which is a daemon only if its starter is.
            _DaemonExecutor().submit(self._server.stop, threading.TIMEOUT_MAX).result()


class _DaemonExecutor(Executor):
    """A daemon thread for each task. Those of a `ThreadPoolExecutor` would keep the process from exiting."""

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Start `task` on a new thread."""
        future: Future = Future()

        def run() -> None:
            try:
                future.set_result(task(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
                raise

        start_daemon(run, "grpc")
        return future


class _Servicer:
    """The service of wire.proto, as a `grpc.GenericRpcHandler`."""

    def __init__(self, on_stream: Callable[[Stream], None]) -> None:
        self._on_stream = on_stream

    def service(self, details: Any) -> Any:
        """The handler for one call, or None if it is of another method."""
        if details.method != _METHOD:
            return None
        stream: GrpcStream

        def answer(requests: Iterator[object], context: Any) -> Iterator[bytes]:
            nonlocal stream
            stream = GrpcStream(context.cancel)
            if not context.add_callback(stream.finish):
                stream.finish()
            start_daemon(partial(stream.pull_incoming, _with_os_errors(requests)), "grpc")
            self._on_stream(stream)
            return stream.outgoing()

        return _grpc().stream_stream_rpc_method_handler(answer, lambda chunk: stream.deliver(chunk))


def _with_os_errors(messages: Iterator[object]) -> Iterator[object]:
    """A call's messages, with its failure as the error that a socket would raise."""
    try:
        yield from messages
    except _grpc().RpcError as error:
        cause = f"{error.code().name}: {error.details()}" if hasattr(error, "code") else "it went away"
        raise ConnectionResetError(cause) from None


def _explain(address: Address, failure: OSError, is_secure: bool) -> Exception:
    """The error for a call that ended before its first byte. Only gRPC's text tells the causes apart."""
    text = str(failure).lower()
    if "connection refused" in text:
        return ConnectionRefusedError("nothing listens there")
    if text.startswith("unimplemented"):
        return handshake.Refused(f"Cannot talk to {address}: it serves gRPC, but is not Paceline.")
    if "verif" in text or "peer name" in text:
        return handshake.Refused(
            f"Cannot talk to {address}: its certificate must be in date, name {address.host} "
            f"and be signed by the authority in {tls.CA} ({failure})."
        )
    mode = "with TLS" if is_secure else f"without TLS (else set {tls.CA})"
    return ConnectionError(f"it must listen on grpc:// {mode}, and the call failed with {failure}")


def _grpc() -> Any:
    """The `grpc` module, if this process can use it."""
    grpc, importing_pid = _import_grpc()
    if importing_pid != os.getpid():
        raise PacelineError(
            "grpc:// was in use before this process was forked, and gRPC does not survive a fork. "
            'Start the process with the "spawn" method, or use tcp://.'
        )
    return grpc


@functools.cache
def _import_grpc() -> tuple[Any, int]:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        import grpc
    except ImportError:
        raise PacelineError("grpc:// needs gRPC. Install it with `pip install grpcio`.") from None
    return grpc, os.getpid()
