"""Decorators that compile a function with Numba. Compiled code allocates nothing and never raises."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import ccallback

from paceline.jit.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_BYTES = numba.types.MemoryView(numba.uint8, 1, "C", readonly=True)
_routines: list[Any] = []  # An address is good only while its compiled object lives.


def kernel(function: Function, **options: Any) -> Function:
    """Compile a function that Python calls. It compiles on first use and runs without the GIL."""
    compiled = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **_OPTIONS, **options)
    compiled._cache = KernelCache(function)
    return compiled


def entry(compiled: Any) -> Callable[..., Any]:
    """A kernel of integers and memoryviews of bytes, compiled now. Calling this takes only 0.1 us."""
    parameters = inspect.signature(compiled.py_func).parameters.values()
    return compiled.compile(tuple(_BYTES if p.annotation is memoryview else numba.int64 for p in parameters))


def helper(function: Function, **options: Any) -> Function:
    """Compile a function that only compiled code calls. It is cached as part of its callers."""
    return numba.njit(
        function, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS, **options
    )


def routine(function: Callable[..., None]) -> int:
    """Compile a function of integers now, and return the address at which `pointers.call` runs it."""
    arguments = (numba.int64,) * len(inspect.signature(function).parameters)
    compiled: Any = ccallback.CFunc(function, (arguments, numba.void), locals={}, options=dict(_OPTIONS))
    compiled._cache = KernelCache(function)
    compiled.compile()
    _routines.append(compiled)
    return compiled.address


def variant(function: Function, *labels: object) -> Function:
    """Name a closure after what it closes over: the cache and the linker tell functions apart by name."""
    name = "_".join([function.__code__.co_name.strip("<>"), *map(str, labels)])
    function.__name__ = function.__qualname__ = name
    return function
