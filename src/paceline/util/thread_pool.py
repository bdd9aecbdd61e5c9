"""An unbounded pool of daemon threads, so that a blocked job never keeps another from starting."""

import atexit
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

import psutil

IDLE_SECONDS = 5.0  # A thread ends after this long without a job.
_MAX_EXIT_SECONDS = 5.0
_QUIET_SECONDS = 0.01  # At exit, jobs that have not computed for this long are taken to be blocked.

Job = Callable[[], object]

_idle: list["_PoolThread"] = []  # The last has the warmest caches.
_busy: set["_PoolThread"] = set()
_exiting = threading.Event()


def start(job: Job) -> None:
    """Run `job`, which must not raise, on an idle or a new thread. `RuntimeError` if none can start."""
    try:
        thread = _idle.pop()
    except IndexError:
        thread = _PoolThread()
        thread.start()
    _busy.add(thread)
    thread.jobs.put(job)


def is_exiting() -> bool:
    """Whether the process is exiting. A job must then let `SystemExit` through."""
    return _exiting.is_set()


class _PoolThread(threading.Thread):
    """Runs the jobs that `start` gives it, one at a time."""

    def __init__(self) -> None:
        super().__init__(name="paceline-task", daemon=True)
        self.jobs: SimpleQueue[Job] = SimpleQueue()

    def run(self) -> None:
        """Work until idle for too long, or stopped at exit."""
        with contextlib.suppress(SystemExit):
            while self._run_next_job():
                pass
        _busy.discard(self)

    def _run_next_job(self) -> bool:
        """Returns whether the thread goes on."""
        try:
            job = self.jobs.get(timeout=IDLE_SECONDS)
        except Empty:
            try:
                _idle.remove(self)
            except ValueError:  # It was just taken, and a job is on its way.
                return True
            return False
        job()
        del job  # Finalizers of what it refers to must run before this thread can be given another.
        _busy.discard(self)
        _idle.append(self)
        return True


@atexit.register
def _stop_jobs() -> None:
    """Raise `SystemExit` in every job, and give those that are computing the time to meet it.

    Otherwise a thread that returns from a PyTorch operation while Python shuts down aborts the process.
    """
    _exiting.set()
    interrupted: set[_PoolThread] = set()
    active_at = time.monotonic()
    deadline = active_at + _MAX_EXIT_SECONDS
    while _busy and time.monotonic() < min(active_at + _QUIET_SECONDS, deadline):
        for thread in _busy - interrupted:
            interrupted.add(thread)
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
        time.sleep(_QUIET_SECONDS / 5)
        if _busy - interrupted or _is_any_computing():
            active_at = time.monotonic()


def _is_any_computing() -> bool:
    """Whether a pool thread runs, or a native one: PyTorch's threads may be doing a job's work."""
    if not psutil.LINUX:  # Elsewhere a thread has no status.
        return False
    unrelated = {thread.native_id for thread in threading.enumerate() if not isinstance(thread, _PoolThread)}
    for thread in psutil.Process().threads():
        with contextlib.suppress(psutil.Error):
            if thread.id not in unrelated and psutil.Process(thread.id).status() != psutil.STATUS_SLEEPING:
                return True
    return False


os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_busy.clear)
