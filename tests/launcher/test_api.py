"""`paceline run` and `paceline.launch`, with real processes and signals."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support.sandbox import sandbox
from support.waiting import eventually

import paceline
from paceline.cluster import cores
from paceline.launcher.servers import Servers
from paceline.store.client.status import status
from paceline.util.threads import start_daemon
from paceline.wire.address import Address

TRAINING = """
import os, sys, torch, paceline
model = torch.nn.Linear(4, 1)
executor = paceline.ParallelExecutor(model, torch.optim.Adam(model.parameters()))
loader = torch.utils.data.DataLoader(range(10**6), 4, num_workers=1, collate_fn=len)
for step, x in enumerate(executor.batches(loader)):
    executor.step(model(torch.ones(x, 4)).mean())
    if step == 3:
        print(os.getpid(), paceline.rank())
"""


@pytest.fixture
def start(tmp_path):
    """Starts `paceline run` on a script, with a folder for temporary files that must stay empty."""
    started = []
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def start(script, *options, arguments=()):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        command = [sys.executable, "-m", "paceline", "run", *options, tmp_path / "script.py", *arguments]
        env = os.environ | {"TMPDIR": str(scratch), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        started.append(
            psutil.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.communicate()
    assert [path.name for path in scratch.iterdir() if not path.name.startswith("pymp-")] == []


def start_training(start, *options):
    job = start(TRAINING, "-n", "2", "--all-output", *options)
    workers = {int(rank): int(pid) for pid, rank in (job.stdout.readline().split() for _ in range(2))}
    return job, workers, job.children(recursive=True)


def assert_all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(is_alive, processes)), 20)


def listeners(processes):
    """The process that listens at each address."""
    return {
        connection.laddr: process
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }


@pytest.mark.slow
def test_a_script_gets_its_arguments_its_folder_and_a_common_seed(start, tmp_path):
    (tmp_path / "beside.py").write_text("VALUE = 5")
    script = """
    import atexit, pickle, random, sys, numpy, torch, torch.distributed as dist, beside
    class Own: pass
    atexit.register(lambda: pickle.dumps(Own()) and dist.barrier())
    dist.init_process_group("paceline")
    draws = [None] * 3
    dist.all_gather_object(draws, (hash("word"), random.random(), numpy.random.rand(), torch.rand(1).item()))
    print(__name__, sys.argv[1:], beside.VALUE, len(set(draws)), dist.get_rank())
    """
    job = start(script, "-n", "3", arguments=["-n", "${local_rank}", "--help"])
    assert job.communicate() == ("__main__ ['-n', '${local_rank}', '--help'] 5 1 0\n", "")
    assert job.returncode == 0


@pytest.mark.slow
def test_a_killed_worker_is_named_once_and_nothing_is_left_or_listens_widely(start):
    job, workers, descendants = start_training(start)
    assert {address.ip for address in listeners([job, *descendants])} == {"127.0.0.1"} and len(
        descendants
    ) == 4
    os.kill(workers[1], signal.SIGKILL)
    assert (
        job.communicate()[1]
        == "Error: rank 1 was killed by SIGKILL. The system may have run out of memory.\n"
    )
    assert job.returncode == 1
    assert_all_end(descendants)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_workers_and_servers_end_with_their_launcher(start, number):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # In the background it is ignored.
    job, _, descendants = start_training(start, "--servers", "1")
    signal.signal(signal.SIGINT, usual)
    job.send_signal(number)
    assert_all_end([job, *descendants])
    assert job.wait() != 0 and len(descendants) == 5


@pytest.mark.slow
def test_a_killed_server_is_named_once_and_none_listens_widely(start):
    script = """
    import os, torch, paceline
    store = paceline.kvstore.create("dist_sync")
    store.init("w", torch.zeros(100_000))
    print(os.environ["PACELINE_SERVERS"])
    while True:
        store.pushpull("w", torch.ones(100_000))
    """
    job = start(script, "-n", "1", "--servers", "2")
    addresses = job.stdout.readline().strip().split(",")
    descendants = job.children(recursive=True)
    owners = listeners([job, *descendants])
    assert {address.ip for address in owners} == {"127.0.0.1"}
    owners["127.0.0.1", Address.parse(addresses[1]).port].terminate()
    assert job.communicate()[1] == f"Error: server 1 at {addresses[1]} was killed by SIGTERM.\n"
    assert job.returncode == 1
    assert_all_end(descendants)


@pytest.mark.slow
def test_workers_share_their_jobs_server_and_a_nested_job_does_not_get_it():
    def main():
        store = paceline.kvstore.create("dist_sync")
        store.init("w", torch.zeros(1))
        store.pushpull("w", total := torch.ones(1) + paceline.rank())
        pushes = status(Address.parse(os.environ["PACELINE_SERVERS"]), 0, 60)["pushes"]
        nested = paceline.once(lambda: paceline.launch(os.getenv, "PACELINE_SERVERS", workers=1))
        return total.item(), pushes, nested

    before = psutil.Process().children()
    assert paceline.launch(main, workers=2, servers=1) == [(3, 2, [None])] * 2
    assert "PACELINE_SERVERS" not in os.environ and psutil.Process().children() == before


def test_servers_that_the_user_names_are_left_to_the_workers(monkeypatch):
    monkeypatch.setenv("PACELINE_SERVERS", "127.0.0.1:7000")
    assert Servers().environment() == {}


def test_a_server_that_cannot_start_ends_the_job_with_its_cause(monkeypatch, tmp_path):
    (tmp_path / "paceline").mkdir()
    (tmp_path / "paceline/token").touch(0o600)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PACELINE_TOKEN", raising=False)
    with pytest.raises(paceline.PeerError, match=r"^server 0 at \S+ failed:\nThe secret in \S+ is empty"):
        paceline.launch(time.sleep, 1000, workers=1, servers=1)


@pytest.mark.slow
def test_the_first_failure_is_shown_once_and_whole(start):
    script = """
    import signal, threading, time, torch.distributed as dist, paceline
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=time.sleep, args=[1000]).start()
    def load():
        raise KeyError("no such shard")
    if paceline.rank() == 2:
        load()
    dist.barrier()
    """
    job = start(script, "-n", "3")
    errors = job.communicate()[1]
    assert errors.startswith("Error: rank 2 failed:\nTraceback") and errors.endswith(
        "KeyError: 'no such shard'\n"
    )
    assert errors.count("Traceback") == 1 and "in load" in errors and "runpy" not in errors


def test_a_missing_script_and_help_need_no_torch():
    program = """
