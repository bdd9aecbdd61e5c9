"""One training program with many options, run by the executor or, as the oracle, by plain PyTorch."""

import contextlib
import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import paceline

WORDS, WIDTH, LENGTH, CLASSES = 23, 8, 6, 3


@dataclass(frozen=True)
class Case:
    optimizer: str = "adam"
    loss: str = "tokens"
    scheduler: str | None = None
    data: str = "loader"
    micro_batches: int = 1
    own_step: int | None = None  # The step from which the program calls `optimizer.step()` itself.
    deferred: str | None = None  # How the program calls `optimizer.step` after `executor.reduce`.
    clip: float | None = None
    groups: bool = False
    tied: bool = False
    frozen: bool = False
    unused: bool = False
    sparse: bool = False
    batch_norm: bool = False
    checkpointing: str | None = None
    hooks: bool = False
    ema: bool = False
    meddling: str | None = None
    compiled: bool = False
    autocast: bool = False
    dtype: torch.dtype = torch.float64
    steps: int = 8


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.05),
    "momentum": lambda p: optim.SGD(p, 0.05, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "nesterov": lambda p: optim.SGD(p, 0.05, momentum=0.8, nesterov=True),
    "adam": lambda p: optim.Adam(p, 0.01, eps=1e-5),
    "amsgrad": lambda p: optim.Adam(
        p, torch.tensor(2.0**-7, dtype=torch.float64), (0.8, 0.9), 1e-5, 0.01, amsgrad=True
    ),
    "adamw": lambda p: optim.AdamW(p, 0.01, eps=1e-5, weight_decay=0.1),
    "maximize": lambda p: optim.AdamW(p, 0.001, eps=1e-5, maximize=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.05, 0.01, 0.01, initial_accumulator_value=0.1),
    "rmsprop": lambda p: optim.RMSprop(p, 0.003, 0.9, 1e-4, 0.01, momentum=0.5, centered=True),
    "nadam": lambda p: optim.NAdam(p, 0.01, eps=1e-5),
}
SCHEDULERS = {
    "step": lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
    "one_cycle": lambda optimizer: optim.lr_scheduler.OneCycleLR(
        optimizer, 0.02, total_steps=30, cycle_momentum="betas" in optimizer.defaults
    ),
    "plateau": lambda optimizer: optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
}


class Network(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.embedding = nn.Embedding(WORDS, WIDTH, sparse=case.sparse)
        self.norm = nn.BatchNorm1d(WIDTH) if case.batch_norm else nn.Identity()
        self.block = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, WIDTH))
        self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.words, self.classes = nn.Linear(WIDTH, WORDS), nn.Linear(WIDTH, CLASSES)
        if case.tied and not case.sparse:
            self.words.weight = self.embedding.weight
        self.block[0].requires_grad_(not case.frozen)

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens).transpose(1, 2)).transpose(1, 2)
        for _ in range(2):
            is_reentrant = self.case.checkpointing == "reentrant"
            x = x + (
                checkpoint(self.block, x, use_reentrant=is_reentrant)
                if self.case.checkpointing
                else self.block(x)
            )
        is_rare = tokens[:, 0] < 3
        if self.case.unused and is_rare.any():
            x = x + is_rare[:, None, None] * self.rare(x)
        return x


def _masked_mean(values, mask):
    return (values * mask).sum() / mask.sum()


def _contrastive(x, gather):
    return F.cross_entropy(gather(x[:, 0]) @ gather(x[:, 1]).t(), torch.arange(len(gather(x.detach()))))


def _tokens(model, x, labels, **options):
    return F.cross_entropy(model.words(x).flatten(0, 1), labels.flatten(), **options)


LOSSES = {
    "tokens": lambda m, x, labels, classes, gather: _tokens(m, x, labels),
    "stated": lambda m, x, labels, classes, gather: _tokens(m, x, labels),
    "sum": lambda m, x, labels, classes, gather: _tokens(m, x, labels, reduction="sum") * 0.05,
    "smoothed": lambda m, x, labels, classes, gather: _tokens(m, x, labels, label_smoothing=0.1),
    "class_weights": lambda m, x, labels, classes, gather: F.cross_entropy(
        m.classes(x.mean(1)), classes, torch.tensor([0.2, 1.0, 3.0], dtype=x.dtype)
    ),
    "samples": lambda m, x, labels, classes, gather: F.cross_entropy(m.classes(x.mean(1)), classes),
    "masked": lambda m, x, labels, classes, gather: _masked_mean(x.square().sum(2), labels >= 0),
    "penalty": lambda m, x, labels, classes, gather: (
        _tokens(m, x, labels)
        + 0.01 * sum(p.square().sum() for p in m.block.parameters())
        + m.classes.weight.norm() / 7
    ),
    "two_heads": lambda m, x, labels, classes, gather: (
        _tokens(m, x, labels)
        + 0.5 * F.cross_entropy(m.classes(x.mean(1)), classes)
        - (1 - _masked_mean(x.square().sum(2), labels % 2 == 0)) * 0.1
    ),
    "contrastive": lambda m, x, labels, classes, gather: _contrastive(x, gather),
}


def dataset():
    """31 samples with from none to all of their labels padded. In batches of 10, the last has one."""
    generator = torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(WORDS, (2, 31, LENGTH), generator=generator)
    lengths = torch.randint(LENGTH + 1, (31, 1), generator=generator)
    lengths[::10] = LENGTH
    labels[torch.arange(LENGTH) >= lengths] = -100
    labels[:, 0] = labels[:, 0].where(labels[:, 0] < 0, 0)
    return TensorDataset(tokens, labels, torch.randint(CLASSES, (31,), generator=generator))


