import pytest
import torch
from torch import nn

from paceline import PacelineError, Program
from paceline._torch.operators import op_schemas

aten = torch.ops.aten


def test_overloads_are_told_from_other_callables():
    assert op_schemas.is_overload(aten.add.Tensor)
    assert not any(map(op_schemas.is_overload, [aten.add, torch.add, torch.ops.higher_order.cond]))


def test_a_schema_gives_names_defaults_and_aliasing():
    tensor, other, alpha = op_schemas.schema_of(aten.add_.Tensor).arguments
    assert (tensor.name, tensor.is_aliased, tensor.is_written) == ("self", True, True)
    assert (other.has_default, other.is_aliased, other.is_keyword_only) == (False, False, False)
    assert (alpha.has_default, alpha.default, alpha.is_keyword_only) == (True, 1, True)
    (viewed,) = op_schemas.schema_of(aten.t.default).arguments
    assert viewed.is_aliased and not viewed.is_written


@pytest.mark.parametrize(
    ("overload", "has_result", "returns_sequence"),
    [
        (aten.sin.default, True, False),
        (aten.max.dim, True, True),
        (aten.split.Tensor, True, True),
        (aten._assert_async.default, False, False),
    ],
)
def test_a_schema_describes_the_results(overload, has_result, returns_sequence):
    schema = op_schemas.schema_of(overload)
    assert (schema.has_result, schema.returns_sequence) == (has_result, returns_sequence)


def test_what_the_dispatcher_knows():
    assert op_schemas.has_kernel(aten.add.Tensor) and not op_schemas.has_kernel(aten.add.str)
    assert op_schemas.is_composite(aten.dropout.default) and not op_schemas.is_composite(aten.sin.default)


def test_bindings_come_from_all_three_namespaces():
    x = torch.tensor([[1.0, -1.0]])
    assert op_schemas.python_binding("relu")(x).equal(x.relu())
    assert op_schemas.python_binding("gelu")(x).equal(nn.functional.gelu(x))
    assert op_schemas.python_binding("view")(x, [2]).shape == (2,)
    assert op_schemas.python_binding("no_such_function") is None


@pytest.mark.parametrize("is_available", [True, False])
def test_an_unwrapped_overload_computes_the_same(monkeypatch, is_available):
    monkeypatch.setitem(vars(op_schemas.DIRECT_CALLS), "is_available", is_available)
    function = op_schemas.unwrapped(aten.add.Tensor)
    assert function(torch.ones(()), torch.ones(()), alpha=2) == 3
    assert (function is not aten.add.Tensor) == is_available
    assert (op_schemas.python_binding("add") is not None) == is_available


def test_without_schemas_a_program_says_why_it_cannot_run(monkeypatch):
    monkeypatch.setitem(vars(op_schemas.SCHEMAS), "problem", "a name is gone")
    with pytest.raises(PacelineError, match="A program cannot run: a name is gone"):
        Program.capture(nn.ReLU(), torch.ones(2))
