import ctypes
import os
import resource
import struct
import time

import torch.distributed as dist
from support import ranks

from paceline.cluster.rendezvous import Rendezvous
from paceline.shm import peers


@ranks.needs_shm
def test_many_ranks_of_an_ordinary_user_connect_and_their_programs_inherit_nothing():
    size = 10

    def main(rank, store):
        # Without capabilities, no more descriptors may be in flight than a process may have open.
        assert ctypes.CDLL(None).capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0
        room = len(os.listdir("/proc/self/fd")) + 3 * size
        assert room < size * (size - 1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (room, room))
        receive = peers._receive

        def receive_late(*arguments):
            peers._receive = receive
            time.sleep(0.3)
            return receive(*arguments)

        peers._receive = receive_late
        found, hosts = peers.LocalPeers.connect(Rendezvous(dist.FileStore(store), rank, range(size), 60))
        return hosts, [os.get_inheritable(process) for process in found._processes]

    assert ranks.run(main, ranks=size, backend=None) == [([list(range(size))], [False] * size)] * size
