"""Things that real training scripts do, which must give one process's result or say why they cannot."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, made, network, plain_step
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import paceline
from paceline import MismatchError, PacelineError

BATCHES = [(X, Y), (X[:5], Y[:5]), (X[:1], Y[:1])]


def test_sums_divided_by_a_count_of_any_kind():
    losses = [
        lambda model, x, y: model(x).square().sum() / len(x),
        lambda model, x, y: model(x).square().mean(1).sum() / len(x),
        lambda model, x, y: model(x).square().sum() / (len(x) * 784),
        lambda model, x, y: model(x)[x[:, :2] < 0.7].sum() / int((x[:, :2] < 0.7).sum()),
        lambda model, x, y: (model(x)[:, 0] * (x[:, 0] < 0)).sum() / (x[:, 0] < 0).sum().clamp(min=1),
    ]
    ranks.run(lambda: [assert_as_one_process(network, BATCHES, loss_of) for loss_of in losses])


def test_numbers_that_only_look_like_counts_are_constants():
    def main():
        losses = [
            lambda model, x, y: model(x).repeat(1, 9).square().sum() / 8,
            lambda model, x, y: model(x).square().sum() / 2,
            lambda model, x, y: sum(model(row).mean() for row in x) / len(x),
        ]
        for loss_of in losses:
            assert_as_one_process(network, BATCHES, loss_of, tolerance=1e-4)
        model, _, executor = made()
        executor.accumulate(model(X).mean())
        with pytest.raises(PacelineError, match="other factors"):
            executor.accumulate(model(X).mean() / 3)

    ranks.run(main)


def test_views_of_parameters_stay_views_from_before_the_executor_until_after_it():
    def main():
        model = network()
        views, array = list(model.state_dict().values()), model[0].bias.detach().numpy()
        start = array.copy()
        with made(model=model)[2] as executor:
            executor.step(model(X).mean())
            later = list(model.state_dict().values())
        plain_step(optim.SGD(model.parameters(), 0.1), model(X).mean())
        torch.testing.assert_close((views, later), (list(model.state_dict().values()),) * 2, rtol=0, atol=0)
        # Where the parameter moved, the array could not follow, but its memory is still there.
        assert (array == (start if executor.strategy == "reduce" else model[0].bias.detach().numpy())).all()

    ranks.run(main)


def test_ranks_that_skip_different_batches_are_told():
    def main():
        model, _, executor = made()
        for iteration, x in enumerate(executor.batches(torch.utils.data.DataLoader(X, 4))):
            if iteration != paceline.rank():
                executor.step(model(x).mean())

    for error in ranks.outcomes(main):
        assert isinstance(error, MismatchError) and "rank 0: batch 2\n  rank 1: batch 1" in str(error)


@pytest.mark.parametrize("strategy", ["reduce", "all_reduce"])
def test_replicas_that_the_program_parts_are_noticed(strategy):
    def main():
        model, _, executor = made(strategy=strategy)
        for x in executor.batches([X]):
            executor.step(model(x).mean())
            with torch.no_grad():
                model[0].weight.clamp_(-0.1, 0.1)
            executor.step(model(x).mean())
            nn.init.constant_(model[2].bias, paceline.rank())
            with pytest.raises(MismatchError, match=r"parameter 2\.bias differs"):
                executor.step(model(x).mean())
            nn.init.zeros_(model[2].bias)

    ranks.run(main)


@ranks.needs_shm
def test_shared_state_may_be_cleared_by_all_but_edited_only_once():
    def main():
        model, optimizer, executor = made()
        executor.step(model(X).mean())
        mean = optimizer.state[model[0].bias]["exp_avg"]
        for edit in (mean.zero_, lambda: paceline.once(lambda: mean.mul_(0.5).sum())):
            edit()
            executor.step(model(X).mean())
        mean.mul_(0.5)
        with pytest.raises(PacelineError, match="state in place"):
            executor.step(model(X).mean())

    ranks.run(main)


def test_a_slow_hook_reads_the_parameters_of_before_the_update():
    def build():
        model = network()
        lag = 0.05 * paceline.rank()
        model[2].weight.register_hook(lambda g: time.sleep(lag) or g + model[2].weight.detach().flip(0))
        return model

    ranks.run(lambda: assert_as_one_process(build, [(X, Y)] * 2))


def test_a_large_weight_used_before_inside_and_after_a_reentrant_checkpoint():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 600), nn.Linear(600, 600), nn.Linear(600, 2))

    def loss_of(model, x, y):
        hidden = checkpoint(model[1], model[1](model[0](x)).tanh(), use_reentrant=True)
        return F.cross_entropy(model[2](model[1](hidden.tanh())), y)

    ranks.run(lambda: assert_as_one_process(build, [(X.repeat(8, 1), Y.repeat(8))] * 2, loss_of))


def test_taking_turns_to_freeze_lays_out_once_more():
    def main():
        model = network()
        model[0].requires_grad_(False)
        executor, graphs = made(model=model)[2], []
        for step in range(6):
            model[0].requires_grad_(step % 2 == 1)
            model[2].requires_grad_(step % 2 == 0)
            executor.step(model(X).mean())
            graphs.append(executor.graph)
        return len(set(graphs))

    assert ranks.run(main) == [2, 2]


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.Adagrad, optim.SGD])
def test_large_tables_with_repeated_rows_on_several_threads(kind):
    def build():
        torch.manual_seed(0)
        return nn.EmbeddingBag(900, 37, sparse=True).double()

    def main():
        torch.set_num_threads(2)
        batches = [
            (torch.randint(700, (count, 5)), torch.randn(count, 37).double()) for count in (801, 1, 400)
        ]
        assert_as_one_process(build, batches, lambda model, x, y: F.mse_loss(model(x), y), kind, 1e-9)

    ranks.run(main)


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()


def test_a_gradient_penalty_through_batch_norm():
    def loss_of(model, x, y):
        x = x.double().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    ranks.run(
        lambda: assert_as_one_process(normalised, [(X, Y), (X[:2], Y[:2]), (X[:7], Y[:7])], loss_of), ranks=3
    )


def test_batch_norm_on_maps_that_our_own_kernels_take():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(3, 24, 1), nn.BatchNorm2d(24), nn.Tanh(), nn.Conv2d(24, 2, 45), nn.Flatten()
        )

    ranks.run(
        lambda: assert_as_one_process(
            build, [(torch.randn(7, 3, 45, 45), Y[:7])], tolerance=1e-4, kernels=False
        )
    )


def test_batch_norm_outside_the_model_in_once_in_a_script_and_out_of_order():
    def main():
        outside = nn.BatchNorm1d(2, affine=False, track_running_stats=False)
        assert_as_one_process(network, BATCHES[:2], lambda model, x, y: F.cross_entropy(outside(model(x)), y))
        model, _, executor = made(model=normalised())
        expected = copy.deepcopy(model)(X.double())
        torch.testing.assert_close(paceline.once(lambda: model(X.double()).detach()), expected)
        scripted = torch.jit.script(model)
        torch.testing.assert_close(scripted(X.double()), expected)
        with pytest.raises(ValueError, match="is scripted"):
            made(model=scripted)
        executor.close()
        pair, _, executor = made(model=nn.ModuleList([nn.BatchNorm1d(3), nn.BatchNorm1d(3)]))
        with pytest.raises(MismatchError, match="rank 0: layer 0\n  rank 1: layer 1"):
            pair[paceline.rank()](X)

    ranks.run(main)


@pytest.mark.parametrize("strategy", ["reduce", "parameter_server"])
def test_adagrad_starts_from_its_initial_value_in_a_group_added_later_and_after_a_reset(strategy):
    def adagrad(model, has_all):
        first, *rest = model.parameters()
        if has_all:
            return optim.Adagrad([{"params": [first]}, {"params": rest}], 0.1, initial_accumulator_value=2.0)
        optimizer = optim.Adagrad([first], 0.1, initial_accumulator_value=2.0)
        optimizer.add_param_group({"params": rest})
        return optimizer

    def main():
        model, alone = network(), network()
        optimizer = adagrad(model, has_all=False)
        with paceline.ParallelExecutor(model, optimizer, strategy=strategy) as executor:
            for _ in range(2):
                executor.step(F.cross_entropy(model(X), Y))
                optimizer.state.clear()
                plain_step(adagrad(alone, has_all=True), F.cross_entropy(alone(X), Y))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main)
