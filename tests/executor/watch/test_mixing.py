"""Each kind of mixing is found, with its line, and what only looks like mixing is not refused."""

import inspect

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.watching import watching
from torch import nn
from torch.nn.utils import rnn

from paceline.executor import watch
from paceline.executor.watch import Kind
from paceline.executor.watch.mixing import Reason

WIDTH = 5
STEPS = 7
TABLE = torch.linspace(0, 1, 20 * WIDTH).view(20, 1, WIDTH)
ANCHORS = [0, 2]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 1)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.bag = nn.EmbeddingBag(WIDTH, WIDTH)
        self.centring = Centring()
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, x):
        return self.linear(x)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def gathered(tensor):
    with watch.unwatched():
        joined = torch.cat([tensor, tensor])
    watch.declare_common(joined)
    return joined


def run(loss_of, size):
    """The refusal, the loss's kind and the sums. A loss takes its arguments by name."""
    torch.manual_seed(size)
    model = Model()
    batch = {
        "x": torch.randn(size, WIDTH),
        "t": torch.randn(size, WIDTH),
        "y": torch.arange(size) % 3,
        "steps": torch.randn(size, STEPS, WIDTH),
        "lengths": torch.arange(size) % 4 + 2,
        "boxes": [torch.randn(index + 6, WIDTH) for index in range(size)],
    }
    with watching(batch, size) as watcher:
        given = {**batch, "model": model, "out": model(batch["x"])}
        loss = loss_of(*(given[name] for name in inspect.signature(loss_of).parameters))
        watcher.settle(loss)
        watcher.note_loss(loss)
        violation = watcher.find_violation(loss, model) or watcher.find_role_by_position(model)
        return violation, watcher.kind_of(loss), watcher.recorder.sums


def by_hand_over_time(model, steps):
    hidden = torch.zeros(STEPS, WIDTH)
    for step in steps:
        hidden = hidden.tanh() + model(step)  # Here.
    return (hidden * steps[-1]).sum()


def capacity(out):
    chosen = F.one_hot(out.argmax(1), WIDTH)
    place = chosen.cumsum(0)  # Here.
    return (out * (place <= 2)).sum()


def halves_of_a_chunk(out, t):
    first, second = out.chunk(2)
    return first.sum() + second.square().sum()  # Here.


def reduced_count(out, boxes):
    count = torch.as_tensor([sum(len(each) for each in boxes)], dtype=torch.float)
    dist.all_reduce(count)  # Here.
    return out.sum() / count.clamp(min=1).item()


def gradient_norm(model, out):
    (gradient,) = torch.autograd.grad(out.square().mean(), model.linear.weight, retain_graph=True)  # Here.
    return out.mean() * gradient.norm()


def penalty_on_a_means_gradient(out, model):
    (gradient,) = torch.autograd.grad(model(out).tanh().mean(), out, create_graph=True)  # Here.
    return gradient.square().sum(1).mean()


def step_along_a_means_gradient(model, x):
    delta = torch.zeros_like(x, requires_grad=True)
    model(x + delta).tanh().mean().backward()  # Here.
    return model(x + delta.grad).tanh().mean()


def sinusoids(steps):
    table = torch.zeros(len(steps), 1, WIDTH)
    table[:, 0, ::2] = torch.arange(len(steps))[:, None].sin()
    return (steps + table).tanh().mean()  # Here.


