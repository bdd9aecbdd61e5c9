"""`batches` and `fetch`: every sample is seen once, by one rank, in the order of one process."""

import random
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import ranks
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, random_split

import paceline
from paceline import MismatchError, PacelineError


def executor():
    model = torch.nn.Linear(1, 1)
    return paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1), kernels=False)


def fetched(data, epochs=1, **options):
    with torch.random.fork_rng():
        made = executor()
    batches = made.batches(data, **options)
    return [made.fetch(batch).tolist() for _ in range(epochs) for batch in batches]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(11))


class Changing:
    """A batch sampler that draws as it goes."""

    def __iter__(self):
        for _ in range(3):
            yield np.random.permutation(11)[: random.randint(1, 5)].tolist()


SAMPLES = torch.arange(11)
SOURCES = {
    "shuffled": lambda: DataLoader(SAMPLES, 5, shuffle=True),
    "own generator": lambda: DataLoader(SAMPLES, 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "dropping": lambda: DataLoader(SAMPLES, 4, drop_last=True),
    "workers": lambda: DataLoader(SAMPLES, 5, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(SAMPLES, 5, shuffle=True, num_workers=1, persistent_workers=True),
    "many": lambda: DataLoader(torch.arange(512), 1, shuffle=True),
    "batch sampler": lambda: DataLoader(SAMPLES, batch_sampler=Changing()),
    "collate": lambda: DataLoader(
        range(11), 5, collate_fn=lambda ids: torch.tensor(ids).repeat_interleave(2)
    ),
    "split": lambda: DataLoader(random_split(SAMPLES, [7, 4])[0], 4),
    "iterable": lambda: DataLoader(Stream(), 5),
    "generator": lambda: (torch.randint(99, [rows]) for rows in (4, 1, 7)),
    "empty": list,
}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_the_joint_batches_and_the_draws_after_them_are_one_processs(workers):
    def main():
        for name, source in SOURCES.items():
            results = []
            for go_through in (
                fetched,
                lambda data, epochs: [b.tolist() for _ in range(epochs) for b in data],
            ):
                for seed in (torch.manual_seed, np.random.seed, random.seed):
                    seed(3)
                results.append(
                    (go_through(source(), 2), torch.rand(1).item(), np.random.rand(), random.random())
                )
            assert results[0] == results[1], name

    ranks.run(main, ranks=workers)


def test_each_rank_loads_only_its_share_in_rank_0s_order():
    class Counting:
        def __init__(self):
            self.loaded = []

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.loaded.append(index)
            return index

    def main():
        data, generator = Counting(), torch.Generator().manual_seed(paceline.rank())
        return fetched(DataLoader(data, 4, shuffle=True, generator=generator)), data.loaded

    (batches, first), (same, second) = ranks.run(main)
    assert batches == same and sorted(first + second) == list(range(8))
    assert first == batches[0][:2] + batches[1][:2]


@pytest.mark.parametrize("counts", [(3, 5), (0, 5), (2, 0, 1)])
def test_uneven_shards_loop_equally_often(counts):
    def main():
        own = [torch.tensor([10 * paceline.rank() + index]) for index in range(counts[paceline.rank()])]
        return len(executor().batches(own, sharded=True)), fetched(iter(own), sharded=True)

    expected = [
        [10 * rank + index for rank, count in enumerate(counts) if index < count]
        for index in range(max(counts))
    ]
    assert ranks.run(main, ranks=len(counts)) == [(max(counts), expected)] * len(counts)


@pytest.mark.parametrize("length", [2, 7, 13])
def test_a_distributed_samplers_padding_is_dropped(length):
    def main():
        data = torch.arange(length)
        return fetched(DataLoader(data, 2, sampler=DistributedSampler(data)))

    assert sorted(sample for batch in ranks.run(main, ranks=3)[2] for sample in batch) == list(range(length))


Pair = namedtuple("Pair", "x scale")


@dataclass
class Record:
    values: np.ndarray
    names: list


def test_nested_batches_keep_their_form():
    def main():
        batch = UserDict(
            pair=Pair(torch.arange(3), torch.tensor(2)),
            record=Record(np.arange(3), [("a", 1), ("b", 2), ("c", 3)]),
            shape=(8, 8),
        )
        (share,) = executor().batches([batch])
        pair, record = share["pair"], share["record"]
        return (
            type(share),
            pair.x.tolist(),
            pair.scale.item(),
            record.values.tolist(),
            record.names,
            share["shape"],
        )

    assert ranks.run(main)[1] == (UserDict, [2], 2, [2], [("c", 3)], (8, 8))


def test_what_cannot_be_split_is_refused():
    def main():
        rank = paceline.rank()
        refusals = [
            (ValueError, r"batch\[0\] has 4, batch\[1\] has 2", [(torch.ones(4), torch.ones(2, 9))]),
            (ValueError, r"batch\['graph'\], a object", [{"x": torch.ones(4), "graph": object()}]),
            (MismatchError, "rank 0: 4 samples\n  rank 1: 5 samples", DataLoader(range(4 + rank))),
            (MismatchError, "indices", DataLoader(torch.utils.data.Subset(range(9), [rank, 5]))),
            (MismatchError, "rank 0: no more batches\n  rank 1: a batch of 2", [torch.ones(2)] * (1 + rank)),
            (TypeError, "needs a DataLoader", 5),
        ]
        for kind, text, data in refusals:
            with pytest.raises(kind, match=text):
                fetched(data)
        with pytest.raises(MismatchError, match="tensors of 2 dimensions"):
            executor().fetch(torch.ones([2] * (1 + rank)))
        with pytest.raises(TypeError, match="no length"):
            len(executor().batches(iter([])))

    ranks.run(main)


def test_the_body_and_the_loader_draw_by_rank_and_epoch_and_a_break_restores_the_common_streams():
    class Noise:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(1).item()

    def main():
        made, own, common = executor(), [], []
        for data in [[torch.ones(2)] * 2] * 2 + [
            DataLoader(Noise(), 2, num_workers=workers) for workers in (0, 1, 1)
        ]:
            for batch in made.batches(data):
                mask = torch.nn.functional.dropout(torch.ones(64))
                own += [tuple(mask.tolist()), *np.random.rand(2), *batch[batch != 1].tolist()]
                for _ in made.batches([torch.ones(2)]):
                    own.append(tuple(random.sample(range(1000), 5)))
                break
            common.append(random.getstate())
        return own, common, torch.rand(1).item(), np.random.rand()

    first, second = ranks.run(main)
    assert len(set(first[0] + second[0])) == 2 * len(first[0]) and first[1:] == second[1:]
    assert ranks.run(main)[1] == second


def test_a_loss_that_cannot_be_split_between_two_loops_of_which_one_has_run_out_is_refused():
    def main():
        model = torch.nn.Linear(1, 1)
        made = paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1))
        for x, y in zip(made.batches([torch.ones(2, 1)]), made.batches([torch.ones(1, 1)]), strict=True):
            with pytest.raises(PacelineError, match="two loops"):
                made.step(model(torch.cat([x, y])).mean())
            with pytest.raises(PacelineError, match="two loops"):
                made.step(model(x).mean() + model(y).mean(), weight=1)
            with pytest.raises(PacelineError, match="two loops"):
                made.step(model.weight.sum())

    ranks.run(main)
