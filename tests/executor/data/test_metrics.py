"""Each sample counts once in `sum`, `batch_size`, torchmetrics and the program's own collectives."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.one_process import OneProcess, check, outcome
from torch.utils.data import DataLoader, TensorDataset

import paceline

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(25, 4, generator=GENERATOR).double()
Y = torch.randint(3, (25,), generator=GENERATOR)


def loader(samples=25):
    """With all 25 samples, the last batch has one."""
    return DataLoader(TensorDataset(X[:samples], Y[:samples]), 12)


def batch_size(trainer, x):
    return len(x) if isinstance(trainer, OneProcess) else trainer.batch_size


def all_reduce(tensor, op=dist.ReduceOp.SUM):
    if dist.is_initialized():
        dist.all_reduce(tensor, op)
    return tensor


def test_sums_leave_out_fillers():
    def program(order):
        @torch.no_grad()
        def run(trainer, model):
            results = []
            for x, y in order(trainer.batches(loader())):
                hits = model(x).argmax(1) == y
                values = hits.sum(), model(x).sum(0), y.numpy().sum(keepdims=True)
                results.append([trainer.sum(value) for value in values])
            return results

        return run

    def of_numbers(trainer, model):
        results = []
        for x, _ in trainer.batches(loader()):
            results += [batch_size(trainer, x), trainer.sum(len(x)), trainer.sum(x.sum().item())]
        assert [type(result) for result in results[:3]] == [int, int, float]
        return results

    def afterwards(samples):
        return lambda trainer, _: trainer.sum(sum(len(x) for x, _ in trainer.batches(loader(samples))))

    def listed(trainer, model):
        return [trainer.sum(y.sum()) for _, y in list(trainer.batches(loader()))]

    check(
        equal={"in order": program(iter), "listed": listed, "numbers": of_numbers, "after": afterwards(24)},
        refused={"after a filler": (afterwards(25), "in its own iteration")},
    )


def test_losses_times_the_shares_size_divide_to_one_processs_mean():
    def program(trainer, model):
        total = samples = 0
        doubled = []
        for x, _ in trainer.batches(loader()):
            loss = trainer.step(model(x).square().mean())
            total += len(x) * (loss if isinstance(trainer, OneProcess) else loss.item())
            samples += len(x)
            doubled += [float(loss * 4), loss * 4 / 4, loss * 4 / 100]  # A share has four samples.
        return total / 25, total / samples, total / 26, 100 * total / 25, doubled

    check({"totals": program})


def test_batch_size_is_that_of_the_joint_batch_or_unknown():
    def program(trainer, model):
        with pytest.raises(paceline.PacelineError, match="needs a loop"):
            trainer.batch_size  # noqa: B018
        with pytest.raises(TypeError, match="not list"):
            trainer.sum([1])
        own = [torch.ones(2 + paceline.rank())] * (1 + paceline.rank())
        assert [trainer.batch_size for _ in trainer.batches(own, sharded=True)] == [5, 3]
        uneven = DataLoader([torch.ones(n) for n in (30, 2, 3, 2, 3, 2)], 6, collate_fn=torch.cat)
        assert [trainer.batch_size for _ in trainer.batches(uneven)] == [6]
        for _ in list(trainer.batches(loader())):
            with pytest.raises(paceline.PacelineError, match="several sizes"):
                trainer.batch_size  # noqa: B018
        return trainer.sum(np.True_)

    assert [total for total, _ in ranks.run(lambda: outcome(program))] == [2, 2]


def test_the_programs_own_collectives_are_refused_only_where_they_would_count_a_filler():
    def totals(samples):
        @torch.no_grad()
        def run(trainer, model):
            hits = sum((model(x).argmax(1) == y).sum().item() for x, y in trainer.batches(loader(samples)))
            return all_reduce(torch.tensor(hits))

        return run

    def in_the_loss(trainer, model):
        for x, y in trainer.batches(loader()):
            all_reduce((y >= 0).sum())
            trainer.step(model(x).square().mean())

    def ordinary(trainer, model):
        for x, _ in trainer.batches(loader()):
            loss = model(x).square().mean()
            all_reduce(torch.zeros(1))
            trainer.step(loss)
            all_reduce(loss.detach().clone())
        all_reduce(torch.zeros(1))
        largest = max(x.max().item() for x, _ in trainer.batches(loader()))
        if dist.is_initialized():
            dist.barrier()
        return all_reduce(torch.tensor(largest), dist.ReduceOp.MAX)

    def gathered(trainer, model):
        labels = [y.tolist() for _, y in trainer.batches(loader())]
        dist.all_gather_object([None] * 3, labels)

    twice = "would count samples twice"
    check(
        equal={"no filler": totals(24), "ordinary": ordinary},
        refused={
            "totals": (totals(25), twice),
            "in the loss": (in_the_loss, twice),
            "list": (gathered, twice),
        },
    )
    assert isinstance(ranks.run(lambda: outcome(totals(25), exact=False))[0], tuple)


@pytest.mark.slow
def test_torchmetrics_counts_each_sample_once():
    pytest.importorskip("torchmetrics")

    def program(feed):
        @torch.no_grad()
        def run(trainer, model):
            import torchmetrics
            from torchmetrics import classification

            alone = classification.MulticlassConfusionMatrix(3)
            several = torchmetrics.MetricCollection(
                classification.MulticlassStatScores(3, average="micro"),
                classification.MulticlassAccuracy(3, average="micro"),
                classification.MulticlassAUROC(3),
            )
            results = []
            for _ in range(2):
                for scores, y in feed(trainer, model):
                    alone(scores, y)
                    several.update(scores, y)
                results.append([alone.compute(), several.compute()])
                alone.reset()
                several.reset()
            return results

        return run

    def shares(trainer, model, order=iter):
        return ((model(x).softmax(1), y) for x, y in order(trainer.batches(loader())))

    def fetched(trainer, model):
        return (tuple(map(trainer.fetch, pair)) for pair in shares(trainer, model))

    def joined(feed):
        return lambda trainer, model: [tuple(map(torch.cat, zip(*feed(trainer, model), strict=True)))]

    def counting(trainer, model):
        import torchmetrics

        sizes, ones, sums = (torchmetrics.SumMetric() for _ in range(3))
        for x, _ in trainer.batches(loader()):
            sizes.update(len(x))
            ones.update(torch.ones(len(x)))
            sums.update(trainer.sum(len(x)))
        return [metric.compute() for metric in (sizes, ones, sums)]

    feeds = {
        "shares": shares,
        "listed": lambda trainer, model: shares(trainer, model, list),
        "fetched": fetched,
        "fetched and joined": joined(fetched),
        "whole batches": lambda trainer, model: ((model(x).softmax(1), y) for x, y in loader()),
    }
    equal = {name: program(feed) for name, feed in feeds.items()}
    check(equal | {"counting": counting}, {"joined": (program(joined(shares)), "count samples twice")})


def test_steps_on_the_same_data_without_batches_are_pointed_out_once():
    def main():
        counts = []
        for data in (
            lambda _: [X] * 5,
            lambda _: [X[paceline.rank() :]] * 5,
            lambda t: t.batches([X * 0] * 5),
        ):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                outcome(lambda t, model, data=data: [t.step(model(x).square().mean()) for x in data(t)])
            counts.append(sum("each does all of the work" in str(each.message) for each in caught))
        return counts

    assert ranks.run(main) == [[1, 0, 0], [0, 0, 0]]
