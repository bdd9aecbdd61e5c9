"""One rank of an MPI candidate in `paceline bench collectives`. It needs only mpi4py and NumPy."""

import mmap
from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI

from paceline.bench.harness.worker import seconds_per_call


class MpiWorker:
    """Calls MPI's counterpart of each operation of `CollectiveWorker`."""

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self._call: Callable[[], object] = self._world.Barrier

    def name(self) -> str:
        """The implementation and its version, such as `Open MPI 5.0`."""
        vendor, (major, minor, *_) = MPI.get_vendor()
        return f"{vendor} {major}.{minor}"

    def prepare(self, operation: str, count: int, dtype: str) -> None:
        """Make an operation's arrays, for a whole message of `count` elements, and call it once."""
        world = self._world
        self._call = world.Barrier  # That frees the last case's arrays first.
        part = max(1, count // world.size)
        whole = world.size * part

        def zeros(length: int) -> np.ndarray:
            """Aligned, as PyTorch's tensors are."""
            array = np.frombuffer(mmap.mmap(-1, length * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)
            array[:] = 0
            return array

        def reduce(array: np.ndarray) -> Callable[[], object]:
            if world.rank == 0:
                return partial(world.Reduce, MPI.IN_PLACE, array)
            return partial(world.Reduce, array, None)

        factories: dict[str, Callable[[], Callable[[], object]]] = {
            "all_reduce": lambda: partial(world.Allreduce, MPI.IN_PLACE, zeros(count)),
            "broadcast": lambda: partial(world.Bcast, zeros(count)),
            "reduce": lambda: reduce(zeros(count)),
            "all_gather": lambda: partial(world.Allgather, zeros(part), zeros(whole)),
            "gather": lambda: partial(world.Gather, zeros(part), zeros(whole)),
            "scatter": lambda: partial(world.Scatter, zeros(whole), zeros(part)),
            "reduce_scatter": lambda: partial(world.Reduce_scatter_block, zeros(whole), zeros(part)),
            "all_to_all": lambda: partial(world.Alltoall, zeros(whole), zeros(whole)),
            "send_recv": lambda: partial(self._round_trip, zeros(count)),
            "barrier": lambda: world.Barrier,
        }
        self._call = factories[operation]()
        self._call()

    def time(self, calls: int) -> float:
        """The seconds of one call of the prepared operation."""
        self._world.Barrier()
        return seconds_per_call(self._call, calls)

    def _round_trip(self, array: np.ndarray) -> None:
        """Each even rank sends to the next rank, which sends back."""
        world = self._world
        partner = world.rank ^ 1
        if partner >= world.size:
            return
        if world.rank % 2:
            world.Recv(array, partner)
            world.Send(array, partner)
        else:
            world.Send(array, partner)
            world.Recv(array, partner)
