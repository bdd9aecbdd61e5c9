"""A program as data: blocks of steps, each of which names the one value that it gives.

These structs are what a program's file stores. A field whose stored name differs says so.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from msgspec import Struct, field
from torch import Tensor

from paceline.program.ir.sizes import Expression, to_text
from paceline.program.ir.trees import referenced_names
from paceline.values.format import DTYPE_NAMES

NUMBER = "number"


class ValueType(Struct, array_like=True):
    """A tensor's dtype and shape. Whatever is not a tensor has the dtype `NUMBER`."""

    dtype: str
    shape: list[Expression]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """The type of a real tensor."""
        return cls(DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), list(tensor.shape))

    def __str__(self) -> str:
        if self.dtype == NUMBER:
            return NUMBER
        return f"{self.dtype}[{', '.join(map(to_text, self.shape))}]"


class ProgramStep(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One operation of a program: `name = op(*args, **kwargs)`.

    Attributes:
        name: The name of its value, which is unique in the block.
        op: An operator such as `aten.add.Tensor`, or a key of `operators.PYTHON` or `operators.CONTROL_FLOW`.
        args: Its positional arguments, as trees. In control flow, the inputs of each of the `blocks`.
        kwargs: Its keyword arguments. In control flow, the settings that say how the blocks are run.
        types: The type of its value; or one for each member, if the value is a sequence.
        blocks: In control flow, the branches or the loop's condition and body.
    """

    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any] = {}
    types: list[ValueType] = field(default_factory=list, name="forms")
    blocks: list["Block"] = []

    def operands(self) -> list[str]:
        """The names of the values that it takes."""
        return referenced_names([self.args, self.kwargs])

    def __str__(self) -> str:
        """A worker's fingerprint covers this text, so it cannot change."""
        op = self.op.removeprefix("aten.").removesuffix(".default")
        keywords = (f"{key}={value!r}" for key, value in sorted(self.kwargs.items()))
        return f"{self.name} = {op}({', '.join([*map(repr, self.args), *keywords])})"


class Block(Struct, forbid_unknown_fields=True):
    """A list of steps, which see only the block's own inputs and each other's values."""

    inputs: dict[str, ValueType]
    steps: list[ProgramStep]
    results: Any  # A tree.

    def all_steps(self) -> Iterator[ProgramStep]:
        """Its steps, and those of the blocks inside them."""
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.all_steps()

    def value_types(self) -> dict[str, list[ValueType]]:
        """The types of each input and of each step's value, by name."""
        of_inputs = {name: [value_type] for name, value_type in self.inputs.items()}
        return of_inputs | {step.name: step.types for step in self.steps}

    def lines(self, module_paths: Mapping[str, str]) -> Iterator[str]:
        """The block as text. `module_paths` has the submodule that gave each value, where that is known."""
        for step in self.steps:
            remarks = list(map(str, step.types))
            if step.name in module_paths:
                remarks.append(f"from {module_paths[step.name]}")
            yield f"{step}  # {', '.join(remarks)}" if remarks else str(step)
            for block in step.blocks:
                yield f"    block({', '.join(block.inputs)}):"
                for line in block.lines({}):
                    yield f"        {line}"
        yield f"return {self.results!r}"


class ProgramIR(Struct, forbid_unknown_fields=True, kw_only=True):
    """All of a program but its weights' tensors.

    Attributes:
        block: The steps. Its inputs are the weights, and the tensors in the arguments.
        arguments: The tree that each argument of a call must match, by the argument's name.
        weight_paths: For each input of the block that is a weight, its path in the module.
        guards: What tracing assumed of the free sizes. A call for which one is false is refused.
        module_outputs: For each submodule that gave one tensor, by path, that value's name.
        training: Whether the module was captured in train mode.
    """

    block: Block
    arguments: dict[str, Any]
    weight_paths: dict[str, str] = field(name="weights")
    guards: list[Expression] = field(name="conditions")
    module_outputs: dict[str, str] = field(name="modules")
    training: bool
