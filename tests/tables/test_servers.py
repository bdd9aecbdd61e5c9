"""Tables on servers that are read, killed and sent nonsense."""

import contextlib
import random
import signal
import threading

import numpy as np
import pytest
import torch
from support.killable import Killable
from support.stores import (
    connect,
    run_workers,
    same,
    server_status,
    servers,
    single_worker,
    small_integers,
    worker_group,
)
from support.tables import IDS, LEAST, MOST, contents, first_rows, learn, peek, some_ids, table

from paceline import Embedding, EmbeddingBag, PacelineError
from paceline.kernels.embedding.hash_index import CELL
from paceline.store import protocol
from paceline.store.client.operations import PendingRequest, StoreCall
from paceline.tables.contents import read_headers

COUNTER = {"optimizer": "sgd", "lr": 1.0, "maximize": True, "init_scale": 0}


def test_multiples_of_1024_fill_the_servers_evenly():
    with single_worker(3) as store:
        module, ids = table(64, store=store, **COUNTER), torch.arange(12_000) * 1024
        learn(module, ids, ids[:, None].expand(-1, 64).float())
        assert [header.rows for header in read_headers(module._table)] == pytest.approx([4000] * 3, rel=0.05)
        same(peek(module, ids.flip(0))[:, 63], ids.flip(0).float())


def test_max_rows_bounds_all_servers_together():
    with single_worker(3) as store:
        for limit in (2, 10):
            learn(module := table(name=str(limit), store=store, max_rows=limit), range(100))
            assert len(module) == limit


def test_a_prefetched_row_is_read_again_once_changed_or_evicted():
    with single_worker(1) as store:
        module = table(1, store=store, max_rows=2, **COUNTER)
        for change, expected in [
            (lambda: learn(module, [1, 2]), [1, 1]),
            (lambda: learn(module, [2]), [1, 2]),
            (lambda: module.import_rows([2], torch.full((1, 1), 7.0)), [1, 7]),
            (lambda: module(torch.tensor([3])), [0, 7]),
        ]:
            module.prefetch(torch.tensor([1, 2]))
            change()
            assert peek(module, [1, 2]).flatten().tolist() == expected


def test_a_prefetch_spares_the_pull():
    with servers(1) as addresses, connect(addresses) as store:
        module, ids = table(store=store), IDS.clone()
        module.prefetch(ids)
        ids[0] = 5
        same(module(ids), first_rows(ids))
        pulls = server_status(addresses[0])["pulls"]
        same(module(IDS), first_rows(IDS))
        assert server_status(addresses[0])["pulls"] == pulls == 2


def test_batches_of_many_blocks_are_summed_and_refreshed():
    def batch(rank, step):
        return small_integers(900, rank, step, dtype=torch.int64) * 300 + torch.arange(
            900
        ) % 300, small_integers((900, 700), step)

    def work(store):
        module, expected = table(700, store=store, **COUNTER), torch.zeros(2700, 700)
        for step in range(3):
            ids, gradient = batch(store.rank, step)
            module.prefetch(batch(store.rank, step + 1)[0])
            same(rows := module(ids), expected[ids])
            rows.backward(gradient)
            module.step()
            for rank in range(3):
                expected.index_add_(0, *batch(rank, step))

    with worker_group(3, count=2) as stores:
        run_workers(work, stores)


@pytest.mark.parametrize("staleness", [None, 1])
def test_asynchronous_workers_lose_no_push(staleness):
    def work(store):
        module = table(1, store=store, **COUNTER)
        for _ in range(10 * (store.rank + 1) if staleness is None else 20):
            learn(module, [LEAST, MOST, MOST])
        store.barrier()
        return module.export()[1].flatten().tolist()

    with worker_group(3, "dist_async", count=2, staleness=staleness) as stores:
        assert run_workers(work, stores) == [[60, 120]] * 3


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_a_reader_sees_whole_steps_and_disturbs_nothing(kind):
    def work(store):
        module = table(store=store, optimizer="adam", lr=0.1, max_rows=3, min_count=2, init_scale=0, seed=4)
        learn(module, [1, 2, 3, 1, 2, 3])
        store.barrier()
        is_training.set()
        for _ in range(30):
            learn(module, [1, 2, 3])
        store.barrier()
        return contents(module)

    is_training, workers = threading.Event(), 2 if kind == "dist_sync" else 1
    with worker_group(workers, kind) as stores:
        alone = run_workers(work, stores)
    is_training.clear()
    with servers(1) as addresses:
        stores, watched = [connect(addresses, kind, rank, workers) for rank in range(workers)], []
        (trainers := threading.Thread(target=lambda: watched.extend(run_workers(work, stores)))).start()
        assert is_training.wait(60)
        with connect(addresses, kind) as store:
            reader, seen = Embedding.open("t", store).train(), [0.0]
            for iteration in range(4, 40):
                rows = reader(torch.tensor([1, 2, 3, iteration, iteration]))
                assert not rows[3:].any() and len(rows[:3].unique()) == 1 and rows[0, 0] <= seen[-1]
                seen.append(rows[0, 0])
            trainers.join()
            assert watched == alone
            assert contents(reader) == alone[0]
            bag = EmbeddingBag.open("t", store, mode="sum")
            assert bag(torch.tensor([[1, 99]])).tolist() == alone[0]["weight"][:1]


