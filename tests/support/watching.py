"""Runs a function under a strict `Watcher`, in one process."""

import contextlib

from paceline.executor.watch import Watcher


class Recorder:
    """A `SumListener` that keeps what it is told."""

    def __init__(self):
        self.sums = []  # The operators' names, or "loop".
        self.numbers = []  # The degrees of the numbers that met a sum.
        self.escapes = []

    def on_sum(self, op, args, kwargs, result):
        self.sums.append("loop" if op is None else str(op).split(".")[1])

    def run_on_sums(self, op, args, kwargs, numbers):
        self.numbers += [number.scaling.degree for number in numbers]
        return op(*args, **kwargs)

    def on_escape(self, value):
        self.escapes.append(value)

    def on_threshold(self, relation, count, bound):
        pass

    def degree_of_sum(self, tensor):
        return 0.0 if self.sums[-1] == "mean" else 1.0


@contextlib.contextmanager
def watching(batch, samples, dim=0):
    """Gives the watcher, which has its `Recorder` as `recorder`."""
    recorder = Recorder()
    watcher = Watcher(recorder, strict=True)
    watcher.recorder = recorder
    watcher.mark_batch(batch, samples, dim, samples and 2 * samples)
    watcher.start()
    try:
        yield watcher
    finally:
        watcher.stop()