BY_POSITION = [
    sinusoids,
    lambda model, steps: model(steps + 2 * TABLE[: len(steps)]).mean(),
    lambda model, steps: torch.cat([steps, model(TABLE[: steps.size(0), :])], 1).tanh().mean(),
    lambda out: (out[:, 0] * TABLE[:, 0, 0][: len(out)]).sum(),
    lambda out: (out + F.embedding(torch.arange(len(out)), TABLE[:, 0])).tanh().mean(),
    lambda out: out[[0]].sum(),
    lambda out: out[0].sum(),
    lambda out: out.T[..., -1].sum(),
    lambda out: out[:1].mean(),
    lambda out: out[1:].sum(),
    lambda out: out[: len(out) // 2].sum(),
]

MIXING = [
    *((Reason.POSITION, loss) for loss in BY_POSITION),
    (Reason.POSITION, lambda out: out[[0, 2], 1].sum()),
    (Reason.POSITION, lambda out: out[torch.tensor([3, 1])].sum()),
    (Reason.POSITION, lambda out: out[ANCHORS].sum()),
    (Reason.POSITION, lambda out: out[:7].mean()),
    (Reason.MEAN_GRADIENT, step_along_a_means_gradient),
    (Reason.PAIRS, lambda model, x: model(0.3 * x + 0.7 * x.roll(1, 0)).mean()),
    (Reason.MEAN_GRADIENT, penalty_on_a_means_gradient),
    (Reason.POSITION, lambda out: out[16:].sum()),
    (Reason.POSITION, lambda out: out[torch.arange(len(out)) % 2 == 0].mean()),
    (Reason.POSITION, lambda out: (out[:, 0].argsort().argsort().float() * out[:, 1]).mean()),
    (Reason.PAIRS, lambda out, t: F.cross_entropy(out @ t.T, torch.arange(len(out)))),
    (Reason.PAIRS, lambda out, t: torch.einsum("id,jd->ij", out, t).mean()),
    (Reason.PAIRS, lambda out: torch.cdist(out, out).mean()),
    (Reason.PAIRS, lambda out: (out[:, None] - out[None]).abs().mean()),
    (Reason.PAIRS, lambda out, y: (out[:, 0] * (y[:, None] == y).sum(1)).mean()),
    (Reason.PAIRS, lambda out: (out * out.roll(1, 0)).mean()),
    (Reason.PAIRS, lambda out: (out[0::2] - out[1::2]).mean()),
    (Reason.PAIRS, lambda out: (out - out[0]).mean()),
    (Reason.PAIRS, lambda out, t: (out.sort(0).values - t.sort(0).values).abs().mean()),
    (Reason.ACROSS, lambda out: out.flatten().topk(3).values.mean()),
    (Reason.ACROSS, lambda out: out.max()),
    (Reason.ACROSS, lambda out: out.median(0).values.sum()),
    (Reason.ACROSS, lambda out: out.cumsum(0).mean()),
    (Reason.ACROSS, lambda out: out.softmax(0).square().sum()),
    (Reason.ACROSS, lambda out: out.logsumexp(0).sum()),
    (Reason.ACROSS, lambda out: out.std(0).mean()),
    (Reason.ACROSS, lambda out: (out / out.var().item()).mean()),
    (Reason.ACROSS, lambda out, y: out.sum() / y.unique().sum()),
    (Reason.ACROSS, lambda out, y: out.sum() / len(y.unique())),
    (Reason.ACROSS, lambda out, lengths: out.sum() / lengths.max().item()),
    (Reason.ACROSS, lambda out: out[out[:, 0].argmax()].sum()),
    (Reason.ACROSS, lambda out: F.batch_norm(out, None, None, training=True).square().mean()),
    (Reason.ACROSS, lambda out: out.norm(float("inf"))),
    (Reason.ACROSS, lambda out: (out / float(out.std())).mean()),
    (Reason.ACROSS, capacity),
    (Reason.PAIRS, lambda out, t: (out @ t.T).softmax(1).diag().mean()),
    (Reason.PAIRS, lambda out, t: (out @ t.T).diagonal(1).mean()),
    (Reason.SIZE, lambda out: (out / float(len(out))).exp().sum()),
    (Reason.STATISTIC, lambda out: (out - out.mean(0)).square().mean()),
    (Reason.SIZE, lambda out: (out - out.mean().item()).square().mean()),
    (Reason.SIZE, lambda out, t: (out / t.abs().mean()).tanh().mean()),
    (Reason.STATISTIC, lambda out, y: F.cross_entropy(out, y, 1 / (1 + y.bincount(minlength=WIDTH)))),
    (Reason.SIZE, lambda out: (out / len(out)).exp().sum()),
    (Reason.SEQUENCE, lambda model, steps: model.lstm(steps)[0].mean()),
    (Reason.SEQUENCE, lambda model, steps: model.gru(steps.transpose(0, 1))[0].mean()),
    (Reason.SEQUENCE, lambda model, steps: model.conv(steps.permute(1, 2, 0)).mean()),
    (Reason.SEQUENCE, lambda model, steps: model.attention(steps, steps, steps)[0].mean()),
    (
        Reason.SEQUENCE,
        lambda model, steps: model.attention(steps, steps, steps, need_weights=False)[0].mean(),
    ),
    (Reason.SEQUENCE, by_hand_over_time),
    (Reason.POSITION, lambda out: out[: len(out) // 2].mean()),
    (Reason.POSITION, lambda out: out[1:].mean()),
    (Reason.POSITION, lambda out: out[0].sum()),
    (Reason.POSITION, lambda out: out[-1, 2] * 2),
    (Reason.POSITION, lambda out: out[0::2].mean() - out[1::2].mean()),
    (Reason.POSITION, lambda out: out.flatten().sort().values[:8].mean()),
    (Reason.POSITION, lambda out: out[out[:, 0].argsort()[:1]].mean()),
    (Reason.POSITION, lambda out: (out[:, 0] * torch.arange(len(out))).mean()),
    (Reason.POSITION, halves_of_a_chunk),
    (Reason.GRADIENT, gradient_norm),
    (Reason.COLLECTIVE, reduced_count),
]


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + next((index for index, line in enumerate(lines) if "# Here." in line), 0)


@pytest.fixture(scope="module", autouse=True)
def process_group():
    is_own = not dist.is_initialized()  # An earlier test may have made this process a job of one.
    if is_own:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if is_own:
        dist.destroy_process_group()


@pytest.mark.parametrize("size", [4, 6])
@pytest.mark.parametrize(("reason", "loss"), MIXING, ids=[f"line {line_of(loss)}" for _, loss in MIXING])
def test_mixing_is_refused_with_its_line(reason, loss, size):
    refusal, _, _ = run(loss, size)
    assert reason.value in refusal
    assert f"{__file__}:{line_of(loss)} " in refusal
    assert "exact=False" in refusal
    assert ("dim=1" in refusal) == (reason in (Reason.SEQUENCE, Reason.POSITION))


IN_A_SHARE_OF_ONE = [
    *((Reason.POSITION, loss) for loss in BY_POSITION),
    (Reason.PAIRS, lambda out, t: (out @ t.T).mean()),
    (Reason.PAIRS, lambda out, t: F.cross_entropy(out @ t.T, torch.arange(len(out)))),
    (Reason.ACROSS, lambda out: out.softmax(0).square().sum()),
    (Reason.ACROSS, lambda out: out.sum(1).topk(1).values.sum()),
    (Reason.ACROSS, lambda out: out.flatten().topk(3).values.sum()),
]


@pytest.mark.parametrize(
    ("reason", "loss"), IN_A_SHARE_OF_ONE, ids=[f"line {line_of(loss)}" for _, loss in IN_A_SHARE_OF_ONE]
)
def test_mixing_is_found_in_a_share_of_one(reason, loss):
    assert reason.value in (run(loss, 1)[0] or "")


def test_mixing_in_a_module_names_it():
    refusal, _, _ = run(lambda model, out: model.centring(out).square().mean(), 4)
    assert "paceline.whole_batch(model.centring)" in refusal
    assert "return x - x.mean(0)" in refusal


def in_place(model, out):
    model.average.lerp_(out.detach().mean(0), 0.1)  # Here.


def one_entry(model, out):
    model.average[1:3] = out.detach()[:, :2].amax(0)  # Here.


def through_data(model, out):
    model.linear.bias.data.copy_(out.mean(0))  # Here.


def new_data(model, out):
    mean = out.detach().mean(0)
    model.linear.bias.data = mean  # Here.


def new_buffer(model, out):
    mean = out.detach().mean(0)
    model.average = 0.9 * model.average + 0.1 * mean  # Here.


def memory_bank(model, out, y):
    model.average[y] = out.detach()[:, 0]  # Here.


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("write", [in_place, one_entry, through_data, new_data, new_buffer, memory_bank])
def test_a_write_into_the_model_is_refused_with_its_line(write, size):
    def loss(model, out, y):
        write(*(model, out, y)[: write.__code__.co_argcount])
        return out.mean()

    refusal, _, _ = run(loss, size)
    assert f"{__file__}:{line_of(write)} " in refusal
    assert "paceline.gather" in refusal  # No module's `forward` makes these writes.


def mixup(model, x, y):
    other = torch.randperm(len(x))
    out = model(0.3 * x + 0.7 * x[other])
    return 0.3 * F.cross_entropy(out, y) + 0.7 * F.cross_entropy(out, y[other])


def mixup_by_flipping(model, x, y):
    flipped = x.flip(0).mul_(torch.rand(()))
    x.mul_(0.3).add_(flipped)
    return F.cross_entropy(model(x), 0.3 * F.one_hot(y, WIDTH) + 0.7 * F.one_hot(y.flip(0), WIDTH))


def cutmix(model, steps, y):
    other = np.roll(np.arange(len(y)), 1)
    steps[:, 2:4] = steps[other, 2:4]
    return F.cross_entropy(model(steps).mean(1), y[other])


def shuffled_and_back(model, x, out):
    order = torch.randperm(len(x))
    return (model(x[order])[order.argsort()] * out).mean()


def packed(model, steps, lengths, t):
    sequences = rnn.pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False)
    outputs, last = model.gru(sequences)
    padded, counts = rnn.pad_packed_sequence(outputs, batch_first=True)
    return F.mse_loss(padded.sum(1) / counts[:, None] + last[0], t)


def routed(model, steps, t):
    tokens = steps.flatten(0, 1)
    weights, experts = model(tokens)[:, :3].softmax(1).topk(2)
    order = experts.flatten().argsort()
    runs = tokens[order // 2].split(experts.flatten().bincount(minlength=3).tolist())
    outputs = torch.cat([expert(run) for expert, run in zip(model.experts, runs, strict=True)])
    joined = torch.zeros_like(tokens).index_add(0, order // 2, outputs * weights.flatten()[order, None])
    return F.mse_loss(joined.view(steps.shape).mean(1), t)


def last_tokens(model, steps, lengths, t):
    flat = model(steps)[torch.arange(STEPS) < lengths[:, None]]
    return F.mse_loss(flat[lengths.cumsum(0) - 1], t)


def bags(model, steps, lengths, t):
    ids = steps.argmax(2)[torch.arange(STEPS) < lengths[:, None]]
    return F.mse_loss(model.bag(ids, F.pad(lengths.cumsum(0)[:-1], (1, 0))), t)


def two_views(model, x, t):
    first, second = model(torch.cat([x, t])).chunk(2)
    return (first * second).mean()


def micro_batches(model, x):
    return torch.cat([model(chunk) for chunk in x.split(2)]).mean()


def loop_that_skips(out, y, boxes):
    total, count = 0, 0
    for index in range(len(out)):
        count += len(boxes[index])
        if index and y[index] == 1:
            continue
        total = total + (out[index] - boxes[index]).abs().mean()
    return total / count


def loop_that_fills(out, boxes):
    losses = torch.zeros(len(out))
    for index, own in enumerate(boxes):
        losses[index] = torch.cdist(out[index : index + 1], own).min()
    return losses.mean()


def padded_in_the_step(model, boxes, t):
    return F.mse_loss(model(rnn.pad_sequence(boxes, batch_first=True)).amax(1), t)


def gradient_penalty(model, x, t):
    weight = torch.rand(len(x), 1)
    between = (weight * x + (1 - weight) * t).requires_grad_()
    (gradient,) = torch.autograd.grad(model(between).tanh().sum(), between, create_graph=True)
    return (gradient.norm(dim=1) - 1).square().mean()


def control_flow(out, lengths, steps):
    assert not out.isinf().any()
    assert f"{out.std():.2f} {out.max()}"
    return steps[:, : lengths.max()].sum() + out[:, : max(lengths.tolist()) - 1].mean()


def recurrent_by_hand(model, steps, t):
    hidden = steps.new_zeros(len(steps), WIDTH)
    for step in steps.unbind(1):
        hidden = model.cell(step, hidden)
    return F.mse_loss(hidden, t)


def time_major_inside(model, steps, t):
    steps = steps.transpose(0, 1)
    return F.mse_loss(model.attention(model.lstm(steps)[0], steps, steps)[0][-1], t)


def class_means(out, y):
    sums = torch.zeros(3, WIDTH).index_add(0, y, out)
    return (sums / y.bincount(minlength=3).clamp(min=1)[:, None]).square().sum()


def mixup_by_element(model, x):
    original = x.clone()
    for index in range(len(x)):
        x[index] = 0.3 * x[index] + 0.7 * original[-1 - index]
    return model(x).mean()


def adversarial(model, out):
    (gradient,) = torch.autograd.grad(model(out).tanh().mean(), out, retain_graph=True)
    return model(out + gradient.sign() + F.normalize(gradient)).mean()


def shrinking_batch(model, steps, lengths):
    lengths, order = lengths.sort(descending=True)
    steps, hidden = steps[order], torch.zeros(len(steps), WIDTH)
    outputs = torch.zeros(steps.shape)
    for time in range(lengths[0]):
        count = sum(length > time for length in lengths.tolist())
        hidden = model.cell(steps[:count, time], hidden[:count])
        outputs[:count, time] = hidden
    return F.mse_loss(outputs, steps)


def first_tokens(model, steps, lengths):
    is_token = torch.arange(STEPS) < lengths[:, None]
    flat, samples = model(steps)[is_token], is_token.nonzero()[:, 0]
    within = torch.arange(len(flat)) - (lengths.cumsum(0) - lengths)[samples]
    return flat[within < 2].mean()


def projected_descent(model, x):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(2):
        model(x + delta).tanh().mean().backward()
        delta.data = (delta + 0.1 * delta.grad.detach().sign()).clamp(-1, 1)
        delta.grad.zero_()
    return model(x + delta).mean()


def table_of_targets(out, y):
    objects = torch.zeros(len(out), WIDTH)
    objects[y // 2, y] = 1  # The rows of `y` are targets, and only by chance as many as the samples.
    return F.mse_loss(out, objects)


def decoder_by_token(model, steps):
    outputs = [model.lstm(F.one_hot(ids.view(1, -1), WIDTH).float())[0][0] for ids in steps.argmax(2).T]
    return torch.stack(outputs).mean()


HARMLESS = [
    (projected_descent, ["mean"] * 3),
    (table_of_targets, ["mse_loss"]),
    (decoder_by_token, ["mean"]),
    (lambda out: (out * torch.ones(20, 1)[: len(out)]).mean(), ["mean"]),
    (lambda out: (out + (0.1 * torch.randn(20, WIDTH))[: len(out)]).mean(), ["mean"]),
    (lambda out, y: out[torch.arange(20)[: len(out)], y].mean(), ["mean"]),
    (lambda out, t: (out * gathered(t)[0 * len(t) : len(t)]).mean(), ["mean"]),
    (lambda steps: (steps + TABLE[: steps.size(1), 0]).mean(), ["mean"]),
    (lambda out: out[:, [0, 2]].mean() + out[:99, 0].sum(), ["mean", "sum"]),
    (lambda out, y: out[[i for i, label in enumerate(y.tolist()) if label == 0]].sum(), ["sum"]),
    (lambda out: torch.stack([piece.tanh()[0] for piece in out.split(1)]).mean(), ["mean"]),
    (lambda out: torch.stack([out[i, 0] for i in range(len(out))]).mean(), ["mean"]),
    (lambda out: torch.stack([out[i][0] for i in range(len(out))]).mean(), ["mean"]),
    (first_tokens, ["mean"]),
    (adversarial, ["mean", "mean"]),
    (shrinking_batch, ["mse_loss"]),
    (mixup_by_element, ["mean"]),
    (lambda out, t: (out @ t.T).sigmoid().diag().mean(), ["mean"]),
    (lambda out, t: torch.minimum(out[:, None], t)[..., 0].exp().diagonal().sum(), ["sum"]),
    (mixup, ["nll_loss_forward", "nll_loss_forward"]),
    (mixup_by_flipping, ["sum"]),
    (cutmix, ["nll_loss_forward"]),
    (shuffled_and_back, ["mean"]),
    (packed, ["mse_loss"]),
    (routed, ["bincount", "mse_loss"]),
    (last_tokens, ["mse_loss"]),
    (bags, ["mse_loss"]),
    (two_views, ["mean"]),
    (micro_batches, ["mean"]),
    (loop_that_skips, ["loop"]),
    (loop_that_fills, ["mean"]),
    (padded_in_the_step, ["mse_loss"]),
    (gradient_penalty, ["sum", "mean"]),
    (control_flow, ["any", "sum", "mean"]),
    (recurrent_by_hand, ["mse_loss"]),
    (time_major_inside, ["mse_loss"]),
    (class_means, ["index_add", "bincount"]),
    (lambda out, y: -out.log_softmax(1)[torch.arange(len(out)), y].mean(), ["mean"]),
    (lambda out, y: -out.log_softmax(1)[range(len(out)), y].mean(), ["mean"]),
    (lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1), ["nll_loss_forward", "sum", "sum"]),
    (lambda out, y: out[y == 0].mean() + out[y == 7].sum(), ["mean", "sum"]),
    (lambda out: torch.stack([row.square().sum() for row in out]).mean(), ["mean"]),
    (lambda out, t: (out.T @ t).square().sum(), ["mm"]),
    (
        lambda out, t: F.cross_entropy(out @ gathered(t).T, torch.arange(len(t)) + 1 * len(t)),
        ["nll_loss_forward"],
    ),
    (
        lambda model, x: model(torch.randn(len(x), WIDTH)).mean() - model(torch.randn(9, WIDTH)).mean(),
        ["mean"],
    ),
    (lambda steps: F.instance_norm(steps).mean() + F.group_norm(steps, 1).mean(), ["mean", "mean"]),
    (lambda out: F.dropout(out).mean(), ["mean"]),
]


@pytest.mark.parametrize("size", [1, 2, 3, 6])
@pytest.mark.parametrize(("loss", "sums"), HARMLESS, ids=[f"line {line_of(loss)}" for loss, _ in HARMLESS])
def test_a_function_of_sums_is_not_refused(loss, sums, size):
    assert run(loss, size) == (None, Kind.SUMMED, sums)
