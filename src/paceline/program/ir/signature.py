"""Checks a call of a program against what the capture assumed."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from paceline.program.ir.nodes import ProgramIR, ValueType
from paceline.program.ir.sizes import evaluate, to_text
from paceline.program.ir.trees import ValueRef, match, referenced_names


class InputSignature:
    """The arguments that a program takes: their structure, their tensors' types, and the guards on sizes.

    Attributes:
        input_types: The type of each tensor in the arguments, by name, in the order of the block's inputs.
    """

    def __init__(self, ir: ProgramIR) -> None:
        self.input_types = {name: ir.block.inputs[name] for name in referenced_names(ir.arguments)}
        self._arguments = ir.arguments
        self._guards = ir.guards
        self._is_flat = all(isinstance(tree, ValueRef) for tree in ir.arguments.values())

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
        """The tensors in a call's arguments, in the order of `input_types`.

        Raises:
            TypeError: The arguments have another structure than at the capture.
            ValueError: One that is not a tensor has another value.
        """
        if kwargs or not self._is_flat or len(args) != len(self._arguments):
            given = dict(zip(self._arguments, args, strict=False)) | dict(kwargs)
            if len(given) != len(args) + len(kwargs) or given.keys() != self._arguments.keys():
                raise TypeError(
                    f"The program takes ({', '.join(self._arguments)}), as at the capture, and was given "
                    f"{len(args)} by position and {list(kwargs) or 'none'} by name."
                )
            args = [leaf for name, tree in self._arguments.items() for leaf in match(tree, given[name], name)]
        for index, value in enumerate(args):
            if not isinstance(value, Tensor):
                name = list(self.input_types)[index]
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}.")
        return args

    def bind_sizes(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        """The free sizes of these inputs, by name.

        Raises:
            ValueError: An input has another type, or a guard fails.
        """
        inputs = list(zip(self.input_types, self.input_types.values(), tensors, strict=True))
        sizes: dict[str, int] = {}
        for _, expected, tensor in inputs:
            for size, actual in zip(expected.shape, tensor.shape, strict=False):
                if isinstance(size, str):
                    sizes.setdefault(size, actual)
        # The numbers of dimensions come first: if one is wrong, some size may have no value.
        for name, expected, tensor in inputs:
            if tensor.dim() != len(expected.shape):
                raise _wrong_type(name, expected, tensor, sizes)
        for name, expected, tensor in inputs:
            shape = [evaluate(size, sizes) for size in expected.shape]
            if ValueType.of(tensor) != ValueType(expected.dtype, shape):
                raise _wrong_type(name, expected, tensor, sizes)
        guard = self.failed_guard(sizes)
        if guard is not None:
            raise ValueError(
                f"The module asked about its sizes, so the program holds only while {guard}{_show(sizes)}. "
                "Capture it again with such inputs, or branch with torch.cond."
            )
        return sizes

    def failed_guard(self, sizes: Mapping[str, int]) -> str | None:
        """The text of the first guard that is false at these sizes, or None."""
        for guard in self._guards:
            try:
                if not evaluate(guard, sizes):
                    return to_text(guard)
            except ZeroDivisionError:
                return to_text(guard)
        return None

    def __str__(self) -> str:
        return ", ".join(
            f"{name}: {self.input_types[tree.name]}" if isinstance(tree, ValueRef) else f"{name} = {tree!r}"
            for name, tree in self._arguments.items()
        )


def _wrong_type(name: str, expected: ValueType, tensor: Tensor, sizes: Mapping[str, int]) -> ValueError:
    return ValueError(
        f"{name} must be {expected}{_show(sizes)}, and is {ValueType.of(tensor)}. The capture fixes each "
        "size that is not among its free_dims, or that the module turns into a plain int."
    )


def _show(sizes: Mapping[str, int]) -> str:
    if not sizes:
        return ""
    return f" (here {', '.join(f'{name} is {size}' for name, size in sizes.items())})"
