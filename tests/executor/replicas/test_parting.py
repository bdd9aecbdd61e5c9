"""Replicas that part are refused by name and line, and those that only seem to are not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, made, network, plain_step
from torch import nn, optim

import paceline
from paceline import MismatchError
from paceline.executor.replicas.digests import MemoryDigest, digest_of

BATCHES = [(X, Y), (X[:6], Y[:6]), (X[2:], Y[2:])]


def refused(subject, remedy=""):
    return pytest.raises(MismatchError, match=rf"(?s){subject}.* differs.*test_parting\.py:\d+.*{remedy}")


def train(executor, model, after_step=lambda: None):
    for x, y in executor.batches(BATCHES):
        executor.step(F.cross_entropy(model(x), y))
        after_step()


@pytest.mark.parametrize("strategy", ["reduce", "all_reduce"])
def test_parameters_that_change_on_one_rank(strategy):
    def main():
        def change():
            model[2].bias.data += paceline.rank()

        model, _, executor = made(strategy=strategy)
        change()
        with refused("parameter 2.bias"):
            executor.step(model(X).mean())
        with refused("parameter 2.bias"):
            list(executor.batches(BATCHES))
        model, _, executor = made(strategy=strategy)
        with refused("parameter 2.bias"):
            train(executor, model, change)

        model, _, executor = made(strategy=strategy)
        with refused("parameter 2.bias"):
            for x, _ in executor.batches(BATCHES[:1]):  # No step follows the change.
                executor.step(model(x).mean())
                change()

        model = network()
        model.average = nn.Linear(100, 100).requires_grad_(False)
        executor = made(model=model, strategy=strategy)[2]
        with refused("parameter average.weight"):
            train(executor, model[:3], lambda: model.average.weight.data.mul_(1 + paceline.rank()))

        model, _, executor = made(strategy=strategy, exact=False)
        train(executor, model, change)

    ranks.run(main)


def test_one_value_of_a_large_parameter_that_changes_through_data():
    def main():
        model, _, executor = made(model=nn.Sequential(nn.Linear(3, 5000), nn.Linear(5000, 2)))
        clamp = torch.compile(lambda layer: layer.bias.data.clamp_(-1, 1), backend="eager", fullgraph=True)
        train(executor, model, lambda: clamp(model[0]))
        if paceline.rank() == 1:
            model[0].weight.data[77, 1] = 5
        with refused("parameter 0.weight", r"`model\[0\].weight.data\[77, 1\] = 5`"):
            executor.step(model(X).mean())
        executor.close()
        assert "data" not in vars(nn.Parameter)

    ranks.run(main)


def test_rounding_is_removed_and_then_seldom_looked_for():
    def main():
        model, _, executor = made(strategy="all_reduce")
        are_equal = []
        for _ in range(40):
            model[0].weight.data *= 1 + 2e-7 * paceline.rank()
            executor.step(model(X).mean())
            first, second = executor.fetch(model[0].weight[None])
            are_equal.append(first.equal(second))
        return sum(are_equal)

    assert all(2 < count < 12 for count in ranks.run(main))


def test_gradients_and_updates_with_noise_of_each_ranks_own():
    def main():
        noise = torch.Generator().manual_seed(paceline.rank())
        model, optimizer, executor = made(optim.SGD)
        start = copy.deepcopy(model.state_dict())
        executor.backward(model(X).mean())
        model[0].bias.grad += torch.randn(16, generator=noise)
        with refused("gradient of 0.bias"):
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), start)

        class Noisy(optim.SGD):
            def step(self):
                super().step()
                model[0].weight.data += 1e-3 * torch.randn(16, 3, generator=noise)

        model, _, executor = made(Noisy)
        with refused("parameter 0.weight"):
            train(executor, model)

    ranks.run(main)


class Normaliser(nn.Module):
    """Sets a parameter from its first batch, and from the second on keeps a running mean."""

    def __init__(self, initialises):
        super().__init__()
        self.initialises = initialises
        self.shift = nn.Parameter(torch.zeros(3))
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.calls:
            self.mean.lerp_(torch.tensor(x.numpy().mean(0)), 0.1)
        elif self.initialises:
            self.shift.data = torch.tensor(x.numpy().mean(0))
        self.calls += 1
        return x - self.mean - self.shift


def test_state_that_a_forward_pass_writes_is_refused_until_the_module_gets_the_whole_batch():
    def build(initialises, wrap=lambda module: module):
        return nn.Sequential(wrap(Normaliser(initialises)), network())

    def main():
        for initialises, subject in ((True, "parameter 0.shift"), (False, "buffer 0.mean")):
            model, _, executor = made(model=build(initialises))
            with refused(subject, "paceline.whole_batch"):
                train(executor, model)
        assert_as_one_process(lambda: build(True, paceline.whole_batch), BATCHES)
        model, _, executor = made(model=build(True), exact=False)
        train(executor, model)
        return model.state_dict()

    torch.testing.assert_close(*ranks.run(main), rtol=0, atol=0)


def test_caches_are_left_alone_and_a_growing_memory_is_not():
    def main():
        length = 2 + paceline.rank()
        model = network()
        model.register_buffer("saved", torch.arange(1.0))
        for module, name in (
            (model, "grown"),
            (model[0], "filled"),
            (model[0], "length"),
            (model[2], "late"),
        ):
            module.register_buffer(name, None if name == "late" else torch.zeros(5), persistent=False)
        executor = made(model=model)[2]
        model.saved, model.grown = torch.arange(length), torch.arange(length).flip(0)
        model[0].filled[:length], model[0].length[0] = 1, length
        model[2].late = torch.ones(1) if paceline.rank() else None
        train(executor, model)
        assert len(model.saved) == len(model.grown) == model[0].filled.sum() == model[0].length[0] == length
        model.saved = torch.full((length,), length)
        with refused("buffer saved"):
            executor.step(model(X).mean())

    ranks.run(main)


def test_a_watched_step_accepts_a_cache_for_each_sample_and_advises_gather_outside_a_forward_pass():
    def main():
        model = network()
        model.register_buffer("ones", torch.ones(1, 3), persistent=False)
        model.register_buffer("total", torch.zeros(3))
        executor = made(model=model)[2]
        for x, _ in executor.batches(BATCHES):
            model.ones = torch.ones(len(x), 3)
            model.total += paceline.gather(x).sum(0)
            executor.step(model(x * model.ones).mean())
        torch.testing.assert_close(model.total, sum(x.sum(0) for x, _ in BATCHES))
        with pytest.raises(paceline.PacelineError, match=r"(?s)total.*test_parting\.py.*paceline\.gather"):
            for x, _ in executor.batches(BATCHES):
                model.total += x.sum(0)
                executor.step(model(x).mean())

    ranks.run(main, ranks=3)


def test_buffers_that_rank_0_updates_alone_become_everyones():
    def main():
        alone = nn.BatchNorm1d(3)
        model, _, executor = made(optim.SGD, copy.deepcopy(alone))
        for x, y in BATCHES:
            plain_step(optim.SGD(alone.parameters(), 0.1), F.cross_entropy(alone(x), y))
            alone(X + 1)
        train(executor, model, lambda: paceline.once(lambda: model(X + 1).detach()))
        list(executor.batches([]))
        for each in [alone, model][: 2 - paceline.rank()]:
            each.running_mean += 1
        list(executor.batches([]))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main)


class Counting(nn.Linear):
    """Its output depends on how often it has been called."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_rank_0_runs_a_model_alone_in_a_loop_or_a_second_executors_between_loops():
    def main():
        alone = Counting(3, 2)
        model, _, executor = made(optim.SGD, copy.deepcopy(alone))
        for x, y in BATCHES:
            plain_step(optim.SGD(alone.parameters(), 0.1), F.cross_entropy(alone(x), y))
            alone(X)
        train(executor, model, lambda: paceline.once(lambda: model(X).detach()))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        with refused("buffer calls", r"paceline\.once"):
            train(executor, model, lambda: paceline.rank() or model(X))
        executor.close()

        model, _, executor = made(optim.SGD)
        critic, _, second = made(optim.SGD, Counting(2, 1))
        for _ in range(2):
            for x, _ in executor.batches(BATCHES):
                second.step(critic(model(x).detach()).mean())
                executor.step(critic(model(x)).mean())
            if paceline.rank() == 0:
                critic(model(X))
        assert critic.calls == 14 - paceline.rank()

    ranks.run(main)


