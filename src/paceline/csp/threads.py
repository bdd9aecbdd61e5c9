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
_MOST_EXIT_SECONDS = 5.0
_CALM_SECONDS = 0.01

Job = Callable[[], object]
_idle: list["SimpleQueue[Job]"] = []  # Each waiting thread's own queue. The latest is the warmest.
_busy: set[threading.Thread] = set()


def start(job: Job) -> None:
    """Run `job`, which must not raise, on an idle or a new thread. `RuntimeError` if none can start."""
    try:
        _idle.pop().put(job)
    except IndexError:
        jobs: SimpleQueue[Job] = SimpleQueue()
        jobs.put(job)
        threading.Thread(target=_work, args=(jobs,), name="paceline-task", daemon=True).start()


def _work(jobs: "SimpleQueue[Job]") -> None:
    own = threading.current_thread()
    while True:
        try:
            job = jobs.get(timeout=IDLE_SECONDS)
        except Empty:
            try:
                return _idle.remove(jobs)
            except ValueError:  # It was just taken, and a job is on its way.
                continue
        try:
            _busy.add(own)
            job()
        finally:
            _busy.discard(own)
        del job
        _idle.append(jobs)


@atexit.register
def _stop_computing() -> None:
    """A thread that returns from a PyTorch operation while Python shuts down aborts the process.

    So every job gets a `SystemExit`, and those that are computing get the time to meet it.
    """
    for thread in list(_busy):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    began = computed = time.monotonic()
    while _busy and time.monotonic() < min(computed + _CALM_SECONDS, began + _MOST_EXIT_SECONDS):
        time.sleep(_CALM_SECONDS / 5)
        if any(map(_is_computing, list(_busy))):
            computed = time.monotonic()


def _is_computing(thread: threading.Thread) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(thread.native_id).status() == psutil.STATUS_RUNNING
    return False


os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_busy.clear)
