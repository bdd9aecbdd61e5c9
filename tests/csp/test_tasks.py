"""`go`, `parallel_for` and `parallel_do`."""

import contextvars
import itertools
import os
import subprocess
import sys
import threading
import time
from queue import SimpleQueue

import pytest
import torch
from support.endpoints import child
from support.waiting import eventually

from paceline import PacelineError, go, parallel_do, parallel_for


def test_a_daisy_chain_of_a_thousand_tasks_waits_without_cpu_and_finishes():
    queues, clocks = [SimpleQueue() for _ in range(1001)], []

    def relay(left, right):
        clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
        right.put(left.get() + 1)

    for pair in itertools.pairwise(queues):
        go(relay, *pair)

    def is_still():
        before = sum(map(time.clock_gettime_ns, clocks))
        time.sleep(0.15)
        return len(clocks) == 1000 and sum(map(time.clock_gettime_ns, clocks)) == before

    eventually(is_still)
    assert go(max, 1, -2, key=abs).result() == -2
    queues[0].put(0)
    assert queues[-1].get(timeout=60) == 1000


def test_calls_may_wait_for_each_other_and_results_keep_their_order():
    barrier = threading.Barrier(200, timeout=60)
    assert parallel_for(range(200), lambda item: (barrier.wait(), item)[1]) == list(range(200))
    assert parallel_for([], print) == parallel_do() == []


def test_a_long_loop_of_calls_that_compute_shares_a_few_threads():
    assert len(set(parallel_for(range(5000), lambda _: threading.get_ident()))) < 200


def test_nesting():
    def fibonacci(n):
        return n if n < 2 else sum(parallel_do(lambda: fibonacci(n - 1), go(fibonacci, n - 2).result))

    assert fibonacci(9) == 34


def test_the_first_failure_is_raised_after_all_have_ended_and_carries_the_others():
    ended = []

    def fail(item):
        time.sleep(0.02 * (item == 0))
        ended.append(item)
        if item:
            raise (KeyError if item == 1 else ValueError)(f"number {item}")

    with pytest.raises(KeyError, match="number 1") as raised:
        parallel_for(range(20), fail)
    assert len(ended) == 20
    assert all(f"ValueError: number {item}" in "".join(raised.value.__notes__) for item in range(2, 20))


def test_only_a_failure_that_nobody_asked_for_is_printed(capsys):
    with pytest.raises(KeyError, match="asked"):
        go({}.__getitem__, "asked").result()
    go({}.__getitem__, "forgotten")
    printed = []
    eventually(lambda: printed.append(capsys.readouterr().err) or "KeyError: 'forgotten'" in "".join(printed))
    assert "'asked'" not in "".join(printed)


def test_a_task_inherits_modes_and_context_and_leaves_none_behind():
    variable = contextvars.ContextVar("variable", default="unset")

    def state(*_):
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return product.requires_grad, product.is_inference(), product.dtype, variable.get()

    def check():
        assert go(state).result() == parallel_for([0], state)[0] == state()

    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            check()
        go(torch.set_grad_enabled, False).result()
        go(variable.set, "a task's own").result()
        check()
    variable.set("set")
    check()


def test_bad_arguments_and_timeouts():
    with pytest.raises(TypeError, match="not int"):
        go(3)
    with pytest.raises(TypeError, match="not NoneType"):
        parallel_do(print, None)
    task = go((gate := threading.Event()).wait)
    with pytest.raises(TimeoutError, match=r"Event\.wait did not end within 0\.01 s"):
        task.result(0.01)
    gate.set()
    assert task.result() is True


def forking():
    blocked = go(threading.Event().wait)
    go(int).result()
    if not (process := os.fork()):
        with pytest.raises(PacelineError, match="before a fork"):
            blocked.result()
        os._exit(go(int, "7").result(30))
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))


def test_a_forked_child_has_tasks_of_its_own():
    with child(forking) as process:
        process.join(60)
        assert process.exitcode == 7


EXIT = """
import concurrent.futures, threading, torch, paceline
def compute():
    while True:
        torch.ones(200, 200) @ torch.ones(200, 200)
paceline.go(paceline.parallel_do, compute, compute), paceline.go(threading.Event().wait)
concurrent.futures.wait([kept := paceline.go(lambda: 1 / 0)])
"""


def test_a_program_ends_cleanly_amid_its_tasks_and_reports_a_failure_that_it_kept():
    done = subprocess.run([sys.executable, "-c", EXIT], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and done.stderr.count("Traceback") == 1 and "ZeroDivisionError" in done.stderr
