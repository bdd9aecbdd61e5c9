import contextlib

import pytest
from support.reaches import REACHES, Reach

from paceline.shm import peers


@pytest.fixture
def shared_memory():
    if not peers.is_enabled():
        pytest.skip("needs shared memory")


def reaching(request, name):
    if name == "processes":  # Without shared memory they are as hosts.
        request.getfixturevalue("shared_memory")
    with contextlib.closing(Reach(name)) as made:
        yield made


@pytest.fixture(params=REACHES)
def reach(request):
    yield from reaching(request, request.param)


@pytest.fixture(params=REACHES[1:])
def apart(request):
    yield from reaching(request, request.param)


@pytest.fixture
def beside(request):
    yield from reaching(request, "processes")


@pytest.fixture
def afar(request):
    yield from reaching(request, "hosts")


@pytest.fixture
def elsewhere():
    """Other processes, with shared memory or without."""
    with contextlib.closing(Reach("processes")) as made:
        yield made
