"""Starts a candidate's worker processes, and calls their methods over a Unix socket."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import paceline
from paceline.bench.harness.worker import STORE_FILE_VARIABLE
from paceline.cluster import cores
from paceline.errors import Unavailable

logger = logging.getLogger(__name__)

_WORKER_MAIN = ("-P", "-m", "paceline.bench.harness.worker")
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5

Environment = Mapping[str, object]


@dataclass(frozen=True)
class Candidate:
    """How to start one candidate: some processes, each of which holds one worker object.

    Attributes:
        worker: The worker's class, as `"module:Class"`. Only the worker processes import it.
        args: What that class is called with.
        ranks: The number of processes. They divide the cores between them, as a job's workers do.
        python: Another interpreter to run them, which need not have Paceline installed.
        mpi: Whether the `mpiexec` of that interpreter's environment starts them.
        environment: Variables to set in them.
    """

    worker: str
    args: tuple[Any, ...] = ()
    ranks: int = 1
    python: str | None = None
    mpi: bool = False
    environment: Environment = field(default_factory=dict)

    @contextlib.contextmanager
    def start(self) -> Iterator["WorkerPool"]:
        """Keep the candidate's workers running for the length of a block."""
        with WorkerPool(self) as pool:
            yield pool


class WorkerPool:
    """The running workers of one candidate. Leaving its `with` block stops them.

    Whatever goes wrong in a worker is raised here as `Unavailable`, with its traceback if it has one.
    """

    def __init__(self, candidate: Candidate) -> None:
        logger.debug("Starting %s", candidate)
        self._processes: list[subprocess.Popen] = []
        self._connections: list[Connection] = []
        self._suspended_pids: list[int] = []
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(scratch_folder()))
            address = str(folder / "runner")
            listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            stack.callback(self._stop)
            for command, environment in _commands(candidate, folder):
                self._processes.append(_spawn(command, address, environment))
            self._accept(listener, candidate.ranks)
            self._exchange((candidate.worker, candidate.args))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of every worker at once, and return the results in the order that they came."""
        self._signal_suspended(signal.SIGCONT)
        results = self._exchange((method, args))
        self._signal_suspended(signal.SIGSTOP)
        return results

    def time(self, *args: Any) -> float:
        """Call every worker's `time`, and return the seconds of the slowest."""
        return max(self.call("time", *args))

    def suspend_between_calls(self, pids: Iterable[int]) -> None:
        """Let these processes run only during a `call`, since they spin while idle and would slow others."""
        self._suspended_pids += pids
        self._signal_suspended(signal.SIGSTOP)

    def memory(self) -> int:
        """The proportional set size of all workers in bytes, in which memory that they share counts once."""
        import psutil

        return sum(psutil.Process(process.pid).memory_full_info().pss for process in self._processes)

    def _accept(self, listener: socket.socket, count: int) -> None:
        while len(self._connections) < count:
            if wait([listener], _POLL_SECONDS):
                accepted, _ = listener.accept()
                self._connections.append(Connection(accepted.detach()))
            elif any(process.poll() is not None for process in self._processes):
                raise Unavailable("its processes did not start")

    def _exchange(self, request: tuple[str, tuple[Any, ...]]) -> list[Any]:
        """Send a request to all workers. The first to fail ends the wait, as the others may wait for it."""
        results = []
        pending = list(self._connections)
        try:
            for connection in pending:
                connection.send(request)
            while pending:
                ready: Any = wait(pending)[0]
                pending.remove(ready)
                result, failure = ready.recv()
                if failure:
                    raise Unavailable(failure)
                results.append(result)
        except (EOFError, ConnectionError):
            raise Unavailable("one of its processes died") from None
        return results

    def _signal_suspended(self, number: int) -> None:
        for pid in self._suspended_pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _stop(self) -> None:
        self._signal_suspended(signal.SIGCONT)
        for connection in self._connections:
            with connection, contextlib.suppress(ConnectionError):
                connection.send(None)
        for process in self._processes:
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                logger.debug("Killing worker %d, which did not exit", process.pid)
                process.kill()
                process.wait()


Pools = Mapping[str, WorkerPool]  # By candidate.


def scratch_folder(parent: str | None = None) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder inside `parent`, or else in the system's place for them."""
    return tempfile.TemporaryDirectory(prefix="paceline-bench-", dir=parent)


def _commands(candidate: Candidate, folder: Path) -> Iterator[tuple[list[str], Environment]]:
    """The interpreter's command and the added environment of each process to spawn."""
    python = candidate.python or sys.executable
    common = dict(candidate.environment)
    if candidate.python:
        # Only this package becomes importable, and not the other packages that are installed beside it.
        (folder / "paceline").symlink_to(Path(paceline.__file__).parent)
        common["PYTHONPATH"] = folder
    if candidate.mpi:
        environment = {
            "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
            "OMPI_ALLOW_RUN_AS_ROOT": 1,
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }
        yield ["mpiexec", "-n", str(candidate.ranks), python], environment | common
        return
    keeps_default_threads = candidate.python and candidate.ranks == 1  # As MXNet's untuned setting must.
    for rank, share in enumerate(cores.divide(candidate.ranks)):
        environment = {
            "RANK": rank,
            "WORLD_SIZE": candidate.ranks,
            "GLOO_SOCKET_IFNAME": "lo",
            STORE_FILE_VARIABLE: folder / "store",
        }
        if not keeps_default_threads:
            environment["OMP_NUM_THREADS"] = share.threads
        yield [python], environment | common


def _spawn(command: Sequence[str], address: str, environment: Environment) -> subprocess.Popen:
    try:
        return subprocess.Popen(
            [*command, *_WORKER_MAIN, address],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.DEVNULL,
            stdin=subprocess.DEVNULL,
        )
    except FileNotFoundError:
        raise Unavailable(f"{command[0]} is not installed") from None
