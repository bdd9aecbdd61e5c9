"""Runs a function elsewhere: on a thread, in a process, or in one that stands for another host."""

import os
import pickle
import sys
import time
import traceback

import cloudpickle

import paceline
from paceline.csp.channels.core.states import OFFER, RECEIVER, SENDER
from support.ranks import CONTEXT, NO_SHM

REACHES = ("threads", "processes", "hosts")
PATIENCE = 120


class Reach:
    def __init__(self, name):
        self.name, self._others = name, []

    def start(self, fn, *args):
        """Something with a `result()`."""
        if self.name == "threads":
            return paceline.go(fn, *args)
        self._others.append(Other(fn, args, NO_SHM if self.name == "hosts" else {}))
        return self._others[-1]

    def close(self):
        for other in self._others:
            other.kill()
            other.pipe.close()
            other.process.close()


class Other:
    def __init__(self, fn, args, environment):
        if "test_" in fn.__module__:
            cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])
        self.pipe, theirs = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(target=_run, args=(cloudpickle.dumps((fn, args)), theirs, environment))
        self.process.start()
        theirs.close()

    def done(self):
        return self.pipe.poll(0)

    def result(self, timeout=PATIENCE):
        """Once the process has ended."""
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


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.002)


def await_blocked(channel, receivers=0, senders=0, selects=0):
    """Until so many calls wait on a channel of this host. `selects` are those that would send."""
    wanted = {RECEIVER: receivers, OFFER: senders, SENDER: selects}
    eventually(lambda: all(_seated(channel._hold.core, role) >= count for role, count in wanted.items()))


def _seated(core, role):
    from paceline.csp.channels.shm import heap

    if hasattr(core, "_seats"):
        return len(core._seats[role])
    return core._words[(heap.RECEIVERS + role * heap.LIST_STEP + heap.COUNT) // 8]
