import subprocess
import sys

import pytest
import torch

from paceline import fast_kernels
from paceline._torch.operators import aten_operators, dispatch
from paceline.kernels.fast import routes


def rerouted():
    return {name for name in routes.chosen() if "overrides.py" in torch._C._dispatch_dump(f"aten::{name}")}


def test_blocks_nest_and_restore_everything_after_an_error():
    with pytest.raises(KeyError), fast_kernels():
        with fast_kernels():
            pass
        assert rerouted() == set(routes.chosen())
        raise KeyError
    assert not rerouted()


def test_a_private_operator_that_has_changed_is_left_to_pytorch(monkeypatch):
    everything = set(routes.chosen())
    api = aten_operators.PRIVATE_OPERATORS[aten_operators.ATTENTION]
    monkeypatch.setitem(vars(api), "is_available", False)
    assert everything - set(routes.chosen()) == {aten_operators.ATTENTION}


def test_no_operator_is_chosen_if_kernels_cannot_be_replaced(monkeypatch):
    monkeypatch.setitem(vars(dispatch.KERNEL_OVERRIDES), "is_available", False)
    assert routes.chosen() == {}


@pytest.mark.slow
def test_a_new_process_prints_nothing():
    script = """
import torch
from paceline import fast_kernels
with fast_kernels():
    assert (torch.ones(128, 128) @ torch.ones(128, 128)).eq(128).all()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_default_device_and_dtype_do_not_matter(check):
    a = torch.randn(128, 128, requires_grad=True)

    def multiply():
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"):
                return torch.autograd.grad((a @ a).sum(), a)
        finally:
            torch.set_default_dtype(torch.float32)

    check(multiply, ours=["mm"])
