"""Runs users' programs on forked ranks that find what `paceline run` gives its workers, and no group yet."""

import atexit
import contextlib
import functools
import runpy
import secrets
import sys
import tempfile
from pathlib import Path

from paceline.cluster import identity
from paceline.cluster.address import LOOPBACK
from paceline.cluster.tcp_store import open_store
from support import ranks


def in_job(fn, *args, workers=2, through=ranks.run):
    """Each rank's result. With `workers=None`, that of one process under plain `python`."""

    @functools.wraps(fn)  # So that a test's function travels as `ranks` sends it.
    def run_until_exit(_rank, _store):
        result = fn(*args)
        atexit._run_exitfuncs()  # A forked process would leave them out.
        return result

    if workers is None:
        return through(run_until_exit, ranks=1, backend=None)
    store = open_store(LOOPBACK)
    env = [
        identity.job_variables(rank, workers, LOOPBACK, store.port) | identity.local_variables(rank, workers)
        for rank in range(workers)
    ]
    return through(run_until_exit, ranks=workers, backend=None, env=env)


def slurm_step(tasks):
    """The variables that `srun` gives each task of a new step on one node."""
    common = {
        "SLURM_JOB_ID": str(secrets.randbits(31)),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_CPUS_ON_NODE": str(tasks),
        "SLURM_GTIDS": ",".join(map(str, range(tasks))),
    }
    return [common | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)} for task in range(tasks)]


def run_script(path, *arguments):
    """Run a script as `__main__`, and return its standard output and standard error."""
    sys.argv = [str(each) for each in (path, *arguments)]
    sys.path.insert(0, str(Path(path).parent))
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            runpy.run_path(sys.argv[0], run_name="__main__")
        output.seek(0)
        errors.seek(0)
        return output.read(), errors.read()
