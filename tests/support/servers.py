"""Parameter servers in threads of the test's own process."""

import contextlib
import threading

from paceline.store.server.server import Server
from paceline.wire.address import Address


@contextlib.contextmanager
def named_servers(count):
    """The environment in which a job uses so many servers."""
    with contextlib.ExitStack() as stack:
        servers = [Server(Address.parse("127.0.0.1:0")) for _ in range(count)]
        for server in servers:
            (thread := threading.Thread(target=server.serve)).start()
            stack.callback(thread.join)
            stack.callback(server.stop)
        yield {"PACELINE_SERVERS": ",".join(server.address for server in servers)}
