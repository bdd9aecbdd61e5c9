"""The executor on GPUs, and loss scaling, against one plain process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import gpus, ranks
from support.plain import plain_step
from torch import nn
from torch.optim.swa_utils import update_bn

from paceline import PacelineError, ParallelExecutor, gpu, whole_batch
from paceline.executor.grads import buckets
from paceline.executor.replicas import digests


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.unused, self.first, self.last = nn.Linear(2, 2), nn.Linear(4, 8, bias=False), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())


def _twins(device, norm=False):
    torch.manual_seed(0)
    models = [model := Net(norm).to(device), copy.deepcopy(model)]
    batches = [(torch.randn(n, 4).to(device), torch.randint(3, (n,)).to(device)) for n in (7, 2, 8, 5)]
    batches[2][1][0] = -100
    return *models, *(torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in models), batches


def _loss(model, x, y):
    return F.cross_entropy(logits := model(x), y) + logits.square().mean()


def _equals_one_process(device):
    buckets.BUCKET_BYTES = 64
    for norm, most in ((False, 0), (True, 0.5)):
        model, plain, optimizer, plain_optimizer, batches = _twins(device, norm)
        expected, found = [], []
        for x, y in batches:
            (loss := _loss(plain, x, y)).backward()
            expected += loss.item(), most and nn.utils.clip_grad_norm_(plain.parameters(), most).item()
            plain_optimizer.step()
            plain_optimizer.zero_grad()
        with ParallelExecutor(model, optimizer, max_grad_norm=most or None) as executor:
            assert executor.strategy == "all_reduce"
            for x, y in executor.batches(batches):
                found += executor.step(_loss(model, x, y)), executor.grad_norm or 0
        assert found == pytest.approx(expected, rel=1e-3)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="is for CPUs"):
        ParallelExecutor(model, optimizer, strategy="reduce")


@pytest.mark.parametrize("device", gpus.DEVICES)
def test_training_equals_one_process(device):
    gpus.run(_equals_one_process, device, 3)


def _layers_and_replicas(device):
    digests._PLAIN_TYPES = ()  # The stand-in's tensors are in CPU memory too.
    torch.manual_seed(0)
    norms = nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten(), nn.SyncBatchNorm(8)
    model = nn.Sequential(nn.Linear(4, 4), *norms, whole_batch(nn.Softmax(0)), nn.Linear(8, 3)).to(device)
    plain = copy.deepcopy(model)
    plain[3] = nn.BatchNorm1d(8).to(device)
    batches = [(torch.randn(n, 2, 4).to(device), torch.randint(3, (n,)).to(device)) for n in (7, 2, 6)]
    for x, y in batches:
        plain_step(torch.optim.SGD(plain.parameters(), 0.1), F.cross_entropy(plain(x), y))
    update_bn(batches, plain)
    with ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1)) as executor:
        for x, y in executor.batches(batches):
            executor.step(F.cross_entropy(model(x), y))
        update_bn(batches, model)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
        model[3].running_mean += dist.get_rank()
        with pytest.raises(PacelineError, match=r"buffer 3\.running_mean"):
            for _ in range(2):  # The fourth step launches a digest, and the fifth reads it.
                executor.step(model(batches[0][0]).mean(), weight=1)


@pytest.mark.slow
@pytest.mark.parametrize("device", gpus.DEVICES)
def test_layers_see_the_joint_batch_and_replicas_are_compared(device):
    gpus.run(_layers_and_replicas, device, 3)


def _overlap_and_streams(device):
    buckets.BUCKET_BYTES, generator = 64, torch.Generator().manual_seed(0)
    gpu.generator, common = lambda: generator, generator.get_state()
    model, _, optimizer, _, batches = _twins(device)
    optimizer.register_step_pre_hook(lambda *_: gpus.LOG.append("update"))
    gpu.read_later = lambda loss: lambda: gpus.LOG.append("read the loss") or loss.item()
    draws = []
    with ParallelExecutor(model, optimizer) as executor:
        for _ in range(2):
            for x, _ in executor.batches(batches[:1]):
                (hidden := model.first(x)).register_hook(lambda _: gpus.LOG.append("first layer"))
                gpus.LOG.clear()
                executor.step(model.last(hidden).mean())
                in_step = list(gpus.LOG)
                draws.append(torch.rand((), generator=generator).item())
    bucket = ["side waits for main", "allreduce on side"]
    assert [
        *bucket * 2,
        "first layer",
        *bucket * 3,
        "read the loss",
        "main waits for side",
        "update",
    ] == in_step
    assert generator.get_state().equal(common)
    return draws


def test_buckets_leave_during_the_pass_and_each_rank_and_loop_has_its_own_random_stream():
    first, second = gpus.run(_overlap_and_streams, "cpu")
    assert len({*first, *second}) == 4


def _scaled(device):
    model, plain, optimizer, plain_optimizer, batches = _twins(device)
    scaler, plain_scaler = (torch.amp.GradScaler(device, 1024.0, growth_interval=2) for _ in range(2))
    overflowing = batches[0][0].clone()
    overflowing[-1] = 1e6  # On the last rank alone.
    batches.insert(1, (overflowing, batches[0][1]))

    def loss(model, x, y):
        with torch.autocast(device, torch.float16):
            return F.cross_entropy(model(x).float(), y)

    with ParallelExecutor(model, optimizer, max_grad_norm=0.5, scaler=scaler) as executor:
        scales = []
        for (x, y), whole in zip(executor.batches(batches), batches, strict=True):
            executor.step(loss(model, x, y))
            plain_scaler.scale(loss(plain, *whole)).backward()
            plain_scaler.unscale_(plain_optimizer)
            nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            plain_scaler.step(plain_optimizer)
            plain_scaler.update()
            plain_optimizer.zero_grad()
            scales.append(scaler.get_scale())
        with pytest.raises(PacelineError, match=r"scaler\.scale"):
            executor.backward(loss(model, x, y))
    assert scales == [1024, 512, 512, 1024, 1024] and scaler.state_dict() == plain_scaler.state_dict()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match="two-bit"):
        ParallelExecutor(model, optimizer, scaler=scaler, compression={"type": "2bit"})


@pytest.mark.parametrize("device", gpus.DEVICES)
def test_an_overflow_on_one_rank_skips_the_step_on_all(device):
    (ranks.run if device == "cpu" else gpus.run)(_scaled, device)


def _never_waits(device):
    model, _, optimizer, _, batches = _twins(device, norm=True)
    with ParallelExecutor(model, optimizer, max_grad_norm=1) as executor:
        for mode in ("default", "error", "error"):  # The third step reads the replicas' digest.
            torch.cuda.set_sync_debug_mode(mode)
            executor.step(F.cross_entropy(model(batches[0][0]), batches[0][1]), weight=1 + dist.get_rank())


@pytest.mark.parametrize("device", gpus.DEVICES[1:])
def test_a_step_with_a_stated_weight_never_drains_a_stream(device):
    gpus.run(_never_waits, device)
