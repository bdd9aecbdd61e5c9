"""Turns steps into one Python function, which is as quick as the code that they were traced from.

Its source holds only names made here. Whatever a program says reaches it as an object, never as text.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from paceline.program.ir import operators
from paceline.program.ir.nodes import Block, Form, Record, Ref, Step, names_in
from paceline.values.format import DTYPES

Place = tuple[dict[str, Any], str]  # Where a module keeps a weight.

_ARITHMETIC = {f"aten.{name}{end}.Tensor" for name in ("add", "sub", "mul", "div") for end in ("", "_")}


class Routine:
    """A function under construction. Each value is dropped after the last line that needs it."""

    def __init__(self, forms: Mapping[str, list[Form]], weights: Mapping[str, Place]) -> None:
        self._forms, self._weights = forms, weights
        self._objects: dict[str, Any] = {"Record": Record}
        self._locals: dict[str, str] = {}
        self._lines: list[tuple[str, Step | None]] = []
        self._last_use: dict[str, int] = {}

    def step(self, step: Step) -> None:
        arguments = [self._constant(list(map(of_block, step.blocks)))] if step.blocks else []
        arguments += map(self.expression, self._folded(step))
        if step.kwargs:
            arguments.append(f"**{self.expression(step.kwargs)}")
        call = f"{self._constant(operators.function(step))}({', '.join(arguments)})"
        self.line(f"{self.expression(Ref(step.name))} = {call}", step)

    def line(self, text: str, step: Step | None = None) -> None:
        self._lines.append((text, step))

    def expression(self, tree: Any) -> str:
        """For the next line."""
        if isinstance(tree, Ref):
            if tree.name in self._weights:
                return "{}[{}]".format(*map(self._constant, self._weights[tree.name]))
            local = self._locals.setdefault(tree.name, f"v{len(self._locals)}")
            self._last_use[local] = len(self._lines)
            return local
        if not names_in(tree):
            return self._constant(tree)
        if isinstance(tree, dict):
            pairs = ", ".join(f"{self._constant(key)}: {self.expression(item)}" for key, item in tree.items())
            return f"Record({{{pairs}}})" if isinstance(tree, Record) else f"{{{pairs}}}"
        items = "".join(f"{self.expression(item)}, " for item in tree)
        return f"({items})" if isinstance(tree, tuple) else f"[{items}]"

    def function(self, parameters: Iterable[str], results: Any = None) -> Callable[..., Any]:
        returned = self.expression(results)
        spent: dict[int, list[str]] = {}
        for local, index in self._last_use.items():
            spent.setdefault(index, []).append(local)
        body = (
            f"  {text}; del {', '.join(spent[index])}" if index in spent else f"  {text}"
            for index, (text, _) in enumerate(self._lines)
        )
        head = [f"def routine({', '.join(parameters)}):", " try:"]
        tail = [f"  return {returned}", " except Exception as error:", "  blame(error)", "  raise"]
        steps = dict(zip(itertools.count(len(head) + 1), (step for _, step in self._lines)))

        def blame(error: Any) -> None:
            if step := steps.get(error.__traceback__.tb_lineno):
                error.add_note(f"In the program's step {step}")

        namespace = self._objects | {"blame": blame}
        exec(compile("\n".join([*head, *body, *tail]), "<program>", "exec"), namespace)
        return namespace.pop("routine")

    def _constant(self, value: Any) -> str:
        self._objects[name := f"c{len(self._objects)}"] = value
        return name

    def _folded(self, step: Step) -> Sequence[Any]:
        """In `x + 1`, PyTorch spends more on making a tensor of 1 than on a small sum. That is done once."""
        if step.op in _ARITHMETIC and len(step.args) == 2 and type(step.args[1]) in (int, float):
            tensor, number = step.args
            forms = self._forms[tensor.name] if isinstance(tensor, Ref) else []
            if forms and forms[0].shape and forms[0].dtype in ("float32", "float64"):
                with torch.inference_mode(False):
                    return tensor, torch.tensor(number, dtype=DTYPES[forms[0].dtype], device="cpu")
        return step.args


def of_block(block: Block, weights: Mapping[str, Place] = {}) -> Callable[..., Any]:
    """It takes the inputs that are not weights."""
    routine = Routine(block.forms(), weights)
    parameters = [routine.expression(Ref(name)) for name in block.inputs if name not in weights]
    for step in block.steps:
        routine.step(step)
    return routine.function(parameters, block.results)
