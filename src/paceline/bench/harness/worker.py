"""One process of a contender. It needs only the standard library, so that any interpreter can be one."""

import importlib
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client


def seconds_each(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    """Make the `Player` of the module named first, then answer calls of its methods. Idle, it uses no CPU."""
    with Client(sys.argv[1]) as referee:
        module, arguments = referee.recv()
        try:
            player = importlib.import_module(module).Player(*arguments)
            referee.send((None, None))
            while request := referee.recv():
                referee.send((getattr(player, request[0])(*request[1]), None))
        except Exception:
            referee.send((None, traceback.format_exc()))


if __name__ == "__main__":
    main()
