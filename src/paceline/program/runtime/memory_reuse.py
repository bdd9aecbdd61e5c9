"""Where no gradient is recorded, an elementwise step can write over a temporary that nothing else reads."""

from collections import Counter

from msgspec.structs import replace

from paceline.program.ir import operators
from paceline.program.ir.nodes import Block, Ref, Step, names_in
from paceline.program.ir.operators import family, words
from paceline.program.ir.sizes import UNKNOWN, mentioned

_UNARY = words("abs clamp cos exp gelu hardtanh leaky_relu neg relu rsqrt sigmoid silu sin sqrt tanh")
_IN_PLACE = {
    f"aten.{name}.{variant}": f"aten.{name}_.{variant}"
    for names, variant in [(_UNARY, "default"), (words("add div mul sub"), "Tensor")]
    for name in names
}
_GIVES_NEW_MEMORY = operators.PRODUCTS | words("batch_norm conv1d conv2d conv3d embedding layer_norm")
_DTYPES = ("float16", "bfloat16", "float32", "float64")


def reusing(block: Block) -> Block:
    """Under autocast the recorded dtypes do not hold, and neither does this."""
    if _may_drop_a_free_size(block):
        return block
    uses = Counter([*(name for step in block.steps for name in step.operands()), *names_in(block.results)])
    spare = {
        step.name: step.forms
        for step in block.steps
        if uses[step.name] == 1 and (step.op in _IN_PLACE or _is_new(step))
    }

    def fits(step: Step) -> bool:
        if step.op not in _IN_PLACE or not step.args or not isinstance(first := step.args[0], Ref):
            return False
        return spare.get(first.name) == step.forms and all(
            form.dtype in _DTYPES and UNKNOWN not in mentioned(["Mul", *form.shape]) for form in step.forms
        )

    steps = [replace(step, op=_IN_PLACE[step.op]) if fits(step) else step for step in block.steps]
    return replace(block, steps=steps)


def _may_drop_a_free_size(block: Block) -> bool:
    """Where `squeeze` finds that size to be 1, the recorded shapes of later steps do not hold."""
    forms = block.forms()
    for step in block.steps:
        if family(step.op) == "squeeze":
            given = operators.arguments(step)
            shape = forms[given["self"].name][0].shape
            dims = given.get("dim", range(len(shape)))
            if shape and any(type(shape[dim]) is not int for dim in ([dims] if type(dims) is int else dims)):
                return True
    return any(_may_drop_a_free_size(inner) for step in block.steps for inner in step.blocks)


def _is_new(step: Step) -> bool:
    name, _, variant = step.op.removeprefix("aten.").partition(".")
    return name == family(step.op) and name in _GIVES_NEW_MEMORY and "out" not in variant
