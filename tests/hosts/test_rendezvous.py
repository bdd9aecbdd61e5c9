"""How launchers and ranks of several hosts find each other, on loopback."""

import contextlib
import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from click.testing import CliRunner
from support import ranks

from paceline import PeerError, job
from paceline.cli import main
from paceline.cluster import address
from paceline.cluster.rendezvous import Rendezvous
from paceline.launcher.rendezvous.client import Member
from paceline.launcher.rendezvous.messages import (
    DEATH,
    ERROR,
    LOST_PEER,
    Failure,
    Host,
    Outcome,
    Terms,
    Verdict,
)
from paceline.launcher.rendezvous.server import Deadlines
from paceline.wire.address import Address

FINISHED, STOPPED = Outcome(None, True), Outcome(None, False)


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def begin(*members):
    """Each one's attempt, with the pooled servers."""

    def one(member):
        attempt = member.next_attempt()
        return attempt, member.pool_servers([f"server of {attempt.host.name}"])

    return together(*(lambda member=member: one(member) for member in members))


def end(*pairs):
    return together(*(lambda pair=pair: pair[0].conclude(pair[1], lambda: None) for pair in pairs))


def await_stop(member):
    while not member.must_stop():
        time.sleep(0.005)


@pytest.fixture
def member(monkeypatch):
    """Makes the members of one job. The first to wait is its coordinator."""
    monkeypatch.setenv("PACELINE_TOKEN", "ours")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = Address("tcp", *probe.getsockname())
    with contextlib.ExitStack() as stack:

        def member(name, least, most, restarts=0, workers=1, number=None, rdzv_id="job", **deadlines):
            terms, host = Terms(rdzv_id, least, most, restarts), Host(workers, name, number=number)
            made = Member(endpoint, terms, host, Deadlines(**{"last_call_timeout": 0} | deadlines))
            return stack.enter_context(contextlib.closing(made))

        yield member


def test_hosts_get_their_ranks_common_seeds_and_all_servers(member):
    a, b = member("a", 2, 2, workers=3, number=1), member("b", 2, 2, workers=2, number=0)
    (first, servers), (second, same) = begin(a, b)
    assert (first.ranks, second.ranks, first.size) == (range(2, 5), range(2), 5)
    assert servers == same == ["server of b", "server of a"]
    assert first.history == second.history and first.store == second.store and first.store.host == "127.0.0.1"
    assert end((a, FINISHED), (b, FINISHED)) == [Verdict(None, True)] * 2


def test_all_hear_of_the_first_cause_and_restarts_are_counted_for_the_job(member):
    a, b = member("a", 2, 2, restarts=2), member("b", 2, 2, restarts=2)
    cases = [
        (Failure(LOST_PEER, "effect", age=9), Failure(ERROR, "cause")),
        (Failure(ERROR, "cause", age=60), Failure(ERROR, "effect")),
        (Failure(ERROR, "effect", age=9), Failure(DEATH, "cause")),
    ]
    seeds = set()
    for restarts, (here, there) in enumerate(cases):
        attempt = begin(a, b)[0][0]
        store = dist.TCPStore(*attempt.store[1:])
        assert attempt.history.restarts == restarts and store.add("left over", 1) == 1
        seeds.add((attempt.history.seed, attempt.history.hash_seed))
        for verdict in end((a, Outcome(here, False)), (b, Outcome(there, False))):
            assert (verdict.failure.text, verdict.is_final) == ("cause", restarts == 2)
    assert len(seeds) == 1


def test_a_job_grows_without_using_a_restart_and_shrinks_with_one(member):
    a, b = (member(name, 1, 2, restarts=1) for name in "ab")
    assert begin(a)[0][0].size == 1

    def make_way():
        await_stop(a)
        assert a.conclude(STOPPED, lambda: None) == Verdict(None, False)
        return begin(a)

    ((attempt, _),), _ = together(make_way, lambda: begin(b))
    assert (attempt.size, attempt.history.restarts) == (2, 0)
    b.close()
    await_stop(a)
    (verdict,) = end((a, STOPPED))
    assert verdict.failure.text == "host b (127.0.0.1), with rank 1, lost its launcher."
    ((attempt, _),) = begin(a)
    assert (attempt.size, attempt.history.restarts) == (1, 1)


def test_a_server_that_dies_after_its_hosts_workers_have_finished_stops_the_others(member):
    a, b, death = member("a", 2, 2), member("b", 2, 2), Failure(DEATH, "server 0")
    begin(a, b)
    verdicts = together(
        lambda: a.conclude(FINISHED, lambda: death), lambda: await_stop(b) or end((b, STOPPED))[0]
    )
    assert verdicts == [Verdict(death, True)] * 2


