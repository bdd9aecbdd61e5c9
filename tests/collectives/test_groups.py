"""The life of groups, and what they ask of the host."""

import gc
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support import ranks

import paceline
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.shm.transport import MAX_PLANS
from paceline.shm.peers import LocalPeers

needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="makes namespaces")


def summed(value, group=None, length=1):
    tensor = torch.full([length], float(value))
    dist.all_reduce(tensor, group=group)
    assert tensor.min() == tensor.max()
    return tensor[0].item()


def segments():
    return Path("/proc/self/maps").read_text().count("memfd:paceline")


@pytest.mark.slow
def test_the_backend_needs_no_import_and_costs_none():
    program = """
import sys, torch.distributed as dist
assert "paceline" in dist.Backend.backend_list
loaded = {name for name in sys.modules if name.startswith(("paceline", "numba"))}
assert loaded == {"paceline", "paceline.register"}
dist.init_process_group("paceline", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend(), dist.group.WORLD.name())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "paceline paceline\n"


def test_two_subgroups_used_from_two_threads_do_not_mix():
    def main():
        rank = dist.get_rank()
        results = {}
        groups = {1: dist.new_group([0, 1, 2]), 100: dist.new_group([1, 2, 3])}

        def use(unit):
            results[unit] = {summed(unit * rank, groups[unit], length) for length in [1, 50_000] * 50}

        threads = [
            threading.Thread(target=use, args=(unit,)) for unit in groups if dist.get_rank(groups[unit]) >= 0
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return results

    assert ranks.run(main, ranks=4) == [{1: {3}}, {1: {3}, 100: {600}}, {1: {3}, 100: {600}}, {100: {600}}]


def test_a_subgroup_names_ranks_as_the_job_does():
    def main():
        group = dist.new_group([1, 2])
        if dist.get_rank() == 1:
            dist.barrier(group)

    assert ranks.outcomes(main, ranks=3)[1].rank == 2


def test_groups_come_and_go_on_one_store_and_leave_nothing():
    def main(rank, path):
        store = dist.FileStore(path, 2)
        process = psutil.Process()
        held = []
        for _ in range(4):
            dist.init_process_group("paceline", store=store, rank=rank, world_size=2)
            assert summed(rank + 1) == 3
            dist.all_reduce(paceline.shared_empty(5000), async_op=True)
            dist.destroy_process_group()
            gc.collect()
            held.append((process.num_fds(), process.num_threads(), segments()))
        return held

    for held in ranks.run(main, backend=None):
        assert held[-1] == held[1] and held[-1][2] == 0


@ranks.needs_shm
def test_plans_and_shared_tensors_do_not_pile_up():
    def main():
        transport = dist.group.WORLD.group.transport
        before = segments()
        for length in range(1, 3 * MAX_PLANS):
            assert summed(1, length=length) == 2
        for _ in range(50):
            dist.all_reduce(paceline.shared_empty(100_000).zero_())
            assert summed(1, length=100_000) == 2
        return transport._plan.cache_info().currsize, len(transport.bound_plans), segments() - before

    for plans, bound_plans, left in ranks.run(main):
        assert plans <= MAX_PLANS and bound_plans <= MAX_PLANS and left == 0


def test_a_forked_child_is_refused_and_its_parent_unaffected():
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            with pytest.raises(paceline.PacelineError, match="forked"):
                dist.all_reduce(torch.ones(1), async_op=bool(index))
            return index

    def main():
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        return [summed(index) for index in torch.utils.data.DataLoader(Samples(), num_workers=1)]

    assert ranks.run(main) == [[0, 2]] * 2


def test_nothing_listens_beyond_loopback():
    def main():
        listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        return {each.laddr.ip for each in listening}

    assert ranks.run(main, env={"GLOO_SOCKET_IFNAME": ""}) == [{"127.0.0.1"}] * 2


def test_ranks_of_one_host_name_that_cannot_share_memory_use_gloo():
    def main(rank, store):
        os.environ["PACELINE_SHM"] = str(rank)
        dist.init_process_group("paceline", f"file://{store}", world_size=3, rank=rank)
        return dist.group.WORLD.group.shares_memory, summed(rank)

    assert ranks.run(main, ranks=3, backend=None) == [(False, 3)] * 3


@needs_root
def test_another_users_rank_is_not_handed_memory():
    def main(rank, path):
        client = dist.TCPStore("127.0.0.1", port, 2, False)
        os.seteuid(65534 * rank)
        return LocalPeers.connect(Rendezvous(client, rank, [0, 1], 30))[1]

    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )
    assert ranks.run(main, backend=None) == [[[0], [1]]] * 2
    del store


def test_four_ranks_on_one_core():
    def main():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return {summed(1, length=length) for length in [1, 300_000] * 100}

    assert ranks.run(main, ranks=4) == [{4}] * 4


@pytest.mark.slow
@needs_root
def test_256_mib_are_reduced_with_a_small_dev_shm(tmp_path):
    script = tmp_path / "large.py"
    script.write_text("""
import torch, torch.distributed as dist, paceline
for tensor in (paceline.shared_empty(1 << 26).fill_(1), torch.ones(1 << 26)):
    dist.all_reduce(tensor)
    print(tensor.min().item(), tensor.max().item())
""")
    inside = 'mount -t tmpfs -o size=1m small /dev/shm && exec "$0" -m paceline run -n 2 "$1"'
    output = subprocess.check_output(
        ["unshare", "--mount", "sh", "-c", inside, sys.executable, script], text=True
    )
    assert output == "2.0 2.0\n2.0 2.0\n"


def test_a_subgroup_of_other_members_after_starting_again_on_one_store():
    def main(rank, path):
        store = dist.FileStore(path, 3)
        totals = []
        for members in ([0, 1], [0, 1, 2]):
            dist.init_process_group("paceline", store=store, rank=rank, world_size=3)
            group = dist.new_group(members)
            totals.append(summed(1, group) if rank in members else None)
            dist.destroy_process_group()
        return totals

    assert ranks.run(main, ranks=3, backend=None) == [[2, 3], [2, 3], [None, 3]]


@ranks.needs_shm
def test_shared_tensors_hold_no_descriptors_and_a_repeated_all_reduce_takes_the_fast_path():
    def main():
        before = psutil.Process().num_fds()
        tensors = [paceline.shared_empty(1).fill_(1) for _ in range(20)]
        again = dist.group.WORLD.group.queue.all_reduce_fast_path()
        ways = again(tensors[0], "sum"), dist.all_reduce(tensors[0]), again(tensors[0], "sum")
        return psutil.Process().num_fds() - before, ways, tensors[0].item()

    assert ranks.run(main) == [(0, (False, None, True), 4)] * 2
