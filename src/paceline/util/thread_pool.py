"""A pool with a thread for every job at once, so that a blocked job never keeps another from starting."""

import atexit
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

import psutil

IDLE_SECONDS = 5.0
_MAX_EXIT_SECONDS = 5.0
_CALM_SECONDS = 0.01

Job = Callable[[], object]
_idle: list["_Thread"] = []  # The latest is the warmest.
_busy: set["_Thread"] = set()
_exiting = threading.Event()
is_exiting = _exiting.is_set


def start(job: Job) -> None:
    """Run `job`, which must not raise, on an idle or a new thread. `RuntimeError` if none can start."""
    try:
        thread = _idle.pop()
    except IndexError:
        (thread := _Thread()).start()
    _busy.add(thread)
    thread.jobs.put(job)


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="paceline-task", daemon=True)
        self.jobs: SimpleQueue[Job] = SimpleQueue()

    def run(self) -> None:
        with contextlib.suppress(SystemExit):
            while self._do_next():
                pass
        _busy.discard(self)

    def _do_next(self) -> bool:
        try:
            job = self.jobs.get(timeout=IDLE_SECONDS)
        except Empty:
            try:
                _idle.remove(self)
            except ValueError:  # It was just taken, and a job is on its way.
                return True
            return False
        job()
        del job
        _busy.discard(self)
        _idle.append(self)
        return True


@atexit.register
def _stop_computing() -> None:
    """A thread that returns from a PyTorch operation while Python shuts down aborts the process.

    So every job gets a `SystemExit`, and those that are computing get the time to meet it.
    """
    _exiting.set()
    told: set[_Thread] = set()
    began = computed = time.monotonic()
    while _busy and time.monotonic() < min(computed + _CALM_SECONDS, began + _MAX_EXIT_SECONDS):
        for thread in _busy - told:
            told.add(thread)
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
        time.sleep(_CALM_SECONDS / 5)
        if _busy - told or _is_any_computing():
            computed = time.monotonic()


def _is_any_computing() -> bool:
    """A job may be asleep while PyTorch's own threads do its work."""
    unrelated = {thread.native_id for thread in threading.enumerate() if not isinstance(thread, _Thread)}
    for thread in psutil.Process().threads() if psutil.LINUX else ():  # Elsewhere a thread has no status.
        with contextlib.suppress(psutil.Error):
            if thread.id not in unrelated and psutil.Process(thread.id).status() != psutil.STATUS_SLEEPING:
                return True
    return False


os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_busy.clear)
