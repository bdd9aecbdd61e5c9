"""The steps that `transpile` accepts, and those that it must refuse."""

import pytest
import torch
from support.programs import Function, captured
from torch import nn
from torch.testing import assert_close

from paceline import Program, transpile
from paceline.program.independence.rules import BatchScalar, dependence_of
from paceline.program.ir.nodes import NUMBER, ProgramStep, ValueType
from paceline.program.ir.trees import ValueRef

F = nn.functional
TABLE = torch.arange(400.0).view(100, 4)


def by_rows(x):
    return torch.arange(x.shape[0])


INDEPENDENT = {
    "transposed": lambda x: (x.t().softmax(0), x.t().reshape(-1).relu().view(4, -1).t()),
    "flat": lambda x: x.reshape(-1, 2).cumsum(1),
    "own entries": lambda x: x[by_rows(x), x.argmax(1)] + TABLE[x.argmin(1)].sum(1),
    "filled": lambda x: x.new_zeros(x.shape[0], 6).scatter(1, x.argsort(1), x) + x.new_ones(6),
    "squeezed": lambda x: torch.einsum("bi,ji->bj", x, TABLE)[:, :1].squeeze(),
    "constant too": lambda x: {"rows": x.topk(2)[0], "same": TABLE.sum()},
    "distances": lambda x: F.cosine_similarity(torch.cdist(x, TABLE[:2]).repeat_interleave(2, 1), x),
    "sized": lambda x: x + 1 if x.shape[0] > 2 else x,
    "cond": lambda x: torch.cond(TABLE.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_rows_may_move_about(name):
    fn, x = INDEPENDENT[name], torch.randn(7, 4)
    master, worker = transpile(captured(fn, x[:3]))
    with worker.serve() as service:
        workers = [service.address]
        assert_close([master(x, workers=workers * 2), master(x, workers=workers, rows=1)], [fn(x)] * 2)


MIXING = {
    "mean": (lambda x: x - x.mean(0), r"`mean = mean.dim\(.*` makes one value"),
    "softmax": (lambda x: x.t().softmax(-1), "across"),
    "flip": (lambda x: x.flip(0), "across"),
    "roll": (lambda x: x.roll(1), "across"),
    "twice": (lambda x: torch.cat([x, x]), "across"),
    "tiled": (lambda x: x.repeat(2, 1), "across"),
    "first": (lambda x: x + x[0], "picks some"),
    "pairs": (lambda x: (x @ x.t()).sum(1), "every other"),
    "contracted": (lambda x: torch.einsum("bi,cj->bi", x, x), "across"),
    "size": (lambda x: x / x.shape[0], "size of the batch"),
    "position": (lambda x: x + by_rows(x)[:, None], "positions"),
    "positions": (lambda x: (x, by_rows(x)), "one row after another"),
    "table": (lambda x: x + TABLE[: x.shape[0]], "across|adds or drops"),
    "looked up": (lambda x: x[x.argmax(1)], "other rows"),
    "reshaped": (lambda x: x.reshape(4, -1).sum(0), "cuts through"),
    "interleaved": (lambda x: x.t().reshape(-1), "one row after another"),
    "misaligned": (lambda x: x.t().reshape(-1) + x.reshape(-1), "different orders"),
    "one row": (lambda x: x.scatter(1, torch.zeros(1, 1, dtype=torch.long), 1.0), "across"),
    "filtered": (lambda x: x[x[:, 0] > 0], "depends on the data"),
    "normalised": (lambda x: F.layer_norm(x.t(), x.shape[:1]), "size of the batch|fixed"),
    "statistics": (lambda x: F.batch_norm(x, None, None, training=True), "statistics.*eval mode"),
    "dropout": (lambda x: F.dropout(x), "random.*eval mode"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), "across"),
    "changes": (lambda x: x.add_(1), "changes"),
    "unknown": (lambda x: torch.fft.fft(x, dim=0), "not known to keep"),
    "fixed": (lambda x: x.view(3, 4), "fixed"),
}


@pytest.mark.parametrize("name", MIXING)
def test_what_may_mix_rows_is_refused(name):
    fn, reason = MIXING[name]
    program = captured(fn, torch.randn(3, 4))
    with pytest.raises(ValueError, match=f"not known to treat rows independently: .*({reason})"):
        transpile(program)


def test_an_lstm_that_runs_along_the_batch_is_refused():
    module = Function(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 4))
    with pytest.raises(ValueError, match=r"not known to treat rows independently"):
        transpile(Program.capture(module.eval(), torch.randn(3, 2, 4)))


def test_the_size_of_a_tensor_that_depends_on_the_batch_and_has_no_rows_does_so_too():
    """Such are the results that `embedding_bag` gives for its backward pass."""
    step = ProgramStep("size", "aten.sym_size.int", [ValueRef("bags"), 0], types=[ValueType(NUMBER, [])])
    types = {"bags": [ValueType("int64", ["batch"])]}
    assert dependence_of(step, {"bags": BatchScalar.SIZE}, types) is BatchScalar.SIZE
