"""Ranks that disagree, die, are slow or are interrupted."""

import contextlib
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks

import paceline
from paceline import MismatchError, PacelineError, PeerError
from paceline.cluster import deadline as deadlines


@contextlib.contextmanager
def announced(folder):
    """Tell `await_ranks` when this block has ended, however it ends."""
    path = folder / f"past {dist.get_rank()}"
    try:
        yield
    finally:
        path.touch()


def await_ranks(folder, *others):
    deadline = time.monotonic() + 120
    while not all((folder / f"past {rank}").exists() for rank in others) and time.monotonic() < deadline:
        time.sleep(0.01)


DISAGREEMENTS = {
    "size": (
        lambda odd: dist.all_reduce(torch.ones(512 if odd else 1024)),
        "all_reduce(float32[1024], sum)",
        "all_reduce(float32[512], sum)",
    ),
    "dtype": (
        lambda odd: dist.all_reduce(torch.ones(2, dtype=torch.int32 if odd else torch.float32)),
        "float32[2]",
        "int32[2]",
    ),
    "reduction": (
        lambda odd: dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "sum)",
        "max)",
    ),
    "root": (lambda odd: dist.broadcast(torch.ones(2), int(odd)), "root=0", "root=1"),
    "operation": (
        lambda odd: dist.barrier() if odd else dist.broadcast(torch.ones(1 << 20), 0),
        "broadcast(",
        "barrier",
    ),
    "asynchronous": (lambda odd: dist.all_reduce(torch.ones(1 + odd), async_op=True).wait(), "[1]", "[2]"),
    "splits": (
        lambda odd: dist.all_to_all_single(
            torch.ones(3), torch.ones(3), [1, 1, 1], [2, 0, 1] if odd else [1, 1, 1]
        ),
        "sends [1, 1, 1]",
        "sends [2, 0, 1]",
    ),
    "allocation": (lambda odd: paceline.shared_empty(4 + odd), "shared_empty([4]", "shared_empty([5]"),
}


@pytest.mark.parametrize("env", [{}, ranks.NO_SHM, ranks.on_hosts("aba")], ids=["shm", "gloo", "hosts"])
def test_every_rank_is_shown_every_call_and_the_group_lives_on(env):
    def main():
        for call, usual, odd in DISAGREEMENTS.values():
            with pytest.raises(MismatchError, match=r"collective \d+ differs") as caught:
                call(dist.get_rank() == 2)
            _, first, second, _ = str(caught.value).splitlines()
            assert first.startswith("  ranks 0-1:") and usual in first
            assert second.startswith("  rank 2:") and odd in second
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total.item() == 3

    ranks.run(main, ranks=3, env=env)


def _raise():
    raise ZeroDivisionError


ENDINGS = {
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "died"),
    "exits": (lambda: os._exit(0), "died"),
    "raises": (_raise, "left the group"),
    "aborts": (lambda: dist.group.WORLD.abort(), "aborted the group"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("async_op", "hosts"), [(False, "aaaa"), (True, "aaaa"), (False, "abba"), (True, "aabb")]
)
def test_a_rank_that_ends_is_named_by_all_the_others(ending, async_op, hosts, tmp_path):
    end, happened = ENDINGS[ending]

    def main():
        dist.barrier()
        if dist.get_rank() == 2:
            time.sleep(0.2)
            return end()
        if dist.get_rank() == 3:  # It arrives when the first to notice has left too.
            await_ranks(tmp_path, 1)
        with announced(tmp_path):
            return dist.all_reduce(torch.ones(1 << 20), async_op=async_op).wait()

    results = ranks.outcomes(main, ranks=4, env=ranks.on_hosts(hosts))
    for error in results[:2] + results[3:]:
        assert isinstance(error, PeerError) and error.rank == 2
        assert str(error).startswith(f"rank 2 {happened} while")
        assert "all_reduce(float32[1048576], sum)" in str(error)


