"""Ranks whose data differs are refused, and those whose data only seems to differ are not."""

import functools
import itertools
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.one_process import check, outcome
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SubsetRandomSampler

import paceline
from paceline.executor.data import digests
from paceline.executor.data.checks.fingerprint import fingerprint

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0)).double()


def place():
    """The rank and their number, as a library finds them. The oracle's process is alone."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def training(make_data, **options):
    def program(trainer, model):
        return [trainer.step(model(x).square().mean()) for x in trainer.batches(make_data(), **options)]

    return program


class Stream(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return (X[index] for index in self.order())


class Sampler:
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order())


def strided():
    return range(place()[0], 24, place()[1])


def unseeded():
    """Another order on each rank, and rank 0's in the oracle."""
    return np.random.default_rng(place()[0]).permutation(24).tolist()


def seeded():
    return np.random.default_rng(7).permutation(24).tolist()


class Table:
    """Holds a random generator, so that ranks must load samples to compare it."""

    def __init__(self, order, noise=0.0):
        self.rows, self.noise, self.generator, self.loads = X[order], noise, np.random.default_rng(), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.loads += 1
        return self.rows[index] + self.noise * self.generator.integers(2)


def last_differs():
    return [X[:6], X[6:12], X[12:18] + place()[0]]


def test_streams_and_lists_must_agree_in_their_contents():
    same = "every rank must make the same batches"
    check(
        equal={
            "seeded": training(lambda: DataLoader(Stream(seeded), 6)),
            "global shuffle": training(lambda: DataLoader(Stream(lambda: random.sample(range(24), 24)), 6)),
            "sharded, and said so": training(
                lambda: DataLoader(Stream(strided), 6 // place()[1]), sharded=True
            ),
            "rounded differently": training(lambda: [X * (1 + 1e-12 * place()[0])]),
        },
        refused={
            "unseeded": (training(lambda: DataLoader(Stream(unseeded), 6)), same),
            "sharded": (training(lambda: DataLoader(Stream(strided), 6)), "sharded=True"),
            "a later batch": (training(last_differs), "In batch 2, batch differs"),
            "in a dict": (training(lambda: [{"x": X[unseeded()].numpy()}]), "batch['x'] differs"),
            "texts": (training(lambda: [(X[:2], ["a", str(place())])]), "batch[1][1] differs"),
        },
    )


def test_a_sampler_may_shuffle_by_itself_but_not_shard():
    def sampled(order, size=6):
        return lambda: DataLoader(X, size, sampler=Sampler(order))

    def subset(indices):
        generator = torch.Generator().manual_seed(place()[0])
        return DataLoader(X, 6, sampler=SubsetRandomSampler(indices, generator))

    def repeating():
        sampler = Sampler(lambda: range(8))
        sampler.rank = place()[0]
        return DataLoader(X, 4, sampler=sampler)

    def endless():
        return itertools.cycle(strided())

    advice = "needs the sampler of one process"
    check(
        equal={
            "unseeded": training(sampled(unseeded)),
            "a subset in each rank's order": training(lambda: subset(range(9))),
            "sharded, and said so": training(lambda: sampled(strided, 6 // place()[1])(), sharded=True),
        },
        refused={
            "sharded": (training(sampled(strided)), "8 of 24 samples: 1, 4, 7, 10"),
            "batches": (
                training(lambda: DataLoader(X, batch_sampler=BatchSampler(strided(), 4, False))),
                advice,
            ),
            "each sample repeated on all ranks": (training(repeating), advice),
            "endless": (training(sampled(endless)), advice),
            "an unseeded split": (training(lambda: subset(unseeded()[:12])), advice),
        },
    )


def test_data_sets_must_agree_in_their_samples():
    def in_a_closure():
        rows = X[unseeded()]
        return type("Closed", (), {"__len__": lambda _: 24, "__getitem__": lambda _, index: rows[index]})()

    def reshuffled(trainer, model):
        loader = DataLoader(Table(seeded()), 6)
        list(trainer.batches(loader))
        loader.dataset.rows = X[unseeded()]
        list(trainer.batches(loader))

    advice = "Seed whatever splits"
    check(
        equal={"seeded": training(lambda: DataLoader(Table(seeded()[:18]), 6, shuffle=True))},
        refused={
            "tensor": (training(lambda: DataLoader(X[unseeded()[:18]], 6)), advice),
            "in order": (training(lambda: DataLoader(Table(sorted(unseeded()[:18])), 6)), advice),
            "list": (training(lambda: DataLoader(list(X[unseeded()]), 6)), advice),
            "closure": (training(lambda: DataLoader(in_a_closure(), 6)), advice),
            "after an epoch": (reshuffled, advice),
        },
    )


def test_lost_data_is_refused_without_exactness_too():
    check(refused={"sharded": (training(lambda: DataLoader(Stream(strided), 6)), "differs")}, exact=False)


def test_augmentation_is_not_taken_for_other_samples_and_comparing_leaves_no_trace():
    def program(trainer, model):
        for _ in range(20):
            data = Table(seeded(), noise=1.0)
            assert sum(len(x) for x in trainer.batches(DataLoader(data, 6))) == data.loads == 12

    assert all(isinstance(result, tuple) for result in ranks.run(lambda: outcome(program)))


class Stamped(Table):
    """Its clock is ahead on rank 1 when ranks first load samples, and the same on all ranks afterwards."""

    def __getitem__(self, index):
        self.clock[0] += 1  # In a tensor, which is not restored.
        return self.rows[index], int(self.clock[0] > 8 or place()[0] == 1)


def test_comparing_opens_no_file_for_workers_to_share_and_allows_timestamps():
    def lazily_opened():
        opener = functools.cache(os.getpid)

        class Lazy(Table):
            def __getitem__(self, index):
                return self.rows[index] * (opener() == os.getpid())

        return DataLoader(Lazy(seeded()), 6, num_workers=1, multiprocessing_context="fork")

    def stamped(trainer, model):
        data = Stamped(seeded())
        data.clock = torch.zeros(1)
        return [trainer.step(model(x).square().mean()) for x, _ in trainer.batches(DataLoader(data, 6))]

    def differing():
        return DataLoader(Table(unseeded()), 6, num_workers=1, multiprocessing_context="fork")

    check(
        equal={"lazily opened": training(lazily_opened), "stamped": stamped},
        refused={"with workers": (training(differing), "Seed whatever splits")},
        size=2,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda values: values,
        lambda values: values.view(200, -1).T,
        lambda values: values.bfloat16(),
        lambda values: values.requires_grad_(),
        lambda values: values.view(200, -1).to_sparse(),
        lambda values: [{"ids": values.tolist()}],
        lambda values: np.array([f"text {value}" for value in values.tolist()]),
        lambda values: paceline.Ragged.from_lengths(values, [len(values)]),
    ],
)
def test_a_digest_follows_the_values_of_any_form(make):
    first, second = torch.randn(2, 6000)
    assert digests.digest(make(first)) == digests.digest(make(first.detach().clone()))
    assert digests.digest(make(first)) != digests.digest(make(second))
    assert digests.differing_paths([digests.excerpts(make(each), "") for each in (first, second)])


def test_a_fingerprint_is_withheld_where_some_state_cannot_be_seen():
    assert fingerprint(torch.utils.data.TensorDataset(X)) == fingerprint(
        torch.utils.data.TensorDataset(X + 0)
    )
    assert fingerprint(torch.utils.data.TensorDataset(X)) != fingerprint(
        torch.utils.data.TensorDataset(X + 1)
    )
    assert fingerprint(Table(seeded())) is None
