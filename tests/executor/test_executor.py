"""The executor's edges: what it refuses, what it shares, and what it shows."""

import copy
import gc
import math
import warnings

import psutil
import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, made, network, plain_step
from support.training import Case, train
from torch import nn, optim

import paceline
from paceline import MismatchError, PacelineError, ParallelExecutor

every_strategy = pytest.mark.parametrize("strategy", ["reduce", "all_reduce", "parameter_server"])


@every_strategy
@pytest.mark.parametrize("sizes", [([2, 2, 2], [1, 1, 1, 1, 1]), ([], [2, 1, 2, 1, 2]), ([7], [1])])
def test_uneven_shards(sizes, strategy):
    def main():
        rank, alone, (model, _, executor) = paceline.rank(), network(), made(strategy=strategy)
        optimizer = optim.Adam(alone.parameters(), lr=0.1)
        shards = [
            list(torch.arange(8).roll(-3 * r)[: sum(own)].split(own)) if own else []
            for r, own in enumerate(sizes)
        ]
        for index, rows in enumerate(executor.batches(shards[rank], sharded=True)):
            joint = torch.cat([shard[index] for shard in shards if index < len(shard)])
            poison = math.nan if index >= len(shards[rank]) else 1
            loss = executor.step(F.cross_entropy(model(X[rows] * poison), Y[rows]))
            assert loss == pytest.approx(
                plain_step(optimizer, F.cross_entropy(alone(X[joint]), Y[joint])), abs=1e-5
            )
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=0)

    ranks.run(main)


@every_strategy
def test_the_joint_gradient_is_clipped_not_each_ranks(strategy):
    def main():
        model, _, executor = made(
            optim.SGD, nn.Linear(1, 1, bias=False), max_grad_norm=1, gradient_scale="sum", strategy=strategy
        )
        before = model.weight.item()
        executor.step(model.weight.sum() * (10, -8)[paceline.rank()])
        return (before - model.weight.item()) / 0.1, executor.grad_norm

    assert ranks.run(main) == [pytest.approx((1, 2), abs=1e-5)] * 2


def test_a_batch_with_no_labels_at_all():
    batches = [(X, Y), (X, torch.full_like(Y, -100)), (X, Y)]
    ranks.run(lambda: assert_as_one_process(network, batches, kind=optim.Adam, tolerance=1e-4))


def test_ranks_may_accumulate_unequally_often_and_step_may_only_finish():
    def main():
        alone, (model, optimizer, executor) = network(), made(optim.SGD)
        for rows in torch.arange(8).split([5, 3])[paceline.rank()].split(2):
            executor.accumulate(F.cross_entropy(model(X[rows]), Y[rows]))
            optimizer.zero_grad()
        expected = plain_step(optim.SGD(alone.parameters(), lr=0.1), F.cross_entropy(alone(X), Y))
        assert executor.step() == pytest.approx(expected)
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main)


def test_backward_adds_to_grad_and_keeps_what_the_user_holds():
    def main():
        alone, (model, _, executor) = network(), made()
        for x, y in executor.batches([(X, Y), (X[:3], Y[:3])]):
            executor.backward(F.cross_entropy(model(x), y))
        (F.cross_entropy(alone(X), Y) + F.cross_entropy(alone(X[:3]), Y[:3])).backward()
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, alone)))
        return executor.strategy

    assert ranks.run(main) == ["all_reduce"] * 2


def test_two_executors_train_a_generator_and_its_discriminator():
    def main():
        def play(wrap, batches):
            forger, judge = nn.Linear(3, 3), network()
            steps = [wrap(model, optim.Adam(model.parameters(), 0.01)) for model in (judge, forger)]
            for x in batches(steps[0]):
                steps[0](F.softplus(judge(forger(x).detach()) - judge(x)).mean())
                steps[1](F.softplus(-judge(forger(x))).mean())
            return forger.state_dict(), judge.state_dict()

        torch.manual_seed(0)
        expected = play(
            lambda _, optimizer: lambda loss: plain_step(optimizer, loss), lambda _: [X, X[:5], X]
        )
        torch.manual_seed(0)
        actual = play(
            lambda *pair: ParallelExecutor(*pair).step, lambda step: step.__self__.batches([X, X[:5], X])
        )
        (
            expected[1].pop("2.bias"),
            actual[1].pop("2.bias"),
        )  # Its gradient is rounding noise, which Adam magnifies.
        torch.testing.assert_close(actual, expected)

    ranks.run(main)


