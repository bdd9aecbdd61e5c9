"""The benchmarks: one module for each subcommand of `paceline bench`, which registers it with `@benchmark`.

A module declares its command's options, its `Candidate`s, its `BenchmarkCase`s and the columns to print, and
hands them to the `Runner`. `checkpoint.py` is the shortest example. What is timed is in `bench.workers`.

`paceline bench --help` imports every module here, so none may import PyTorch, NumPy or Rich at its top.
"""
