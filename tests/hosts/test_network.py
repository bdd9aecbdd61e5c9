"""Ranks on hosts that are network namespaces: they can share nothing but a bridge."""

import json
import os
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

from paceline import PeerError
from paceline.cli import main

pytestmark = pytest.mark.cluster
layouts = pytest.mark.parametrize("layout", [(2, 2), (2, 1)], ids=["2+2", "2+1"])


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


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


@pytest.mark.parametrize("moment", ["idle", "in a transfer"])
def test_a_host_that_is_cut_off_is_named_within_15_seconds(make_network, tmp_path, moment):
    def main():
        dist.barrier()
        (tmp_path / str(dist.get_rank())).touch()
        while moment == "idle" and dist.get_rank() > 1 and not (tmp_path / "cut").exists():
            time.sleep(0.05)
        with pytest.raises(PeerError) as caught:
            dist.all_reduce(torch.ones(1 << 24))
        return time.monotonic(), caught.value.rank, str(caught.value)

    network = make_network(2, gbits=0.05)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(ranks.run, main, ranks=4, env=ranks.on_network(network, (2, 2)))
        least = 0 if moment == "idle" else 3 << 20
        until(lambda: job.done() or (len(os.listdir(tmp_path)) == 4 and network.hosts[0].sent() > least))
        network.cut(network.hosts[1])
        cut_at = time.monotonic()
        (tmp_path / "cut").touch()
        results = job.result()
    for rank, (noticed_at, culprit, text) in enumerate(results):
        other = network.hosts[rank < 2]
        assert f"({other.address}) went down or was cut off" in text and (culprit < 2) != (rank < 2), text
        assert noticed_at - cut_at < 15


def test_a_network_goes_with_its_killed_maker_and_leaves_the_machines_alone(make_network):
    program = """
import subprocess, time
from paceline.bench.network import Network
network = Network(2)
subprocess.Popen(network.hosts[0].command("setsid", "sh", "-c", "echo; exec sleep 1000"))
time.sleep(1000)
"""
    before = psutil.net_if_addrs()
    make_network(1)
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as maker:
        maker.stdout.readline()
        family, during = maker.children(recursive=True), psutil.net_if_addrs()
        maker.kill()
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    assert len(family) >= 8 and during == before


def test_the_benchmark(make_network, tmp_path):
    make_network(1)
    options = "--bytes", "4", "--bytes", "1048576", "--model", "small-mlp", "--turns", "2"
    result = CliRunner().invoke(main, ["bench", "hosts", "1+1", *options, "--json", tmp_path / "out.json"])
    assert result.exit_code == 0 and "Fit of time on 1+1" in result.output, result.output
    _, large, fit, step = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert all(sent == pytest.approx(2 << 20, rel=0.05) for sent in large["sent"].values())
    call, byte, _ = fit["fit"]["seconds"]
    assert call + byte * 2**20 == pytest.approx(large["seconds"]["Paceline"]) and step["model"] == "small-mlp"
