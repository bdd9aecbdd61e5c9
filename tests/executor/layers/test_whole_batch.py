"""`paceline.whole_batch`, against the same module in one plain process."""

import copy
import inspect
import pickle

import cloudpickle
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, made, plain_step
from torch import nn, optim
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import paceline
from paceline import MismatchError, PacelineError

BATCHES = [(X, Y), (X[:6], Y[:6]), (X[:2], Y[:2]), (X[3:], Y[3:])]  # On three ranks, one has a filler.


class Centre(nn.Module):
    """Mixes samples, keeps them in order in a queue, and gives rows, a scalar and a vector."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("queue", torch.zeros(9, 4))

    def forward(self, x, offset=0.0):
        x = (self.linear(x) - x.mean(0) + offset).tanh()
        self.queue = torch.cat([x.detach(), self.queue])[:9]
        return x, (x @ x.T).square().mean(), x.std(0)


def three(middle):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), paceline.whole_batch(middle()), nn.Linear(4, 2))

    return build


@pytest.mark.slow
def test_losses_of_the_rows_of_the_scalars_and_of_both():
    def rows(model, x, y):
        return F.cross_entropy(model[2](model[1](model[0](x))[0]), y)

    def scalar(model, x, y):
        return model[1](model[0](x))[1]

    def both(model, x, y):
        hidden, penalty, spread = model[1](model[0](x), offset=model[0].bias * 2)
        return F.cross_entropy(model[2](hidden * spread), y) + 0.5 * penalty

    def gradient_penalty(model, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model[1](model[0](x))[0].square().sum(), x, create_graph=True)
        return slope.square().mean()

    def adversarial(model, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(scalar(model, x, y), x)
        return rows(model, x.detach() + slope, y)

    def main():
        for loss_of in (rows, scalar, both, gradient_penalty, adversarial):
            assert_as_one_process(three(Centre), BATCHES, loss_of)

    ranks.run(main, ranks=3)


def test_draws_inside_are_one_processs_even_when_a_checkpoint_repeats_them():
    def loss_of(model, x, y):
        return F.cross_entropy(model[2](checkpoint(model[1], model[0](x), use_reentrant=False)), y)

    def main():
        build = three(lambda: nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4), nn.Dropout()))
        alone = build()
        for x, y in BATCHES:
            plain_step(optim.SGD(alone.parameters(), 0.1), loss_of(alone, x, y))
        model, _, executor = made(optim.SGD, build())
        for x, y in executor.batches(BATCHES):
            executor.step(loss_of(model, x, y))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main, ranks=3)


def test_a_module_that_reduces_over_ranks_by_itself_sees_a_job_of_one():
    class Reducing(nn.Module):
        def __init__(self, reduces):
            super().__init__()
            self.reduces = reduces
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            total, mean = x.detach().sum(0), x.mean(0)
            if self.reduces:
                dist.all_reduce(total)
                mean = dist.nn.all_reduce(mean, group=None) / dist.get_world_size()
            self.total += total
            return paceline.gather(x) - mean if self.reduces else x - mean

    def main():
        choices = iter([False, True])  # The oracle is built first.
        assert_as_one_process(three(lambda: Reducing(next(choices))), BATCHES)
        assert paceline.world_size() == 2

    ranks.run(main)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 5)
        self.register_buffer("first", torch.zeros(5))

    def forward(self, ids, keep):
        hidden = self.embedding(ids)
        self.first += hidden[0, 0].detach()
        hidden = hidden - hidden[keep].mean(0)
        return {"padded": hidden, "flat": hidden.flatten(0, 1), "kept": hidden[keep]}


def test_shares_by_length_keep_their_order_their_padding_and_their_selected_rows():
    def loss_of(model, ids):
        out = model(ids, ids > 0)
        labels = (ids % 5).where(ids > 0, -100)
        return (
            F.cross_entropy(out["padded"].transpose(1, 2), labels)
            + F.cross_entropy(2 * out["flat"], labels.flatten())
            + F.cross_entropy(-out["kept"], labels[ids > 0])
        )

    def main():
        texts = [torch.randint(1, 9, (n,)) for n in (2, 30, 3, 4, 28, 2, 3, 4, 1, 3, 20, 2, 3, 19, 2, 1, 7)]
        loader = DataLoader(texts, 8, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
        alone = Tagger()
        model = paceline.whole_batch(copy.deepcopy(alone), padding_values={"ids": 0})
        for ids in loader:
            plain_step(optim.SGD(alone.parameters(), 0.1), loss_of(alone, ids))
        executor, sizes = made(optim.SGD, model)[2], []
        for ids in executor.batches(loader, cost=len):
            executor.step(loss_of(model, ids))
            sizes.append(len(ids))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        paceline.whole_batch(model)
        with pytest.raises(PacelineError, match=r"test_whole_batch\.py.*padding_values"):
            loss_of(model, texts[paceline.rank()][None])
        return sizes[0]

    assert len(set(ranks.run(main))) == 2


def test_outside_a_loop_ranks_may_have_the_whole_batch_or_their_own_or_evaluate_alone():
    def main():
        alone = Centre()
        model, _, executor = made(model=paceline.whole_batch(copy.deepcopy(alone)))
        x = torch.randn(6, 4)
        expected, _, _ = alone(x)
        own = slice(3 * paceline.rank(), 3 * paceline.rank() + 3)
        torch.testing.assert_close((model(x)[0], model(x[own])[0]), (expected, expected[own]))
        if paceline.rank() == 0:
            torch.testing.assert_close(model.eval()(x)[0], expected)
        columns = paceline.whole_batch(nn.Softmax(1), dim=1)
        torch.testing.assert_close(columns(x.T[:, own]), x.T.softmax(1)[:, own])
        gru = paceline.whole_batch(nn.GRU(4, 2))
        steps = torch.randn(5, 6, 4)
        expected = gru(steps)
        for share in executor.batches([steps], dim=1):
            torch.testing.assert_close(gru(share), [each[:, own] for each in expected])

    ranks.run(main)


def test_arguments_that_cannot_be_gathered_are_refused():
    def main():
        model, _, executor = made(model=paceline.whole_batch(Centre()))
        for x in executor.batches([torch.randn(4, 4)]):
            for offset in (paceline.rank(), x.sum(), x.numpy()):
                with pytest.raises(MismatchError, match=r"(?s)argument offset.*test_whole_batch\.py"):
                    model(x, offset)
            with pytest.raises(PacelineError, match="an entry for each sample"):
                model(list(x))

    ranks.run(main)


def test_without_an_executor_the_module_is_as_it_was():
    plain = nn.BatchNorm1d(3)
    module = paceline.whole_batch(paceline.whole_batch(copy.deepcopy(plain)))
    assert list(inspect.signature(module.forward).parameters) == ["input"]
    assert cloudpickle.dumps(module)
    expected = plain(X)
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        torch.testing.assert_close((each(X), each.state_dict()), (expected, plain.state_dict()))
    for arguments, options in (([nn.ModuleList()], {}), ([plain], {"padding_values": 0})):
        with pytest.raises(TypeError):
            paceline.whole_batch(*arguments, **options)
    for options in ({"dim": -1}, {"padding_values": {"x": 0}}):
        with pytest.raises(ValueError):
            paceline.whole_batch(plain, **options)
