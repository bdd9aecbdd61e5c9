"""A share is a part of the batch that one process would get, whatever makes that batch."""

import copy
import itertools
import queue
import threading

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.one_process import OneProcess, check, outcome
from torch.utils.data import DataLoader, DistributedSampler

import paceline

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(25, 4, generator=GENERATOR).double()
SEQUENCES = torch.randn(25, 8, 4, generator=GENERATOR).double()
EDGES = torch.randint(25, (2, 300), generator=GENERATOR)
PARTS = [slice(0, 12), slice(12, 23), slice(23, 25)]


def seen(make_data, epochs=1, axis=0, **options):
    def program(trainer, model):
        data = make_data()
        return [trainer.fetch(x, dim=axis) for _ in range(epochs) for x in trainer.batches(data, **options)]

    return program


def time_major(samples):
    return torch.stack(samples, 1)


class Scaled(DataLoader):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        for batch in super().__iter__():
            yield batch * self.epoch


class InBackground(DataLoader):
    def __iter__(self):
        ready, batches = queue.Queue(2), super().__iter__()
        threading.Thread(
            target=lambda: [ready.put(each) for each in itertools.chain(batches, [None])]
        ).start()
        while (batch := ready.get()) is not None:
            yield batch


class Centred(DataLoader):
    def __iter__(self):
        return (batch - batch.mean(0) for batch in super().__iter__())


class Echoing(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield from (batch, batch)


class WithoutShort(DataLoader):
    def __iter__(self):
        return (batch for index, batch in enumerate(super().__iter__()) if index != 3)


def test_a_subclass_of_the_loader_is_split_by_index_where_that_keeps_its_meaning():
    def with_distributed_sampler(trainer, model):
        sampler = None if isinstance(trainer, OneProcess) else DistributedSampler(X, shuffle=False)
        return sum(trainer.sum(x.sum(0)) for x in trainer.batches(Scaled(X, 4, sampler=sampler)))

    def by_time(kind, **options):
        return seen(lambda: kind(SEQUENCES, 8, shuffle=True, collate_fn=time_major, **options), 2, axis=1)

    check(
        equal={
            "own iter": by_time(Scaled),
            "workers": by_time(Scaled, num_workers=1, persistent_workers=True),
            "thread": by_time(InBackground),
            "padded by its sampler": with_distributed_sampler,
            "mixing": seen(lambda: Centred(X, 8, shuffle=True), 2),
            "more batches": seen(lambda: Echoing(X, 8, shuffle=True)),
            "fewer, as a stream": seen(lambda: iter(WithoutShort(X, 8))),
        },
        refused={
            "fewer": (lambda trainer, _: list(trainer.batches(WithoutShort(X, 8))), "Pass iter(loader)")
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "snapshot_every_n_steps": 2}])
def test_a_stateful_loader_resumes_where_it_was(options):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def program(trainer, model):
        def make():
            return stateful.StatefulDataLoader(SEQUENCES, 4, shuffle=True, collate_fn=time_major, **options)

        loader = make()
        found = [trainer.fetch(x, dim=1) for x in itertools.islice(trainer.batches(loader), 3)]
        state, loader = copy.deepcopy(loader.state_dict()), make()
        loader.load_state_dict(state)
        return found + [trainer.fetch(x, dim=1) for _ in range(2) for x in trainer.batches(loader)]

    check({"resumed": program})


def mixup(samples):
    x = torch.stack(samples)
    return torch.lerp(x, x[torch.randperm(len(x))], torch.rand(()).item())


def with_negatives(samples):
    x = torch.stack(samples)
    return torch.cat([x, x.roll(1, 0)], 1)


def cropped(samples):
    return torch.stack([sample[: min(map(len, samples))] for sample in samples])


def subgraph(nodes):
    inside = torch.isin(EDGES, torch.tensor(nodes)).all(0)
    return {"x": X[nodes], "edges": EDGES[:, inside]}


def on_subgraphs(is_whole):
    def program(trainer, model):
        loader = DataLoader(range(24), 12, collate_fn=subgraph)
        for graph in loader if is_whole else trainer.batches(loader):
            trainer.step(model(X[graph["edges"]].prod(0)).square().mean())
        return ()

    return program


