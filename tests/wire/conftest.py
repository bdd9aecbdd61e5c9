import pytest
from support.endpoints import TRANSPORTS

from paceline import Endpoint
from paceline.shm import peers


@pytest.fixture(params=TRANSPORTS)
def listen(request):
    """An address to listen on, for each transport in turn."""
    if request.param == "shm" and not peers.is_enabled():
        pytest.skip("needs shared memory")
    return TRANSPORTS[request.param]


@pytest.fixture
def a(listen):
    with Endpoint(listen) as endpoint:
        yield endpoint


@pytest.fixture
def b(listen):
    with Endpoint(listen) as endpoint:
        yield endpoint
