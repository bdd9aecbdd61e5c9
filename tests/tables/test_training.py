"""Workers and servers against one process with `torch.nn.Embedding(sparse=True)`."""

import contextlib
import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.servers import named_servers
from support.stores import noise
from support.tables import IDS, Recency, contents, first_rows, peek, some_ids
from torch import nn, tensor

import paceline
from paceline import ParallelExecutor, Ragged

OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
SIZES = 7, 1, 9, 2, 5, 8  # Some leave ranks with a filler.
DOUBLE = {"dtype": torch.float64}


def batch(step):
    size, lengths = SIZES[step], torch.arange(step, step + SIZES[step]) % 3
    bags = Ragged.from_lengths(some_ids(int(lengths.sum()), step, 1), lengths)
    return some_ids(size, step), bags, noise(size, step, **DOUBLE)


class Model(nn.Module):
    """No rank uses the bags in step 2, and only the first has ids in them in step 1."""

    def __init__(self, optimizer, is_ours):
        super().__init__()
        self.weight, self.is_ours = nn.Parameter(noise(3, 0, **DOUBLE)), is_ours
        if is_ours:
            self.rows = paceline.Embedding("rows", 3, optimizer=optimizer, lr=0.1, **DOUBLE)
            self.bags = paceline.EmbeddingBag("bags", 3, optimizer=optimizer, lr=0.1, seed=1, **DOUBLE)
            self.optimizers = [self.rows.optimizer, self.bags.optimizer]
        else:
            options = {"freeze": False, "sparse": True}
            self.rows = nn.Embedding.from_pretrained(first_rows(IDS, **DOUBLE), **options)
            self.bags = nn.EmbeddingBag.from_pretrained(first_rows(IDS, seed=1, **DOUBLE), **options)
            self.optimizers = [OPTIMIZERS[optimizer]([each.weight], 0.1) for each in (self.rows, self.bags)]
        self.optimizers.append(torch.optim.SGD([self.weight], 0.1))
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in self.optimizers]

    def forward(self, step, ids, bags, targets):
        if self.is_ours:
            rows, given = self.rows(ids), [bags]
        else:
            rows = self.rows(torch.searchsorted(IDS, ids))
            given = torch.searchsorted(IDS, bags.values), bags.offsets[:-1]
        return F.mse_loss((rows if step == 2 else rows + self.bags(*given)).tanh() @ self.weight, targets)

    def end_step(self):
        for scheduler in self.schedulers:
            scheduler.step()

    def outcome(self):
        if self.is_ours:
            return self.weight.data, peek(self.rows, IDS), self.bags.eval()(IDS[:, None]).data, len(self.rows)
        seen = torch.cat([batch(step)[0] for step in range(len(SIZES))]).unique()
        return self.weight.data, self.rows.weight.data, self.bags.weight.data, len(seen)


def plain(optimizer, way):
    model, limit = Model(optimizer, is_ours=False), WAYS[way].get("max_grad_norm", math.inf)
    model.weight.requires_grad_(way != "no_executor")
    for step in range(len(SIZES)):
        model(step, *batch(step)).backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        norm = torch.cat([each.to_dense().flatten() for each in gradients]).norm().item()
        assert limit == math.inf or norm > limit
        for gradient in gradients:
            gradient.mul_(min(1, limit / (norm + 1e-6)))
        for each in model.optimizers:
            each.step()
            each.zero_grad()
        model.end_step()
    return model.outcome()


WAYS = {
    "step": {},
    "all_reduce": {"strategy": "all_reduce", "max_grad_norm": 0.01},
    "parameter_server": {"strategy": "parameter_server"},
    "accumulate": {"strategy": "reduce", "max_grad_norm": 0.01},
    "backward": {"max_grad_norm": 0.01},
    "prefetch": {},
    "listed": {},
    "no_executor": {},
}


