"""A watched step gives the bits of a steady one. A resumed job watches steps that the first did not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import architectures, ranks
from torch import nn

import paceline
from paceline.executor import watch

WIDTH = 64
STEPS = 4


class Applied(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer = layer
        self.function = function

    def forward(self, x):
        return self.function(self.layer, x)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def attention(**options):
    layer = nn.MultiheadAttention(WIDTH, 4, 0.1, batch_first=True)
    return Applied(layer, lambda layer, x: layer(x, x, x, **options)[0])


def noisy(layer, x):
    weight = layer.weight + 0.1 * torch.randn_like(layer.weight)
    x = x + torch.randn(len(x), 1, 1) + torch.tensor(np.random.rand(x.shape[0], 1, 1)).float()
    return F.linear(x, weight) * torch.rand(()) * np.random.rand()


def frozen_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True).eval().requires_grad_(False)
    return nn.Sequential(layer, linear())


def frozen_stack():
    def encode(stack, x):
        return stack(x, src_key_padding_mask=torch.arange(10) > 4 + x[:, 0, :5].argmax(1, keepdim=True))

    stack = nn.TransformerEncoder(frozen_encoder()[0], 2).eval()
    return nn.Sequential(Applied(stack, encode), linear())


def smoothed(layer, x):
    labels = x.argmax(2).masked_fill(x[..., 0] > 0, -100)
    scores, labels = layer(x).flatten(0, 1), labels.flatten()
    weighted = F.cross_entropy(scores, labels, torch.linspace(0.1, 3, WIDTH))
    return weighted + F.cross_entropy(scores, labels, label_smoothing=0.1)


MODELS = {
    "mlp": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(10 * WIDTH, WIDTH), nn.ReLU(), nn.Dropout(), linear()
    ),
    "linear in 3-D": lambda: nn.Sequential(linear(), nn.GELU(), nn.LayerNorm(WIDTH), linear()),
    "linear on a transpose": lambda: Applied(linear(), lambda layer, x: layer(x.transpose(0, 1))),
    "frozen linear on a transpose": lambda: nn.Sequential(
        linear(), Applied(linear().requires_grad_(False), lambda layer, x: layer(x.transpose(0, 1)))
    ),
    "product with one matrix": lambda: Applied(linear(), lambda layer, x: layer(x) @ layer.weight[None]),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(2, (8, 8)), nn.Conv2d(10, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    ),
    "pooling": lambda: nn.Sequential(nn.MaxPool1d(2), nn.Conv1d(10, 8, 3), nn.AdaptiveAvgPool1d(1)),
    "lstm": lambda: Applied(nn.LSTM(WIDTH, 32, 2, batch_first=True, dropout=0.1), lambda f, x: f(x)[0]),
    "gru cell": lambda: Applied(nn.GRUCell(WIDTH, WIDTH), lambda cell, x: cell(x[:, 0], cell(x[:, 1]))),
    "attention": lambda: attention(need_weights=False),
    "attention with weights": attention,
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True),
    "frozen encoder": frozen_encoder,
    "frozen stack with padding": frozen_stack,
    "weighted and smoothed labels": lambda: Applied(linear(), smoothed),
    "draws": lambda: Applied(linear(), noisy),
    "singular values": lambda: Applied(linear(), lambda f, x: f(torch.linalg.svdvals(x)[..., None] * x)),
}


def train(build, name, is_resumed, dtype):
    """The state after two loops. With `is_resumed` the second is on a new line, and so is watched."""
    torch.manual_seed(0)
    np.random.seed(0)
    model, batches, loss_of = build(name)
    watched, losses = [], []
    with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1)) as executor:

        def step(batch):
            watched.append(watch.active() is not None)
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = loss_of(batch)
            losses.append(float(executor.step(loss)))

        for part in (batches[:2], batches[2:]):
            if is_resumed and losses:
                for batch in executor.batches(part):
                    step(batch)
            else:
                for batch in executor.batches(part):
                    step(batch)
    assert watched[-1] == is_resumed
    return [torch.tensor(losses, dtype=torch.float64), *model.state_dict().values()]


def of_torch(name):
    model = MODELS[name]()
    batches = [torch.randn(14, 10, WIDTH) for _ in range(STEPS)]
    return model, batches, lambda x: F.softplus(model(x).float()).mean()


def of_transformers(name):
    model, samples, collate = architectures.build(name, samples=6)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.1
    return model, [collate(samples)] * STEPS, lambda batch: model(**batch).loss


def train_each(build, names, is_resumed, dtype):
    return {name: train(build, name, is_resumed, dtype) for name in names}


def differing(build, names, dtype=None):
    """The names of the models whose bits differ. A job's random streams go on, so each run has its own."""
    steady, resumed = (ranks.run(train_each, build, names, each, dtype)[0] for each in (False, True))
    return [name for name in names if not all(map(torch.equal, steady[name], resumed[name]))]


@pytest.mark.slow
def test_layers_that_take_another_path_under_a_mode():
    assert differing(of_torch, ["frozen stack with padding", "singular values", "draws"]) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_pytorchs_layers(dtype):
    only_in_float32 = ("lstm", "frozen stack with padding")  # PyTorch itself fails on these under autocast.
    names = [name for name in MODELS if dtype is None or name not in only_in_float32]
    assert differing(of_torch, names, dtype) == []


@pytest.mark.slow
def test_models_of_transformers():
    pytest.importorskip("transformers")
    assert differing(of_transformers, ["bert", "llama", "gpt2", "vit"]) == []
