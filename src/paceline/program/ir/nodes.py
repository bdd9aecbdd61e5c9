"""A program as data: blocks of steps, each of which names the one value that it gives.

Arguments and results are trees of lists, tuples and dicts, whose leaves are constants and `Ref`s.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from paceline.program.ir.sizes import Expression, written

NUMBER = "number"


@dataclass(frozen=True)
class Ref:
    name: str

    def __repr__(self) -> str:
        return self.name


class Record(dict):
    """Stands for a result of the model's own class: read it by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has {', '.join(map(str, self))}, and no {name}.")
        return self[name]

    def __missing__(self, position: Any) -> Any:
        if isinstance(position, int | slice):
            return tuple(self.values())[position]
        raise KeyError(position)


class Form(Struct, array_like=True):
    """A tensor's dtype and shape, or with the dtype `NUMBER` anything else."""

    dtype: str
    shape: list[Expression]

    def __str__(self) -> str:
        return NUMBER if self.dtype == NUMBER else f"{self.dtype}[{', '.join(map(written, self.shape))}]"


class Step(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """`forms` has one entry, or one for each member of a value that is a sequence.

    In control flow, `args` are the inputs of each of the `blocks`, and `kwargs` say how those are run.
    """

    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any] = {}
    forms: list[Form] = []
    blocks: list["Block"] = []

    def operands(self) -> list[str]:
        return names_in([self.args, self.kwargs])

    def __str__(self) -> str:
        arguments = [
            *map(repr, self.args),
            *(f"{key}={value!r}" for key, value in sorted(self.kwargs.items())),
        ]
        return (
            f"{self.name} = {self.op.removeprefix('aten.').removesuffix('.default')}({', '.join(arguments)})"
        )


class Block(Struct, forbid_unknown_fields=True):
    """It sees only its own inputs."""

    inputs: dict[str, Form]
    steps: list[Step]
    results: Any

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.all_steps()

    def forms(self) -> dict[str, list[Form]]:
        return {name: [form] for name, form in self.inputs.items()} | {s.name: s.forms for s in self.steps}

    def lines(self, modules: Mapping[str, str]) -> Iterator[str]:
        for step in self.steps:
            remarks = [
                *map(str, step.forms),
                *([f"from {modules[step.name]}"] if step.name in modules else []),
            ]
            yield f"{step}  # {', '.join(remarks)}" if remarks else str(step)
            for block in step.blocks:
                yield f"    block({', '.join(block.inputs)}):"
                yield from (f"        {line}" for line in block.lines({}))
        yield f"return {self.results!r}"


class Description(Struct, forbid_unknown_fields=True):
    """All of a program but its weights."""

    block: Block
    arguments: dict[str, Any]  # The tree that each must match.
    weights: dict[str, str]  # The path in the module of each of the block's other inputs.
    conditions: list[Expression]  # What tracing assumed of the free sizes.
    modules: dict[str, str]  # The value that each submodule gave.
    training: bool


def names_in(tree: Any) -> list[str]:
    if isinstance(tree, list | tuple | dict):
        return [
            name for item in (tree.values() if isinstance(tree, dict) else tree) for name in names_in(item)
        ]
    return [tree.name] if isinstance(tree, Ref) else []


def filled(tree: Any, value_of: Callable[[str], Any]) -> Any:
    if isinstance(tree, dict):
        return type(tree)({key: filled(item, value_of) for key, item in tree.items()})
    if isinstance(tree, list | tuple):
        return type(tree)([filled(item, value_of) for item in tree])
    return value_of(tree.name) if isinstance(tree, Ref) else tree


def matched(tree: Any, given: Any, where: str) -> Iterator[Any]:
    """What `given` has in the place of each `Ref`. All else must be as in `tree`."""
    if isinstance(tree, Ref):
        yield given
    elif isinstance(tree, dict):
        if not isinstance(given, Mapping) or given.keys() != tree.keys():
            raise TypeError(f"{where} must be a dict with the keys {list(tree)}, as at the capture.")
        for key, item in tree.items():
            yield from matched(item, given[key], f"{where}[{key!r}]")
    elif isinstance(tree, list | tuple):
        if not isinstance(given, list | tuple) or len(given) != len(tree):
            raise TypeError(f"{where} must be a list or tuple of {len(tree)}, as at the capture.")
        for index, item in enumerate(tree):
            yield from matched(item, given[index], f"{where}[{index}]")
    elif type(given) is not type(tree) or given != tree:
        raise ValueError(f"{where} was fixed at {tree!r} by the capture, and cannot be {given!r:.80}.")
