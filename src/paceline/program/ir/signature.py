"""Checks a call against what the capture assumed."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from paceline.program.ir.nodes import Description, Form, Ref, matched, names_in
from paceline.program.ir.sizes import evaluated, written
from paceline.values.format import DTYPE_NAMES


class Signature:
    def __init__(self, description: Description) -> None:
        self._arguments, self._conditions = description.arguments, description.conditions
        self.forms = {name: description.block.inputs[name] for name in names_in(self._arguments)}
        self._is_flat = all(isinstance(tree, Ref) for tree in self._arguments.values())

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
        """In the order of the block's inputs."""
        if kwargs or not self._is_flat or len(args) != len(self._arguments):
            given = dict(zip(self._arguments, args, strict=False)) | dict(kwargs)
            if len(given) != len(args) + len(kwargs) or given.keys() != self._arguments.keys():
                raise TypeError(
                    f"The program takes ({', '.join(self._arguments)}), as at the capture, and was given "
                    f"{len(args)} by position and {list(kwargs) or 'none'} by name."
                )
            args = [
                leaf for name, tree in self._arguments.items() for leaf in matched(tree, given[name], name)
            ]
        for index, value in enumerate(args):
            if not isinstance(value, Tensor):
                raise TypeError(f"{list(self.forms)[index]} must be a tensor, not {type(value).__name__}.")
        return args

    def sizes(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        """The free sizes of these inputs. A `ValueError` says how they do not fit."""
        pairs, sizes = list(zip(self.forms.items(), tensors, strict=True)), dict[str, int]()
        for (_, form), tensor in pairs:
            for size, actual in zip(form.shape, tensor.shape, strict=False):
                if isinstance(size, str):
                    sizes.setdefault(size, actual)
        misshapen = [pair for pair in pairs if pair[1].dim() != len(pair[0][1].shape)]
        for (name, form), tensor in misshapen or pairs:
            actual_form = Form(DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), list(tensor.shape))
            if misshapen or actual_form != Form(form.dtype, [evaluated(size, sizes) for size in form.shape]):
                raise ValueError(
                    f"{name} must be {form}{_where(sizes)}, and is {actual_form}. The capture fixes each "
                    "size that is not among its free_dims, or that the module turns into a plain int."
                )
        if (broken := self.broken_condition(sizes)) is not None:
            raise ValueError(
                f"The module asked about its sizes, so the program holds only while {broken}{_where(sizes)}. "
                "Capture it again with such inputs, or branch with torch.cond."
            )
        return sizes

    def broken_condition(self, sizes: Mapping[str, int]) -> str | None:
        for condition in self._conditions:
            try:
                if not evaluated(condition, sizes):
                    return written(condition)
            except ZeroDivisionError:
                return written(condition)
        return None

    def __str__(self) -> str:
        def shown(tree: Any) -> str:
            return f": {self.forms[tree.name]}" if isinstance(tree, Ref) else f" = {tree!r}"

        return ", ".join(name + shown(tree) for name, tree in self._arguments.items())


def _where(sizes: Mapping[str, int]) -> str:
    return f" (here {', '.join(f'{name} is {size}' for name, size in sizes.items())})" if sizes else ""
