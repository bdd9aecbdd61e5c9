"""The "local_sgd" strategy, against DiLoCo written out for all workers in one plain process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, made, plain_step
from support.waiting import eventually
from torch import nn, optim

import paceline
from paceline import MismatchError, PacelineError


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def batches_of(rank, count):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(2 + rank, 4, generator=generator, dtype=torch.float64) for _ in range(count)]


def loss_of(model, batch):
    return F.mse_loss(model(batch[:, :3]), batch[:, 3:])


def diloco(kind, shards, local_steps=30, outer_lr=0.7, outer_momentum=0.9, epochs=1):
    """The outer parameters at the end. A worker that has no batch in a round sits it out."""
    outer = network()
    outer_optimizer = optim.SGD(outer.parameters(), outer_lr, outer_momentum, nesterov=outer_momentum > 0)
    workers = [network() for _ in shards]
    optimizers = [kind(worker.parameters(), lr=0.1) for worker in workers]
    for start in [*range(0, max(map(len, shards)), local_steps)] * epochs:
        active = []
        for worker, optimizer, shard in zip(workers, optimizers, shards, strict=True):
            worker.load_state_dict(outer.state_dict())
            for batch in shard[start : start + local_steps]:
                plain_step(optimizer, loss_of(worker, batch))
            if start < len(shard):
                active.append(worker)
        for name, parameter in outer.named_parameters():
            parameter.grad = torch.stack([parameter.data - each.state_dict()[name] for each in active]).mean(
                0
            )
        outer_optimizer.step()
    return outer.state_dict()


def local_sgd(kind=optim.SGD, **options):
    return made(kind, network(), strategy="local_sgd", strategy_options=options)


@pytest.mark.parametrize(
    ("kind", "counts", "options", "env"),
    [
        (optim.AdamW, [65, 65], {}, None),
        (optim.AdamW, [7], {"local_steps": 3}, None),
        (optim.NAdam, [7, 2, 0], {"local_steps": 3, "outer_lr": 0.5, "outer_momentum": 0.8}, ranks.NO_SHM),
        (optim.SGD, [4, 6, 5], {"local_steps": 2, "outer_lr": 1, "outer_momentum": 0}, ranks.on_hosts("aab")),
    ],
)
def test_it_is_diloco(kind, counts, options, env):
    shards = [batches_of(rank, count) for rank, count in enumerate(counts)]

    def main():
        model, _, executor = local_sgd(kind, **options)
        with executor:
            for _ in range(2):
                for batch in executor.batches(shards[paceline.rank()], sharded=True):
                    executor.step(loss_of(model, batch))
            assert executor.strategy == "local_sgd"
        return model.state_dict()

    expected = diloco(kind, shards, **options, epochs=2)
    torch.testing.assert_close(ranks.run(main, ranks=len(counts), env=env), [expected] * len(counts))


def test_joint_batches_are_split_and_no_rank_waits_within_a_round(tmp_path):
    joint = batches_of(2, 5)

    def main():
        model, _, executor = local_sgd(local_steps=4)
        for number, batch in enumerate(executor.batches(joint)):
            if paceline.rank() == 1 and number == 0:
                eventually((tmp_path / "2").exists)
            executor.step(loss_of(model, batch))
            (tmp_path / str(number)).touch()
        executor.close()
        return model.state_dict()

    expected = diloco(optim.SGD, [[batch[:2] for batch in joint], [batch[2:] for batch in joint]], 4)
    torch.testing.assert_close(ranks.run(main), [expected] * 2)


def test_a_checkpoint_holds_the_outer_momentum(tmp_path):
    shards = [batches_of(rank, 4) for rank in range(2)]

    def main():
        for epoch in range(2):
            model, _, executor = local_sgd(local_steps=2)
            if epoch:
                paceline.load(tmp_path / "saved", model=model, executor=executor)
            for batch in executor.batches(shards[paceline.rank()], sharded=True):
                executor.step(loss_of(model, batch))
            paceline.save(tmp_path / "saved", model=model, executor=executor)
            executor.close()
        return model.state_dict()

    torch.testing.assert_close(ranks.run(main), [diloco(optim.SGD, shards, 2, epochs=2)] * 2)


def test_the_outer_momentum_loads_on_any_number_of_ranks_and_checkpoints_pass_between_strategies(tmp_path):
    def save():
        model, _, executor = local_sgd(local_steps=1)
        executor.step(loss_of(model, batches_of(paceline.rank(), 1)[0]))
        paceline.save(tmp_path / "local", executor=executor)
        paceline.save(tmp_path / "auto", executor=made(model=network())[2])
        return executor.state_dict()

    def load():
        paceline.load(tmp_path / "local", executor=made(model=network())[2])
        executor = local_sgd()[2]
        paceline.load(tmp_path / "auto", executor=executor)
        paceline.load(tmp_path / "local", executor=executor)
        return executor.state_dict()

    saved = ranks.run(save)[0]
    assert all(momentum.any() for momentum in saved["outer_momenta"].values())
    for count in (2, 3):
        torch.testing.assert_close(ranks.run(load, ranks=count), [saved] * count)


def test_a_rank_that_has_had_only_fillers_sits_the_round_out():
    joint = [*batches_of(1, 2), batches_of(0, 1)[0][:1]]

    def main():
        model, _, executor = local_sgd(local_steps=2)
        with executor:
            for batch in executor.batches(joint):
                executor.step(loss_of(model, batch))
        return model.state_dict()

    shards = [[batch[rank : rank + 1] for batch in joint if rank < len(batch)] for rank in range(3)]
    torch.testing.assert_close(ranks.run(main, ranks=3), [diloco(optim.SGD, shards, 2)] * 3)


def test_ranks_that_synchronize_for_different_reasons_are_told():
    def main():
        executor = local_sgd()[2]
        with pytest.raises(MismatchError, match=r"executor\.close"):
            executor.close() if paceline.rank() else executor.synchronize()

    ranks.run(main)


def test_between_rounds_a_frozen_layer_stays_and_a_change_must_be_alike():
    def main():
        model, _, executor = local_sgd(local_steps=1)
        batch = batches_of(paceline.rank(), 1)[0]
        executor.step(loss_of(model, batch))
        model[0].requires_grad_(False)
        model[0].bias.fill_(0.5)
        before = copy.deepcopy(model[0].state_dict())
        executor.step(loss_of(model, batch))
        torch.testing.assert_close(model[0].state_dict(), before, rtol=0, atol=0)
        model[0].bias.fill_(paceline.rank())
        with pytest.raises(MismatchError, match=r"parameter 0\.bias differs"):
            executor.step(loss_of(model, batch))
        model.load_state_dict(network().state_dict())
        executor.step(loss_of(model, batch))
        return model.state_dict()

    torch.testing.assert_close(*ranks.run(main))


def test_wrong_options_and_calls_are_refused():
    def main():
        for options, text in [
            ({"local_steps": 0}, "local_steps must be"),
            ({"outer_lr": "fast"}, "outer_lr must be"),
            ({"outer_momentum": 1}, "outer_momentum must be"),
            ({"H": 30}, "has no option 'H'. It has: local_steps, outer_lr, outer_momentum"),
        ]:
            with pytest.raises(ValueError, match=text):
                local_sgd(**options)
        with pytest.raises(ValueError, match="It has: none"):
            made(strategy_options={"local_steps": 3})
        with pytest.raises(ValueError, match="takes no compression"):
            made(strategy="local_sgd", compression={"type": "bf16"})
        with pytest.raises(MismatchError, match="strategy_options differs"):
            local_sgd(local_steps=1 + paceline.rank())
        model, _, executor = made(strategy="local_sgd")
        with pytest.raises(PacelineError, match='strategy="local_sgd" cannot'):
            executor.backward(model(X).mean())

    ranks.run(main)
