import contextlib
import shutil

import pytest

from paceline.cluster.netns import Network
from paceline.errors import Unavailable


@pytest.fixture
def make_network():
    """Makes a `Network` that goes with the test, or skips it."""
    if not shutil.which("nft"):
        pytest.skip("nftables is not installed")
    with contextlib.ExitStack() as stack:

        def make(hosts, gbits=None):
            try:
                return stack.enter_context(Network(hosts, gbits))
            except Unavailable as reason:
                pytest.skip(str(reason))

        yield make
