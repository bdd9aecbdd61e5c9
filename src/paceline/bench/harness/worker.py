"""The main loop of a worker process. It needs only the standard library, so any interpreter can run it."""

import importlib
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client

STORE_FILE_VARIABLE = "BENCH_STORE_FILE"  # Names the file through which a candidate's ranks rendezvous.


def seconds_per_call(call: Callable[[], object], calls: int) -> float:
    """Make `calls` calls, and return the mean seconds of one."""
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def serve(address: str) -> None:
    """Make the worker that the pool at `address` names, and run its methods until the pool sends None.

    Each reply is a result and a traceback, of which one is None. Between requests this uses no CPU.
    """
    with Client(address) as pool:
        path, args = pool.recv()
        try:
            module, name = path.split(":")
            worker = getattr(importlib.import_module(module), name)(*args)
            pool.send((None, None))
            while request := pool.recv():
                method, args = request
                pool.send((getattr(worker, method)(*args), None))
        except Exception:
            pool.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1])
