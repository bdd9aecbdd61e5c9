"""The private names behind replacing a kernel, and what happens when one is gone."""

import subprocess
import sys
import warnings

import pytest
import torch

from paceline._torch.operators import dispatch
from paceline.kernels import overrides

ONE = torch.ones(1, 1)


def test_a_kernel_can_be_replaced_called_and_restored():
    original = dispatch.registered_kernel("mm", "CPU")
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", lambda a, b: original(a, b) + 10, "CPU")
    try:
        assert torch.mm(ONE, ONE).item() == 11
    finally:
        dispatch.unregister(library)
    assert torch.mm(ONE, ONE).item() == 1


def test_the_guard_hides_calls_from_modes():
    with torch.device("meta"):
        assert torch.empty(1).is_meta
        with dispatch.torch_function_guard()():
            assert torch.empty(1).is_cpu


@pytest.mark.parametrize("is_hidden", [False, True])
def test_dynamo_traces_neither_a_hidden_function_nor_its_callees(is_hidden):
    functions = {}  # Compiled afresh, since hiding lasts as long as the code object.
    exec("def inner(x): return x.cosh()\ndef outer(x): return inner(x).sinh()", functions)
    if is_hidden:
        dispatch.hide_from_dynamo(functions["outer"].__code__)
    traced = []

    def backend(graph, _):
        traced.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return functions["outer"](x)

    torch.compile(lambda x: eager(x) + 1, backend=backend)(ONE)
    assert traced == ([] if is_hidden else ["cosh", "sinh"])


def test_without_them_nothing_is_replaced(monkeypatch):
    monkeypatch.setitem(vars(dispatch.KERNEL_OVERRIDES), "is_available", False)
    assert not overrides.is_available()
    with overrides.replaced({"mm": pytest.fail}):
        assert torch.mm(ONE, ONE).item() == 1


@pytest.mark.slow
def test_an_executor_trains_after_a_rename_in_dynamo():
    script = """
import torch, torch._dynamo
del torch._C._dynamo.eval_frame._FrameAction
import paceline
model = torch.nn.Linear(256, 256, bias=False)
expected = model.weight.detach() - 1 / 256
with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 1)) as executor:
    executor.step(model(torch.ones(64, 256)).mean())
torch.testing.assert_close(model.weight.detach(), expected)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Replacing PyTorch's kernels is off") == 1
    assert "_FrameAction" in result.stderr
