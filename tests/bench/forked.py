"""Contenders that are forked from the warm server, where a new interpreter would take seconds to load."""

import atexit
import multiprocessing
import os
import subprocess
import sys

from support.ranks import CONTEXT

from paceline.bench.harness import worker


class Process:
    """As much of `subprocess.Popen` as a contender uses."""

    def __init__(self, referee, settings):
        self._process = CONTEXT.Process(target=_play, args=(str(referee), settings))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a player", timeout)


def spawn(contender, _command, folder, settings):
    contender._processes.append(Process(folder / "referee", settings))


def _play(referee, settings):
    os.environ.update({name: str(value) for name, value in settings.items()})
    multiprocessing.set_start_method("fork", force=True)
    atexit._clear()
    sys.argv[1:] = [referee]
    worker.main()
    atexit._run_exitfuncs()
