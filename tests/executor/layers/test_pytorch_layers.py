"""PyTorch's own layers that keep state, which must give one process's result as they are."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, made, plain_step
from torch import nn, optim
from torch.ao import quantization
from torch.ao.nn.intrinsic.qat import ConvBn2d
from torch.optim.swa_utils import update_bn

import paceline

# On three ranks: unequal shares, equal ones, and two batches with fillers.
IMAGES = [
    (torch.randn(n, 3, 4, 4, generator=torch.Generator().manual_seed(n)), Y[:n]) for n in (8, 6, 2, 1, 5)
]


def around(make_layer):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 1), make_layer(), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2))

    return build


def test_instance_norm_spectral_norm_and_max_norm():
    def main():
        for layer in (
            lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
            lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
        ):
            assert_as_one_process(around(layer), IMAGES)
        ids = [((x[:, 0, 0].abs() * 9).long(), y) for x, y in IMAGES]
        assert_as_one_process(lambda: torch.manual_seed(0) and nn.EmbeddingBag(40, 2, max_norm=0.5), ids)
        assert F.instance_norm.__module__ == "torch.nn.functional"

    ranks.run(main, ranks=3)


def test_batch_norm_on_a_share_of_one_whose_strides_fit_no_memory_format():
    def loss_of(model, x, y):
        hidden = model[0](x).contiguous(memory_format=torch.channels_last)
        return F.cross_entropy(model[3:](model[1](hidden.view_as(hidden))), y)

    ranks.run(lambda: assert_as_one_process(around(lambda: nn.BatchNorm2d(4)), IMAGES[2::2], loss_of))


def test_local_norms_are_not_refused_and_keep_one_ranks_statistics():
    def main():
        norms = nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True)
        model, _, executor = made(model=around(lambda: nn.Sequential(*norms))(), batch_norm="local")
        for x, y in executor.batches(IMAGES):
            executor.step(F.cross_entropy(model(x), y))
        return model.state_dict()

    torch.testing.assert_close(*ranks.run(main), rtol=0, atol=0)


@pytest.mark.slow
def test_observers_and_fake_quantisation():
    per_channel = {"ch_axis": 1, "qscheme": torch.per_channel_affine}
    moving_channels = quantization.MovingAveragePerChannelMinMaxObserver
    layers = [
        quantization.MinMaxObserver,
        quantization.FakeQuantize,
        quantization.FusedMovingAvgObsFakeQuantize,
        lambda: quantization.PerChannelMinMaxObserver(**per_channel),
        lambda: quantization.FakeQuantize(moving_channels, 0, 255, **per_channel),
        lambda: quantization.HistogramObserver(bins=8),
        lambda: ConvBn2d(4, 4, 1, qconfig=quantization.get_default_qat_qconfig("x86")),
        lambda: ConvBn2d(4, 4, 1, qconfig=quantization.get_default_qat_qconfig("x86", version=0)),
    ]

    def main():
        warnings.simplefilter("ignore")
        for layer in layers:
            assert_as_one_process(around(layer), IMAGES, tolerance=1e-4)

    ranks.run(main, ranks=3)


def test_sync_batch_norm_on_cpus():
    def main():
        alone = around(lambda: nn.BatchNorm2d(4))()
        model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
        with made(optim.SGD, model)[2] as executor:
            for x, y in executor.batches(IMAGES):
                executor.step(F.cross_entropy(model(x), y))
        for x, y in IMAGES:
            plain_step(optim.SGD(alone.parameters(), 0.1), F.cross_entropy(alone(x), y))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        for each in (model, alone):
            update_bn(IMAGES, each)
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main)


def test_batch_norm_counts_once_what_all_ranks_have_and_joins_what_each_brings():
    def main():
        model, _, executor = made(model=nn.BatchNorm1d(3))
        update_bn(X.split(4), model)
        torch.testing.assert_close(model.running_var, (X[:4].var(0) + X[4:].var(0)) / 2)
        update_bn([X.chunk(2)[paceline.rank()]], model)
        torch.testing.assert_close(model.running_var, X.var(0))
        update_bn(map(paceline.gather, executor.batches([X])), model)
        torch.testing.assert_close(model.running_var, X.var(0))
        update_bn(executor.batches([X.repeat(2, 1)]), model)  # Shares that are equal by chance.
        torch.testing.assert_close(model.running_var, X.repeat(2, 1).var(0))

    ranks.run(main)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_batch_norm_compiles_to_one_graph(backend):
    def main():
        build = around(lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Tanh(), nn.BatchNorm2d(4, affine=False)))
        alone, model, outside = build(), build(), build()
        expected = outside(IMAGES[0][0])
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        batches = [IMAGES[2], IMAGES[3]]
        with made(optim.SGD, model)[2] as executor:
            for x, y in executor.batches(batches):
                executor.step(F.cross_entropy(compiled(x), y))
            if backend == "inductor":
                for x, y in list(executor.batches(batches)):  # Tracked tensors.
                    executor.step(F.cross_entropy(compiled(x), y))
                batches *= 2
                if paceline.rank() == 0:
                    local = torch.compile(outside, backend=backend, fullgraph=True)(IMAGES[0][0])
                    local.sum().backward()
                    torch.testing.assert_close(local, expected)
        for x, y in batches:
            plain_step(optim.SGD(alone.parameters(), 0.1), F.cross_entropy(alone(x), y))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main, timeout=200)
