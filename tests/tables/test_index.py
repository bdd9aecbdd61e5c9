"""The hash index against a dict, and admission and eviction against a naive model."""

import numpy as np
import psutil
import pytest
import torch
from support import ranks
from support.stores import same
from support.tables import LEAST, MOST, Recency, first_rows, learn, peek, table

from paceline.kernels.embedding.hash_index import SEGMENTS, Index
from paceline.kernels.embedding.ids import owners, unique


@pytest.mark.parametrize("seed", range(3))
def test_the_index_is_a_dict_through_growth_and_removal(seed):
    random, index, expected = np.random.default_rng(seed), Index(), {}
    patterns = np.arange(1, 3000) * 1024, np.arange(1, 3000) << 32, random.integers(LEAST, MOST, 3000)
    universe = np.unique(np.concatenate([[LEAST, MOST, -1, 0], *patterns]))
    for iteration in range(40):
        ids = random.choice(universe, random.integers(1500), replace=False)
        rows, fresh = index.enter(ids, None, 1, np.array([iteration], np.uint32), True)
        assert ids[fresh].tolist() == [each for each in ids.tolist() if each not in expected]
        assert [expected.setdefault(*pair) for pair in zip(ids.tolist(), rows, strict=True)] == rows.tolist()
        victims = random.permutation(list(expected))[
            : random.integers(len(expected) // (1 + iteration % 9) + 1)
        ]
        index.remove(index.find(victims.astype(np.int64)), len(victims))
        for each in victims.tolist():
            del expected[each]
        assert index.find(universe)["slot"].tolist() == [expected.get(each, 0) for each in universe.tolist()]
        assert index.rows == len(set(expected.values())) == len(expected)
        assert max(expected.values(), default=0) <= index.last_row <= len(universe)
    assert sorted(np.concatenate([index.cells(s)["id"] for s in range(SEGMENTS)])) == sorted(expected)


@pytest.mark.parametrize("count", [0, 1, 7, 5000])
def test_repeated_ids_are_merged(count):
    ids = np.random.default_rng(count).choice([LEAST, MOST, *range(-999, 999)], count)
    distinct, places = unique(ids)
    assert sorted(distinct) == sorted(set(ids)) and distinct[places].tolist() == ids.tolist()


@pytest.mark.parametrize("stride", [1, 1024, 2**32, -(2**48)])
def test_patterned_ids_fall_evenly(stride):
    for servers in (2, 3, 4):
        shares = np.bincount(owners(np.arange(20_000) * stride, servers))
        assert shares == pytest.approx([20_000 / servers] * servers, rel=0.05)


@pytest.mark.parametrize(("limit", "min_count"), [(1, 1), (40, 1), (40, 3), (10**6, 4)])
def test_admission_and_eviction_follow_a_naive_model(limit, min_count):
    module = table(2, optimizer="adagrad", lr=1.0, max_rows=limit, min_count=min_count)
    model, random, updates = Recency(limit, min_count), np.random.default_rng(limit), {}
    first = first_rows(range(-75, 75), 2)
    for _ in range(120):
        ids = random.integers(-75, 75, random.integers(1, min(limit, 30) + 1)).tolist()
        learn(module, ids, torch.ones(len(ids), 2) / torch.tensor([[ids.count(each)] for each in ids]))
        model.see(ids)
        model.evict()
        updates = {each: updates.get(each, 0) + (each in ids) for each in model.rows}
        assert len(module) == len(model.rows)
        moved = [[sum(n**-0.5 for n in range(1, updates.get(each, 0) + 1))] for each in range(-75, 75)]
        torch.testing.assert_close(peek(module, range(-75, 75)), first - torch.tensor(moved))
    assert module.export()[0].tolist() == sorted(model.rows)


def test_a_batch_larger_than_the_table_reads_right():
    module, ids = table(max_rows=4), torch.arange(50)
    same(rows := module(ids), first_rows(ids))
    rows.sum().backward()
    module.step()
    assert len(module) == 4


def test_rows_keep_their_values_while_the_table_grows():
    module = table(5, optimizer="sgd", lr=1.0, init_scale=0)
    for ids in torch.arange(1, 600_001).split(75_000):
        learn(module, ids * -7919, ids[:, None].expand(-1, 5).float())
    ids, weights = module.export()
    same(ids, torch.arange(600_000, 0, -1) * -7919)
    same(weights, (ids // 7919)[:, None].expand(-1, 5).float())


def test_memory_is_flat_under_endless_new_ids():
    def growth(min_count):
        module, sizes = table(8, optimizer="adam", max_rows=5000, min_count=min_count), []
        for ids in torch.arange(1_200_000).split(4000):
            learn(module, torch.cat([ids, ids[:1000]]))
            sizes.append(psutil.Process().memory_info().rss)
        assert len(module) == 5000
        return sizes[-1] - sizes[50]

    assert max(ranks.run(lambda: [growth(1), growth(2)], ranks=1)[0]) < 4 << 20  # A million cells take 16 MB.