def test_a_collate_function_that_mixes_samples_gets_the_joint_batch():
    check(
        equal={
            "mixup": seen(lambda: DataLoader(X, 8, shuffle=True, collate_fn=mixup), 2),
            "negatives": seen(lambda: DataLoader(X, 8, collate_fn=with_negatives, num_workers=1)),
            "statistics": seen(lambda: DataLoader(X, 8, collate_fn=lambda b: torch.stack(b) - sum(b))),
            "cropped": seen(lambda: DataLoader([X[:n, 0] for n in range(9, 25)], 8, collate_fn=cropped)),
            "whole subgraphs": on_subgraphs(is_whole=True),
        },
        refused={"subgraphs": (on_subgraphs(is_whole=False), "loop over the loader itself")},
    )


def test_without_exactness_a_share_is_collated_alone_and_in_order():
    def program(trainer, model):
        on_subgraphs(is_whole=False)(trainer, model)
        lengths = [30, 29, 2, 3, 2, 3, 2, 3]
        loader = DataLoader([torch.ones(length) for length in lengths], 8, collate_fn=torch.cat)
        return [len(x) for x in trainer.batches(loader)]

    assert [found for found, _ in ranks.run(lambda: outcome(program, exact=False))] == [[64], [10]]


def test_ready_made_batches_are_split_and_joined_along_their_sample_axis():
    def make():
        return [(time_major(list(SEQUENCES[part])), torch.arange(25)[part] % 3) for part in PARTS]

    def program(trainer, model):
        results = []
        for x, y in trainer.batches(make(), dim=1):
            states = model(x).cumsum(0)
            loss = trainer.step(F.cross_entropy(states[-1], y) + x.view(-1, 4).mean() * 0, weight=len(y))
            results.append(
                [loss * 0, trainer.fetch(states), trainer.fetch(states[-1, :, :1]), trainer.fetch(y)]
            )
        return results

    def square(trainer, model):
        return [trainer.fetch(x) for x in trainer.batches([torch.ones(2, 6)], dim=1)]

    def without_dim(trainer, model):
        return list(trainer.batches(make()))

    check({"time-major": program}, {"square": (square, "dim="), "without": (without_dim, "dim=")})


def test_a_list_that_belongs_to_the_whole_batch_is_not_split():
    def program(sizes, wrap, names=("left", "right")):
        def run(trainer, model):
            batches = [{"x": X[:size], "ids": list(range(size)), "use": names} for size in sizes]
            return [
                (len(batch["use"]), trainer.fetch(torch.tensor(batch["ids"])))
                for batch in trainer.batches(wrap(batches))
            ]

        return run

    check(
        equal={
            "a short last batch": program([8, 8, 2], iter),
            "a list that begins short": program([2, 2, 1], list),
            "as a dict": program([2, 2, 1], iter, {"left": 1, "right": 1}),
        },
        refused={"a stream that begins short": (program([2, 2, 1], iter), "put its values in a dict")},
        size=2,
    )


@pytest.mark.parametrize("size", [1, 3])
def test_zipped_loaders_may_differ_in_size_and_shuffle_as_one_process_does(size):
    def program(pair, **options):
        def run(trainer, model):
            if options.get("generator"):
                options["generator"].manual_seed(1)
            first = DataLoader(X[:13], 6, shuffle=True, **options)
            second = DataLoader(X.repeat(2, 1), 9, shuffle=True, **options)
            return [
                trainer.step(model(x).square().mean() + model(u).abs().mean())
                for _ in range(2)
                for x, u in pair(trainer.batches, first, second)
            ]

        return run

    def inside(batches, first, second):
        return (pair for _, *pair in batches(zip(itertools.count(), first, second, strict=False)))

    def outside(batches, first, second):
        return zip(batches(first), batches(second), strict=False)

    programs = {
        "inside": program(inside),
        "outside": program(outside),
        "with workers": program(outside, num_workers=1),
        "with a generator": program(outside, generator=torch.Generator()),
    }
    check(programs, size=size)


def test_a_step_on_a_whole_batch_may_follow_a_loop_with_a_filler():
    def program(evaluate, own=False):
        def run(trainer, model):
            with torch.no_grad():
                for x in trainer.batches(DataLoader(X, 8)):
                    evaluate(trainer, model(x))
            has_own = own and not isinstance(trainer, OneProcess)
            return trainer.step(model(X[paceline.rank() :] if has_own else X).square().mean())

        return run

    check(
        equal={
            "fetched": program(lambda trainer, output: trainer.fetch(output)),
            "printed": program(lambda trainer, output: output.tolist()),
        },
        refused={"each rank's own": (program(lambda trainer, output: trainer.fetch(output), True), "filler")},
    )
