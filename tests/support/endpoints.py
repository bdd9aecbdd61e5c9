"""The transports that every test of `Endpoint` runs on, and peers in other processes."""

import contextlib
import sys
import time

import cloudpickle

from support.ranks import CONTEXT

# Each transport's name, and an address that listens on it.
TRANSPORTS = {"shm": "127.0.0.1:0", "tcp": "tcp://127.0.0.1:0", "grpc": "grpc://127.0.0.1:0"}


@contextlib.contextmanager
def child(fn, *args):
    """A process that runs `fn`, and is killed afterwards."""
    cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])
    process = CONTEXT.Process(target=_run, args=(cloudpickle.dumps((fn, args)),))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _run(task):
    fn, args = cloudpickle.loads(task)
    fn(*args)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
