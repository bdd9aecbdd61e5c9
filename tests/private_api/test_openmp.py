"""PyTorch's OpenMP runtime, through the parallel loops that use it."""

import ctypes
import threading

import numpy as np
import pytest
import torch

from paceline._torch import openmp
from paceline.jit.pointers import at
from paceline.jit.team import parallel


@parallel
def note_chunk_starts(start, stop, _work, target):
    for i in range(start, stop):
        at(target, np.int64)[i] = start


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    openmp.parallel_region_address.cache_clear()
    yield
    openmp.parallel_region_address.cache_clear()
    torch.set_num_threads(threads)


def chunk_starts():
    starts = np.full(4, -1)
    note_chunk_starts(len(starts), 1, 0, starts.ctypes.data)
    return starts.tolist()


def test_a_region_runs_on_each_thread_of_a_team(two_threads):
    task_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    region_type = ctypes.CFUNCTYPE(None, task_type, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    calls = {}
    task = task_type(lambda data: calls.update({threading.get_ident(): data}))
    region_type(openmp.parallel_region_address())(task, 7, 2, 0)
    assert list(calls.values()) == [7, 7]
    assert chunk_starts() == [0, 0, 2, 2]


def test_without_it_a_loop_runs_whole_on_one_thread(two_threads, monkeypatch):
    monkeypatch.setitem(vars(openmp.OPENMP), "is_available", False)
    assert chunk_starts() == [0, 0, 0, 0]