def _data(case):
    if case.data == "list":
        return list(DataLoader(dataset(), 10))
    if case.data == "shuffled":
        return DataLoader(dataset(), 13, shuffle=True)
    return DataLoader(dataset(), 10, num_workers=1 if case.data == "workers" else 0)


def _optimizers(case, model):
    dense = [p for p in model.parameters() if not (case.sparse and p is model.embedding.weight)]
    groups = [{"params": dense[:3], "lr": 2.0**-6}, {"params": dense[3:7], "weight_decay": 0.05}]
    optimizers = [OPTIMIZERS[case.optimizer](groups if case.groups else dense)]
    if case.groups:
        optimizers.append(OPTIMIZERS["momentum"](dense[7:]))
    return (
        [*optimizers, optim.SparseAdam([model.embedding.weight], 0.01, eps=1e-5)]
        if case.sparse
        else optimizers
    )


def _meddle(kind, model, optimizer):
    """What programs do to their model and optimizer between steps."""
    if kind == "load_optimizer":
        state = copy.deepcopy(optimizer.state_dict())
        for entry in state["state"].values():
            entry.update({name: value * 0.5 for name, value in entry.items() if value.dim()})
        optimizer.load_state_dict(state)
    elif kind == "clear_state" and not isinstance(optimizer, optim.Adagrad):
        optimizer.state.clear()
    elif kind == "vector":
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(model.parameters()).detach() * 0.9, model.parameters()
        )
    elif kind == "clamp":
        for parameter in model.parameters():
            parameter.data.mul_(0.9).clamp_(-0.3, 0.3)
    elif kind == "unfreeze":
        model.requires_grad_(True)
        model.words.bias.requires_grad_(False)


def _clip(parameters, limit):
    """`clip_grad_norm_`, which does not take sparse gradients."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = torch.stack([gradient.to_dense().norm() for gradient in gradients]).norm()
    for gradient in gradients:
        gradient.mul_((limit / (norm + 1e-6)).clamp(max=1))


def train(case, strategy=None, **options):
    """Train with the executor under `strategy`, or with none as one plain process."""
    torch.manual_seed(0)
    model = Network(case).to(case.dtype)
    optimizers, data = _optimizers(case, model), _data(case)
    scheduler = SCHEDULERS[case.scheduler](optimizers[0]) if case.scheduler else None
    if case.hooks:
        model.block[2].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model.block[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.tanh()))
        model.block[2].register_forward_hook(lambda module, inputs, output: output * 0.5)
    executor = None
    if strategy:
        scale = "sum" if case.loss == "sum" else "mean"
        options |= {"strategy": strategy, "max_grad_norm": case.clip, "gradient_scale": scale}
        executor = paceline.ParallelExecutor(model, optimizers, **options)
    ema = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.5))

    forward = torch.compile(model, backend="aot_eager", dynamic=True) if case.compiled and executor else model

    @torch.autocast("cpu", torch.bfloat16, enabled=case.autocast)
    def loss_of(tokens, labels, classes):
        return LOSSES[case.loss](
            model, forward(tokens), labels, classes, paceline.gather if executor else lambda x: x
        )

    def weight_of(labels):
        return {"stated": (labels >= 0).sum(), "samples": "samples"}.get(case.loss)

    def finish_plainly(micro_batches):
        loss = loss_of(*map(torch.cat, zip(*micro_batches, strict=True)))
        loss.backward()
        if case.clip:
            _clip(model.parameters(), case.clip)
        return loss.item()

    def finish_deferred(batch):
        def closure():
            return executor.reduce(loss_of(*batch), weight_of(batch[1]))

        (optimizer,) = optimizers
        if case.deferred == "closure":
            loss = optimizer.step(closure)
        else:
            loss = closure()
            optimizer.step()
        optimizer.zero_grad()
        return loss

    losses, pending = [], []
    with executor or contextlib.nullcontext():
        while len(losses) < case.steps:
            for batch in executor.batches(data) if executor else data:
                pending.append(batch)
                if len(pending) < case.micro_batches:
                    if executor:
                        executor.accumulate(loss_of(*batch), weight_of(batch[1]))
                    continue
                steps_itself = not executor or (case.own_step is not None and len(losses) >= case.own_step)
                finish = executor and (executor.backward if steps_itself else executor.step)
                if not finish:
                    losses.append(finish_plainly(pending))
                elif case.deferred and not steps_itself:
                    losses.append(finish_deferred(batch))
                else:
                    losses.append(finish(loss_of(*batch), weight_of(batch[1])))
                pending = []
                for optimizer in optimizers if steps_itself else ():
                    optimizer.step()
                    optimizer.zero_grad()
                if scheduler:
                    scheduler.step(*losses[-1:] if case.scheduler == "plateau" else ())
                if case.ema:
                    ema.update_parameters(model)
                if len(losses) == 3:
                    _meddle(case.meddling, model, optimizers[0])
                if len(losses) == case.steps:
                    break
        states = copy.deepcopy([optimizer.state_dict()["state"] for optimizer in optimizers])
    return {
        "losses": torch.tensor(losses, dtype=case.dtype),
        "model": model.state_dict(),
        "ema": ema.state_dict(),
        "states": states,
    }