def with_executor(optimizer, way):
    model = Model(optimizer, is_ours=True)

    def prefetch(later):
        model.rows.prefetch(later[0])
        model.bags.prefetch(later[1])

    with ParallelExecutor(model, model.optimizers[-1], kernels=False, **WAYS[way]) as executor:
        data = executor.batches(
            map(batch, range(len(SIZES))), prefetch=prefetch if way == "prefetch" else None
        )
        if way == "listed":
            data = list(data)
        for step, share in enumerate(data):
            if way == "accumulate" and len(share[0]) > 1:
                executor.accumulate(model(step, *(each[:1] for each in share)))
                share = [each[1:] for each in share]
            if way == "backward":
                executor.backward(model(step, *share))
                for each in model.optimizers:
                    each.step()
                    each.zero_grad()
            else:
                executor.step(model(step, *share))
            model.end_step()
    return model.outcome()


def without_executor(optimizer, _):
    model = Model(optimizer, is_ours=True)
    model.weight.requires_grad_(False)
    for step, size in enumerate(SIZES):
        share = [each[paceline.rank() :: paceline.world_size()] for each in batch(step)]
        if len(share[0]):
            (model(step, *share) * len(share[0]) / size).backward()
        model.rows.step()
        model.bags.step()
        model.end_step()
    return model.outcome()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("workers", "servers"), [(1, 0), (1, 3), (2, 0), (2, 1), (3, 2), (4, 0), (4, 3)])
def test_training_equals_one_process(workers, servers):
    everything = list(itertools.product(WAYS, OPTIMIZERS))
    cases = [(name, way) for way, name in everything[workers % 2 :: 2] + everything[-3:]]

    def train():
        return [(without_executor if case[1] == "no_executor" else with_executor)(*case) for case in cases]

    with named_servers(servers) as env:
        results = ranks.run(train, ranks=workers, env=env)
    for case, *outcomes in zip(cases, *results, strict=True):
        torch.testing.assert_close(outcomes, [plain(*case)] * workers, msg=f"{case}: {{}}".format)


def test_listed_batches_train_a_weighted_bag_as_streamed_ones_do():
    def train(read):
        bag = paceline.EmbeddingBag("bags", 3, mode="sum", optimizer="adam", lr=0.1, min_count=2)
        model = nn.ModuleList([bag, nn.Linear(1, 1)])
        nn.init.ones_(model[1].weight)
        nn.init.zeros_(model[1].bias)
        data = [(some_ids(2 * size, size).view(size, 2), noise((size, 2, 1), size)) for size in SIZES]
        with ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1), kernels=False) as executor:
            for ids, features in read(executor.batches(data)):
                offsets = torch.ones_like(ids).sum(1).cumsum(0) - 2
                executor.step(bag(ids.flatten(), offsets, model[1](features).flatten()).square().mean())
        return bag.export(), model[1].weight.data

    for streamed, listed in ranks.run(lambda: (train(iter), train(list)), ranks=2):
        torch.testing.assert_close(listed, streamed, rtol=0, atol=0)


def test_two_workers_ids_are_summed_and_updated_once():
    def push():
        table = paceline.Embedding("t", 1, lr=1.0, init_scale=0, initial_accumulator_value=9.0)
        table(tensor([7, 7, 9])).sum().backward()
        table.step()
        return table.export()

    expected = tensor([7, 9]), tensor([[-4 / 25**0.5], [-2 / 13**0.5]])
    torch.testing.assert_close(ranks.run(push), [expected] * 2)


def test_fillers_and_ranks_of_weight_zero_add_no_id_and_no_nan():
    def train():
        rank, tables = paceline.rank(), []
        for min_count in (1, 2):
            table = paceline.Embedding("t", 1, optimizer="sgd", lr=1.0, init_scale=0, min_count=min_count)
            with ParallelExecutor(table, None, max_grad_norm=9.0, kernels=False) as executor:
                poison = math.nan if rank else 1.0
                executor.step(table(tensor([rank, rank])).mean() * poison, weight=1 - rank)
                for _ in executor.batches([tensor([0])]):
                    executor.step((table(tensor([5 + bool(rank)] * 2)) * poison).mean())
                for _ in executor.batches([tensor([0])]):
                    executor.step(table(tensor([9])).mean())
            tables.append([each.flatten().tolist() for each in table.export()])
        return tables

    assert ranks.run(train) == [[[[0, 5, 9], [-1] * 3], [[0, 5], [-1] * 2]]] * 2


