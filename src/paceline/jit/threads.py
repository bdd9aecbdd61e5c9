"""Runs a kernel on PyTorch's own threads: a second pool would fight their spinning for the cores."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_on_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def spread(kernel: Callable[..., Any], count: int, grain: int, *arguments: Any) -> None:
    """Call `kernel(start, stop, *arguments)` on ranges that cover `count`, each at least `grain` long."""
    threads = torch.get_num_threads()
    parts = min(threads, count // grain)
    if parts <= 1 or _on_team is None:
        kernel(0, count, *arguments)
        return
    ranges = iter([(count * part // parts, count * (part + 1) // parts) for part in range(parts)])
    failures: list[BaseException] = []

    def work(_: object) -> None:
        try:
            for start, stop in ranges:
                kernel(start, stop, *arguments)
        except BaseException as failure:  # ctypes would print it and carry on.
            failures.append(failure)

    _on_team(_Task(work), None, threads, 0)
    if failures:
        raise failures[0]
