"""The candidates of `paceline bench wire`, each of which sends bytes to another process and gets them back.

The module needs only NumPy. Each worker imports its own library, so Ray's can run where PyTorch is absent.
"""

import multiprocessing
import os
import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import paceline
from paceline.bench.harness.worker import STORE_FILE_VARIABLE, seconds_per_call
from paceline.cluster.address import LOOPBACK


class RoundTripWorker:
    """One of a candidate's two ranks. Rank 0 sends, and rank 1 sends back what it received.

    A subclass gives `round_trip`, and overrides what it needs of `open`, `load`, `echo` and `close`.

    Attributes:
        address: Where the other rank reaches this one.
        peer: The other rank's `address`.
        payload: What `round_trip` sends.
        spinning_pid: A process of this candidate that keeps a core busy while it waits.
    """

    address: Any = None
    peer: Any = None
    payload: Any = None
    spinning_pid: int | None = None

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self.is_sender = self.rank == 0
        self._step = self.round_trip if self.is_sender else self.echo

    def rank_and_address(self) -> tuple[int, Any]:
        """This rank's entry in the argument of `connect`."""
        return self.rank, self.address

    def connect(self, addresses: dict[int, Any]) -> int | None:
        """Connect to the other rank, given the addresses by rank, and return `spinning_pid`."""
        self.peer = addresses[1 - self.rank]
        self.open()
        return self.spinning_pid

    def prepare(self, nbytes: int) -> None:
        """Make a payload of random bytes, and check that a first round trip returns them."""
        array = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
        self.load(array)
        returned = self._step()
        if self.is_sender and not np.array_equal(np.frombuffer(returned, np.uint8), array):
            raise RuntimeError("What came back is not what was sent.")

    def time(self, calls: int) -> float:
        """The seconds of one round trip. Only the sender's time counts, so rank 1 returns 0."""
        self._step()  # From here on both ranks are awake.
        seconds = seconds_per_call(self._step, calls)
        return seconds if self.is_sender else 0.0

    def open(self) -> None:
        """Set up the connection to `peer`."""

    def load(self, array: np.ndarray) -> None:
        """Set `payload` to these bytes, in the form that the library sends."""
        self.payload = array

    def round_trip(self) -> Any:
        """Send the payload, and return a buffer of what comes back."""
        raise NotImplementedError

    def echo(self) -> Any:
        """Receive a message and send it back. By default nothing: the library's threads or a child do it."""

    def close(self) -> None:
        """Shut the library down, where the process could not exit otherwise."""


class TensorRoundTripWorker(RoundTripWorker):
    """A worker whose payload is a tensor."""

    def load(self, array: np.ndarray) -> None:
        """View the bytes as a tensor."""
        import torch

        self.payload = torch.from_numpy(array)


class EndpointWorker(TensorRoundTripWorker):
    """A `paceline.Endpoint`, on the transport that an address's `scheme` selects."""

    def __init__(self, scheme: str) -> None:
        super().__init__()
        self._endpoint = paceline.Endpoint(f"{scheme}{LOOPBACK}:0")
        self.address = self._endpoint.address

    def round_trip(self) -> Any:
        """Send the tensor, and receive a new one."""
        self._endpoint.send(self.peer, "trip", self.payload)
        return self._endpoint.recv("trip").numpy()

    def echo(self) -> None:
        """Send back the next tensor."""
        self._endpoint.send(self.peer, "trip", self._endpoint.recv("trip"))


class ServiceWorker(TensorRoundTripWorker):
    """`paceline.call`, to a service that returns its argument."""

    def __init__(self) -> None:
        super().__init__()
        if not self.is_sender:
            self.address = paceline.listen_and_do(_identity).address

    def round_trip(self) -> Any:
        """Call the service."""
        return paceline.call(self.peer, self.payload).numpy()


class SocketWorker(RoundTripWorker):
    """A bare TCP socket: no framing, and one buffer for all messages."""

    def __init__(self) -> None:
        super().__init__()
        self._listener = socket.create_server((LOOPBACK, 0))
        self.address = self._listener.getsockname()

    def open(self) -> None:
        """The sender connects, and the other rank accepts."""
        if self.is_sender:
            self._socket = socket.create_connection(self.peer)
        else:
            self._socket, _ = self._listener.accept()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def load(self, array: np.ndarray) -> None:
        """Also make the buffer to receive into."""
        self.payload = array
        self._buffer = np.zeros_like(array).data

    def round_trip(self) -> Any:
        """Send the bytes, and receive as many."""
        self._socket.sendall(self.payload.data)
        return self._receive()

    def echo(self) -> None:
        """Send back the next buffer's worth of bytes."""
        self._socket.sendall(self._receive())

    def _receive(self) -> memoryview:
        unfilled = self._buffer
        while unfilled:
            nbytes = self._socket.recv_into(unfilled, 0, socket.MSG_WAITALL)
            if not nbytes:
                raise EOFError
            unfilled = unfilled[nbytes:]
        return self._buffer