def test_a_killed_server_returns_with_its_tables(tmp_path):
    options = {"optimizer": "adam", "lr": 0.1, "max_rows": 15, "min_count": 2, "dtype": torch.bfloat16}
    with contextlib.closing(Killable()) as server:
        server.start(tmp_path)
        with connect([server.address]) as store:
            both = table(store=store, **options), table(**options)
            for step, how in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]):
                for module in both:
                    module.import_rows([step], torch.ones(1, 3))
                    for iteration in range(5):
                        learn(module, some_ids(20, step, iteration))
                both[0].prefetch(IDS)
                server.end(how)
                server.start(tmp_path)
                for module in both:
                    learn(module, IDS[:9])
                same(peek(both[0], IDS), peek(both[1], IDS))
                assert contents(both[0]) == contents(both[1])


def test_a_round_that_is_half_done_survives_a_restart(tmp_path):
    with contextlib.closing(Killable()) as server:
        server.start(tmp_path)
        with (
            connect([server.address], workers=2) as first,
            connect([server.address], rank=1, workers=2) as second,
        ):
            early, late = (
                table(1, store=store, lr=1.0, lr_decay=1.0, init_scale=0) for store in (first, second)
            )
            rows = early(torch.tensor([LEAST]))
            early.step()
            rows.sum().backward()
            early.step()
            for how in (signal.SIGKILL, signal.SIGTERM):
                server.end(how)
                server.start(tmp_path)
            late.step()
            learn(late, [LEAST, MOST])
            assert peek(early, [LEAST, MOST]).tolist() == [[-1], [-1]]  # The idle round decayed no rate.


def send(store, request, ids=b"", data=b""):
    asked = PendingRequest(0, request, memoryview(bytearray(data)), None, memoryview(bytearray(ids)))
    store._client.run(StoreCall(store._client, "request", [asked]))


def test_requests_that_do_not_fit_a_table_are_refused():
    key, cell, growth = ("t",), np.array([(8, 1, 0)], CELL).tobytes(), protocol.TableOptions(0, 1.0, None, 1)
    with single_worker(1) as store:
        store.init("w", torch.zeros(2, 3))
        learn(module := table(store=store), [1, 2])
        before = contents(module)
        for message, *request in [
            ("not the next part", protocol.PushRows(key, True), bytes(8), bytes(11)),
            ("not the next part", protocol.PushRows(key, True, True), bytes(8), bytes(12)),
            ("not the next part", protocol.PushRows("w", True, True)),
            ("multiple", protocol.PushRows(key, True), bytes(7)),
            ("multiple", protocol.PullRows(key), bytes(9)),
            ("multiple", protocol.Refresh(key, 0), bytes(9)),
            ("multiple", protocol.Fill(key, False), cell[:8]),
            ("does not fit", protocol.Admit(key), bytes(7)),
            ("does not fit", protocol.Admit(key), bytes(16), bytes(8)),
            ("does not fit", protocol.Fill(key, True), cell, bytes(12)),
            ("does not fit", protocol.Fill(key, False), cell, bytes(24)),
            (
                "does not fit",
                protocol.Clear(key, protocol.TableHeader(0, 0, 0, 1.0, "adam", 1 << 40, 0.0, 0)),
            ),
            ("has no blocks", protocol.Pull(key, 0)),
            ("has no blocks", protocol.Write(key, 0, 1, True, None, 0, 0), b"", bytes(12)),
            ("not a table", protocol.Admit("w"), bytes(8)),
            ("not a table", protocol.Dump("w"), bytes(8)),
            ("not been initialised", protocol.Describe(("other",))),
            ("cannot be", protocol.Declare(("new",), protocol.TensorSpec("float32", (3,)), True)),
            ("cannot be", protocol.Declare("new", protocol.TensorSpec("float32", (3,), growth), True)),
            ("holds floats", protocol.Declare(("new",), protocol.TensorSpec("int32", (3,), growth), True)),
            (
                "1 to 65536 values",
                protocol.Declare(("new",), protocol.TensorSpec("float32", (1 << 40,), growth), True),
            ),
        ]:
            with pytest.raises((ValueError, TypeError, KeyError), match=message):
                send(store, *request)
        assert contents(module) == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_requests_leave_a_table_working():
    rng, key = random.Random(0), ("t",)
    with single_worker(1) as store:
        module = table(store=store, max_rows=9, min_count=2)
        for _ in range(600):
            name = rng.choice([None, "sgd", "adam", "adagrad", "rowwise_adagrad", "other"])
            head = protocol.TableHeader(
                0, 0, LEAST, 1.0, name, rng.randrange(10), 1.0, rng.choice([0, 1, 2**62])
            )
            request = rng.choice(
                [
                    *(
                        protocol.PushRows(key, True),
                        protocol.PullRows(key),
                        protocol.Admit(key),
                        protocol.Dump(key),
                    ),
                    *(protocol.Fill(key, rng.random() < 0.5), protocol.Clear(key, head)),
                    *(
                        protocol.Refresh(key, rng.choice([0, 9, MOST])),
                        protocol.ListIds(key, MOST, rng.randrange(3), 2),
                    ),
                ]
            )
            ids, data = (rng.randbytes(rng.choice([0, 12, 16, 24, 32])) for _ in range(2))
            with contextlib.suppress(ValueError):
                send(store, request, ids, data)
            if rng.random() < 0.1:
                module.set_optimizer(rng.choice(["sgd", "adam", "rowwise_adagrad"]))
                learn(module, [1, 1, 2])
        module.set_optimizer("sgd", lr=1.0)
        module.import_rows([5], torch.ones(1, 3))
        learn(module, [5])
        assert peek(module, [5]).tolist() == [[0] * 3] and len(module) <= 9


def test_a_table_of_a_closed_store_says_so():
    with single_worker(1) as store:
        module = table(store=store)
    for call in (lambda: module(IDS), lambda: module.prefetch(IDS), module.export, module.state_dict):
        with pytest.raises(PacelineError, match="closed"):
            call()