def convolutional(channels_last=False, **options):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4, **options),
        nn.Tanh(),
        nn.InstanceNorm2d(4),
        nn.Flatten(),
        nn.Linear(36, 2),
    )
    return nn.Sequential(*layers).to(
        memory_format=torch.channels_last if channels_last else torch.preserve_format
    )


IMAGES = [(torch.randn(n, 3, 5, 5, generator=torch.Generator().manual_seed(n)), Y[:n]) for n in (8, 2, 5)]


def test_batch_norm_of_every_kind_is_that_of_the_joint_batch():
    def main():
        for options in (
            {"channels_last": True},
            {"momentum": None},
            {"affine": False, "track_running_stats": False},
        ):
            assert_as_one_process(lambda options=options: convolutional(**options), IMAGES)
        with pytest.raises(AssertionError):
            assert_as_one_process(convolutional, IMAGES, batch_norm="local")
        assert F.batch_norm.__module__ == "torch.nn.functional"

    ranks.run(main, ranks=3)


def test_a_filler_leaves_no_local_statistics():
    def main():
        model, _, executor = made(optim.SGD, nn.BatchNorm1d(3), batch_norm="local")
        for x in executor.batches([X] * paceline.rank(), sharded=True):
            executor.step(model(x if paceline.rank() else x + 100).mean())
        return model.running_mean

    for mean in ranks.run(main):
        torch.testing.assert_close(mean, 0.1 * X.mean(0))


def test_a_cache_that_grows_on_one_rank_is_left_alone():
    def main():
        model = network()
        model.register_buffer("cache", torch.zeros(1), persistent=False)
        model.register_buffer("counter", torch.zeros(1))
        model.register_buffer("positions", torch.arange(5).expand(1, 5).expand(3, 5))
        executor = made(model=model, exact=False)[2]
        model.cache, model.counter = torch.ones(1 + paceline.rank()), torch.tensor([5.0 + paceline.rank()])
        executor.step(model(X).mean())
        return len(model.cache), model.counter.item()

    assert ranks.run(main) == [(1, 5), (2, 5)]


@pytest.mark.slow
@pytest.mark.parametrize("has_run", [False, True])
def test_a_compiled_model_with_batch_norm(has_run):
    def main():
        model, alone = convolutional(), convolutional()
        compiled = torch.compile(model, backend="aot_eager")
        for each in (compiled, alone) if has_run else ():
            each(IMAGES[0][0][:4].clone())
        executor = made(optim.SGD, compiled)[2]
        for x, y in executor.batches(IMAGES[:1]):
            executor.step(F.cross_entropy(compiled(x.clone()), y))
        plain_step(optim.SGD(alone.parameters(), 0.1), F.cross_entropy(alone(IMAGES[0][0]), IMAGES[0][1]))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main)


@every_strategy
def test_bfloat16_autocast(strategy):
    def loss_of(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(x), y)

    ranks.run(
        lambda: assert_as_one_process(convolutional, IMAGES, loss_of, tolerance=0.02, strategy=strategy)
    )


def test_parameters_that_one_pass_cannot_take_go_to_the_users_optimizer():
    def build():
        model = network()
        model.rotation = nn.Parameter(torch.ones(2, dtype=torch.complex64))
        model.gaps, model.empty = nn.Parameter(torch.ones(2, 2)[:, 0]), nn.Parameter(torch.ones(0))
        model.twin = nn.Parameter(model[2].bias.data)
        return model

    def loss_of(model, x, y):
        return F.cross_entropy(
            model(x) * model.gaps * model.rotation.real + model.twin + model.empty.sum(), y
        )

    ranks.run(lambda: assert_as_one_process(build, [(X, Y)] * 3, loss_of, tolerance=0.01, strategy="reduce"))


