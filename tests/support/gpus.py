"""GPUs for tests: real ones, or a stand-in for `paceline.gpu` under which the rest of the code is unchanged.

The stand-in takes CPU tensors of float32 or less to be on a GPU, and moves them with Gloo for NCCL. Its
streams run everything at once, and `LOG` notes what was asked of them.
"""

import contextlib
import os
import sys
import traceback

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from paceline import gpu
from paceline.collectives import buffers, group
from support import ranks

LOG = []
REAL = [pytest.mark.gpu, pytest.mark.skipif(not gpu.count(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=REAL)]


class Event:
    is_stuck = False

    def query(self):
        return not Event.is_stuck

    def synchronize(self):
        pass


class Stream:
    device = torch.device("cpu")

    def __init__(self, name):
        self.name = name

    def record_event(self):
        return Event()

    def wait_event(self, _):
        LOG.append(f"{self.name} waits for an event")

    def wait_stream(self, other):
        LOG.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        LOG.append("synchronize")


class Nccl:
    """With `is_deaf` it launches and returns, as a GPU's host does, but moves nothing."""

    is_deaf = False

    def __init__(self, store, rank, global_ranks, _seconds):
        self._gloo = dist.ProcessGroupGloo(store, rank, len(global_ranks))
        self.size = self._gloo.size
        LOG.append("connect")

    def __getattr__(self, name):
        LOG.append(f"{name} on {_streams[-1].name}")
        return (lambda *_: None) if Nccl.is_deaf or name == "abort" else getattr(self._gloo, name)


_streams = [Stream("main")]


@contextlib.contextmanager
def _on(stream, lent=()):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def _holds(tensor):
    return tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _reduce(flats):
    LOG.append(("reduce", len(flats[0])))
    for flat in flats[1:]:
        flats[0] += flat


def _broadcast(flats):
    LOG.append(("broadcast", len(flats[0])))
    for flat in flats[1:]:
        flat.copy_(flats[0])


def stand_in(replace=setattr):
    is_ready = buffers.is_ready
    for module in (buffers, group):
        replace(module, "is_ready", lambda tensor: is_ready(tensor) and not _holds(tensor))
    for name, stand_in in {
        "holds": _holds,
        "index": lambda tensor: getattr(tensor, "gpu", -1),
        "device": lambda _: torch.device("cpu"),
        "identity": lambda _: f"GPU {os.environ.get('CARD', os.getpid())}",
        "stream": lambda _: _streams[-1],
        "new_stream": lambda _: Stream("side"),
        "on": _on,
        "future": lambda _: torch.futures.Future(),
        "pinned": lambda shape, dtype: torch.empty(shape, dtype=dtype),
        "read_later": lambda scalar: scalar.detach().clone().item,
        "connect": Nccl,
        "reduce_to_first": _reduce,
        "broadcast_from_first": _broadcast,
    }.items():
        replace(gpu, name, stand_in)
    LOG.clear()


def run(fn, device, count=2, **options):
    """Each rank's `fn(device)`. Ranks that must share a real GPU pass for hosts, which NCCL allows."""
    cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])
    shares = device == "cuda" and gpu.count() < count
    env = [
        {"NCCL_SOCKET_IFNAME": "lo"}
        | ({"NCCL_HOSTID": f"rank-{rank}"} if shares else {})
        | options.get("env", {})
        for rank in range(count)
    ]
    return ranks.run(_rank, fn, device, ranks=count, **options | {"env": env})


def _rank(fn, device):
    if device == "cuda":
        gpu.select(dist.get_rank() % gpu.count())
        torch.backends.cudnn.allow_tf32 = False
    else:
        stand_in()
    try:
        return fn(device)
    except BaseException:
        traceback.print_exc()  # Only the first rank's failure is shown, and that may be of a lost peer.
        raise
