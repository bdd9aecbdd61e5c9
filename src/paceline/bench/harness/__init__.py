"""What all benchmarks share. Only `process_group` and `fma_peak` load PyTorch or Numba.

registry.py       `@benchmark`, which makes a function a subcommand, and the choice of cases by name.
options.py        Command-line options that several benchmarks take.
runner.py         `Runner`, which starts candidates, measures cases and prints results.
case.py           `BenchmarkCase`: how one job is prepared, timed and turned into a row of results.
timing.py         Interleaved repetitions, and their statistics.
columns.py        How rows are printed.
pool.py           `Candidate`, which says how to start worker processes, and `WorkerPool`, which does.
worker.py         The main loop of a worker process.
process_group.py  How workers join one `torch.distributed` group.
memory.py         A process's peak memory.
fma_peak.py       The most floating-point operations a second that this machine can do.
"""
