"""Asynchronous steps through a parameter server. Files order the ranks, so that no test depends on speed."""

import copy
import math
import time

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, made, network, plain_step
from support.servers import named_servers
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline import PacelineError

FREE = {"strategy": "parameter_server", "synchronous": False}


def wait_for(path):
    deadline = time.monotonic() + 50
    while not path.exists():
        assert time.monotonic() < deadline, f"no {path.name}: the other rank is waiting for this one"
        time.sleep(0.002)


def summing(**options):
    """Each step of `executor.step(model.weight.sum())` takes 0.1 from a weight that starts at 0."""
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    return made(optim.SGD, model, gradient_scale="sum", **FREE, **options)


@pytest.mark.parametrize("servers", [0, 2])
def test_a_rank_that_stands_still_holds_nobody_up(tmp_path, servers):
    def main():
        model, _, executor = summing()
        loader, total = DataLoader(TensorDataset(torch.zeros(600)), 2, shuffle=True), 0
        loops = [
            (loader, False, 600),
            ([torch.zeros(2)] * 9, False, 18),
            ([0] * (7, 2)[paceline.rank()], True, 9),
        ]
        for number, (data, sharded, steps) in enumerate(loops):
            for iteration, _ in enumerate(batches := executor.batches(data, sharded=sharded), 1):
                if paceline.rank() == 1:
                    wait_for(tmp_path / str(number))
                executor.step(model.weight.sum())
                if paceline.rank() == 0 and iteration == len(batches):
                    (tmp_path / str(number)).touch()
            total += steps
            assert model.weight.item() == pytest.approx(-0.1 * total)

    with named_servers(servers) as env:
        ranks.run(main, env=env)


def test_each_push_is_one_clipped_step_on_a_share_at_a_part_of_the_rate(tmp_path):
    def build():
        return nn.Sequential(*network(), nn.BatchNorm1d(2))

    def main():
        rank, start, alone = paceline.rank(), build(), build()
        model, optimizer, executor = made(optim.AdamW, build(), max_grad_norm=0.01, **FREE)
        for x, y in executor.batches([(X, Y)]):
            if rank:
                wait_for(tmp_path / "first")
            loss = executor.step(F.cross_entropy(model(x), y))
            (tmp_path / "first").touch()
        oracle = optim.AdamW(alone.parameters(), lr=0.05)
        for half in (0, 1):  # Both gradients are of the parameters at the start.
            stale, rows = copy.deepcopy(start), slice(4 * half, 4 * half + 4)
            own = F.cross_entropy(stale(X[rows]), Y[rows])
            own.backward()
            nn.utils.clip_grad_norm_(stale.parameters(), 0.01)
            for parameter, other in zip(alone.parameters(), stale.parameters(), strict=True):
                parameter.grad = other.grad
            oracle.step()
            assert half != rank or loss == pytest.approx(own.item())
            if not half:
                torch.testing.assert_close(list(model.buffers()), list(stale.buffers()))
        torch.testing.assert_close(optimizer.state_dict()["state"], oracle.state_dict()["state"])
        names = [name for name, _ in model.named_parameters() if name != "2.bias"]  # Its gradient is noise.
        actual, expected = ([each.get_parameter(name) for name in names] for each in (model, alone))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    ranks.run(main)


@pytest.mark.slow
def test_staleness_bounds_the_lead_but_not_over_a_rank_that_has_finished(tmp_path):
    def main():
        rank, (model, _, executor) = paceline.rank(), summing(staleness=2)
        for epoch in range(2):
            start = round(-10 * model.weight.item())
            for iteration, _ in enumerate(executor.batches([0] * (12, 4)[rank], sharded=True), 1):
                if rank:
                    wait_for(tmp_path / f"{epoch} {iteration + 1}")  # The fast rank is allowed this far.
                executor.step(model.weight.sum())
                if not rank:
                    assert round(-10 * model.weight.item()) - start - iteration >= min(iteration - 2, 4)
                    (tmp_path / f"{epoch} {iteration}").touch()
        return round(-10 * model.weight.item())

    assert ranks.run(main) == [32, 32]


def test_all_agree_after_a_break_a_load_and_a_close(tmp_path):
    def main():
        rank, (model, optimizer, executor) = paceline.rank(), summing()
        for iteration, _ in enumerate(executor.batches([torch.zeros(2)] * 9), 1):
            executor.step(model.weight.sum())
            if iteration == 2 + rank:
                break
        seen = [model.weight.item()]
        paceline.save(tmp_path, model=model, optimizer=optimizer)
        for _ in executor.batches([torch.zeros(1)]):  # Rank 1 has a filler.
            assert math.isfinite(executor.step(model.weight.sum()))
        seen.append(model.weight.item())
        paceline.load(tmp_path, model=model, optimizer=optimizer)
        with pytest.raises(PacelineError, match=r"call executor\.synchronize"):
            executor.step(model.weight.sum(), 1)
        executor.synchronize()
        for _ in range(3 * rank):
            executor.step(model.weight.sum(), 1)
        with torch.no_grad():
            shards = executor.batches([torch.ones(2)] * (1 + rank), sharded=True)
            assert [len(executor.fetch(x)) for x in shards] == [4, 2]
        executor.step(model.weight.sum(), 1)
        executor.close()
        return [*seen, model.weight.item()]

    assert ranks.run(main) == [pytest.approx([-0.5, -0.6, -1.0])] * 2


def test_tables_compression_and_a_layer_that_joins_later():
    def main():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 1, sparse=True), nn.Linear(1, 1).requires_grad_(False))
        table, bias = model[0].weight, model[1].bias
        before = table.detach().clone(), bias.item()
        settings = {"type": "2bit", "threshold": 0.25}
        _, _, executor = made(optim.SGD, model, gradient_scale="sum", compression=settings, **FREE)
        for _ in range(2):
            for (ids,) in executor.batches([(torch.tensor([0, 3]),)] * 3):
                executor.step(model[0](ids).sum() + bias.sum() * 0.1)
            bias.requires_grad_(True)
        torch.testing.assert_close(table.detach(), before[0] - torch.tensor([[0.6], [0], [0], [0.6]]))
        assert bias.item() == pytest.approx(before[1] - 0.1 * 0.25 * 2)

    ranks.run(main)


def test_a_rank_that_fails_does_not_wait_and_is_named():
    def main():
        model, _, executor = summing()
        with executor:
            executor.step(model.weight.sum())
            if paceline.rank():
                raise KeyError("its own")

    survivor, failed = ranks.outcomes(main)
    assert isinstance(failed, KeyError)
    assert isinstance(survivor, paceline.PeerError)
    assert "rank 1" in str(survivor)


def test_a_job_of_one_is_the_plain_script():
    def main():
        alone, (model, _, executor) = network(), made(staleness=0, **FREE)
        oracle = optim.Adam(alone.parameters(), lr=0.1)
        for x, y in executor.batches([(X, Y)] * 3):
            expected = plain_step(oracle, F.cross_entropy(alone(x), y))
            assert executor.step(F.cross_entropy(model(x), y)) == pytest.approx(expected, abs=1e-5)

    ranks.run(main, ranks=1)