class GrpcWorker(RoundTripWorker):
    """Bare gRPC with no serializer: a call for each round trip, or with `streams` one stream for all."""

    _OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))

    def __init__(self, streams: bool) -> None:
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        import grpc

        super().__init__()
        self._requests: queue.SimpleQueue | None = queue.SimpleQueue() if streams else None
        methods = {
            "Call": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
            "Stream": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        }
        handlers = [grpc.method_handlers_generic_handler("Echo", methods)]
        self._server = grpc.server(ThreadPoolExecutor(1), handlers, options=self._OPTIONS)
        port = self._server.add_insecure_port(f"{LOOPBACK}:0")
        self.address = f"{LOOPBACK}:{port}"
        self._server.start()

    def open(self) -> None:
        """Open a channel, and the stream if there is one."""
        import grpc

        self._channel = grpc.insecure_channel(self.peer, self._OPTIONS)
        self._call = self._channel.unary_unary("/Echo/Call")
        if self._requests:
            self._responses = self._channel.stream_stream("/Echo/Stream")(iter(self._requests.get, None))

    def load(self, array: np.ndarray) -> None:
        """Make the `bytes` once, outside the timing."""
        self.payload = array.tobytes()

    def round_trip(self) -> Any:
        """Send a request, and wait for its response."""
        if not self._requests:
            return self._call(self.payload)
        self._requests.put(self.payload)
        return next(self._responses)

    def close(self) -> None:
        """Stop the server."""
        self._server.stop(None)


class ZeroMqWorker(RoundTripWorker):
    """A pair of ZeroMQ sockets over TCP, without copies."""

    def __init__(self) -> None:
        import zmq

        super().__init__()
        self._socket = zmq.Context().socket(zmq.PAIR)
        if not self.is_sender:
            port = self._socket.bind_to_random_port(f"tcp://{LOOPBACK}")
            self.address = f"tcp://{LOOPBACK}:{port}"

    def open(self) -> None:
        """The sender connects."""
        if self.is_sender:
            self._socket.connect(self.peer)

    def round_trip(self) -> Any:
        """Send a frame, and receive one."""
        self._socket.send(self.payload, copy=False)
        return self._socket.recv(copy=False).buffer

    def echo(self) -> None:
        """Send back the next frame."""
        self._socket.send(self._socket.recv(copy=False), copy=False)


class TorchRpcWorker(RoundTripWorker):
    """`torch.distributed.rpc`, to a function that returns its argument."""

    def open(self) -> None:
        """Join the RPC group, whose threads spin from then on."""
        from torch import from_numpy
        from torch.distributed import rpc

        self._rpc = rpc
        self._from_numpy = from_numpy
        os.environ["TP_SOCKET_IFNAME"] = "lo"
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ[STORE_FILE_VARIABLE]}")
        rpc.init_rpc(str(self.rank), rank=self.rank, world_size=2, rpc_backend_options=options)
        self.spinning_pid = os.getpid()

    def round_trip(self) -> Any:
        """Call the function on rank 1."""
        return self._rpc.rpc_sync("1", _identity, (self._from_numpy(self.payload),)).numpy()

    def close(self) -> None:
        """Leave the RPC group."""
        self._rpc.shutdown()


class QueueWorker(RoundTripWorker):
    """Two `multiprocessing.Queue`s. They can only be inherited, so a child of rank 0 answers, not rank 1."""

    def open(self) -> None:
        """Make a queue for each direction, and fork the child."""
        if self.is_sender:
            self._requests = self.make_queue()
            self._responses = self.make_queue()
            multiprocessing.get_context("fork").Process(target=self.echo_forever, daemon=True).start()

    def make_queue(self) -> Any:
        """What carries messages in one direction."""
        return multiprocessing.get_context("fork").Queue()

    def round_trip(self) -> Any:
        """Put the payload, and get the response."""
        self._requests.put(self.payload)
        return self._responses.get()

    def echo_forever(self) -> None:
        """The child's loop."""
        while True:
            self._responses.put(self._requests.get())


class RayWorker(RoundTripWorker):
    """A compiled graph of one Ray actor. It lends its buffers, where the others return values to keep."""

    def open(self) -> None:
        """Start Ray and the actor from rank 0, and compile the graph."""
        if not self.is_sender:
            return
        import ray
        from ray.dag import InputNode

        ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False)
        methods = {"identity": lambda _, value: value, "pid": lambda _: os.getpid()}
        actor = ray.remote(type("Echo", (), methods)).remote()
        self.spinning_pid = ray.get(actor.pid.remote())
        with InputNode() as argument:
            self._graph = actor.identity.bind(argument).experimental_compile()

    def round_trip(self) -> Any:
        """Run the graph."""
        return self._graph.execute(self.payload).get()


def _identity(value: Any) -> Any:
    return value
