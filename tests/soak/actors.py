"""The processes that do the work: they are forked from a warm server, and take the turns they are given."""

import contextlib
import faulthandler
import multiprocessing
import os
import re
import signal
import statistics
import tempfile
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["soak.warm"])
# Growth that still counts as flat. An executor's trace takes 1,400 steps to reach its bound of about 2 MiB.
SLACK = {"KiB": 2048, "descriptors": 2, "threads": 2}

_children = threading.Lock()  # Starting a process also reaps others.


class Failure(NamedTuple):
    kinds: list[str]
    message: str
    trace: str


class Cues:
    """An actor's own end of its pipes."""

    def __init__(self, orders, reports):
        self.orders, self._reports = orders, reports

    def report(self, *what):
        self._reports.send(what)

    def turns(self):
        """Until it is dismissed."""
        while count := self.orders.recv():
            for _ in range(count):
                yield
                self.report("done")


class Actor:
    """Runs `play(cues, *args)`. With `is_far` it shares no memory, as if on another host."""

    def __init__(self, name, play, *args, scratch, is_far=False):
        self.name, self.is_far, self.due, self.failure, self.samples = name, is_far, 0, None, []
        (self.reports, reports), (orders, self._orders) = CONTEXT.Pipe(False), CONTEXT.Pipe(False)
        self._process = CONTEXT.Process(target=_act, args=(play, args, orders, reports, scratch, is_far))
        with _children, orders, reports:
            self._process.start()
        self.pid, self.exit_code = self._process.pid, None

    @property
    def has_ended(self):
        return self.reports.closed

    def give(self, turns):
        """No turns at all dismiss it."""
        self.due += turns
        with contextlib.suppress(OSError):
            self._orders.send(turns)

    def hear(self):
        """Its next report, unless that is only of a turn's end or its own."""
        try:
            report = self.reports.recv()
        except EOFError:
            return self.end()
        if report[0] == "done":
            self.due -= 1
        elif report[0] == "failed":
            self.failure = report[1]
        else:
            return report
        return None

    def signal(self, number):
        if not self.has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def end(self):
        with _children, self.reports, self._orders:
            self._process.join()
            self.exit_code = self._process.exitcode
            self._process.close()

    def measure(self):
        status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text()))
        memory = int(status["RssAnon"]) + int(status["RssShmem"])
        self.samples.append((memory, len(os.listdir(f"/proc/{self.pid}/fd")), int(status["Threads"])))

    def growth(self):
        """From the second quarter of its life to the last, if that was long enough to tell."""
        if (quarter := len(self.samples) // 4) < 10:
            return {}
        return {
            unit: statistics.median_low(series[-quarter:])
            - statistics.median_low(series[quarter : 2 * quarter])
            for unit, series in zip(SLACK, zip(*self.samples, strict=True), strict=True)
        }


def _act(play, args, orders, reports, scratch, is_far):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.environ.update({"TMPDIR": str(scratch)} | ({"PACELINE_SHM": "0"} if is_far else {}))
    tempfile.tempdir = None
    os.dup(reports.fileno())  # The pipe's end then tells that the process has ended, exit handlers and all.
    cues = Cues(orders, reports)
    try:
        play(cues, *args)
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        cues.report("failed", Failure(kinds, str(error), traceback.format_exc()))
        raise SystemExit(1) from None
