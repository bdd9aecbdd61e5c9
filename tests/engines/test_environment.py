"""What needs no engine: reading its variables, finding rank 0, refusing bad input, and `paceline doctor`."""

import json
import os
import socket

import psutil
import pytest
from click.testing import CliRunner
from support import ranks

import paceline
from paceline.cli import main
from paceline.cluster import identity, slurm, tcp_store
from paceline.cluster.deadline import Deadline

TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_NTASKS": "9"}


@pytest.fixture
def given(monkeypatch):
    """Replaces the environment."""
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TASK, (2, 3, "slurm")),
        (TASK | {"WORLD_SIZE": "8"}, (2, 3, "slurm")),
        (TASK | {"RANK": "5", "WORLD_SIZE": "8"}, (5, 8, "variables")),
        (TASK | {"RANK": "5", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"}, (5, 8, "launcher")),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "9"}, None),
        (TASK | {"SLURM_STEP_ID": "4294967290"}, None),
        (TASK | {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": str(os.getpid())}, (2, 3, "slurm")),
    ],
)
def test_precedence(given, variables, expected):
    given(variables)
    assert identity.described() == expected


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a7,b[1-2]", "a7"), ("n[008-011,20],m", "n008"), ("r[1,3]-n[05-06].lan,z", "r1-n05.lan")],
)
def test_the_first_node_of_a_list(given, nodes, first):
    given({"SLURM_STEP_NODELIST": nodes})
    assert slurm.first_node() == first


@pytest.mark.parametrize(
    ("tasks", "asked", "cpus"), [("4,15", {}, 6), ("16", {}, 12), ("0,1", {"SLURM_CPUS_PER_TASK": "4"}, 4)]
)
def test_a_task_gets_its_part_of_its_nodes_cpus(given, tasks, asked, cpus):
    given({"SLURM_GTIDS": tasks, "SLURM_CPUS_ON_NODE": "12", "SLURM_LOCALID": "0"} | asked)
    assert slurm.cpus() == cpus


def test_ranks_started_by_hand_join_or_name_the_missing_one():
    def join(*_):
        paceline.job._TIMEOUT_SECONDS = float(os.environ["PATIENCE"])
        return paceline.once(os.getenv, "RANK"), paceline.world_size()

    def outcomes(numbers, patience):
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        env = [job | {"RANK": number, "PATIENCE": patience} for number in numbers]
        return ranks.outcomes(join, ranks=len(env), backend=None, env=env)

    assert outcomes("10", "60") == [("0", 2)] * 2
    (error,) = outcomes("1", "0.1")
    assert isinstance(error, TimeoutError) and "waiting for rank 0 at 127.0.0.1:" in str(error)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "localhost"])
def test_a_store_at_any_loopback_address_listens_only_there(host):
    port = tcp_store.open_store(host)
    lines = psutil.Process().net_connections()
    listening = {each.laddr.ip for each in lines if each.status == "LISTEN" and each.laddr.port == port}
    assert listening == {host.replace("localhost", "127.0.0.1")}


def test_a_step_on_one_node_keeps_nccl_on_loopback():
    def join(*_):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        paceline.gpu.count, paceline.gpu.select = lambda: 1, lambda number: None
        paceline.init()
        return os.environ.get("NCCL_SOCKET_IFNAME")

    step = TASK | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_GTIDS": "0", "MASTER_PORT": "0"}
    step |= {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1", "SLURM_CPUS_ON_NODE": "1"}
    assert ranks.outcomes(join, ranks=1, backend=None, env=[step]) == ["lo"]


def test_two_jobs_that_try_the_same_ports_find_their_own_stores(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [one.getsockname()[1], other.getsockname()[1]]
    monkeypatch.setattr(tcp_store, "_sign_ports", lambda job: ports)
    tcp_store.put_up_sign("127.0.0.1", "first", 1111)
    with pytest.raises(TimeoutError, match=r"waiting for rank 0 at 127\.0\.0\.1"):
        tcp_store.read_sign("127.0.0.1", "second", Deadline(1, "init", 0.05))
    tcp_store.put_up_sign("127.0.0.1", "second", 2222)
    found = [tcp_store.read_sign("127.0.0.1", job, Deadline(1, "init", 30)) for job in ("first", "second")]
    assert found == [1111, 2222]
    with pytest.raises(paceline.PacelineError, match="Set MASTER_PORT"):
        tcp_store.put_up_sign("127.0.0.1", "third", 3333)
    with pytest.raises(paceline.PacelineError, match=f"cannot listen on port {ports[0]}"):
        tcp_store.open_store("127.0.0.1", ports[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Demo"], "cannot name a job"),
        (["1st"], "cannot name a job"),
        (["demo\n"], "cannot name a job"),
        (["x" * 46], "cannot name a job"),
        (["demo", "--namespace=a/b"], "cannot name a namespace"),
        (["demo", "--image=a b"], "cannot name an image"),
        (["demo", "--memory=16"], "not an amount of memory"),
        (["demo", "--pods=0"], "not in the range"),
        (["demo", "--env=A"], "not NAME=VALUE"),
        (["demo", "--env=A B=1"], "cannot name an environment variable"),
        (["demo", "--env=PACELINE_TOKEN=1"], "sets PACELINE_TOKEN itself"),
        (["demo", "--env=A=\udcff"], "only UTF-8"),
    ],
)
def test_a_bad_manifest_is_refused(arguments, message):
    result = CliRunner().invoke(main, ["k8s", "manifest", "--image=train", *arguments, "train.py"])
    assert result.exit_code == 2 and message in result.stderr and not result.stdout


def test_discovery_outside_a_pod_says_so(given):
    given({})
    with pytest.raises(paceline.PacelineError, match="PACELINE_K8S_ADDRESS is not set"):
        paceline.k8s.self_address()
    with pytest.raises(paceline.PacelineError, match="Pass job="):
        paceline.k8s.worker_addresses()
    with pytest.raises(ValueError, match="cannot name a job"):
        paceline.k8s.worker_addresses(job="a,b", namespace="default")
    given({"PACELINE_K8S_ADDRESS": "fd00::1"})
    assert paceline.k8s.self_address(80) == "[fd00::1]:80"


def test_launch_refuses_an_unknown_place():
    with pytest.raises(ValueError, match='"host" or "ray"'):
        paceline.launch(print, on="mars")


def test_doctor_reports_this_machine(tmp_path):
    env = TASK | {"SLURM_STEP_NUM_NODES": "1", "PACELINE_CACHE": str(tmp_path), "PACELINE_SHM": None}
    result = CliRunner().invoke(main, ["doctor", "--json", "--coordinator=127.0.1.1"], env=env)
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["problems"] == []
    assert report["cores"]["allowed"] == len(os.sched_getaffinity(0))
    assert report["shared_memory"]["works"] and "index.Tensor" in report["kernels"]["rerouted"]
    assert report["kernels"]["cache"] == str(tmp_path) and report["kernels"]["cache_is_writable"]
    assert report["job"] == {"rank": 2, "size": 3, "source": "slurm"}
    assert report["network"]["address"] == "127.0.0.1"


def test_doctor_names_each_problem(tmp_path):
    (tmp_path / "file").touch()
    env = {"RANK": "4", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "none0", "PACELINE_SHM": "0"}
    result = CliRunner().invoke(main, ["doctor"], env=env | {"PACELINE_CACHE": str(tmp_path / "file/cache")})
    assert result.exit_code == 1
    for finding in ("RANK='4'", "'none0'", "ranks use TCP: PACELINE_SHM=0", "cannot be written"):
        assert finding in result.stdout
