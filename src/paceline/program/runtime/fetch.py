"""The pass behind `program(..., fetch=...)`: makes a block return values of the caller's choice."""

import difflib
from collections.abc import Mapping

from msgspec.structs import replace

from paceline.program.ir.aliasing import AliasAnalysis
from paceline.program.ir.nodes import NUMBER, Block, ProgramIR, ProgramStep
from paceline.program.ir.trees import ValueRef

Fetch = str | tuple[str, ...]


def fetchable_names(ir: ProgramIR) -> list[str]:
    """The name of each value, and the path of each submodule that gave one tensor."""
    return [*ir.block.value_types(), *ir.module_outputs]


def block_returning(ir: ProgramIR, fetch: Fetch, input_aliases: Mapping[str, str]) -> Block:
    """The program's block, changed to return one value by its name, or a dict of several.

    Raises:
        KeyError: The program has no such value.
    """
    requested = [fetch] if isinstance(fetch, str) else fetch
    names = {key: ir.module_outputs.get(key, key) for key in requested}
    value_types = ir.block.value_types()
    for name in names.values():
        if name not in value_types:
            near = difflib.get_close_matches(str(name), fetchable_names(ir))
            advice = f"Is it {' or '.join(map(repr, near))}?" if near else "See its .names, or print it."
            raise KeyError(f"The program has no value {name!r}. {advice}")
    steps, copies = _with_copies(ir.block, set(names.values()), input_aliases)
    results = {key: ValueRef(copies.get(name, name)) for key, name in names.items()}
    return replace(ir.block, steps=steps, results=results[fetch] if isinstance(fetch, str) else results)


def _with_copies(
    block: Block, fetched: set[str], input_aliases: Mapping[str, str]
) -> tuple[list[ProgramStep], dict[str, str]]:
    """The steps, with a copy of each fetched tensor that a later step changes; and the copies' names."""
    value_types = block.value_types()
    aliasing = AliasAnalysis(block, input_aliases)
    reversed_steps: list[ProgramStep] = []
    written_later: set[str] = set()
    copies: dict[str, str] = {}

    def copy_if_needed(name: str) -> None:
        types = value_types[name]
        is_tensor = len(types) == 1 and types[0].dtype != NUMBER
        if name in fetched and is_tensor and not written_later.isdisjoint(aliasing.memory_of([name])):
            copies[name] = f"copy of {name}"
            reversed_steps.append(
                ProgramStep(copies[name], "aten.clone.default", [ValueRef(name)], types=types)
            )

    for access in reversed(aliasing.accesses):
        copy_if_needed(access.step.name)
        reversed_steps.append(access.step)
        written_later.update(access.writes)
    for name in block.inputs:
        copy_if_needed(name)
    return reversed_steps[::-1], copies
