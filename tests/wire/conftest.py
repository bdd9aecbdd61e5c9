import pytest
from support.endpoints import CARRIERS

from paceline import Endpoint


@pytest.fixture(params=CARRIERS)
def listen(request):
    return CARRIERS[request.param]


@pytest.fixture
def a(listen):
    with Endpoint(listen) as endpoint:
        yield endpoint


@pytest.fixture
def b(listen):
    with Endpoint(listen) as endpoint:
        yield endpoint
