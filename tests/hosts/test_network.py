"""Ranks on hosts that are network namespaces: they can share nothing but a bridge."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from collectives.test_values import every_operation
from executor.test_one_process import check, combinations
from support import ranks
from support.training import Case
from support.waiting import eventually

from paceline import PeerError
from paceline.cli import main

pytestmark = pytest.mark.cluster
layouts = pytest.mark.parametrize("layout", [(2, 2), (2, 1)], ids=["2+2", "2+1"])


@layouts
def test_every_operation(make_network, layout):
    def main():
        every_operation([0, 1, 33, 4097, 300_007], ["plain"])
        total = torch.arange(5 << 20) * (dist.get_rank() + 1)  # Several chunks.
        dist.all_reduce(total)
        assert total.equal(torch.arange(5 << 20) * sum(range(dist.get_world_size() + 1)))
        return dist.group.WORLD.group.transport.topology.hosts

    size = sum(layout)
    found = ranks.run(main, ranks=size, env=ranks.on_network(make_network(2), layout))
    assert found == [[[0, 1], list(range(2, size))]] * size


@layouts
def test_the_executor_gives_one_processes_result(make_network, layout):
    cases = [replace(case, steps=3) for case in (Case(batch_norm=True), *combinations(str(layout), 4))]
    check(cases, sum(layout), "auto", env=ranks.on_network(make_network(2), layout))


def test_an_all_reduce_crosses_each_way_once(make_network):
    network, nbytes = make_network(2), 32 << 20
    ranks.run(
        lambda: dist.all_reduce(torch.ones(nbytes // 4)), ranks=4, env=ranks.on_network(network, (2, 2))
    )
    assert all(nbytes <= host.sent() < 1.05 * nbytes for host in network.hosts)  # A flat ring sends 1.5.


def errors_after_fault(network, folder, inject_fault, is_idle, call):
    """Each rank's error in `call` on 2+2, with how many seconds after the fault it came."""

    def main():
        dist.barrier()
        (folder / str(dist.get_rank())).write_text(str(os.getpid()))
        while is_idle and dist.get_rank() > 1 and not (folder / "done").exists():
            time.sleep(0.05)
        with pytest.raises(PeerError) as caught:
            call(torch.ones(1 << 24))
        return time.monotonic(), caught.value

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(ranks.outcomes, main, ranks=4, env=ranks.on_network(network, (2, 2)))
        min_bytes = 0 if is_idle else 1 << 20
        eventually(
            lambda: job.done() or (len(os.listdir(folder)) == 4 and network.hosts[0].sent() > min_bytes), 120
        )
        inject_fault()
        fault_at = time.monotonic()
        (folder / "done").touch()
        return [(each[0] - fault_at, each[1]) for each in job.result() if each is not ranks.DIED]


def through_gloo(tensor):
    dist.all_to_all_single(torch.empty_like(tensor), tensor)


def send_and_recv(tensor):
    (dist.send if dist.get_rank() in (0, 3) else dist.recv)(tensor, dist.get_rank() ^ 2)


@pytest.mark.parametrize(
    ("is_idle", "call"), [(True, dist.all_reduce), (False, dist.all_reduce), (False, through_gloo)]
)
def test_a_host_that_is_cut_off_is_named_within_15_seconds(make_network, tmp_path, is_idle, call):
    network = make_network(2, gbits=0.05)
    errors = errors_after_fault(network, tmp_path, lambda: network.cut_off(network.hosts[1]), is_idle, call)
    assert len(errors) == 4
    for rank, (seconds, error) in enumerate(errors):
        assert f"({network.hosts[rank < 2].address}) went down or was cut off" in str(error)
        assert (error.rank < 2) != (rank < 2) and seconds < 15


@pytest.mark.parametrize("call", [dist.all_reduce, through_gloo, send_and_recv])
def test_a_host_killed_in_the_middle_of_a_message_is_named_within_15_seconds(make_network, tmp_path, call):
    def kill():
        for rank in "23":
            os.kill(int((tmp_path / rank).read_text()), signal.SIGKILL)

    network = make_network(2, gbits=0.05)
    errors = errors_after_fault(network, tmp_path, kill, False, call)
    assert len(errors) == 2
    for seconds, error in errors:
        assert f"({network.hosts[1].address}) died" in str(error) and error.rank > 1 and seconds < 15


def test_a_network_goes_with_its_killed_maker_and_leaves_the_machines_alone(make_network):
    program = """
import subprocess, time
from paceline.cluster.netns import Network
network = Network(2)
subprocess.Popen(network.hosts[0].command("setsid", "sh", "-c", "echo; exec sleep 1000"))
time.sleep(1000)
"""
    before = psutil.net_if_addrs()
    make_network(1)
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as maker:
        maker.stdout.readline()
        descendants, during = maker.children(recursive=True), psutil.net_if_addrs()
        maker.kill()
    eventually(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in descendants),
        120,
    )
    assert len(descendants) >= 8 and during == before


def test_the_benchmark(make_network, tmp_path):
    make_network(1)
    options = "--bytes", "1024", "--bytes", "1048576", "--model", "small-mlp", "--turns", "2"
    result = CliRunner().invoke(main, ["bench", "hosts", "1+1", *options, "--json", tmp_path / "out.json"])
    assert result.exit_code == 0 and "Fit of time on 1+1" in result.output, result.output
    _, large, fit, step = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert all(sent == pytest.approx(2 << 20, rel=0.05) for sent in large["sent"].values())
    call, mib, _, _ = fit["fit"]["seconds"]
    assert call + mib == pytest.approx(large["seconds"]["Paceline"]) and step["model"] == "small-mlp"
