"""Fixtures that compare the fast kernels with PyTorch's own, and prove which of the two ran."""

import functools
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from paceline.kernels.fast import cpu, routes
from paceline.kernels.overrides import replaced


@pytest.fixture(autouse=True)
def _every_kernel_wins(monkeypatch):
    """Choose the kernels as on a CPU where all of them gain. They compile for any CPU."""
    monkeypatch.setattr(cpu, "has_wide_vectors", lambda: True)
    monkeypatch.setattr(cpu, "mkl_is_below_peak", lambda: True)
    monkeypatch.setattr(cpu, "slow_half_dtypes", lambda: cpu.HALF_DTYPES)
    monkeypatch.setattr(cpu, "gemm_dtypes", lambda: cpu.HALF_DTYPES | {torch.float32})


class RandomInputs(random.Random):
    """A seeded source of random sizes, choices and tensors."""

    def tensor(self, *shape, rows=False, dtype=torch.float32):
        """Random values in a random layout. With `rows`, the last dimension is contiguous."""
        order = list(range(len(shape)))
        movable = len(shape) - rows
        order[:movable] = self.sample(order[:movable], movable)
        steps = [1 if rows and dim == len(shape) - 1 else self.choice([1, 1, 1, 2]) for dim in order]
        margin = self.choice([0, 0, 3])
        whole = torch.randn([margin + shape[dim] * step for dim, step in zip(order, steps, strict=True)])
        part = whole.to(dtype)[tuple(slice(margin, None, step) for step in steps)]
        return part.permute([order.index(dim) for dim in range(len(shape))])


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def draw(request):
    """`RandomInputs`, with each of two seeds and numbers of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(request.param)
    yield RandomInputs(request.param)
    torch.set_num_threads(threads)


def _outcome(function):
    try:
        return function()
    except (RuntimeError, IndexError, ValueError) as error:
        return error


def _check(function, *, ours=(), theirs=(), tolerance=2e-5, oracle=None):
    """Compare `function()` with and without our kernels.

    The operators in `ours` must be called and never reach the original; those in `theirs` must reach it.
    With an `oracle`, that function gives the expected result.
    """
    called, reached = set(), set()

    def note(names, name, original, *arguments, **options):
        names.add(name)
        return original(*arguments, **options)

    def spies(names):
        return replaced({name: functools.partial(note, names, name) for name in (*ours, *theirs)})

    expected = _outcome(oracle or function)
    with spies(reached), replaced(routes.chosen()), spies(called):
        actual = _outcome(function)
    if isinstance(expected, Exception):
        assert not ours, expected
        assert (type(actual), str(actual)) == (type(expected), str(expected))
        return
    assert not isinstance(actual, Exception), actual
    assert (called, reached) == ({*ours, *theirs}, {*theirs})
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        finite = wanted[wanted.isfinite()].abs()
        slack = tolerance * float(finite.detach().max()) if finite.numel() else 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=slack, equal_nan=True, check_stride=not oracle)


@pytest.fixture
def check():
    return _check


def _derivatives(function, *inputs, order=1):
    """The result, and its gradients up to `order` along a fixed direction."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    results = [(function(*inputs),)]
    for remaining in reversed(range(order)):
        generator = torch.Generator().manual_seed(0)
        loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in results[-1])
        results.append(torch.autograd.grad(loss, inputs, create_graph=remaining > 0, materialize_grads=True))
    return results


@pytest.fixture
def derivatives():
    return _derivatives
