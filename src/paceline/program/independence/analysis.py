"""Proves that a program treats the rows of its batch independently, or says at which step it may not.

Each value is the same for every batch, or has one dimension along which the rows lie. Shapes show which that
is; the rules in `row_rules` say whether a step keeps the rows apart. A step without a rule is refused.
"""

from typing import Any

from paceline.program.independence.rules import Kind, Mixes, Rows, batch_dim, kind_of
from paceline.program.ir import operators
from paceline.program.ir.aliasing import RANDOM, Hazards
from paceline.program.ir.nodes import Block, Description, Form, Ref, Step, names_in
from paceline.program.ir.sizes import BATCH

Dims = dict[str, int | None]  # The dimension of each value's rows, if it has them.


def row_dims(description: Description) -> tuple[Dims, Dims]:
    """Of the inputs, and of the results. Raises `ValueError` unless rows are known to be independent."""
    block = description.block
    try:
        inputs = {name: batch_dim(block.inputs[name]) for name in names_in(description.arguments)}
        if not any(form.shape[:1] == [BATCH] for form in map(block.inputs.__getitem__, inputs)):
            raise Mixes("its batch size is fixed. The module may have turned it into a plain int")
        if any(dim is not None and block.inputs[name].shape[dim] != BATCH for name, dim in inputs.items()):
            raise Mixes("an input has several entries for each row")
        kinds = _follow(
            block, [None if inputs.get(name) is None else _whole(block.inputs[name]) for name in block.inputs]
        )
        results: Dims = {}
        for name in names_in(block.results):
            kind = kinds[name]
            if kind is not None and not (isinstance(kind, Rows) and kind.outer == 1 and not kind.numbering):
                raise Mixes(f"its result {name} does not hold one row after another")
            results[name] = kind.dim if kind else None
        if all(dim is None for dim in results.values()):
            raise Mixes("none of its results has rows")
    except Mixes as reason:
        raise ValueError(f"This program is not known to treat rows independently: {reason}.") from None
    return inputs, results


def _whole(form: Form) -> Rows:
    return Rows(form.shape.index(BATCH))


def _follow(block: Block, inputs: list[Kind]) -> dict[str, Kind]:
    hazards, forms = Hazards(block), block.forms()
    kinds = dict(zip(block.inputs, inputs, strict=True))
    for step, _, writes in hazards.needed_for(names_in(block.results)):
        try:
            if changed := hazards.outside.intersection(writes):
                raise Mixes(f"changes {min(changed)}, which would happen on one worker only", needs_eval=True)
            if RANDOM in writes and not step.blocks and operators.family(step.op):
                raise Mixes("draws random numbers", needs_eval=True)
            kinds[step.name] = _of_control(step, kinds) if step.blocks else kind_of(step, kinds, forms)
        except Mixes as reason:
            advice = ". Capture it in eval mode" if reason.needs_eval else ""
            raise Mixes(f"`{step}` {reason}{advice}") from None
    return kinds


def _of_control(step: Step, kinds: dict[str, Kind]) -> Kind:
    if any(kinds[name] is not None for name in names_in(step.kwargs)):
        raise Mixes("branches on the batch")
    inputs = [kinds[each.name] if isinstance(each, Ref) else None for each in step.args]
    outcomes: list[Any] = []
    for block in step.blocks:
        try:
            inner = _follow(block, inputs)
        except Mixes as reason:
            raise Mixes(f"holds a block in which {reason}") from None
        results = block.results if isinstance(block.results, list | tuple) else [block.results]
        outcomes.append([inner[each.name] if isinstance(each, Ref) else None for each in results])
    if step.op == "while_loop":
        if outcomes[0] != [None]:
            raise Mixes("loops for as long as the batch decides")
        outcomes[0] = inputs[: step.kwargs["carried"]]
    if outcomes[0] != outcomes[-1]:
        raise Mixes("does not always leave the rows in the same place")
    return outcomes[0]
