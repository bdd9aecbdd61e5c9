"""One rank of an MPI contender in `paceline bench collectives`. It needs only mpi4py and NumPy."""

import mmap
from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI

from paceline.bench.harness.worker import seconds_each


class Player:
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self._call: Callable[[], object] = self._world.Barrier

    def name(self) -> str:
        vendor, version = MPI.get_vendor()
        return f"{vendor} {version[0]}.{version[1]}"

    def prepare(self, operation: str, count: int, dtype: str) -> None:
        world = self._world
        self._call, each = world.Barrier, max(1, count // world.size)

        def zeros(length: int) -> np.ndarray:
            """Aligned, as torch's tensors are."""
            array = np.frombuffer(mmap.mmap(-1, length * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)
            array[:] = 0
            return array

        def reduce(array: np.ndarray) -> Callable[[], object]:
            return partial(world.Reduce, *((array, None) if world.rank else (MPI.IN_PLACE, array)))

        whole = partial(zeros, world.size * each)
        calls: dict[str, Callable[[], Callable[[], object]]] = {
            "all_reduce": lambda: partial(world.Allreduce, MPI.IN_PLACE, zeros(count)),
            "broadcast": lambda: partial(world.Bcast, zeros(count)),
            "reduce": lambda: reduce(zeros(count)),
            "all_gather": lambda: partial(world.Allgather, zeros(each), whole()),
            "gather": lambda: partial(world.Gather, zeros(each), whole()),
            "scatter": lambda: partial(world.Scatter, whole(), zeros(each)),
            "reduce_scatter": lambda: partial(world.Reduce_scatter_block, whole(), zeros(each)),
            "all_to_all": lambda: partial(world.Alltoall, whole(), whole()),
            "send_recv": lambda: partial(self._round_trip, zeros(count)),
            "barrier": lambda: world.Barrier,
        }
        self._call = calls[operation]()
        self._call()

    def time(self, repeats: int) -> float:
        self._world.Barrier()
        return seconds_each(self._call, repeats)

    def _round_trip(self, array: np.ndarray) -> None:
        world = self._world
        if world.rank ^ 1 < world.size:
            for half in (world.Recv, world.Send) if world.rank % 2 else (world.Send, world.Recv):
                half(array, world.rank ^ 1)