@pytest.mark.parametrize("has_executor", [True, False])
def test_admission_and_eviction_go_by_whole_rounds_with_or_without_prefetch(has_executor):
    data = [some_ids(12, step) for step in range(25)]

    def train(prefetches):
        table = paceline.Embedding("t", 2, optimizer="adam", lr=0.1, max_rows=12, min_count=2)
        seen, rank = [], paceline.rank()
        with ParallelExecutor(table, None, kernels=False) if has_executor else contextlib.nullcontext() as it:
            for ids, later in itertools.pairwise([*data, data[0]]):
                if prefetches:
                    table.prefetch(later[rank::2])
                seen.append((rows := table(ids[rank::2])).tolist())
                if has_executor:
                    it.step(rows.sin().mean())
                else:
                    rows.sin().mean().backward()
                    table.step()
        return seen, contents(table), table.export()[0].tolist()

    model = Recency(12, 2)
    for ids in data:
        model.see(ids.tolist())
        model.evict()
    with named_servers(1) as env:
        for plainly, ahead in ranks.run(lambda: (train(False), train(True)), env=env):
            assert plainly == ahead and plainly[2] == sorted(model.rows)


def test_asynchronous_steps_all_arrive_at_the_rate_of_a_mean():
    def train():
        store, options = paceline.kvstore.create("dist_async"), {"optimizer": "sgd", "lr": 1, "init_scale": 0}
        free = {"strategy": "parameter_server", "synchronous": False, "kernels": False}
        with pytest.raises(ValueError, match="dist_async"):
            ParallelExecutor(paceline.Embedding("sync", 1), None, **free)
        table = paceline.Embedding("t", 1, store=store, **options)
        with ParallelExecutor(table, None, **free) as executor:
            own = [tensor([7, paceline.rank()])] * (4 + 8 * paceline.rank())
            for ids in executor.batches(own, sharded=True, prefetch=table.prefetch):
                executor.step(table(ids).mean())
        return peek(table, [0, 1, 7]).flatten().tolist()

    assert ranks.run(train) == [[-1, -3, -4]] * 2


def test_backward_adds_up_and_warns_of_a_forgotten_step():
    def train():
        table = paceline.Embedding("t", 1, optimizer="sgd", lr=1.0, init_scale=0)
        model, ids = nn.Sequential(table, nn.PReLU(init=1.0)), tensor([1])
        with ParallelExecutor(model, torch.optim.SGD(model.parameters()), kernels=False) as executor:
            with warnings.catch_warnings(action="error"):
                executor.backward(model(ids).mean())
                executor.backward(model(ids).mean())
            model.zero_grad()
            with pytest.warns(UserWarning, match=r"call its step\(\)"):
                executor.backward(model(ids).mean())
            table.step()
        return peek(table, ids).item()

    assert ranks.run(train) == [-3, -3]


def test_mistakes_with_an_executor_are_named():
    def make_mistakes():
        with pytest.raises(paceline.MismatchError, match="same tables"):
            paceline.Embedding("t", 2 + paceline.rank())
        with pytest.raises(ValueError, match="store of 1 workers, not the job's 2"):
            ParallelExecutor(paceline.Embedding("t", 2, store=paceline.kvstore.create()), None)
        inside, outside, ids = paceline.Embedding("inside", 2), paceline.Embedding("outside", 2), tensor([1])
        with ParallelExecutor(inside, None, kernels=False) as executor:
            inside(ids).sum().backward()
            with pytest.raises(paceline.PacelineError, match=r"table\.zero_grad"):
                executor.step(inside(ids).mean())
            inside.zero_grad()
            with pytest.raises(paceline.PacelineError, match=r"'outside.*not in the model"):
                executor.step((inside(ids) + outside(ids)).mean())
            return len(inside)

    assert ranks.run(make_mistakes) == [0, 0]
