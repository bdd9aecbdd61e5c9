"""Runs users' programs on forked ranks that find what `paceline run` gives its workers, and no group yet."""

import atexit
import contextlib
import functools
import runpy
import sys
import tempfile
from pathlib import Path

from paceline.cluster import identity
from paceline.cluster.address import LOOPBACK
from paceline.launcher.rendezvous.messages import open_store
from support import ranks


def in_job(fn, *args, workers=2, through=ranks.run):
    """Each rank's result. With `workers=None`, that of one process under plain `python`."""

    @functools.wraps(fn)  # So that a test's function travels as `ranks` sends it.
    def to_the_exit(_rank, _store):
        result = fn(*args)
        atexit._run_exitfuncs()  # A forked process would leave them out.
        return result

    if workers is None:
        return through(to_the_exit, ranks=1, backend=None)
    store = open_store(LOOPBACK)
    env = [identity.variables(rank, workers, rank, workers, LOOPBACK, store.port) for rank in range(workers)]
    return through(to_the_exit, ranks=workers, backend=None, env=env)


def run_script(path, *arguments):
    """Its standard output and standard error."""
    sys.argv = [str(each) for each in (path, *arguments)]
    sys.path.insert(0, str(Path(path).parent))
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            runpy.run_path(sys.argv[0], run_name="__main__")
        output.seek(0)
        errors.seek(0)
        return output.read(), errors.read()