def test_an_optimizer_that_the_executor_was_not_given():
    def main():
        model, _, executor = made(optim.SGD)
        head = nn.Linear(2, 2)
        own = optim.SGD(head.parameters(), 0.1)
        with refused(r"gradient of head\.", r"ParallelExecutor\(model, \[optimizer, other\]\)"):
            train(executor, lambda x: head(model(x)), own.step)

        by_hand = nn.Linear(2, 2)
        executor.close()
        executor = made(optim.SGD, model)[2]
        with refused(r"parameter by_hand\."):
            train(executor, lambda x: by_hand(model(x)), lambda: by_hand.bias.data.sub_(by_hand.bias.grad))

        executor.close()
        executor = made(optim.SGD, model)[2]
        temperature = torch.zeros((), requires_grad=True)
        own = optim.SGD([temperature], 0.1)
        with refused("parameter number 0"):
            for x, _ in executor.batches(BATCHES):
                executor.step(model(x).mean())
                (temperature * x.mean()).backward()
                own.step()

        alone, both = network(), network()
        optimizers = [optim.SGD(part.parameters(), 0.1) for part in (both[0], both[2])]
        train(paceline.ParallelExecutor(both[0], optimizers), both)
        for x, y in BATCHES:
            plain_step(optim.SGD(alone.parameters(), 0.1), F.cross_entropy(alone(x), y))
        torch.testing.assert_close(both.state_dict(), alone.state_dict())

    ranks.run(main)


