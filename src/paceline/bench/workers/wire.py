"""One end of a contender in `paceline bench wire`. Rank 0 sends; rank 1 sends back what it received."""

import multiprocessing
import os
import queue
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import paceline
from paceline.bench.harness.worker import seconds_each
from paceline.cluster.address import LOOPBACK


class End:
    """Made in both ranks, and then told each other's `address`."""

    address: Any = None
    payload: Any
    spinner: int | None = None  # A process that keeps a core busy while it waits.

    def __init__(self, leads: bool) -> None:
        self.leads = leads

    def connect(self, peer: Any) -> None:
        self.peer = peer

    def load(self, array: np.ndarray) -> None:
        self.payload = array

    def trip(self) -> Any:
        raise NotImplementedError

    def echo(self) -> None:
        """Nothing, where threads of the contender's own answer."""

    def close(self) -> None:
        pass


class _Paceline(End):
    def __init__(self, leads: bool, scheme: str) -> None:
        super().__init__(leads)
        self._endpoint = paceline.Endpoint(f"{scheme}{LOOPBACK}:0")
        self.address = self._endpoint.address

    def load(self, array: np.ndarray) -> None:
        import torch

        self.payload = torch.from_numpy(array)

    def trip(self) -> Any:
        self._endpoint.send(self.peer, "trip", self.payload)
        return self._endpoint.recv("trip").numpy()

    def echo(self) -> None:
        self._endpoint.send(self.peer, "trip", self._endpoint.recv("trip"))


class _Service(_Paceline):
    def __init__(self, leads: bool) -> None:
        self.leads, self.address = leads, None if leads else paceline.listen_and_do(_same).address

    def trip(self) -> Any:
        return paceline.call(self.peer, self.payload).numpy()

    def echo(self) -> None:
        pass


class _Socket(End):
    """No framing, and one buffer for ever."""

    def __init__(self, leads: bool) -> None:
        super().__init__(leads)
        self._listener = socket.create_server((LOOPBACK, 0))
        self.address = self._listener.getsockname()

    def connect(self, peer: Any) -> None:
        self._line = socket.create_connection(peer) if self.leads else self._listener.accept()[0]
        self._line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def load(self, array: np.ndarray) -> None:
        self.payload, self._buffer = array, np.zeros_like(array).data

    def trip(self) -> Any:
        self._line.sendall(self.payload.data)
        return self._receive()

    def echo(self) -> None:
        self._line.sendall(self._receive())

    def _receive(self) -> memoryview:
        left = self._buffer
        while left:
            if not (nbytes := self._line.recv_into(left, 0, socket.MSG_WAITALL)):
                raise EOFError
            left = left[nbytes:]
        return self._buffer


class _Grpc(End):
    """Raw bytes with no serializer, as a call for each trip or on one stream."""

    def __init__(self, leads: bool, streams: bool) -> None:
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        import grpc

        super().__init__(leads)
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._open = lambda peer: grpc.insecure_channel(peer, options)
        self._requests: queue.SimpleQueue | None = queue.SimpleQueue() if streams else None
        methods = {
            "Call": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
            "Stream": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        }
        handlers = [grpc.method_handlers_generic_handler("Echo", methods)]
        self._server = grpc.server(ThreadPoolExecutor(1), handlers, options=options)
        self.address = f"{LOOPBACK}:{self._server.add_insecure_port(f'{LOOPBACK}:0')}"
        self._server.start()

    def connect(self, peer: Any) -> None:
        self._channel = self._open(peer)
        self._call = self._channel.unary_unary("/Echo/Call")
        if self._requests:
            self._answers = self._channel.stream_stream("/Echo/Stream")(iter(self._requests.get, None))

    def load(self, array: np.ndarray) -> None:
        self.payload = array.tobytes()

    def trip(self) -> Any:
        if not self._requests:
            return self._call(self.payload)
        self._requests.put(self.payload)
        return next(self._answers)

    def close(self) -> None:
        self._server.stop(None)


class _ZeroMq(End):
    def __init__(self, leads: bool) -> None:
        import zmq

        super().__init__(leads)
        self._line = zmq.Context().socket(zmq.PAIR)
        if not leads:
            self.address = f"tcp://{LOOPBACK}:{self._line.bind_to_random_port(f'tcp://{LOOPBACK}')}"

    def connect(self, peer: Any) -> None:
        if self.leads:
            self._line.connect(peer)

    def trip(self) -> Any:
        self._line.send(self.payload, copy=False)
        return self._line.recv(copy=False).buffer

    def echo(self) -> None:
        self._line.send(self._line.recv(copy=False), copy=False)


class _TorchRpc(End):
    def connect(self, peer: Any) -> None:
        from torch import from_numpy
        from torch.distributed import rpc

        os.environ["TP_SOCKET_IFNAME"] = "lo"
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ['PACELINE_BENCH_STORE']}")
        rank, self._rpc, self._tensor = int(not self.leads), rpc, from_numpy
        rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
        self.spinner = os.getpid()

    def trip(self) -> Any:
        return self._rpc.rpc_sync("1", _same, (self._tensor(self.payload),)).numpy()

    def close(self) -> None:
        self._rpc.shutdown()


class QueueEnd(End):
    """Queues are inherited, so rank 0 has a child answer."""

    def connect(self, peer: Any) -> None:
        if self.leads:
            context = multiprocessing.get_context("fork")
            self._forth, self._back = self.make(), self.make()
            context.Process(target=self._answer, daemon=True).start()

    def make(self) -> Any:
        return multiprocessing.get_context("fork").Queue()

    def trip(self) -> Any:
        self._forth.put(self.payload)
        return self._back.get()

    def _answer(self) -> None:
        while True:
            self._back.put(self._forth.get())


class RayEnd(End):
    """A compiled graph of one actor. Its buffers are borrowed, where the others' values are owned."""

    def connect(self, peer: Any) -> None:
        if self.leads:
            import ray
            from ray.dag import InputNode

            ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False)
            methods = {"same": lambda _, value: value, "pid": lambda _: os.getpid()}
            actor = ray.remote(type("Echo", (), methods)).remote()
            self.spinner = ray.get(actor.pid.remote())
            with InputNode() as given:
                self._graph = actor.same.bind(given).experimental_compile()

    def trip(self) -> Any:
        return self._graph.execute(self.payload).get()


def _same(value: Any) -> Any:
    return value


_ENDS: dict[str, Callable[..., End]] = {
    "paceline": _Paceline,
    "service": _Service,
    "socket": _Socket,
    "grpc": _Grpc,
    "zmq": _ZeroMq,
    "rpc": _TorchRpc,
    "queue": QueueEnd,
    "ray": RayEnd,
}


class Player:
    ends: Mapping[str, Callable[..., End]] = _ENDS

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._rank = int(os.environ["RANK"])
        self._end: End = self.ends[kind](self._rank == 0, *arguments)
        self._step: Any = self._end.echo if self._rank else self._end.trip
        self.close = self._end.close

    def address(self) -> tuple[int, Any]:
        return self._rank, self._end.address

    def connect(self, addresses: dict[int, Any]) -> int | None:
        self._end.connect(addresses[1 - self._rank])
        return self._end.spinner

    def prepare(self, nbytes: int) -> None:
        array = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
        self._end.load(array)
        returned = self._step()
        if self._rank == 0 and not np.array_equal(np.frombuffer(returned, np.uint8), array):
            raise RuntimeError("What came back is not what was sent.")

    def time(self, repeats: int) -> float:
        self._step()  # From here on both ends are awake.
        seconds = seconds_each(self._step, repeats)
        return 0.0 if self._rank else seconds
