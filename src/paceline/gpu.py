"""Every call into CUDA and NCCL. What orders, groups and routes them lies elsewhere, and runs on any device.

Call these as `gpu.name(...)`: tests without a GPU replace them with stand-ins.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.cuda import nccl

from paceline._torch.distributed import set_backend_timeout
from paceline.errors import PacelineError

# PyTorch keeps one set of communicators for a list of GPUs, and only one thread at a time may use them.
_within_process = threading.Lock()


def count() -> int:
    """The number of visible GPUs. Asking does not start CUDA."""
    return torch.cuda.device_count()


def holds(tensor: Tensor) -> bool:
    """Whether a tensor is on a GPU."""
    return tensor.is_cuda


def index(tensor: Tensor) -> int:
    """The number of a tensor's GPU, or -1."""
    return tensor.get_device() if tensor.is_cuda else -1


def device(number: int) -> torch.device:
    """The GPU of this number."""
    return torch.device("cuda", number)


def select(number: int) -> None:
    """Make "cuda" mean this GPU, unless the program has started CUDA and so made its own choice."""
    if not torch.cuda.is_initialized():
        torch.cuda.set_device(number)


def identity(where: torch.device) -> str:
    """A name for a GPU that differs exactly where NCCL takes two GPUs for different ones."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return f"GPU {torch.cuda.get_device_properties(where).uuid} of {host}"


def generator() -> torch.Generator | None:
    """The current GPU's random stream, if CUDA has started."""
    return torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None


def stream(where: torch.device) -> torch.cuda.Stream:
    """This thread's current stream."""
    return torch.cuda.current_stream(where)


def new_stream(where: torch.device) -> torch.cuda.Stream:
    """A stream of high priority, so that communication does not queue behind long computations."""
    return torch.cuda.Stream(where, priority=-1)


@contextlib.contextmanager
def on(chosen: torch.cuda.Stream, lent: Iterable[Tensor] = ()) -> Iterator[None]:
    """Launch on a stream. The memory of `lent` tensors is not reused until it has done with them."""
    for tensor in lent:
        tensor.record_stream(chosen)
    # Alone, the second would end by selecting a new thread's GPU 0, which makes a context there.
    with torch.cuda.device(chosen.device), torch.cuda.stream(chosen):
        yield


def future(where: torch.device) -> torch.futures.Future:
    """A future whose readers' streams wait for the stream on which its result was set."""
    return torch.futures.Future(devices=[where])


def pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Host memory that a GPU copies to and from directly. PyTorch recycles it once such copies have ended."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def upload(tensor: Tensor, where: torch.device) -> Tensor:
    """A copy of a host tensor, for which the host does not wait."""
    return pinned(tensor.shape, tensor.dtype).copy_(tensor).to(where, non_blocking=True)


def read_later(scalar: Tensor) -> Callable[[], float]:
    """Start copying a number. The function waits for that alone, not for what is launched meanwhile."""
    copy = pinned(scalar.shape, scalar.dtype).copy_(scalar.detach(), non_blocking=True)
    copied = stream(scalar.device).record_event()

    def read() -> float:
        copied.synchronize()
        return copy.item()

    return read


def connect(store: dist.Store, rank: int, global_ranks: Sequence[int], seconds: float) -> Any:
    """An NCCL backend between processes. It makes its communicator in the first collective."""
    if not dist.is_nccl_available():
        raise PacelineError("Collectives on CUDA tensors need NCCL, and this PyTorch was built without it.")
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options.global_ranks_in_group = list(global_ranks)
    set_backend_timeout(options, timedelta(seconds=seconds))
    return backend(store, rank, len(global_ranks), options)


def reduce_to_first(flats: Sequence[Tensor]) -> None:
    """Sum a tensor on each of this process's GPUs into the first, by one launch on the current streams."""
    with _within_process:
        nccl.reduce(flats, root=0)


def broadcast_from_first(flats: Sequence[Tensor]) -> None:
    """Copy the first of these tensors to the others, each on one of this process's GPUs.

    The root is always the first: PyTorch's binding checks its `root`, and then passes NCCL a zero.
    """
    with _within_process:
        nccl.broadcast(flats, root=0)


def graphed(module: torch.nn.Module, examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Record a module's forward and backward passes as CUDA graphs.

    Later inputs are copied into `examples`, and a replay overwrites earlier results.
    """
    # PyTorch keeps the stream of its first recording, which would record nothing of another GPU.
    kept = torch.cuda.graph.default_capture_stream
    torch.cuda.graph.default_capture_stream = None
    try:
        with torch.cuda.device(examples[0].device):
            made: Any = torch.cuda.make_graphed_callables(module, tuple(examples), allow_unused_input=True)
    finally:
        torch.cuda.graph.default_capture_stream = kept
    return made
