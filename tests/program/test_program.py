"""Captured programs against the modules that they came from."""

import copy
import pickle

import pytest
import torch
from support.programs import Assorted, assorted_inputs, two_branches
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from paceline import Program


@pytest.fixture(scope="module")
def assorted():
    module = Assorted()
    return Program.capture(copy.deepcopy(module), assorted_inputs(3)), module


@pytest.mark.parametrize("sign", [1, -1])
def test_control_flow_state_and_gradients(assorted, sign):
    program, module = copy.deepcopy(assorted)
    for each in (program, module):
        each(*assorted_inputs(5, sign))["y"].square().sum().backward()
    with torch.no_grad():
        assert_close(result := program(*assorted_inputs(2, sign)), module(*assorted_inputs(2, sign)))
    assert not result["y"].requires_grad
    assert_close(program.state_dict(), module.state_dict())
    assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (program, module)))


@pytest.mark.parametrize("threads", [1, 2])
def test_training_a_program_trains_its_module_as_eager_would(threads, always_threads):
    module, x = two_branches(), torch.randn(6, 4)
    plain, program = copy.deepcopy(module), Program.capture(module, x[:1], threads=threads)
    for each in (plain, program):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(each.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (each(x).sum() + checkpoint(each, x, use_reentrant=False).sum()).backward()
            optimizer.step()
    assert_close(module.state_dict(), plain.state_dict())
    with pytest.warns(RuntimeWarning, match="stays in train mode"):
        program.eval()


def test_fetch_gives_values_as_they_were_made():
    module, x = two_branches().eval(), torch.randn(50, 4)
    program = Program.capture(module, x)
    fetched = program(x, fetch=["left.0", "right", "mul", "left.0"])
    assert_close(fetched, {"left.0": module.left[0](x), "right": module.right(x), "mul": module(x)})
    assert_close(program(x, fetch="linear"), fetched["left.0"])
    assert program(x, fetch=program.names).keys() == set(program.names)
    with pytest.raises(KeyError, match=r"no value 'linaer'\. Is it 'linear'"):
        program(x, fetch="linaer")


def test_printing_and_pictures(assorted):
    program = Program.capture(nn.Sequential(nn.Linear(4, 2, bias=False), nn.ReLU(True)), torch.randn(3, 4))
    assert str(program) == (
        "program(input: float32[batch, 4]):\n"
        "    linear = linear(input, p_0_weight)  # float32[batch, 2], from 0\n"
        "    relu_ = relu_(linear)  # float32[batch, 2], from 1\n"
        "    return relu_"
    )
    assert str(program.graph).endswith("relu_@1, linear@2 = relu_.default(linear@1)")
    assert "linear@2" in program.graph.dot() and "        block(" in str(assorted[0])


def test_inputs_that_do_not_fit_are_named(assorted):
    program, (x, extras) = pickle.loads(pickle.dumps(assorted[0])), assorted_inputs(4)
    for inputs, kind, message in [
        ((x,), TypeError, r"takes \(x, extras\)"),
        ((x.tolist(), extras), TypeError, "x must be a tensor, not list"),
        ((x.double(), extras), ValueError, r"x must be float32\[batch, 4\].* and is float64\[4, 4\]"),
        ((x[0], extras), ValueError, r"and is float32\[4\]"),
        ((x[:3], extras), ValueError, r"batch is 3\), and is float32\[4, 4\]"),
        ((x, {"bias": x}), TypeError, "keys"),
        ((x, extras | {"fill": 2.0}), ValueError, r"extras\['fill'\] was fixed at 0.5"),
    ]:
        with pytest.raises(kind, match=message):
            program(*inputs)
    assert program.calls == 0
    with pytest.raises(ValueError, match="dtypes are fixed"):
        program.double()
    assert program(extras=extras, x=x)["rest"][3] == 4


@pytest.mark.parametrize("name", ["ir", "signature", "description", "planner"])
def test_the_programs_own_attributes_do_not_hide_a_submodule(name):
    module = nn.Sequential()
    module.add_module(name, nn.Linear(2, 2))
    x = torch.randn(3, 2)
    program = Program.capture(module, x)
    assert program.get_parameter(f"{name}.weight") is module[0].weight
    zeros = {path: torch.zeros_like(each) for path, each in program.named_parameters()}
    assert not torch.func.functional_call(program, zeros, x).any()
