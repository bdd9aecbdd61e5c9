"""How the launchers of several hosts agree on each attempt, with real clients on loopback."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch.distributed as dist
from support.waiting import eventually

from paceline import PeerError
from paceline.launcher.rendezvous.client import RendezvousClient
from paceline.launcher.rendezvous.messages import (
    AttemptResult,
    FailureKind,
    HostInfo,
    HostResult,
    JobFailure,
    JobSpec,
)
from paceline.launcher.rendezvous.server import RendezvousTimeouts
from paceline.wire.address import Address

FINISHED = HostResult(failure=None, is_finished=True)
STOPPED = HostResult(failure=None, is_finished=False)


def concurrently(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def begin(*clients):
    """Each client's next attempt, and the servers of all hosts."""

    def begin_one(client):
        attempt = client.next_attempt()
        return attempt, client.gather_servers([f"server of {attempt.host.name}"])

    return concurrently(*(partial(begin_one, client) for client in clients))


def end(*pairs):
    """The attempt's result on each client, given pairs of a client and its host's result."""
    return concurrently(*(partial(client.finish_attempt, result, lambda: None) for client, result in pairs))


def wait_for_stop(client):
    eventually(client.must_stop)


@pytest.fixture
def make_client(monkeypatch):
    """Makes the launchers of one job. The first to wait runs its server."""
    monkeypatch.setenv("PACELINE_TOKEN", "ours")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = Address("tcp", *probe.getsockname())
    with contextlib.ExitStack() as stack:

        def make(
            name, min_hosts, max_hosts, restarts=0, workers=1, node_rank=None, rdzv_id="job", **timeouts
        ):
            client = RendezvousClient(
                endpoint,
                JobSpec(rdzv_id, min_hosts, max_hosts, restarts),
                HostInfo(workers, name, node_rank=node_rank),
                RendezvousTimeouts(**{"last_call_timeout": 0} | timeouts),
            )
            return stack.enter_context(contextlib.closing(client))

        yield make


def test_hosts_get_their_ranks_common_seeds_and_all_servers(make_client):
    a = make_client("a", 2, 2, workers=3, node_rank=1)
    b = make_client("b", 2, 2, workers=2, node_rank=0)
    (first, servers), (second, same) = begin(a, b)
    assert (first.ranks, second.ranks, first.size) == (range(2, 5), range(2), 5)
    assert servers == same == ["server of b", "server of a"]
    assert (
        first.state == second.state
        and first.store_address == second.store_address
        and first.store_address.host == "127.0.0.1"
    )
    assert end((a, FINISHED), (b, FINISHED)) == [AttemptResult(None, True)] * 2


def test_all_hear_of_the_first_cause_and_restarts_are_counted_for_the_job(make_client):
    a = make_client("a", 2, 2, restarts=2)
    b = make_client("b", 2, 2, restarts=2)
    cases = [
        (JobFailure(FailureKind.LOST_PEER, "effect", age=9), JobFailure(FailureKind.ERROR, "cause")),
        (JobFailure(FailureKind.ERROR, "cause", age=60), JobFailure(FailureKind.ERROR, "effect")),
        (JobFailure(FailureKind.ERROR, "effect", age=9), JobFailure(FailureKind.DEATH, "cause")),
    ]
    seeds = set()
    for restarts, (here, there) in enumerate(cases):
        attempt = begin(a, b)[0][0]
        store = dist.TCPStore(attempt.store_address.host, attempt.store_address.port)
        assert attempt.state.restarts == restarts and store.add("left over", 1) == 1
        seeds.add((attempt.state.seed, attempt.state.hash_seed))
        for result in end((a, HostResult(here, False)), (b, HostResult(there, False))):
            assert (result.failure.text, result.is_final) == ("cause", restarts == 2)
    assert len(seeds) == 1


def test_a_job_grows_without_using_a_restart_and_shrinks_with_one(make_client):
    a, b = (make_client(name, 1, 2, restarts=1) for name in "ab")
    assert begin(a)[0][0].size == 1

    def stop_and_rejoin():
        wait_for_stop(a)
        assert a.finish_attempt(STOPPED, lambda: None) == AttemptResult(None, False)
        return begin(a)

    ((attempt, _),), _ = concurrently(stop_and_rejoin, lambda: begin(b))
    assert (attempt.size, attempt.state.restarts) == (2, 0)
    b.close()
    wait_for_stop(a)
    (result,) = end((a, STOPPED))
    assert result.failure.text == "host b (127.0.0.1), with rank 1, lost its launcher."
    ((attempt, _),) = begin(a)
    assert (attempt.size, attempt.state.restarts) == (1, 1)


def test_a_server_that_dies_after_its_hosts_workers_have_finished_stops_the_others(make_client):
    a, b = (make_client(name, 2, 2) for name in "ab")
    death = JobFailure(FailureKind.DEATH, "server 0")
    begin(a, b)
    results = concurrently(
        lambda: a.finish_attempt(FINISHED, lambda: death), lambda: wait_for_stop(b) or end((b, STOPPED))[0]
    )
    assert results == [AttemptResult(death, True)] * 2


def test_a_job_outlives_its_coordinator_with_its_seeds(make_client):
    a = make_client("a", 1, 2, restarts=1)
    b = make_client("b", 1, 2, restarts=1)
    ((before, _),) = begin(a)
    concurrently(lambda: (wait_for_stop(a), end((a, STOPPED)), begin(a)), lambda: begin(b))
    a.close()
    (result,) = end((b, STOPPED))
    ((after, _),) = begin(b)
    assert "coordinator at 127.0.0.1" in result.failure.text and not result.is_final
    assert (after.state.seed, after.state.restarts, after.size) == (before.state.seed, 1, 1)


def test_a_host_that_never_comes_is_named_at_the_deadline(make_client):
    result = make_client("a", 3, 3, node_rank=1, join_timeout=0.5).next_attempt()
    assert (
        result.failure.text == "The job needs 3 hosts, but after 0.5 s it has 1: a. Missing: node ranks 0, 2."
    )


def test_launchers_of_another_job_are_told_why_and_the_job_goes_on(make_client, monkeypatch):
    a = make_client("a", 1, 2, node_rank=0)
    begin(a)
    assert "--rdzv-id 'other'" in make_client("b", 1, 2, rdzv_id="other").next_attempt().failure.text
    assert "on a has --node-rank 0 already" in make_client("b", 1, 2, node_rank=0).next_attempt().failure.text
    monkeypatch.setenv("PACELINE_TOKEN", "theirs")
    with pytest.raises(PeerError, match=r"Give both the same PACELINE_TOKEN.*share a home folder"):
        make_client("b", 1, 2).next_attempt()
    assert not a.must_stop() and end((a, FINISHED)) == [AttemptResult(None, True)]


def test_the_kinds_of_failure_keep_the_numbers_that_are_sent():
    assert {kind.name: kind for kind in FailureKind} == {
        "LOST_HOST": 0,
        "DEATH": 1,
        "ERROR": 2,
        "LOST_PEER": 3,
    }
