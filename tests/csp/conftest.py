import contextlib

import pytest
from support.reaches import REACHES, Reach


@pytest.fixture(params=REACHES)
def reach(request):
    with contextlib.closing(Reach(request.param)) as made:
        yield made


@pytest.fixture(params=REACHES[1:])
def apart(request):
    with contextlib.closing(Reach(request.param)) as made:
        yield made


@pytest.fixture
def beside():
    with contextlib.closing(Reach("processes")) as made:
        yield made


@pytest.fixture
def afar():
    with contextlib.closing(Reach("hosts")) as made:
        yield made
