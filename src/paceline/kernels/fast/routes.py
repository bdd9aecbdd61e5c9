"""Which operators are rerouted on this machine."""

import contextlib
from collections.abc import Iterator

from paceline.kernels.fast.allocator import tuned_allocator
from paceline.kernels.overrides import counted, replaced


@counted
@contextlib.contextmanager
def fast_kernels() -> Iterator[None]:
    """Run CPU operators on faster kernels of the same precision, in all threads. Blocks may nest."""
    with tuned_allocator(), replaced({}):
        yield
