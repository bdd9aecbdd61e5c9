import contextlib

import pytest
from support.placements import PLACEMENTS, Placement

from paceline.shm import peers


@pytest.fixture
def shared_memory():
    if not peers.is_enabled():
        pytest.skip("needs shared memory")


def _placement(request, name):
    if name == "processes":  # Without shared memory they are as hosts.
        request.getfixturevalue("shared_memory")
    with contextlib.closing(Placement(name)) as made:
        yield made


@pytest.fixture(params=PLACEMENTS)
def placement(request):
    """Threads, processes of this host, and processes that stand for other hosts."""
    yield from _placement(request, request.param)


@pytest.fixture(params=PLACEMENTS[1:])
def other_process(request):
    """Processes of this host, and of others."""
    yield from _placement(request, request.param)


@pytest.fixture
def same_host(request):
    """Processes that share memory with this one."""
    yield from _placement(request, "processes")


@pytest.fixture
def other_host(request):
    """Processes that cannot share memory, and so connect by TCP."""
    yield from _placement(request, "hosts")


@pytest.fixture
def subprocesses():
    """Other processes, with shared memory or without."""
    with contextlib.closing(Placement("processes")) as made:
        yield made