def test_a_rank_that_dies_while_bytes_cross_hosts_is_named_although_its_child_holds_the_sockets(tmp_path):
    victim = 3

    def die(*_):
        if not os.fork():
            await_ranks(tmp_path, 0, 1, 2)
        os._exit(0)

    def main():
        if dist.get_rank() == victim:
            dist.group.WORLD.group.transport.algorithms._reduce_partials = die
        with announced(tmp_path):
            dist.all_reduce(torch.ones(1 << 23))

    results = ranks.outcomes(main, ranks=4, env=ranks.on_hosts("aabb"))
    for error in results[:victim] + results[victim + 1 :]:
        assert isinstance(error, PeerError) and str(error).startswith(f"rank {victim} died while")


def test_a_late_rank_of_another_host_is_named_and_not_those_who_wait_for_it(tmp_path):
    def main():
        os.dup2(os.open(tmp_path / str(dist.get_rank()), os.O_WRONLY | os.O_CREAT), 2)
        dist.barrier()
        deadlines.NOTICE_SECONDS = 1.5
        while dist.get_rank() == 3 and not all((tmp_path / str(rank)).read_text() for rank in range(3)):
            time.sleep(0.05)
        dist.barrier()

    ranks.run(main, ranks=4, env=ranks.on_hosts("aabb"))
    assert all((tmp_path / str(rank)).read_text().endswith("in barrier for rank 3.\n") for rank in range(3))


def test_a_death_is_seen_although_a_forked_child_holds_the_sockets(tmp_path):
    def main():
        dist.barrier()
        if dist.get_rank():
            with announced(tmp_path):
                dist.barrier()
        elif os.fork():
            os._exit(0)
        else:
            await_ranks(tmp_path, 1)
            os._exit(0)

    assert isinstance(ranks.outcomes(main)[1], PeerError)


def test_a_failed_future_raises():
    def main():
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="rank 1 left the group"):
                dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()

    ranks.run(main)


def test_a_slow_rank_is_not_a_dead_one_and_waiting_for_it_is_free_and_announced(tmp_path):
    def main():
        os.dup2(os.open(tmp_path / str(dist.get_rank()), os.O_WRONLY | os.O_CREAT), 2)
        dist.barrier()
        deadlines.NOTICE_SECONDS = 0.5
        wall = time.monotonic()
        cpu = time.process_time()
        if dist.get_rank():
            while not (tmp_path / "0").read_text():
                time.sleep(0.05)
            time.sleep(2)
        dist.barrier()
        return (time.process_time() - cpu) / (time.monotonic() - wall)

    assert ranks.run(main)[0] < 0.02
    (notice,) = (tmp_path / "0").read_text().splitlines()
    assert notice.startswith("paceline: rank 0 has waited") and notice.endswith("in barrier for rank 1.")


@pytest.mark.parametrize(
    "call",
    [
        lambda: dist.barrier(),
        lambda: dist.group.WORLD.monitored_barrier(timedelta(seconds=1)),
    ],
)
@pytest.mark.parametrize("env", [{}, ranks.NO_SHM], ids=["shm", "tcp"])
def test_a_timeout_names_the_missing_ranks(call, env, tmp_path):
    def main():
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        if dist.get_rank() in (1, 3):
            return await_ranks(tmp_path, 0, 2)
        with (
            announced(tmp_path),
            pytest.raises(TimeoutError, match=r"timeout of 1 s in \w*barrier, waiting for ranks 1, 3"),
        ):
            call()
        with pytest.raises(PacelineError, match="can no longer be used"):
            dist.barrier()
        return None

    ranks.run(main, ranks=4, env=env)


def test_a_rank_that_never_arrives_is_named(tmp_path):
    def main(rank, store):
        (tmp_path / f"past {rank}").touch()
        await_ranks(tmp_path, 0, 1, 2)
        if rank != 1:
            dist.init_process_group("paceline", f"file://{store}", timedelta(seconds=1), 3, rank)

    first, _, last = ranks.outcomes(main, ranks=3, backend=None)
    assert isinstance(first, TimeoutError) and isinstance(last, TimeoutError)
    assert str(first).endswith("in the set-up of a process group, waiting for rank 1.")


