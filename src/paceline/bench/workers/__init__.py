"""The code that benchmarks time, ours and the peers', in modules named after their benchmarks.

A worker is an object that each process of a candidate holds, and whose methods a case calls by name. Most
have `prepare`, which also checks a first result, and `time`, which returns the seconds of one call.

    calls/, embedding/, store/              Benchmarks with several modules of workers.
    channel.py, channel_threads.py          Channels and queues, between processes and between threads.
    checkpoint.py, hosts.py, wire.py        The workers of those benchmarks.
    collectives.py, mpi.py                  Collectives through `torch.distributed`, and through mpi4py.
    train.py, train_config.py               A training step, and the settings that choose how it is made.
    gpu.py, program.py                      Timed in the command's own process, or in a job that it launches.
    startup_job.py                          A script, which is timed from outside.

`mpi.py`, `store/mxnet.py`, `embedding/peers.py` and the Ray worker in `wire.py` run under other
interpreters. They may import only what their docstrings say that those have.
"""
