"""What each worker process runs: it takes its orders from the launcher, carries them out, and reports."""

import contextlib
import os
import pickle
import random
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import cloudpickle

from paceline.cluster.address import LOOPBACK
from paceline.cluster.cores import Share
from paceline.errors import PeerError
from paceline.util import imports

KEY_VARIABLE = "PACELINE_LAUNCH_KEY"
_CALLERS = (__name__, "runpy", "paceline.launcher.ray.launch")


@dataclass
class Orders:
    task: bytes  # A pickled function of no arguments, loaded only once the process is set up.
    shares: list[Share]
    seed: int
    path: list[str]
    environment: dict[str, str | None]  # None unsets a variable.
    shows_all_output: bool


@dataclass
class Report:
    """A worker's pickled result, or its traceback and the rank whose end caused it."""

    time: float
    result: bytes | None = None
    failure: str | None = None
    blames: int | None = None


is_loading = False  # Whether the task is being unpickled, which imports the module of its function.


def run_script(script: str, arguments: list[str], as_module: bool) -> None:
    """As `python` would: in the real `__main__`, which exit handlers and pickles still find afterwards."""
    sys.argv = [script, *arguments]
    sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(script))
    if as_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    else:
        names, path = vars(sys.modules["__main__"]), Path(script).absolute()
        names["__file__"] = str(path)
        exec(compile(path.read_bytes(), path, "exec"), names)


def run_function(fn: Callable[..., Any], arguments: tuple) -> Any:
    from paceline import job

    if getattr(fn, "__module__", None) == "__main__":  # So that plain pickle finds a notebook's classes.
        known = getattr(fn, "__globals__", {})
        vars(sys.modules["__main__"]).update(
            {name: known[name] for name in known if not name.startswith("__")}
        )
    job.init()
    return fn(*arguments)


def load(task: bytes) -> Callable[[], Any]:
    global is_loading
    is_loading = True
    try:
        return pickle.loads(task)
    finally:
        is_loading = False


def main() -> None:
    launcher = Client((LOOPBACK, int(sys.argv[1])), authkey=bytes.fromhex(os.environ.pop(KEY_VARIABLE)))
    rank = int(os.environ["RANK"])
    launcher.send(rank)
    orders: Orders = launcher.recv()
    with imports.frozen_gc():
        _settle(orders, rank)
    nods = threading.Semaphore(0)  # One once the job's servers answer, and one for the report.
    threading.Thread(target=_follow, args=(launcher, nods), name="paceline-launcher", daemon=True).start()
    nods.acquire()
    process = os.getpid()
    try:
        result = cloudpickle.dumps(load(orders.task)())
        report, code = Report(time.monotonic(), result), 0
    except BaseException as error:
        if os.getpid() != process or (isinstance(error, SystemExit) and not error.code):
            raise
        sys.last_value = error  # As for any uncaught error: exit handlers can tell that this rank failed.
        report, code = report_of(error), 1
    if os.getpid() == process:
        launcher.send(report)
        nods.acquire()
    sys.exit(code)


def _settle(orders: Orders, rank: int) -> None:
    """Take this rank's cores and the common seed. Threads are counted when NumPy and torch load."""
    share = orders.shares[int(os.environ["LOCAL_RANK"])]
    if share.cpus:
        os.sched_setaffinity(0, share.cpus)
    os.environ.setdefault("OMP_NUM_THREADS", str(share.threads))
    for name, value in orders.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if rank and not orders.shows_all_output:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    sys.path[:] = orders.path
    seed_all(orders.seed)

    from paceline.cluster import gpus  # It loads torch.

    gpus.take_own()


def seed_all(seed: int) -> None:
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _follow(launcher: Connection, nods: threading.Semaphore) -> None:
    """End this worker and its children when the launcher is gone, even if that was killed."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            launcher.recv_bytes()
            nods.release()
    os.killpg(0, signal.SIGKILL)


def report_of(error: BaseException) -> Report:
    blames = error.rank if isinstance(error, PeerError) else None
    return Report(time.monotonic(), failure=_traceback(error), blames=blames)


def _traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    if isinstance(error, SystemExit):
        return f"It exited with code {error.code}." if isinstance(error.code, int) else str(error.code)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in _CALLERS:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text.encode(errors="backslashreplace").decode()  # It travels as UTF-8; a file's name may not be.
