"""Sizes in a watched step know how they grow with the share, and otherwise act as plain numbers."""

import builtins
import copy
import json
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.watching import watching

import paceline
from paceline.executor.watch import Kind, ShareNumber

N = 4


def scaling(value):
    return tuple(value.scaling) if isinstance(value, ShareNumber) else "plain"


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x: len(x), (1, 0)),
        (lambda x: x.shape[0], (1, 0)),
        (lambda x: x.size(0), (1, 0)),
        (lambda x: x.T.size()[-1], (1, 0)),
        (lambda x: x.numel(), (1, 0)),
        (lambda x: len(x[x > 0]), (1, 0)),
        (lambda x: len([row * 2 for row in x]), (1, 0)),
        (lambda x: sum(len(row[row > 0]) for row in x), (1, 0)),
        (lambda x: x.sum().item(), (1, 0)),
        (lambda x: 1.0 / len(x), (-1, 0)),
        (lambda x: 0.5 * x.shape[0], (1, 0)),
        (lambda x: 2.0 * (len(x) - 1), (1, -2)),
        (lambda x: 3 - len(x), (1, 3)),
        (lambda x: len(x) ** 2, (2, 0)),
        (lambda x: np.sqrt(len(x)), (0.5, 0)),
        (lambda x: np.float64(0.3) / len(x), (-1, 0)),
        (lambda x: math.ceil(0.3 * len(x)), (None, 0)),
        (lambda x: 1 / (len(x) + 1), (None, 0)),
        (lambda x: x.max().item(), (None, 0)),
        (lambda x: x.numel() / len(x), "plain"),
        (lambda x: x.shape[1], "plain"),
        (lambda x: 0 * len(x), "plain"),
        (lambda x: len([x, x]), "plain"),
    ],
)
def test_scaling(compute, expected):
    x = torch.randn(N, 6)
    plain = compute(x)
    with watching(x, N):
        value = compute(x)
    assert value == plain
    assert isinstance(value, int) == isinstance(plain, int)
    assert scaling(value) == expected


USES = [
    lambda n: (repr(n), str(n), f"{n:03d}", "%d" % n, hash(n), n.bit_length()),  # noqa: UP031
    lambda n: (n == 4, n < 2.5, 4.0 == n, n != "4", bool(n), n & 1, 1 << n, divmod(9, n), ~n),  # noqa: SIM300
    lambda n: ([0] * n, n * "a", list(range(n)), "abcdef"[n], {4: "found"}[n], random.Random(0).randrange(n)),
    lambda n: (json.dumps({"n": n}), pickle.loads(pickle.dumps(n)), isinstance(n, int)),
    lambda n: ((np.float64(1) / n * 100).round(1), (np.float32(1) / n / 3).item(), np.True_ / n),
    lambda n: ((np.ones(2, np.float32) * n).dtype, (n / np.ones(2, np.float32)).dtype, np.zeros(n).shape),
    lambda n: (
        np.random.default_rng(0).permutation(n).tolist(),
        np.prod((n, 2)),
        (np.arange(6) < n).tolist(),
    ),
    lambda n: (
        (n * torch.ones(2)).tolist(),
        torch.tensor(n).dtype,
        torch.arange(n).dtype,
        torch.eye(n).shape,
    ),
    lambda n: (len(torch.ones(8).split(n)), torch.ones(8)[n:].shape, torch.Size([n, 2]).numel() == 8),
    lambda n: (int(n), float(n), math.sqrt(n), max(n, 1) == 4, copy.deepcopy([n]) == [4]),
]


@pytest.mark.parametrize("use", USES)
def test_a_size_acts_as_an_int_in_the_step_and_after_it(use):
    x = torch.randn(N, 6)
    with watching(x, N):
        size = len(x)
        during = use(size)
    assert repr(during) == repr(use(size)) == repr(use(N))
    assert type(size + 1) is int


def test_a_kept_size_can_be_saved(tmp_path):
    x = torch.randn(N, 6)
    with watching(x, N):
        state = {"size": len(x), "fraction": 1 / len(x)}
    paceline.save(tmp_path / "saved", state=state)
    assert paceline.load(tmp_path / "saved") == {"state": {"size": N, "fraction": 1 / N}}


def test_len_is_put_back():
    original = builtins.len
    with watching(torch.ones(2), 2):
        assert builtins.len is not original
    assert builtins.len is original


COMPILING = """
import numpy as np, torch
from support.watching import watching

def sizes(x):
    return np.zeros(len(x)).size + len((1, 2))

with watching(torch.ones(3), 3):
    import numba, torch._dynamo
    assert numba.njit(sizes)(np.ones(3)) == 5
    scripted = torch.jit.CompilationUnit("def size(x):\\n    return len(x)\\n").size
    assert scripted(torch.ones(3)) == 3
assert numba.njit(sizes)(np.ones(4, np.int32)) == 6
assert torch.compile(lambda x: x * len(x) * len([x]), backend="eager", fullgraph=True)(torch.ones(3))[0] == 3
"""


@pytest.mark.slow
def test_compilers_that_start_in_a_watched_step_know_len(request):
    subprocess.run([sys.executable, "-c", COMPILING], cwd=request.config.rootpath / "tests", check=True)


def test_conversions_and_numbers_in_the_batch_are_reported():
    batch = {"x": torch.randn(N, 6), "tokens": 17}
    with watching(batch, N) as watcher:
        torch.zeros(len(batch["x"]))
        math.sqrt(len(batch["x"]))
    assert watcher.recorder.escapes == [17, N]


def test_a_tensor_made_of_a_size_keeps_its_scaling():
    x = torch.randn(N, 6)
    with watching(x, N) as watcher:
        for count in (torch.tensor(len(x)), x.new_tensor([len(x)]), torch.full((), x.shape[0])):
            assert watcher.degree_of(count.double().clamp(min=1)) == (1, 0)
        assert watcher.kind_of(torch.tensor(x.shape)) is Kind.COMMON


def test_tensors_of_the_shares_size_have_rows():
    x, token = torch.randn(N, 6), torch.ones(1, 6)
    with watching(x, N) as watcher:
        n = len(x)
        with_rows = [
            torch.zeros(2, n, 3),
            token.expand(n, -1),
            torch.arange(n),
            torch.ones_like(x),
            torch.rand(n),
        ]
        common = [token, x.new_zeros(N), torch.rand(N, 9), torch.zeros_like(x[0])]
    assert {watcher.kind_of(tensor) for tensor in with_rows} == {Kind.ROWS}
    assert {watcher.kind_of(tensor) for tensor in common} == {Kind.COMMON}


@pytest.mark.parametrize(
    "loss", [lambda a, b: F.cross_entropy(a, b), lambda a, b: F.kl_div(a, b, reduction="batchmean")]
)
def test_the_count_inside_a_loss_is_a_share_number(loss):
    batch = torch.randn(N, 6), torch.rand(N, 6)
    with watching(batch, N) as watcher:
        loss(*batch)
    assert watcher.recorder.sums == ["sum"]
    assert set(watcher.recorder.numbers) == {1}