import sys
from click.testing import CliRunner
from paceline.cli import main
print(CliRunner().invoke(main, ["run", "absent.py"]).output, CliRunner().invoke(main, ["--help"]).output)
assert "torch" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "'absent.py' is not a file" in output and "Run SCRIPT on several workers" in output


@pytest.mark.slow
def test_launch_takes_closures_twice_at_once_and_divides_the_cores():
    handler = signal.getsignal(signal.SIGINT)
    sockets = set(psutil.Process().net_connections("all"))

    def job(offset):
        def main(scale):
            cpus = os.sched_getaffinity(0)
            return torch.full([2 << 20], paceline.rank() * scale + offset), cpus, torch.get_num_threads()

        return paceline.launch(main, 10, workers=2)

    with ThreadPoolExecutor(1) as pool:
        other, results = pool.submit(job, 1), job(2)
    assert [[values[-1].item() for values, _, _ in ranks] for ranks in (other.result(), results)] == [
        [1, 11],
        [2, 12],
    ]
    for (_, cpus, threads), assignment in zip(results, cores.divide(2), strict=True):
        assert cpus == set(assignment.cpus or cores.allowed()) and threads == assignment.threads
    assert signal.getsignal(signal.SIGINT) is handler
    assert set(psutil.Process().net_connections("all")) <= sockets


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "text"),
    [
        (lambda: 1 / 0, "rank 1 failed:\nTraceback(?s:.*)ZeroDivisionError"),
        (sys.exit, "rank 1 left the group"),
        (lambda: os._exit(3), "rank 1 exited with code 3"),
    ],
)
def test_launch_raises_the_culprits_failure(ending, text):
    with pytest.raises(paceline.PeerError, match=text) as caught:
        paceline.launch(lambda: ending() if paceline.rank() else torch.distributed.barrier(), workers=2)
    assert caught.value.rank == 1


@pytest.mark.slow
def test_a_hangup_that_nohup_ignores_stays_ignored_by_the_launcher_alone(start):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    script = "import signal, time; print('up'); time.sleep(0.5); print(signal.getsignal(signal.SIGHUP).name)"
    job = start(script, "-n", "1")
    signal.signal(signal.SIGHUP, usual)
    job.stdout.readline()
    job.send_signal(signal.SIGHUP)
    assert job.communicate() == ("SIG_DFL\n", "") and job.returncode == 0


