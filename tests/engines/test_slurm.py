"""A real Slurm of two nodes, whose names resolve to loopback as Debian's own do."""

import getpass
import json
import os

import pytest
from support.regression import TRAINING, assert_one_process_result
from support.sandbox import finish, require, sandbox

pytestmark = pytest.mark.cluster

CONFIGURATION = """
ClusterName=test
SlurmctldHost=sandbox
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=node08 NodeAddr=127.0.0.1 Port=6808 CPUs=8
NodeName=node09 NodeAddr=127.0.0.1 Port=6809 CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""
REPORT = """
import json, os, random, numpy, psutil
import torch.distributed as dist

total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
facts = dict(
    rank=dist.get_rank(), size=dist.get_world_size(), total=total.item(), threads=torch.get_num_threads(),
    draws=[torch.rand(1).item(), numpy.random.rand(), random.random()], weights=globals().get("weights"),
    task=os.environ["SLURM_PROCID"], coordinator=os.environ.get("MASTER_ADDR"), listening=listening,
    here=os.environ.get("LOCAL_WORLD_SIZE"),
)
os.write(1, (json.dumps(facts) + "\\n").encode())
"""


@pytest.fixture(scope="module")
def cluster():
    require("munged", "slurmctld", "slurmd", "srun", "sbatch", "sinfo")
    with sandbox("127.0.1.1 node08 node09") as box:
        folder = box.folder
        box.environment["SLURM_CONF"] = str(
            box.write("slurm.conf", CONFIGURATION.format(folder=folder, user=getpass.getuser()))
        )
        box.write("munge.key", os.urandom(64).hex())
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        box.start(
            "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files, log="munge.log"
        )
        box.eventually((folder / "munge.socket").exists)
        box.start("slurmctld", "-D", log="controller.log")
        for node in ("node08", "node09"):
            box.start("slurmd", "-D", "-N", node, log=f"{node}.log")
        box.eventually(lambda: box.start("sinfo", "-h", "-o", "%D %t").communicate()[0] == "2 idle\n")
        box.write("train.py", TRAINING + REPORT)
        box.write("join.py", "import torch, paceline\npaceline.init()\n" + REPORT)
        yield box


def reports(output):
    return sorted(map(json.loads, output.splitlines()), key=lambda report: report["rank"])


def column(ranks, name):
    return [rank[name] for rank in ranks]


def test_srun_trains_across_nodes_with_one_process_result_and_a_common_seed(cluster):
    ranks = reports(cluster.run("srun", "-N2", "-n3", "python", "train.py"))
    assert column(ranks, "rank") == [0, 1, 2] and column(ranks, "task") == ["0", "1", "2"]
    assert column(ranks, "coordinator") == ["node08"] * 3 and column(ranks, "threads") == [1] * 3
    assert column(ranks, "draws") == [ranks[0]["draws"]] * 3
    for rank in ranks:
        assert_one_process_result(rank["weights"])


def test_two_jobs_share_a_node_and_need_no_import_of_ours(cluster):
    seeding = "import os, random, torch\nrandom.seed(os.environ['SLURM_PROCID'])\n"
    cluster.write("plain.py", seeding + "torch.distributed.init_process_group('paceline')\n" + REPORT)
    started = [cluster.start("srun", "-w", "node08", "-N1", "-n2", "python", "plain.py") for _ in range(2)]
    first, second = (reports(finish(job)) for job in started)
    for ranks in (first, second):
        assert column(ranks, "total") == [3, 3]
        assert {address for rank in ranks for address in rank["listening"]} == {"127.0.0.1"}
        assert ranks[0]["draws"][:2] == ranks[1]["draws"][:2]
        assert ranks[0]["draws"][2] != ranks[1]["draws"][2], "the program's own seeds must stay"
    assert first[0]["draws"][0] != second[0]["draws"][0]


def test_a_launcher_inside_a_task_decides_the_ranks(cluster):
    launcher = ["python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    ranks = reports(cluster.run("srun", "-n1", "-c2", *launcher, "join.py"))
    assert [(rank["rank"], rank["size"], rank["task"]) for rank in ranks] == [(0, 2, "0"), (1, 2, "0")]


def test_a_launcher_on_each_node_makes_one_job(cluster):
    launcher = ["paceline", "run", "-n1", "--nnodes=2", "--rdzv-endpoint=node08", "--all-output"]
    ranks = reports(cluster.run("srun", "-N2", "--ntasks-per-node=1", *launcher, "join.py"))
    assert column(ranks, "rank") == [0, 1] and column(ranks, "total") == [3, 3]


def test_plain_python_in_a_batch_script_is_a_job_of_one(cluster):
    cluster.run(
        "sbatch", "-n4", "-o", "batch.out", "-e", "batch.err", "--wrap", "python join.py; touch ended"
    )
    cluster.eventually((cluster.folder / "ended").exists)
    ranks = reports((cluster.folder / "batch.out").read_text())
    assert column(ranks, "size") == [1], (cluster.folder / "batch.err").read_text()


def test_a_heterogeneous_job_whose_rank_0_is_not_on_the_first_node(cluster):
    parts = "-w node09 -n2 python join.py : -w node08 -n1 python join.py"
    ranks = reports(cluster.run("srun", *parts.split()))
    assert column(ranks, "total") == [6] * 3 and column(ranks, "here") == ["2", "2", "1"]


def test_an_interactive_shell_is_no_task_but_a_step_started_from_it_is(cluster):
    require("script")
    cluster.write(
        "size.py", "from paceline.cluster.identity import from_environment\nprint(from_environment())"
    )
    typed = "python size.py > shell.out; srun --overlap -n2 python size.py > step.out"
    cluster.write("typed.sh", f"if [ $SLURM_PROCID = 0 ]; then {typed}; fi")
    cluster.run("script", "-qec", "srun -n2 --pty sh typed.sh", "/dev/null")
    assert (cluster.folder / "shell.out").read_text() == "None\n"
    assert (cluster.folder / "step.out").read_text().count("size=2") == 2


def test_a_task_that_never_arrives_is_named(cluster):
    cluster.write(
        "wait.py",
        "import datetime, torch\n"
        "torch.distributed.init_process_group('paceline', timeout=datetime.timedelta(seconds=1))",
    )
    job = cluster.start("srun", "-N1", "-n3", "sh", "-c", '[ "$SLURM_PROCID" != 0 ] || python wait.py')
    assert "waiting for ranks 1-2." in job.communicate()[1] and job.returncode
