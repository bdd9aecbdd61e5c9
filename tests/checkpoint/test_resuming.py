"""Training goes on from a checkpoint as if it had never stopped."""

import os
import random
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import ranks
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import paceline

STRATEGIES = ["reduce", "all_reduce", "parameter_server"]
TWO_BIT = {"compression": {"type": "2bit", "threshold": 0.02}}


def setting(dropout=0.0, dtype=torch.float64):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(23, 4, dtype=dtype), torch.randint(3, [23]))
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(dropout), nn.Linear(16, 3)).to(
        dtype
    )
    return data, model, optim.AdamW(model.parameters(), 0.01, eps=1e-4)


def train(path, strategy, *, mid_loop=False, noisy=True, die_at=None, **options):
    """Four epochs of three steps, resumed from `path` if that exists. With no strategy, in plain PyTorch."""
    torch.use_deterministic_algorithms(True)
    data, model, optimizer = setting(0.5, torch.float32) if noisy else setting()
    objects = {
        "model": model,
        "optimizer": optimizer,
        "schedule": optim.lr_scheduler.StepLR(optimizer, 2, 0.8),
    }
    executor = strategy and paceline.ParallelExecutor(model, optimizer, strategy=strategy, **options)
    if options:
        objects["executor"] = executor
    loader = list(DataLoader(data, 8)) if mid_loop else DataLoader(data, 8, shuffle=True)
    step = first = paceline.load(path, **objects)["step"] if path and path.exists() else 0
    while step < 12:
        batches = loader[step % 3 :] if mid_loop else loader
        for x, y in executor.batches(batches) if executor else batches:
            loss = F.cross_entropy(model(x + noisy * (np.random.rand() + random.random())), y)
            if executor:
                executor.step(loss)
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            objects["schedule"].step()
            step += 1
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if path and mid_loop:
                paceline.save(path, step=step, **objects)
        if path and not mid_loop:
            paceline.save(path, step=step, **objects)
    return first, model.state_dict(), optimizer.state_dict()["state"]


def killed(workers, *args, **options):
    assert ranks.DIED in ranks.outcomes(lambda: train(*args, die_at=8, **options), ranks=workers)


@pytest.mark.parametrize("mid_loop", [False, True], ids=["epoch_end", "mid_loop"])
@pytest.mark.parametrize(
    ("workers", "strategy", "options"),
    [
        (2, "reduce", {}),
        pytest.param(2, "all_reduce", {}, marks=pytest.mark.slow),
        pytest.param(1, "reduce", {}, marks=pytest.mark.slow),
        pytest.param(2, "auto", TWO_BIT, marks=pytest.mark.slow),
        pytest.param(2, "parameter_server", TWO_BIT, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, workers, strategy, options, mid_loop):
    options = options | {"mid_loop": mid_loop}
    unbroken = ranks.run(lambda: train(None, strategy, **options), ranks=workers)
    killed(workers, tmp_path / "run", strategy, **options)
    resumed = ranks.run(lambda: train(tmp_path / "run", strategy, **options), ranks=workers)
    for (first, *states), (_, *expected) in zip(resumed, unbroken, strict=True):
        assert first == (7 if mid_loop else 6)
        torch.testing.assert_close(states, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "reduce"), (3, "all_reduce")),
        ((3, "all_reduce"), (1, "reduce")),
        ((1, "reduce"), (2, "reduce")),
        ((2, "parameter_server"), (3, "parameter_server")),
    ],
)
def test_another_number_of_workers_goes_on_as_one_process(tmp_path, before, after):
    ((_, *expected),) = ranks.run(lambda: train(None, None, noisy=False), ranks=1)
    killed(before[0], tmp_path / "run", before[1], noisy=False)
    for first, *states in ranks.run(lambda: train(tmp_path / "run", after[1], noisy=False), ranks=after[0]):
        assert first == 6
        torch.testing.assert_close(states, expected)


class PerRankCounter:
    state_is_per_rank = True

    def __init__(self, value):
        self.state = {"value": torch.tensor(value)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_each_rank_gets_its_own_back_at_the_same_number_of_workers(tmp_path):
    def save():
        torch.manual_seed(10 + paceline.rank())
        paceline.save(tmp_path, counter=PerRankCounter(paceline.rank()))

    def load():
        paceline.load(tmp_path, counter=(counter := PerRankCounter(-1)))
        return counter.state["value"].item(), torch.initial_seed()

    ranks.run(save)
    assert ranks.run(load) == [(0, 10), (1, 11)]
    assert ranks.run(load, ranks=3) == [(-1, 10)] * 3


def steps(executor, model, data):
    for x, y in executor.batches(DataLoader(data, 8)):
        executor.step(F.cross_entropy(model(x), y))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_running_job_can_go_back_and_pytorch_s_own_files_keep_working(tmp_path, strategy):
    def job():
        data, model, optimizer = setting()
        executor = paceline.ParallelExecutor(model, optimizer, strategy=strategy)
        mine = tmp_path / str(paceline.rank())
        mine.mkdir()
        steps(executor, model, data)
        paceline.save(tmp_path / "run", model=model, optimizer=optimizer)
        torch.save([model.state_dict(), optimizer.state_dict()], mine / "state.pt")
        safetensors.torch.save_model(model, mine / "model.safetensors")

        def by_pytorch():
            safetensors.torch.load_model(model, mine / "model.safetensors")
            optimizer.load_state_dict(torch.load(mine / "state.pt")[1])

        ends = []
        for go_back in (
            tuple,
            by_pytorch,
            lambda: paceline.load(tmp_path / "run", model=model, optimizer=optimizer),
        ):
            go_back()
            steps(executor, model, data)
            ends.append(nn.utils.parameters_to_vector(model.parameters()).tolist())
        assert ends[0] == ends[1] == ends[2]

    ranks.run(job)
    data, model, optimizer = setting()
    F.cross_entropy(model(data[:][0]), data[:][1]).backward()
    optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state.pt")
    assert (tmp_path / "1" / "state.pt").stat().st_size <= (tmp_path / "state.pt").stat().st_size


def test_a_refused_load_leaves_an_open_executor_on_course(tmp_path):
    def job(tries):
        data, model, optimizer = setting()
        executor = paceline.ParallelExecutor(model, optimizer, strategy="reduce")
        for _ in range(2):
            paceline.save(tmp_path, model=model, optimizer=optimizer)
            steps(executor, model, data)
            if tries:
                with pytest.raises(ValueError, match="model does not fit"):
                    paceline.load(tmp_path, optimizer=optimizer, model=nn.ReLU())
        steps(executor, model, data)
        return model.state_dict()

    torch.testing.assert_close(ranks.run(job, True), ranks.run(job, False), rtol=0, atol=0)


@pytest.mark.slow
def test_save_pretrained_works_beside_an_open_executor(tmp_path):
    def job():
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2))
        executor = paceline.ParallelExecutor(model, optim.AdamW(model.parameters(), 0.1), strategy="reduce")
        for tokens in executor.batches([torch.randint(11, (4, 8))]):
            executor.step(model(tokens, labels=tokens).loss)
        paceline.once(model.save_pretrained, tmp_path)
        loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    ranks.run(job)
