"""Runs a function elsewhere: on a thread, in a process, or in one that stands for another host."""

import os
import pickle
import sys
import traceback

import cloudpickle

import paceline
from paceline.csp.channels.core.states import OFFER, RECEIVER, SENDER
from paceline.csp.channels.shm import heap
from support.ranks import CONTEXT, NO_SHM
from support.waiting import eventually

PLACEMENTS = ("threads", "processes", "hosts")
TIMEOUT = 120


class Placement:
    """Starts functions in one of the `PLACEMENTS`, and kills their processes when it is closed."""

    def __init__(self, name):
        self.name = name
        self._calls = []

    def start(self, fn, *args):
        """Start `fn(*args)`, and return something with `done()` and `result()`."""
        if self.name == "threads":
            return paceline.go(fn, *args)
        self._calls.append(ChildCall(fn, args, NO_SHM if self.name == "hosts" else {}))
        return self._calls[-1]

    def close(self):
        for call in self._calls:
            call.kill()
            call.pipe.close()
            call.process.close()


class ChildCall:
    """A function that runs in a child process."""

    def __init__(self, fn, args, environment):
        if "test_" in fn.__module__:
            cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])
        self.pipe, theirs = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(target=_run, args=(cloudpickle.dumps((fn, args)), theirs, environment))
        self.process.start()
        theirs.close()

    def done(self):
        return self.pipe.poll(0)

    def result(self, timeout=TIMEOUT):
        """Wait for the process to end, and return the function's result or raise its error."""
        assert self.pipe.poll(timeout), "it hangs"
        value, error = pickle.loads(self.pipe.recv_bytes())
        self.process.join()
        if error:
            raise error
        return value

    def kill(self):
        self.process.kill()
        self.process.join()


def _run(task, pipe, environment):
    os.environ.update(environment)
    try:
        fn, args = pickle.loads(task)
        pipe.send_bytes(cloudpickle.dumps((fn(*args), None)))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        pipe.send_bytes(cloudpickle.dumps((None, error)))
        raise SystemExit(1) from None


def await_blocked(channel, receivers=0, senders=0, selects=0):
    """Wait until so many calls wait on a channel of this host. `selects` are those that would send."""
    wanted = {RECEIVER: receivers, OFFER: senders, SENDER: selects}
    eventually(
        lambda: all(_queue_length(channel._ref.backend, role) >= count for role, count in wanted.items()),
        TIMEOUT,
    )


def _queue_length(backend, role):
    if hasattr(backend, "_queues"):
        return len(backend._queues[role])
    return backend._words[(heap.RECEIVERS + role * heap.LIST_STEP + heap.COUNT) // 8]