def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it(tmp_path):
    def main():
        dist.barrier()
        if dist.get_rank():
            await_ranks(tmp_path, 0)
            with pytest.raises(PeerError, match="rank 0 was interrupted"):
                dist.all_reduce(torch.ones(1 << 20))
            return
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with announced(tmp_path), pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1 << 20))

    ranks.run(main)


def test_abort_fails_what_is_pending(tmp_path):
    def main():
        if dist.get_rank():
            return await_ranks(tmp_path, 0)
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)] + [
            dist.irecv(torch.ones(1), 1)
        ]
        with announced(tmp_path):
            dist.group.WORLD.abort()
        for work in works:
            with pytest.raises(PacelineError, match="it was aborted"):
                work.wait()
        return None

    ranks.run(main)


def test_bad_arguments_raise_at_the_call_and_change_nothing():
    def main():
        ones = torch.ones(4)
        group = dist.group.WORLD
        calls = [
            (TypeError, "band of float32", lambda: dist.all_reduce(ones, dist.ReduceOp.BAND, async_op=True)),
            (TypeError, "CPU tensors", lambda: dist.all_reduce(ones.to("meta"))),
            (TypeError, "dense tensors", lambda: dist.broadcast(ones.to_sparse(), 0)),
            (TypeError, "one dtype", lambda: group._allgather_base(torch.ones(8).long(), ones)),
            (ValueError, "expanded", lambda: dist.all_reduce(torch.ones(1).expand(4))),
            (ValueError, "no rank 2", lambda: group.broadcast(ones, 2)),
            (ValueError, "no rank 2", lambda: group.send([ones], 2, 0)),
            (ValueError, "each of 2 ranks", lambda: dist.all_gather([ones.clone()], ones)),
            (ValueError, "2 parts of 4", lambda: group._allgather_base(torch.ones(7), ones)),
            (
                ValueError,
                "cannot split the 4 rows",
                lambda: dist.all_to_all_single(ones.clone(), ones, [1, 2], [2, 2]),
            ),
            (ValueError, "only sum sparse", lambda: dist.all_reduce(ones.to_sparse(), dist.ReduceOp.MAX)),
        ]
        if dist.get_rank() == 1:
            for kind, text, call in calls:
                with pytest.raises(kind, match=text):
                    call()
        dist.all_reduce(ones)
        return ones.tolist()

    assert ranks.run(main) == [[2] * 4] * 2


def test_a_death_while_a_group_is_being_made_is_named():
    def main():
        dist.barrier()
        return os._exit(0) if dist.get_rank() else dist.new_group([0, 1], timedelta(seconds=60))

    assert ranks.outcomes(main)[0].rank == 1


def test_a_signal_handler_cannot_talk_in_the_middle_of_a_collective(tmp_path):
    def main():
        total = torch.ones(1)
        refusals = []

        def handle(*_):
            with announced(tmp_path), pytest.raises(PacelineError, match="signal handler") as caught:
                dist.all_reduce(total)
            refusals.append(caught)

        dist.all_reduce(total)
        signal.signal(signal.SIGALRM, handle)
        if dist.get_rank():
            await_ranks(tmp_path, 0)
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        dist.all_reduce(total)
        return total.item(), len(refusals)

    assert ranks.run(main) == [(4, 1), (4, 0)]


def test_callbacks_may_wait_for_later_collectives():
    def main():
        first, second, third = (torch.ones(1) for _ in range(3))
        time.sleep(0.2 * dist.get_rank())
        work, later = (dist.all_reduce(tensor, async_op=True) for tensor in (first, second))
        other = later.get_future()
        chained = work.get_future().then(
            lambda _: other.wait() and dist.all_reduce(third, async_op=True).get_future().wait()
        )
        work.wait(30.0)
        return chained.wait()[0].item(), first.item(), second.item()

    assert ranks.run(main) == [(2, 2, 2)] * 2