def test_a_teacher_and_a_criterion_outside_the_model():
    def main():
        model, _, executor = made()
        teacher = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)
        teacher[0].bias += paceline.rank()
        with refused(r"parameter teacher\.0\.bias"):
            train(executor, lambda x: teacher(model(x)))
        executor.close()

        model, _, executor = made()
        normaliser = Normaliser(initialises=False)
        with refused(r"buffer normaliser\.mean", r"whole_batch\(normaliser\)"):
            train(executor, lambda x: model(normaliser(x)))
        executor.close()

        model, _, executor = made()
        for x, y in executor.batches(BATCHES):  # A criterion for one batch has a weight for each sample.
            executor.step(nn.BCEWithLogitsLoss(x[:, 0].abs())(model(x)[:, 0], y.float()))

    ranks.run(main)


def test_other_tensors_that_have_gradients_are_no_fault():
    def main():
        model, _, executor = made()
        critic, _, second = made(model=nn.Linear(2, 1))
        teacher, probe, local = nn.Linear(2, 2), nn.Linear(3, 1), nn.Linear(3, 1)
        on_all, on_one = optim.SGD(probe.parameters(), 0.1), optim.SGD(local.parameters(), 0.1)
        for x, _ in executor.batches(BATCHES * 2):
            shift = nn.Parameter(torch.zeros_like(x))
            plain_step(optim.SGD([shift], 0.1), (x + shift).square().sum())
            executor.step(critic(teacher(model(x + shift))).mean())
            second.step(critic(model(x).detach()).square().mean())
            plain_step(on_all, probe(executor.fetch(x)).square().mean())
            if paceline.rank() == 0:
                plain_step(on_one, local(x).square().mean())

    ranks.run(main)


def test_digests_see_every_byte_and_samples_see_every_word_in_time():
    for tensor in (torch.zeros(7, dtype=torch.bool), torch.zeros(3, 5).bfloat16().T, torch.zeros(300)):
        found = {digest_of(tensor)}
        for index in torch.ones_like(tensor).nonzero():
            changed = tensor.clone()
            changed[tuple(index)] = 1
            found.add(digest_of(changed))
        assert len(found) == tensor.numel() + 1
    first, second = torch.zeros(2, 2000)
    second[1234] = 1
    digest = MemoryDigest(is_sampled=True)
    assert any(digest.of([first], turn) != digest.of([second], turn) for turn in range(500))