@every_strategy
def test_large_layers_on_several_threads(strategy):
    def build():
        torch.manual_seed(0)
        shared = nn.Linear(600, 600)
        return nn.Sequential(
            nn.Linear(3, 600), shared, nn.Tanh(), shared, nn.Linear(600, 600), nn.Linear(600, 2)
        )

    def main():
        torch.set_num_threads(2)
        batches = [(X.repeat(8, 1), Y.repeat(8))] * 3
        assert_as_one_process(build, batches, strategy=strategy, max_grad_norm=1e9, tolerance=1e-4)

    ranks.run(main)


def test_a_new_parameter_group_starts_from_rank_0s_values():
    def main():
        model, optimizer, executor = made()
        executor.step(model(X).mean())
        extra = nn.Parameter(torch.tensor([1.0 + paceline.rank()]))
        optimizer.add_param_group({"params": [extra], "lr": 0.5})
        executor.step((model(X) + extra).mean())
        return extra.item(), optimizer.state[model[0].weight]["step"].item()

    assert ranks.run(main) == [pytest.approx((0.5, 2))] * 2


@every_strategy
@pytest.mark.parametrize("kind", ["fp16", "bf16", "2bit"])
def test_compression_against_its_rule(kind, strategy):
    def main():
        settings = {"type": kind, **({"threshold": 0.01} if kind == "2bit" else {})}
        alone, (model, _, executor) = network(), made(optim.SGD, compression=settings, strategy=strategy)
        residuals = {(p, rank): torch.zeros_like(p) for p in alone.parameters() for rank in range(2)}
        for x, y in executor.batches([(X, Y)] * 4):
            executor.step(F.cross_entropy(model(x), y))
            halves = [
                torch.autograd.grad(F.cross_entropy(alone(X[h]), Y[h]) / 2, alone.parameters())
                for h in (slice(4), slice(4, 8))
            ]
            for p, *gradients in zip(alone.parameters(), *halves, strict=True):
                for rank, gradient in enumerate(gradients):
                    residual = residuals[p, rank].add_(gradient)
                    gradients[rank] = gradient.to(torch.float16 if kind == "fp16" else torch.bfloat16)
                    if strategy == "parameter_server":  # It does not round the sum.
                        gradients[rank] = gradients[rank].float()
                    if kind == "2bit":
                        gradients[rank] = 0.01 * residual.sign() * (residual.abs() >= 0.01)
                        residual -= gradients[rank]
                p.data -= 0.1 * sum(gradients).float()
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), atol=2e-6, rtol=0)
        state = copy.deepcopy(executor.state_dict())
        other = made(optim.SGD, compression=settings)[2]
        other.load_state_dict(state)
        torch.testing.assert_close(other.state_dict(), state)
        return len(state["residuals"])

    assert ranks.run(main) == [4 * (kind == "2bit")] * 2


@ranks.needs_shm
def test_state_lies_once_until_the_executor_closes():
    def main():
        model, optimizer, executor = made()
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
        executor.step(model(X).mean())
        with warnings.catch_warnings(action="error"):
            scheduler.step()
        with pytest.raises(PacelineError, match="shared by all ranks"):
            optimizer.step()
        seen, executors = [], [executor]
        del executor
        for value in (5, 6):
            state = optimizer.state[model[0].bias]["exp_avg"]
            torch.distributed.barrier()
            paceline.once(lambda state=state, value=value: state.fill_(value).sum().item())
            seen.append(state[0].item())
            executors.clear()
        plain_step(optimizer, model(X).mean())
        return seen

    assert ranks.run(main) == [[5, 6], [5, 5]]


