"""What each step reads and writes, from which the graph engine derives the order.

A value's name is a variable that is written once. The memory behind it is the variable of the value that
first had it: a step that reads a view reads that too, and one that works in place writes it.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, Block, Step, names_in
from paceline.program.ir.operators import family, is_among, words

RANDOM = "random state"  # Draws keep their order, so a seed gives what it gives eagerly.
CHECKS = "checks"

# An operation that is made of others may return its first operand, as dropout does, and not declare it.
_NEVER_A_VIEW = words("""
    clone cross_entropy_loss log_softmax pad scaled_dot_product_attention softmax
""").union(
    *(operators.BOUND_POINTWISE, operators.PRODUCTS, operators.LAYERS),
    *(operators.NORMS, operators.RECURRENT, operators.CELLS),
)
_UPDATES_STATISTICS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


class Effects(NamedTuple):
    changed: list[str]  # Operands that it writes to.
    viewed: list[str]  # Operands whose memory its value may share.
    others: list[str]  # `RANDOM` and `CHECKS`.


class Access(NamedTuple):
    step: Step
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Hazards:
    """`shared` names the memory of those inputs that may have it in common."""

    def __init__(self, block: Block, shared: Mapping[str, str] = {}) -> None:
        self._memory = {name: [shared.get(name, name)] for name in block.inputs}
        self.outside = set(self.memory_of(block.inputs))
        self.accesses = [self._access(step) for step in block.steps]
        self.written = {name for access in self.accesses for name in access.writes}

    def memory_of(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(memory for name in names for memory in self._memory[name]))

    def needed_for(self, results: list[str]) -> list[Access]:
        """Without the steps that affect neither those values nor anything outside."""
        needed, kept = {*results, *self.memory_of(results), *self.outside, RANDOM, CHECKS}, []
        for access in reversed(self.accesses):
            if not needed.isdisjoint(access.writes):
                needed.update(access.reads)
                kept.append(access)
        return kept[::-1]

    def _access(self, step: Step) -> Access:
        changed, viewed, others = effects(step)
        operands = step.operands()
        self._memory[step.name] = self.memory_of(viewed) or [step.name]
        reads = dict.fromkeys([*operands, *self.memory_of(operands)])
        return Access(step, tuple(reads), (step.name, *self.memory_of(changed), *others))


def effects(step: Step) -> Effects:
    if step.op in operators.CONTROL:
        return _of_control(step)
    if step.op in operators.PYTHON:
        return Effects([], step.operands() if step.op == "python.getitem" else [], [])
    op, given = operators.overload(step.op), operators.arguments(step)
    aliases = {each.name: each.alias_info for each in op._schema.arguments if each.alias_info}
    changed = names_in([given[name] for name, alias in aliases.items() if alias.is_write])
    viewed = names_in([given[name] for name in aliases])
    if given.get(_UPDATES_STATISTICS.get(family(step.op), "")):
        changed += names_in([given["running_mean"], given["running_var"]])
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    is_number = [form.dtype for form in step.forms] == [NUMBER]
    if not family(step.op):
        viewed = step.operands()
    elif family(step.op) == "_unsafe_view" or (
        is_composite and not (viewed or is_number or is_among(step.op, _NEVER_A_VIEW))
    ):
        viewed = next(filter(None, map(names_in, step.args)), [])
    is_off = any(given.get(switch) == 0 for switch in ("train", "training", "dropout", "dropout_p"))
    draws = torch.Tag.nondeterministic_seeded in op.tags and not is_off
    others = [RANDOM] if draws or not family(step.op) else []
    return Effects(changed, viewed, others if op._schema.returns else [*others, CHECKS])


def _of_control(step: Step) -> Effects:
    found = Effects([], names_in(step.args[: step.kwargs.get("carried", 0)]), [])
    for block in step.blocks:
        inner = Hazards(block)
        returned = set(inner.memory_of(names_in(block.results)))
        for name, operand in zip(block.inputs, step.args, strict=True):
            found.changed.extend(names_in(operand) if name in inner.written else ())
            found.viewed.extend(names_in(operand) if name in returned else ())
        found.others.extend(name for name in (RANDOM, CHECKS) if name in inner.written)
    return found
