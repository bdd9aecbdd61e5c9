"""Servers and workers in threads, and a naive model of what a store computes."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from paceline import SparseRows, kvstore
from paceline.store.client.status import status
from paceline.store.server.server import StoreServer
from paceline.wire.address import Address

LISTEN = {"shm": "127.0.0.1:0", "tcp": "tcp://127.0.0.1:0", "grpc": "grpc://127.0.0.1:0"}
TIMEOUT = 60


@contextlib.contextmanager
def servers(count=1, transport="shm", **custom_rules):
    """Servers in threads of this process. Gives their addresses."""
    with contextlib.ExitStack() as stack:
        running = [
            StoreServer(Address.parse(LISTEN[transport]), custom_rules=custom_rules) for _ in range(count)
        ]
        for server in running:
            thread = threading.Thread(target=server.serve, daemon=True)
            thread.start()
            stack.callback(thread.join, TIMEOUT)
            stack.callback(server.stop)
        yield [server.address for server in running]


def connect(addresses, kind="dist_sync", rank=0, workers=1, timeout=TIMEOUT, **options):
    """The store of a worker outside a job."""
    return kvstore.create(kind, servers=addresses, rank=rank, num_workers=workers, timeout=timeout, **options)


@contextlib.contextmanager
def worker_group(workers, kind="dist_sync", count=1, transport="shm", custom_rules=None, **options):
    """Every worker's store, on servers of their own."""
    with servers(count, transport, **(custom_rules or {})) as addresses, contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(addresses, kind, r, workers, **options)) for r in range(workers)]


@contextlib.contextmanager
def single_worker(count, **custom_rules):
    """One worker's store: on so many servers, or with none a local one."""
    with (
        servers(count, **custom_rules) as addresses,
        connect(addresses) if count else kvstore.create() as store,
    ):
        yield store


def run_workers(fn, stores):
    """Each store's result, from a thread of its own. One that fails tells the others."""

    def work(store):
        with store:
            return fn(store)

    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(work, stores))


def server_status(address):
    """What `paceline status --json` says of a server."""
    return status(Address.parse(address), 0, TIMEOUT)


def open_resources():
    """The threads and descriptors of this process."""
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


def noise(shape, *seed, dtype=torch.float32):
    """Normally distributed numbers."""
    return torch.from_numpy(np.asarray(np.random.default_rng(seed).standard_normal(shape))).to(dtype)


def small_integers(shape, *seed, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.from_numpy(np.asarray(np.random.default_rng(seed).integers(0, 9, shape))).to(dtype)


def some_rows(shape, count, *seed, make=small_integers, dtype=torch.float32):
    """Unsorted rows with repeats."""
    ids = torch.from_numpy(np.random.default_rng(seed).integers(0, shape[0], count))
    return SparseRows(ids, make((count, *shape[1:]), *seed, dtype=dtype), shape[0])


def as_array(value):
    """A dense NumPy copy of a tensor or of `SparseRows`."""
    if isinstance(value, torch.Tensor):
        return value.numpy().copy()
    dense = np.zeros(value.shape, np.float32)
    np.add.at(dense, value.ids.numpy(), value.values.numpy())
    return dense


def same(actual, expected):
    """Assert equal dtypes, shapes and values."""
    expected = torch.as_tensor(expected)
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):  # The slow way says where.
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class NaiveStore:
    """A store in NumPy: float32 values, plain SGD, and compression."""

    def __init__(self, values):
        self.values = {key: as_array(value) for key, value in values.items()}
        self.lr, self.compression, self._residuals = None, None, {}

    def compress(self, settings):
        self.compression, self._residuals = settings, self._residuals if settings else {}

    def round(self, key, pushes):
        """`pushes` has each worker's list of per-device values."""
        total = sum(
            sum(self._sent((key, rank, device), value) for device, value in enumerate(values))
            for rank, values in enumerate(pushes)
        )
        self.values[key] = np.asarray(total if self.lr is None else self.values[key] - self.lr * total)

    def _sent(self, sender, value):
        array = as_array(value)
        if self.compression is None or isinstance(value, SparseRows):
            return array
        if self.compression["type"] == "fp16":
            return array.astype(np.float16).astype(np.float32)
        if self.compression["type"] == "bf16":
            bits = array.view(np.uint32)
            return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        threshold, left = self.compression.get("threshold", 0.5), self._residuals.get(sender, 0) + array
        sent = np.select([left >= threshold, left <= -threshold], [threshold, -threshold]).astype(np.float32)
        self._residuals[sender] = left - sent
        return sent