def test_a_job_outlives_its_coordinator_with_its_seeds(member):
    a, b = member("a", 1, 2, restarts=1), member("b", 1, 2, restarts=1)
    ((before, _),) = begin(a)
    together(lambda: (await_stop(a), end((a, STOPPED)), begin(a)), lambda: begin(b))
    a.close()
    (verdict,) = end((b, STOPPED))
    ((after, _),) = begin(b)
    assert "coordinator at 127.0.0.1" in verdict.failure.text and not verdict.is_final
    assert (after.history.seed, after.history.restarts, after.size) == (before.history.seed, 1, 1)


def test_a_host_that_never_comes_is_named_at_the_deadline(member):
    verdict = member("a", 3, 3, number=1, join_timeout=0.5).next_attempt()
    assert (
        verdict.failure.text
        == "The job needs 3 hosts, but after 0.5 s it has 1: a. Missing: node ranks 0, 2."
    )


def test_strangers_are_told_why_and_the_job_goes_on(member, monkeypatch):
    a = member("a", 1, 2, number=0)
    begin(a)
    assert "--rdzv-id 'other'" in member("b", 1, 2, rdzv_id="other").next_attempt().failure.text
    assert "on a has --node-rank 0 already" in member("b", 1, 2, number=0).next_attempt().failure.text
    monkeypatch.setenv("PACELINE_TOKEN", "theirs")
    with pytest.raises(PeerError, match=r"Give both the same PACELINE_TOKEN.*share a home folder"):
        member("b", 1, 2).next_attempt()
    assert not a.must_stop() and end((a, FINISHED)) == [Verdict(None, True)]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--nnodes", "3:2"], "is not N or MIN:MAX"),
        (["--nnodes", "2"], "need --rdzv-endpoint"),
        (["--rdzv-endpoint", "localhost:0"], "is not HOST or HOST:PORT"),
        (["--rdzv-conf", "timeout=5"], "takes join_timeout and last_call_timeout"),
        (["--node-rank", "1"], "no host 1 among 1"),
    ],
)
def test_bad_options(options, text):
    result = CliRunner().invoke(main, ["run", *options, __file__])
    assert result.exit_code == 2 and text in result.output


def test_one_host_restarts_with_its_seed(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, random\nprint(random.random())\n"
        "os._exit(3 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))"
    )
    command = [
        sys.executable,
        "-m",
        "paceline",
        "run",
        "-n",
        "1",
        "--max-restarts",
        "1",
        tmp_path / "script.py",
    ]
    job = subprocess.run(command, capture_output=True, text=True, check=True)
    first, second = job.stdout.split()
    assert first == second and job.stderr.startswith(
        "paceline: rank 0 exited with code 3.\npaceline: starting"
    )


def test_ranks_meet_in_a_store_that_other_attempts_have_left_their_keys_in():
    store = dist.HashStore()

    def meet(rank, value, timeout=60):
        meeting = Rendezvous(store, rank, [0, 1, 2], timeout)
        return meeting.exchange(value), meeting.exchange(rank)

    for value in ("old", "new"):
        assert (
            together(*(lambda r=r, v=value: meet(r, v) for r in range(3))) == [([value] * 3, [0, 1, 2])] * 3
        )
        for rank, missing in ((0, "ranks 1-2"), (2, "rank 0"), (2, "rank 0")):
            with pytest.raises(TimeoutError, match=f"waiting for {missing}"):
                meet(rank, "alone", timeout=0.01)


def test_ranks_with_different_secrets_are_all_told():
    env = [{"PACELINE_HOST": token, "PACELINE_TOKEN": token} for token in "aab"]
    for error in ranks.outcomes(os.getpid, ranks=3, env=env):
        assert isinstance(error, PeerError) and "Give both the same PACELINE_TOKEN" in str(error)


def test_a_forked_child_can_collect_garbage_that_holds_a_closed_group():
    def main():
        gc.disable()
        job.another_group().close()
        child = multiprocessing.Process(target=gc.collect)
        child.start()
        child.join(30)
        code = child.exitcode
        child.kill()
        return code

    assert ranks.run(main, env=ranks.on_hosts("ab")) == [0, 0]


def test_a_job_of_one_host_has_no_address_beyond_loopback(monkeypatch):
    monkeypatch.setattr(address, "_learned", [])
    for name, value in {"MASTER_ADDR": "localhost", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert address.own_address() is None
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert address.own_address() == "127.0.0.1"
