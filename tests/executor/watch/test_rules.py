"""Random chains of operators, against an oracle that changes one sample and sees which results change."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.watching import watching

from paceline.executor.watch import Kind
from paceline.executor.watch.rows import NOBODY

MAX_ENTRIES = 2000


def constant(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5


def dim_of(x, draw):
    return draw.randrange(-x.dim(), x.dim())


def reshaped(x, draw):
    left, shape = x.numel().__index__(), []
    for _ in range(draw.randrange(3)):
        shape.append(draw.choice([size for size in range(1, left + 1) if left % size == 0]))
        left //= shape[-1]
    return x.reshape(*shape, left)


def shape_of(x):
    return [size.__index__() for size in x.shape]


def index_along(x, dim, draw, shape):
    size = shape_of(x)[dim]
    return torch.tensor([draw.randrange(size) for _ in range(math.prod(shape))]).view(shape)


def along(function):
    return lambda x, draw: function(x, dim_of(x, draw), draw)


def key(dim, index):
    return (..., index, *[slice(None)] * (-1 - dim)) if dim < 0 else (*[slice(None)] * dim, index)


def written(x, dim, draw):
    result = x.clone()
    result.select(dim, 0).copy_(x.select(dim, -1) * 2)
    return result


def added_in_place(x, dim, draw):
    result = x.clone()
    result.narrow(dim, 0, 1).mul_(x.narrow(dim, -1, 1))
    return result


def put(x, dim, draw):
    result = x.clone()
    order = torch.tensor(draw.sample(range(shape_of(x)[dim]), shape_of(x)[dim]))
    result[key(dim, order)] = x
    return result


def put_in_zeros(x, dim, draw):
    result = torch.zeros(shape_of(x))
    result[key(dim, slice(0, 2))] = x[key(dim, slice(0, 2))]
    return result


def written_flat(x, draw):
    result = x.clone(memory_format=torch.contiguous_format)
    result.view(-1)[1::2] = x.flatten().flip(0)[1::2]
    return result


def two_indices(x, draw):
    first, last = index_along(x, 0, draw, [3]), index_along(x, -1, draw, [2, 1])
    return x[first, ..., last]


OPERATORS = [
    lambda x, draw: x.sin() * 2 + x,
    lambda x, draw: x * constant(*shape_of(x)[1:]),
    lambda x, draw: x * x.transpose(0, -1),
    lambda x, draw: x.permute(draw.sample(range(x.dim()), x.dim())),
    lambda x, draw: x.expand(2, *shape_of(x)),
    lambda x, draw: x.repeat([draw.randint(1, 2) for _ in range(x.dim() + 1)]),
    lambda x, draw: x.squeeze(),
    lambda x, draw: x.diagonal(0, 0, -1),
    lambda x, draw: x.roll(1),
    lambda x, draw: x[constant(*shape_of(x)[:2]) > 0.8],
    lambda x, draw: x.masked_select(constant(*shape_of(x)) > 0.8),
    lambda x, draw: x.masked_scatter(constant(*shape_of(x)) > 0.8, x * 2),
    lambda x, draw: F.pad(x, [draw.randint(0, 1) for _ in range(2 * x.dim())]),
    lambda x, draw: F.pad(x, (1, 1), mode="reflect").diff(),
    lambda x, draw: F.linear(x, constant(3, shape_of(x)[-1]), constant(3)),
    lambda x, draw: x @ x.mT,
    lambda x, draw: x.mT @ x,
    lambda x, draw: x @ constant(shape_of(x)[-1]),
    lambda x, draw: torch.cdist(x, x + 1),
    lambda x, draw: F.layer_norm(x, shape_of(x)[-1:]),
    lambda x, draw: F.group_norm(x, 1),
    lambda x, draw: F.instance_norm(x),
    lambda x, draw: F.conv1d(x, constant(2, shape_of(x)[-2], 2)),
    lambda x, draw: F.avg_pool1d(x, 2, 1),
    lambda x, draw: F.max_pool2d(x, 2, 1),
    lambda x, draw: F.interpolate(x, scale_factor=2, mode="linear"),
    lambda x, draw: F.scaled_dot_product_attention(x, x, x),
    lambda x, draw: F.mse_loss(x, x.cos(), reduction=draw.choice(["none", "mean"])),
    lambda x, draw: F.cross_entropy(x, x.argmin(1), reduction=draw.choice(["none", "sum"])),
    lambda x, draw: F.embedding((x * 1e4).long() % 997, constant(997, 2)),
    reshaped,
    reshaped,
    two_indices,
    written_flat,
    along(lambda x, dim, draw: x.unsqueeze(dim)),
    along(lambda x, dim, draw: x.select(dim, -1)),
    along(lambda x, dim, draw: x[key(dim, slice(draw.randint(0, 1), None, draw.randint(1, 2)))]),
    along(lambda x, dim, draw: x.chunk(2, dim)[-1]),
    along(lambda x, dim, draw: torch.stack(x.unbind(dim), draw.choice([0, -1]))),
    along(lambda x, dim, draw: torch.cat([x, constant(*shape_of(x)), x.flip(dim_of(x, draw))], dim)),
    along(lambda x, dim, draw: torch.stack([x, x.cos()], dim)),
    along(lambda x, dim, draw: x + x.roll(1, dim)),
    along(lambda x, dim, draw: x.unfold(dim, 2, 1)),
    along(lambda x, dim, draw: x.repeat_interleave(2, dim)),
    along(lambda x, dim, draw: x.index_select(dim, index_along(x, dim, draw, [4]))),
    along(lambda x, dim, draw: x[key(dim, index_along(x, dim, draw, [2, 3]))]),
    along(lambda x, dim, draw: x.gather(dim, index_along(x, dim, draw, shape_of(x)))),
    along(lambda x, dim, draw: x.scatter_add(dim, index_along(x, dim, draw, shape_of(x)), x)),
    along(lambda x, dim, draw: x.index_add(dim, index_along(x, dim, draw, [shape_of(x)[dim]]), x)),
    along(lambda x, dim, draw: x.sum(dim, keepdim=draw.random() < 0.5)),
    along(lambda x, dim, draw: x.norm(dim=dim)),
    along(lambda x, dim, draw: x.logsumexp(dim)),
    along(lambda x, dim, draw: x.max(dim).values),
    along(lambda x, dim, draw: x.cumsum(dim)),
    along(lambda x, dim, draw: x * x.softmax(dim)),
    along(lambda x, dim, draw: torch.fft.rfft(x, dim=dim).abs()),
    along(written),
    along(added_in_place),
    along(put),
    along(put_in_zeros),
]


def apply(chain, x):
    x = x * torch.ones((), requires_grad=True)  # Permuting the data itself would count as Mixup.
    for operator, seed in chain:
        x = operator(x, random.Random(seed))
    return x


def draw_chain(draw, x):
    chain = []
    while len(chain) < 5:
        longer = [*chain, (draw.choice(OPERATORS), draw.random())]
        try:
            result = apply(longer, x)
        except (IndexError, RuntimeError, ValueError, NotImplementedError):
            continue
        if 1 < result.numel() <= MAX_ENTRIES:
            chain = longer
    return chain


def dependences(chain, x):
    """For each sample, the entries that change with it."""
    result = apply(chain, x)
    changes = torch.zeros(len(x), *result.shape, dtype=torch.bool)
    for sample in range(len(x)):
        for scale in (-3, 1, 3):
            other = x.clone()
            other[sample] = scale * torch.rand_like(other[sample])
            changes[sample] |= (apply(chain, other) - result).abs() > 1e-3 * (1 + result.abs())
    return changes.numpy()


def check(seed):
    """Check each step of a chain until its samples meet, and return the last result's kind."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    x = torch.randn(draw.randint(2, 4), *(draw.randint(1, 4) for _ in range(draw.randint(1, 3))))
    chain = draw_chain(draw, x)
    for length in range(1, len(chain) + 1):
        with watching(x, len(x)) as watcher:
            result = apply(chain[:length], x)
        kind = watcher.kind_of(result)
        owners = watcher.owners_of(result)
        if kind in (Kind.MIXED, Kind.SUMMED) or (owners is not None and owners.max() == NOBODY):
            break
        changes = dependences(chain[:length], x)
        allowed = np.equal.outer(np.arange(len(x)), NOBODY if owners is None else owners)
        lines = [operator.__code__.co_firstlineno for operator, _ in chain[:length]]
        assert not (changes & ~allowed).any(), f"seed {seed}, lines {lines}"
    return kind


def test_no_entry_depends_on_a_sample_other_than_its_owner():
    kinds = [check(seed) for seed in range(60)]
    assert {Kind.ROWS, Kind.SUMMED, Kind.MIXED} <= set(kinds)


@pytest.mark.slow
def test_no_entry_depends_on_another_sample_in_many_more_chains():
    for seed in range(60, 800):
        check(seed)


@pytest.mark.parametrize("operator", OPERATORS, ids=range(len(OPERATORS)))
def test_an_operator_mixes_or_sums_only_if_two_samples_meet(operator):
    for seed in range(6):
        torch.manual_seed(seed)
        x = torch.randn(3, 4, 3)
        chain = [(lambda x, draw: x.movedim(0, draw.randrange(3)), seed), (operator, seed)]
        try:
            do_meet = (dependences(chain, x).sum(0) > 1).any()
        except (IndexError, RuntimeError):
            continue
        with watching(x, len(x)) as watcher:
            result = apply(chain, x)
            watcher.settle(result)
        assert (watcher.kind_of(result) is not Kind.ROWS) == do_meet, f"seed {seed}"