@pytest.mark.slow
def test_launch_from_a_notebook_and_from_an_imported_module(tmp_path):
    (tmp_path / "unguarded.py").write_text("import paceline\ndef f(): pass\npaceline.launch(f, workers=1)")
    program = """
import paceline
class Data: pass
print([type(result) is Data for result in paceline.launch(lambda: paceline.once(Data), workers=2)])
import unguarded
"""
    job = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert job.stdout == "[True, True]\n" and "would launch for ever" in job.stderr


def test_bad_arguments_start_nothing():
    with pytest.raises(ValueError, match="from 1 to 1024"):
        paceline.launch(print, workers=0)
    with pytest.raises(ValueError, match="servers must be a whole number from 0 to 256"):
        paceline.launch(print, servers=["127.0.0.1:7000"])
    with pytest.raises(TypeError, match="needs a function"):
        paceline.launch("train.py")


def test_launch_refuses_an_unknown_place():
    with pytest.raises(ValueError, match='"host" or "ray"'):
        paceline.launch(print, on="mars")


@pytest.mark.slow
def test_one_host_restarts_with_its_seed(start):
    script = """
    import os, random
    print(random.random())
    os._exit(3 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
    """
    job = start(script, "-n", "1", "--max-restarts", "1")
    output, errors = job.communicate()
    first, second = output.split()
    assert first == second and job.returncode == 0
    assert errors.startswith("paceline: rank 0 exited with code 3.\npaceline: starting")


@pytest.mark.cluster
def test_workers_get_the_variables_that_torchrun_sets(start, tmp_path):
    script = """
    import json, os
    if os.environ["RANK"] == "1":
        print(json.dumps(dict(os.environ)))
    """
    ours = json.loads(start(script, "-n", "2", "--all-output", "--max-restarts", "3").communicate()[0])
    options = ["--nproc-per-node=2", "--max-restarts=3", "--role=worker", f"--log-dir={os.devnull}"]
    with sandbox() as box:  # Torchrun's store listens on every interface.
        output = box.run("python", "-m", "torch.distributed.run", *options, tmp_path / "script.py")
        inherited = box.run("python", "-c", "import os; print(*os.environ)").split()
    # The last is a setting of torchrun's own, and says nothing about the job.
    ignored = {*inherited, "TORCHELASTIC_SIGNALS_TO_HANDLE"}
    expected = {name: value for name, value in json.loads(output).items() if name not in ignored}
    assert "ROLE_RANK" in expected and expected.keys() <= ours.keys()
    differing = {name for name in expected if ours[name] != expected[name]}
    assert differing <= {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "OMP_NUM_THREADS"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_is_passed_on_and_workers_have_time_to_save_with_their_servers(start, monkeypatch, name):
    if name == "SIGUSR1":
        monkeypatch.setenv("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM, SIGUSR1")
    script = f"""
    import signal, time, torch, paceline
    store = paceline.kvstore.create("dist_sync")
    store.init("w", torch.ones(1))
    received = []
    signal.signal(signal.{name}, lambda *_: received.append(True))
    print("up")
    while not received:
        time.sleep(0.01)
    time.sleep(1.5)  # Longer than the grace after a failure.
    print(store.pull("w").item())
    """
    job = start(script, "-n", "1", "--servers", "1")
    job.stdout.readline()
    job.send_signal(signal.Signals[name])
    assert job.communicate() == ("1.0\n", "") and job.returncode == -signal.Signals[name]


@pytest.mark.slow
def test_a_second_ctrl_c_terminates_workers_that_ignore_the_first(start):
    script = """
    import signal, time
    signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
    print("up")
    time.sleep(1000)
    """
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # In the background it is ignored.
    job = start(script, "-n", "1")
    signal.signal(signal.SIGINT, usual)
    for expected in ("up\n", "interrupted\n"):
        assert job.stdout.readline() == expected
        job.send_signal(signal.SIGINT)
    assert job.wait(20) == 1


def test_a_worker_whose_start_is_interrupted_never_runs_its_task(monkeypatch, tmp_path):
    before = set(psutil.Process().children())
    workers = []

    def start_and_interrupt(*args):
        start_daemon(*args)
        workers.extend(set(psutil.Process().children()) - before)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("paceline.launcher.child.start_daemon", start_and_interrupt)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # In the background it is ignored.
    try:
        with pytest.raises(KeyboardInterrupt):
            paceline.launch((tmp_path / "ran").touch, workers=1)
    finally:
        signal.signal(signal.SIGINT, usual)
    (worker,) = workers
    psutil.wait_procs([worker], 120)
    assert not worker.is_running() and not (tmp_path / "ran").exists()
