"""Runs a test's function on fresh ranks: real processes, forked from a server that has loaded everything."""

import contextlib
import multiprocessing
import os
import pickle
import random
import sys
import tempfile
import traceback
from datetime import timedelta

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist

from paceline.cluster.netns import enter
from paceline.shm import peers
from paceline.util import pickling

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.warm"])
# The fork server is a new interpreter, which finds modules only through its environment.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH")])
)
NO_SHM = {"PACELINE_SHM": "0"}
needs_shm = pytest.mark.skipif(not peers.is_enabled(), reason="needs shared memory")
DIED = "died without a result"


def on_hosts(labels):
    """Environments in which ranks share memory only with those of the same letter."""
    return [{"PACELINE_HOST": label} for label in labels]


def on_network(network, counts):
    """Environments that put so many ranks on each host of a `paceline.cluster.netns.Network`."""
    hosts = (host for host, count in zip(network.hosts, counts, strict=True) for _ in range(count))
    return [{"NAMESPACE": host.namespace, "PACELINE_HOST": ""} for host in hosts]


def run(fn, *args, ranks=2, **options):
    """Every rank's result. Fails the test if a rank raises."""
    results = outcomes(fn, *args, ranks=ranks, **options)
    failures = [
        f"rank {rank}: {getattr(result, 'remote_traceback', result)}"
        for rank, result in enumerate(results)
        if isinstance(result, BaseException) or result is DIED
    ]
    if failures:
        raise AssertionError("\n".join(failures))
    return results


def outcomes(fn, *args, ranks=2, backend="paceline", timeout=60, env=None):
    """Each rank's result, exception or DIED. With no `backend`, `fn` gets its rank and the store's file."""
    if (module := sys.modules.get(fn.__module__)) and "test_" in module.__name__:
        cloudpickle.register_pickle_by_value(module)
    task = pickling.dumps((fn, args))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(ranks):
            receiver, sender = CONTEXT.Pipe(duplex=False)
            settings = {"GLOO_SOCKET_IFNAME": "lo", **(env[rank] if isinstance(env, list) else env or {})}
            arguments = task, sender, rank, ranks, f"{folder}/store", backend, timeout, settings
            process = CONTEXT.Process(target=_rank, args=arguments)
            process.start()
            sender.close()
            stack.callback(_end, process)
            pipes.append(stack.enter_context(receiver))
        return [_receive(pipe) for pipe in pipes]


def _end(process):
    process.join(5)
    process.kill()
    process.join()


def _receive(pipe):
    assert pipe.poll(240), "a rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return DIED


def _rank(task, pipe, rank, size, store, backend, timeout, env):
    os.environ.update(env)
    if "NAMESPACE" in env:
        enter(env["NAMESPACE"])
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)  # After a fork PyTorch makes its pool anew, and aborts if two threads try.
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    try:
        fn, args = pickle.loads(task)
        if backend:
            wait = timedelta(seconds=timeout)
            dist.init_process_group(backend, f"file://{store}", wait, world_size=size, rank=rank)
        result = fn(*args) if backend else fn(rank, store, *args)
    except BaseException as error:
        error.remote_traceback = traceback.format_exc()
        result = error
    pipe.send_bytes(cloudpickle.dumps(result))
    if dist.is_initialized():
        dist.destroy_process_group()
