"""Compiling Python to machine code with Numba: decorators, a disk cache, raw pointers, SIMD and threads.

- `compile`: the decorators, and the rules that compiled code follows. Start here.
- `cache`: the disk cache of compiled functions.
- `pointers`: raw memory, for compiled code. `buffers`: addresses and aligned memory, for Python.
- `team`: parallel loops on PyTorch's OpenMP threads.
- `vectors`: explicit SIMD operations. `emitter`: the LLVM IR behind them, for writing new ones.
- `half_floats`: conversions to and from bfloat16 and float16.
- `prefetch`: software prefetching.
- `target`: the vector width and features of the CPU.
"""
