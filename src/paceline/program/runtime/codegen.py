"""Compiles steps to one Python function, which is as quick as the code that they were traced from.

The generated source holds only names made here: `v0`, `v1`... for values, and `c0`, `c1`... for all else.
Whatever a program says reaches the function as an object, never as text, so a file cannot inject code.

    def routine(v0):
     try:
      v1 = c3(v0, c1[c2]); del v0
      return v1
     except Exception as error:
      note_step(error)
      raise
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from paceline._torch.module_state import TensorSlot
from paceline.program.ir.nodes import Block, ProgramStep, ValueType
from paceline.program.ir.trees import AttributeDict, ValueRef, referenced_names
from paceline.program.runtime import dispatch
from paceline.values.format import DTYPES

_ARITHMETIC = {f"aten.{name}{suffix}.Tensor" for name in ("add", "sub", "mul", "div") for suffix in ("", "_")}


def compile_block(block: Block, weights: Mapping[str, TensorSlot] = {}) -> Callable[..., Any]:
    """A function that runs the block's steps in order. It takes the inputs that are not `weights`."""
    builder = FunctionBuilder(block.value_types(), weights)
    parameters = [builder.expression(ValueRef(name)) for name in block.inputs if name not in weights]
    for step in block.steps:
        builder.add_step(step)
    return builder.build(parameters, block.results)


class _SourceLine(NamedTuple):
    """A statement of the generated function, and the step that it performs, if any."""

    text: str
    step: ProgramStep | None


class FunctionBuilder:
    """A function under construction. It drops each value after the last line that needs it.

    Args:
        value_types: The types of the block's values, by name.
        weights: Where to find those values that are weights. Each call of the function looks them up.
    """

    def __init__(self, value_types: Mapping[str, list[ValueType]], weights: Mapping[str, TensorSlot]) -> None:
        self._value_types = value_types
        self._weights = weights
        self._globals: dict[str, Any] = {"AttributeDict": AttributeDict}
        self._locals: dict[str, str] = {}  # By the value's name.
        self._last_use: dict[str, int] = {}  # For each local, the index of a line.
        self._lines: list[_SourceLine] = []

    def add_step(self, step: ProgramStep) -> None:
        """Add the line that performs `step`."""
        arguments = []
        if step.blocks:
            arguments.append(self._constant([compile_block(block) for block in step.blocks]))
        arguments += map(self.expression, self._with_scalar_as_tensor(step))
        if step.kwargs:
            arguments.append(f"**{self.expression(step.kwargs)}")
        function = self._constant(dispatch.callable_for(step))
        self.add_line(f"{self.expression(ValueRef(step.name))} = {function}({', '.join(arguments)})", step)

    def add_line(self, text: str, step: ProgramStep | None = None) -> None:
        """Add a statement. If it raises, a note on the error names `step`."""
        self._lines.append(_SourceLine(text, step))

    def expression(self, tree: Any) -> str:
        """The source that builds `tree`, for use in the next line that is added."""
        if isinstance(tree, ValueRef):
            return self._value(tree.name)
        if not referenced_names(tree):
            return self._constant(tree)
        if isinstance(tree, dict):
            pairs = ", ".join(f"{self._constant(key)}: {self.expression(item)}" for key, item in tree.items())
            return f"AttributeDict({{{pairs}}})" if isinstance(tree, AttributeDict) else f"{{{pairs}}}"
        items = "".join(f"{self.expression(item)}, " for item in tree)
        return f"({items})" if isinstance(tree, tuple) else f"[{items}]"

    def build(self, parameters: Iterable[str], results: Any = None) -> Callable[..., Any]:
        """Compile the lines into a function of `parameters`, which returns the tree `results`."""
        returned = self.expression(results)
        dead_after = defaultdict(list)
        for local, index in self._last_use.items():
            dead_after[index].append(local)

        source = [f"def routine({', '.join(parameters)}):", " try:"]
        steps_by_line_number = {}
        for index, (text, step) in enumerate(self._lines):
            deletion = f"; del {', '.join(dead_after[index])}" if index in dead_after else ""
            source.append(f"  {text}{deletion}")
            steps_by_line_number[len(source)] = step
        source += [f"  return {returned}", " except Exception as error:", "  note_step(error)", "  raise"]

        def note_step(error: Any) -> None:
            if step := steps_by_line_number.get(error.__traceback__.tb_lineno):
                error.add_note(f"In the program's step {step}")

        namespace = self._globals | {"note_step": note_step}
        exec(compile("\n".join(source), "<program>", "exec"), namespace)
        return namespace.pop("routine")

    def _value(self, name: str) -> str:
        if name in self._weights:
            slot = self._weights[name]
            return f"{self._constant(slot.tensors)}[{self._constant(slot.key)}]"
        local = self._locals.setdefault(name, f"v{len(self._locals)}")
        self._last_use[local] = len(self._lines)
        return local

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def _with_scalar_as_tensor(self, step: ProgramStep) -> Sequence[Any]:
        """In `x + 1`, PyTorch spends more on making a tensor of 1 than on a small sum. So it is made once."""
        if step.op not in _ARITHMETIC or len(step.args) != 2:
            return step.args
        tensor, scalar = step.args
        if type(scalar) not in (int, float) or not isinstance(tensor, ValueRef):
            return step.args
        types = self._value_types[tensor.name]
        if not types or not types[0].shape or types[0].dtype not in ("float32", "float64"):
            return step.args
        with torch.inference_mode(False):
            return tensor, torch.tensor(scalar, dtype=DTYPES[types[0].dtype], device="cpu")
