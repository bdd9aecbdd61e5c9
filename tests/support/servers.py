"""Parameter servers for a job, in threads of the test's own process."""

import contextlib

from support.stores import servers


@contextlib.contextmanager
def named_servers(count):
    """The environment in which a job uses so many servers."""
    with servers(count) as addresses:
        yield {"PACELINE_SERVERS": ",".join(addresses)}
