"""The decorators that compile a function with Numba.

| Decorator | Called from | Compiled |
|---|---|---|
| `kernel` | Python | At first use, for the types of its arguments |
| `entry` | Python, at the least cost | At once, for integers and byte buffers |
| `helper` | Compiled code, which inlines it | As part of each caller |
| `routine` | Compiled code, by address | At once, and only once for all its callers |

Compiled code allocates nothing, checks no bounds and never raises. It works on addresses: see `pointers`.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import ccallback

from paceline.jit.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # No exceptions, and no allocator or reference counts.
_BYTES = numba.types.MemoryView(numba.uint8, 1, "C", readonly=True)
_routines: list[ccallback.CFunc] = []  # An address is valid only while its compiled object lives.


def kernel(function: Function, **options: Any) -> Function:
    """Compile a function that Python calls. It compiles on first use and runs without the GIL."""
    compiled = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **_OPTIONS, **options)
    compiled._cache = KernelCache(function)
    return compiled


def entry(compiled: Any) -> Callable[..., Any]:
    """Compile a `kernel` now, and return its entry point. That skips Numba's dispatch, and takes 0.1 us.

    Parameters that are annotated `memoryview` take buffers of bytes. All others take integers.
    """
    parameters = inspect.signature(compiled.py_func).parameters.values()
    return compiled.compile(tuple(_BYTES if p.annotation is memoryview else numba.int64 for p in parameters))


def helper(function: Function, **options: Any) -> Function:
    """Compile a function that only compiled code calls. It is inlined, and cached as part of its callers."""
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
    """Name a closure after what it closes over, and return it. Do this to any closure before compiling it.

    The cache and the linker tell functions apart by name, so two specialisations must not share one.

    Args:
        function: The closure.
        labels: All that its code depends on, such as a dtype's name. Pass a Python function that it inlines
            as the function itself: the cache then also follows the file that defines that function.
    """
    names = [label.__name__ if inspect.isfunction(label) else str(label) for label in labels]
    function.__name__ = function.__qualname__ = "_".join([function.__code__.co_name.strip("<>"), *names])
    vars(function)["inlined_functions"] = tuple(filter(inspect.isfunction, labels))
    return function
