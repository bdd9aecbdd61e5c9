from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.fast.cpu import HALF_DTYPES


def sizes(draw):
    while True:
        m, n, k = (int(2 ** draw.uniform(3, 9.5)) for _ in range(3))
        if 1 << 20 <= m * n * k < 1 << 24:
            return m, n, k


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_random_shapes_strides_and_biases(draw, check, name):
    for _ in range(25):
        m, n, k = sizes(draw)
        batch = (draw.randint(1, 3),) if name.startswith("b") else ()
        arguments, options = [draw.tensor(*batch, m, k), draw.tensor(*batch, k, n)], {}
        if draw.random() < 0.2:
            arguments[0] = arguments[0][..., :1, :].expand(*batch, m, k)
        if "add" in name:
            arguments.insert(0, draw.tensor(*draw.choice([(n,), (1, n), (m, 1), (1,), (), (*batch, m, n)])))
            options = {"alpha": draw.choice([1, -0.5]), "beta": draw.choice([1, 1, 0, 2.5])}
        function = partial(getattr(torch, name), *arguments, **options)
        check(function, ours=[name])
        check(
            partial(lambda f, shape: f(out=torch.full(shape, torch.nan)), function, (*batch, m, n)),
            ours=[f"{name}.out"],
        )


@pytest.mark.parametrize("dtype", sorted(HALF_DTYPES, key=str), ids=str)
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_half_width_products_are_the_exact_sum_rounded_once(draw, check, name, dtype):
    """Small integers have exact sums in float32, and not in any half-width accumulator."""
    for m, n, k in [(801, 9, 300), (3, 270, 530), (70, 700, 1), *(sizes(draw) for _ in range(6))]:
        batch = (draw.randint(1, 2),) if name.startswith("b") else ()
        shapes, options = [(*batch, m, k), (*batch, k, n)], {}
        if "add" in name:
            shapes.insert(0, draw.choice([(n,), (m, 1), (), (*batch, m, n)]))
            options = {"alpha": draw.choice([1, -0.5]), "beta": draw.choice([1, 1, 0, 2.5])}
        arguments = [draw.tensor(*shape, dtype=dtype).mul_(8).round_() for shape in shapes]
        arguments[-2][..., -1, -1] = draw.choice([1, torch.inf, torch.nan])
        function = partial(getattr(torch, name), **options)
        exact = function(*(argument.double() for argument in arguments))
        check(partial(function, *arguments), ours=[name], oracle=partial(exact.to, dtype), tolerance=0)


def test_nan_and_infinity_stay_where_they_belong(draw, check):
    a, b = torch.randn(131, 101), torch.randn(101, 99)
    a[130, 100], a[3, 4], b[7, 98] = torch.nan, torch.inf, -torch.inf
    check(lambda: a @ b, ours=["mm"])
    check(lambda: torch.addmm(torch.full((99,), torch.nan), a, b, beta=0), ours=["addmm"])
    check(lambda: torch.addmm(torch.ones(99), a, b, alpha=0), theirs=["addmm"])


def test_gradients_of_both_orders_and_modes(draw, check, derivatives):
    x, w, bias = torch.randn(130, 100), torch.randn(90, 100), torch.randn(90)
    check(lambda: derivatives(lambda *xs: F.linear(*xs).sin(), x, w, bias, order=2), ours=["addmm", "mm"])
    check(lambda: torch.func.jvp(lambda x: x @ w.t(), (x,), (x.cos(),)), ours=["mm"])
    check(lambda: x._neg_view() @ w.t(), ours=["mm"])


def test_the_number_of_threads_does_not_change_a_bit(draw, check):
    a, b = torch.randn(300, 700), torch.randn(700, 200)

    def agree():
        first, threads = a @ b, torch.get_num_threads()
        torch.set_num_threads(5)
        results.append(first.equal(a @ b))
        torch.set_num_threads(threads)
        return first

    results = []
    check(agree, ours=["mm"])
    assert results[1]


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        (0, 2000, 2000, torch.float32),
        (2000, 0, 600, torch.float32),
        (600, 2000, 0, torch.float32),
        (1, 1100, 1100, torch.float32),
        (9, 9, 9, torch.float32),
        (128, 128, 128, torch.float64),
        (9, 9, 9, torch.bfloat16),
        (128, 128, 128, torch.int64),
    ],
)
def test_other_products_go_to_the_original(check, m, k, n, dtype):
    a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
    check(lambda: (a @ b, torch.addmm(b.new_ones(n), a, b)), theirs=["mm", "addmm"])


def test_unusual_outputs_go_to_the_original(check):
    a = torch.randn(128, 128)
    check(lambda: torch.mm(a, a, out=torch.empty(0)), theirs=["mm.out"])
    check(lambda: torch.mm(a, a, out=torch.empty(128, 128).t()), theirs=["mm.out"])
    check(lambda: torch.addmm(c := a.clone(), a, a, beta=2, out=c), theirs=["addmm.out"])


@pytest.mark.parametrize(
    "call",
    [
        lambda a: torch.mm(a, a[1:]),
        lambda a: torch.mm(a, a.double()),
        lambda a: torch.mm(a[None], a),
        lambda a: torch.mm(a, a, out=a.double()),
        lambda a: torch.bmm(a[None], a.expand(2, -1, -1)),
        lambda a: torch.addmm(a[0, 1:], a, a, beta=0),
        lambda a: torch.addmm(a[None], a, a),
        lambda a: torch.addmm(a.double(), a, a),
        lambda a: torch.addmm(a, a, a, alpha=1j),
    ],
)
def test_bad_input_raises_the_same_error(check, call):
    check(lambda: call(torch.ones(128, 128)))
