"""Workers that are forked from the warm server, where a new interpreter would take seconds to load."""

import atexit
import multiprocessing
import os
import subprocess

from support.ranks import CONTEXT

from paceline.bench.harness import worker


class Process:
    """As much of `subprocess.Popen` as a `WorkerPool` uses."""

    def __init__(self, address, environment):
        self._process = CONTEXT.Process(target=_serve, args=(address, environment))
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a worker", timeout)


def spawn(_command, address, environment):
    return Process(address, environment)


def _serve(address, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    multiprocessing.set_start_method("fork", force=True)
    atexit._clear()
    worker.serve(address)
    atexit._run_exitfuncs()
