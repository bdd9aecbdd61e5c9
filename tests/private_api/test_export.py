import operator
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.programs import Function, captured
from torch import SymInt, Tensor, nn
from torch.export import Dim

from paceline import PacelineError, Program
from paceline._torch import export


@pytest.fixture(autouse=True)
def require_export():
    export.EXPORT.require()


def exported(fn, strict=False):
    """`fn` of one tensor with a free batch of 3."""
    module = Function(lambda _, x: fn(x))
    shapes = (({0: Dim.AUTO},),)
    return torch.export.export(module, (torch.zeros(3, 2),), dynamic_shapes=shapes, strict=strict)


def operators_in(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def on_another_thread(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def test_inputs_are_walked_as_export_walks_them():
    inputs = ([torch.zeros(1), 5], {"b": torch.zeros(2), "a": torch.zeros(3)})
    assert list(map(len, export.input_tensors(inputs))) == [1, 2, 3]
    assert export.map_input_tensors(len, inputs) == ([1, 5], {"b": 2, "a": 3})
    assert export.is_registered_container(deque()) and not export.is_registered_container(object())


def test_inputs_and_outputs_get_their_structure_back():
    program = exported(lambda x: {"pair": (x + 1, x + 2)})
    assert export.unflatten_inputs(program, ["x"]) == (("x",), {})
    assert export.unflatten_outputs(program, ["a", "b"]) == {"pair": ("a", "b")}


def test_a_size_has_its_symbol_its_example_and_its_guards():
    program = exported(lambda x: x + 1 if x.shape[0] < 9 else x)
    (placeholder,) = program.graph.find_nodes(op="placeholder")
    size = placeholder.meta["val"].shape[0]
    assert export.example_of(size) == 3
    assert (export.expression_of(size) < 9) in export.guards_of(size)


def test_contiguous_leaves_a_node_only_while_it_is_recorded():
    def fn(x):
        return x.contiguous() + x

    with export.recording_contiguous():
        program = exported(fn)
    export.drop_contiguous_aliases(program.graph)
    assert operators_in(program) == ["aten.contiguous.default", "aten.add.Tensor"]
    assert [node.name for node in program.graph.output_node().args[0][0].args] == ["contiguous", "inputs_0"]
    assert operators_in(exported(fn)) == ["aten.add.Tensor"]


@pytest.mark.parametrize("strict", [False, True])
def test_the_models_comparisons_are_observed_and_pytorchs_are_not(strict):
    seen = []
    with export.observing_size_comparisons(
        lambda comparison, operands: seen.append((comparison, operands[1:]))
    ):
        exported(lambda x: x.view(-1, 1).softmax(0), strict)
        assert seen == []
        exported(lambda x: x + 1 if x.shape[0] == 1 else x + 2, strict)
    assert seen == [(operator.eq, (1,))]


def test_other_threads_see_pytorchs_own_methods_during_a_capture():
    def methods():
        return Tensor.contiguous, SymInt.__eq__, SymInt.__bool__

    originals = methods()
    seen = {}

    def fn(x):
        seen["capturing"] = methods()
        seen["other"] = on_another_thread(methods)
        size = x.shape[0]
        on_another_thread(lambda: size > 0)  # From the capturing thread, this would add a guard.
        return x + 1

    program = captured(fn, torch.zeros(3))
    assert seen["other"] == originals == methods()
    assert not set(seen["capturing"]) & set(originals)
    assert program.captured_ir.guards == []


def test_the_methods_are_restored_after_a_capture_that_fails():
    before = dict(vars(Tensor)), dict(vars(SymInt))
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        captured(lambda x: 1 / 0, torch.zeros(3))
    assert (dict(vars(Tensor)), dict(vars(SymInt))) == before


def test_threads_may_capture_at_once():
    def guards(threshold):
        return captured(lambda x: x + 1 if x.shape[0] > threshold else x, torch.zeros(3)).captured_ir.guards

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(guards, [-1, 0, -1, 0])) == [[], [["Unequality", "batch", 0]]] * 2


def test_without_the_names_only_a_capture_fails(monkeypatch, tmp_path):
    Program.capture(nn.ReLU(), torch.ones(2)).save(tmp_path / "program")
    monkeypatch.setitem(vars(export.EXPORT), "problem", "a name is gone")
    with pytest.raises(PacelineError, match=r"Program\.capture cannot run: a name is gone"):
        Program.capture(nn.ReLU(), torch.ones(2))
    assert Program.load(tmp_path / "program")(-torch.ones(2)).tolist() == [0, 0]
