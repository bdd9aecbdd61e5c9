"""PyTorch's public functions still reach the private operators that have fast kernels."""

import pytest
import torch
import torch.nn.functional as F

from paceline._torch.operators import aten_operators
from paceline._torch.probe import PrivateApi
from paceline.kernels.overrides import replaced

CALLERS = {
    aten_operators.ATTENTION: lambda x: F.scaled_dot_product_attention(x, x, x),
    aten_operators.ATTENTION_BACKWARD: lambda x: F.scaled_dot_product_attention(x, x, x),
    aten_operators.INDEX_PUT: lambda x: x[torch.tensor([0, 0])],
    aten_operators.LOG_SOFTMAX: lambda x: x.log_softmax(-1),
    aten_operators.LOG_SOFTMAX_BACKWARD: lambda x: x.log_softmax(-1),
    aten_operators.SAFE_SOFTMAX: lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    aten_operators.SOFTMAX_BACKWARD: lambda x: x.softmax(-1),
}


@pytest.mark.parametrize("name", aten_operators.PRIVATE_OPERATORS)
def test_each_has_its_parameters_and_is_reached(name):
    assert aten_operators.PRIVATE_OPERATORS[name].problem is None
    calls = []

    def spy(original, *arguments, **options):
        calls.append(name)
        return original(*arguments, **options)

    with replaced({name: spy}):
        CALLERS[name](torch.ones(1, 2, 8, 8, requires_grad=True)).sum().backward()
    assert calls == [name]


@pytest.mark.parametrize("name", [aten_operators.LOG_SOFTMAX, "_no_such_operator"])
def test_one_that_is_gone_or_has_other_parameters_is_noticed(monkeypatch, caplog, name):
    monkeypatch.setitem(aten_operators._PARAMETERS, name, "self dim")
    api = PrivateApi("The kernel", probe=lambda: aten_operators._check_parameters(name))
    monkeypatch.setitem(aten_operators.PRIVATE_OPERATORS, name, api)
    assert not aten_operators.is_as_expected(name)
    assert name in caplog.text
    assert aten_operators.is_as_expected("mm")
