"""The quicker callables compute what their operators do."""

import copy

import torch
from torch.testing import assert_close

from paceline.program.ir import operators
from paceline.program.ir.nodes import ProgramStep
from paceline.program.ir.trees import ValueRef
from paceline.program.runtime import dispatch


def test_each_binding_computes_what_its_operator_does():
    x, y, compared = torch.rand(3, 3), torch.rand(3, 3), 0
    samples = {"Tensor": y, "Optional[Tensor]": y, "number": 0.25, "Optional[number]": 0.25, "int": 1}
    samples |= {
        "List[int]": [1, 0],
        "Optional[List[int]]": [1],
        "List[Tensor]": [x, y],
        "float": 0.0,
        "bool": False,
    }
    for name in sorted({each.partition(".")[0] for each in dispatch._HAS_MATCHING_BINDING}):
        for packet in filter(None, (getattr(torch.ops.aten, name + end, None) for end in ("", "_"))):
            for op in filter(
                operators.is_storable, (str(getattr(packet, each)) for each in packet.overloads())
            ):
                declared = [each for each in operators.overload(op)._schema.arguments if not each.kwarg_only]
                args = [samples.get(str(each.type), each.default_value) for each in declared]
                args[0] = x if args[0] is y else args[0]
                try:
                    expected = operators.overload(op)(*copy.deepcopy(args))
                except (RuntimeError, IndexError, TypeError, ValueError):
                    continue
                function = dispatch.callable_for(
                    ProgramStep("", op, [ValueRef("") if a is x or a is y else a for a in args])
                )
                assert_close(function(*copy.deepcopy(args)), expected, equal_nan=True, msg=op)
                compared += 1
    assert compared > 200
