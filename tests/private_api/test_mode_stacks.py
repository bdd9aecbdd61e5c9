import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from paceline._torch.operators import mode_stacks


def recording(make_mode, seen):
    def handler(function, args, kwargs):
        seen.append(function)
        return function(*args, **kwargs)

    return make_mode(handler)


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def test_a_dispatch_mode_outlasts_the_block_that_it_was_inserted_in():
    seen, x = [], torch.ones(2, 2)
    mode = recording(mode_stacks.dispatch_mode, seen)
    with FlopCounterMode(display=False) as counter:
        mode.insert()
        x @ x
    x.sin()
    with FlopCounterMode(display=False):
        assert mode.remove()
    x.cos()
    assert not mode.remove()
    assert seen == [torch.ops.aten.mm.default, torch.ops.aten.sin.default]
    assert counter.get_total_flops() == 16


def test_a_function_mode_lies_above_the_default_device_and_below_other_modes():
    seen, x = [], torch.ones(2)
    mode = recording(mode_stacks.function_mode, seen)
    torch.set_default_device("cpu")
    with torch.device("cpu"), Passing():
        mode.insert()
    torch.set_default_device(None)
    torch.sin(x)
    with Passing(), torch.device("cpu"):
        assert mode.remove()
    torch.cos(x)
    assert torch.sin in seen
    assert torch.cos not in seen


def test_function_modes_are_off_in_a_block_and_come_back_in_their_order():
    seen = []

    def noting(name):
        def handler(function, args, kwargs):
            seen.append(name)
            return function(*args, **kwargs)

        return mode_stacks.function_mode(handler)

    x = torch.ones(1)
    upper, lower = noting("upper"), noting("lower")
    upper.insert()
    lower.insert()
    try:
        with mode_stacks.function_modes_off():
            assert not torch.overrides.has_torch_function((x,))
        x.neg()
    finally:
        upper.remove()
        lower.remove()
    assert seen == ["upper", "lower"]