def test_ranks_that_differ_are_shown_how():
    def main():
        rank = paceline.rank()
        with pytest.raises(MismatchError, match=r"weight differs(?s:.*)rank 1: float32\[2, 3\]"):
            made(model=nn.Linear(3, 1 + rank))
        with pytest.raises(MismatchError, match=r"max_grad_norm differs(?s:.*)rank 1: 2"):
            made(max_grad_norm=1 + rank)
        model, optimizer, executor = made()
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(MismatchError, match=r"\* \(1 \+ rank\).* a number that is no count and differs"):
            executor.step(model(X).mean() * (1 + rank))
        optimizer.param_groups[0]["lr"] = 0.5 + rank
        with pytest.raises(MismatchError, match=r"lr of parameter group 0 differs(?s:.*)rank 1: 1.5"):
            executor.step(model(X).mean())
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    ranks.run(main)


def test_what_cannot_be_done_right_raises_and_says_why():
    def main():
        model, optimizer, executor = made(strategy="reduce")

        def two_heads(rows):
            return model(X).mean() + model(X[:rows]).mean()

        refusals = [
            (ValueError, "NAdam is none of", lambda: made(optim.NAdam, strategy="reduce")),
            (ValueError, "strategy must be", lambda: made(strategy="ring")),
            (ValueError, "max_grad_norm must be", lambda: made(max_grad_norm=0)),
            (ValueError, "lazy modules", lambda: made(model=nn.LazyLinear(2))),
            (ValueError, "is on meta", lambda: made(model=nn.Linear(2, 2, device="meta"))),
            (TypeError, "must be a torch.optim", lambda: ParallelExecutor(model, model.parameters())),
            (TypeError, "must be a tensor", lambda: executor.step(0.5)),
            (ValueError, "one number", lambda: executor.step(model(X))),
            (ValueError, "no gradient", lambda: executor.step(model(X).mean().detach())),
            (ValueError, "weight=", lambda: executor.step(model(X + paceline.rank()).sum())),
            (ValueError, "not negative", lambda: executor.step(model(X).mean(), -1)),
            (ValueError, "needs one loop", lambda: executor.step(model(X).mean(), "samples")),
            (ValueError, "nothing has been accumulated", executor.step),
            (PacelineError, 'Use "auto"', lambda: executor.backward(model(X).mean())),
            (
                PacelineError,
                "other proportions",
                lambda: [executor.accumulate(two_heads(2)), executor.step(two_heads(3))],
            ),
            (
                PacelineError,
                "from outside",
                lambda: [model(X).sum().backward(), executor.step(model(X).mean())],
            ),
            (
                PacelineError,
                "is closed",
                lambda: [ParallelExecutor(model, optimizer), executor.step(model(X).mean())],
            ),
        ]
        for kind, text, call in refusals:
            with pytest.raises(kind, match=text):
                call()
        torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)

    ranks.run(main)


@pytest.mark.slow
def test_memory_and_objects_are_flat_over_many_steps():
    def main():
        (model, _, executor), process, held = made(max_grad_norm=1), psutil.Process(), []
        for _ in range(2):
            for x, y in executor.batches([(X[:rows], Y[:rows]) for rows in range(1, 9)] * 625):
                executor.step(F.cross_entropy(model(x), y))
            plans = getattr(paceline.job.group().transport, "bound_plans", {})
            plans.clear()  # Bounded, but filled by chance.
            gc.collect()
            held.append((len(gc.get_objects()), process.memory_info().rss, process.num_fds()))
        return [after - before for before, after in zip(*held, strict=True)]

    for objects, memory, descriptors in ranks.run(main):
        assert memory < 2 << 20 and objects < 200 and descriptors == 0


def test_the_oracle_can_tell_a_wrong_weighting():
    def main():
        with pytest.raises(AssertionError):
            torch.testing.assert_close(
                train(Case(), "auto", exact=False), train(Case()), rtol=1e-3, atol=1e-3
            )

    ranks.run(main)
