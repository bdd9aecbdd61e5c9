"""The ways in which a step can mix samples, and the refusals that name them."""

import enum
import sys
from types import FrameType
from typing import NamedTuple

from torch import nn

from paceline.util import callsite

_INEXACT = (
    "Or pass exact=False to ParallelExecutor, to let each worker's share stand for the batch, as in DDP."
)
_TIME_MAJOR = (
    "If the batch's tensors are time-major, name their dimension of samples, as in "
    "executor.batches(data, dim=1)."
)
_SUM_FIRST = (
    "Sum first and divide afterwards, as in (each * w).sum() / w.sum(), or use the joint batch's number: "
    "executor.batch_size for its size, executor.sum for a total."
)
_JOINT_BACKWARD = "Call executor.backward(loss) in its place, or loop over the loader itself on all ranks."
_MAX_MODULES = 8


class Reason(enum.Enum):
    """What an operator did, as the predicate of a sentence."""

    PAIRS = "combines the values of different samples"
    ACROSS = "works across the samples, and is not a sum over them"
    SEQUENCE = "runs along the dimension in which the batch was split, as if its samples were a sequence"
    STATISTIC = "applies a statistic of the batch to each sample"
    SIZE = "applies a size or a total of the batch to each sample"
    POSITION = "treats samples differently by their position in the batch"
    GRADIENT = "gives a gradient that is summed over this worker's samples only"
    OWN_BACKWARD = "leaves gradients in the parameters that are summed over this worker's samples only"
    MEAN_GRADIENT = "differentiates a mean, so that each gradient is divided by the size of the share"
    ORDER = "joins rows that are not in the samples' order, and so puts them in another than one process has"
    COLLECTIVE = "reduces a value over the workers, which the executor does as well"


class SamplesMix(Exception):
    """Raised by a rule whose operator makes one sample's result depend on another sample."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.value)
        self.reason = reason


class Site(NamedTuple):
    """Where the program called an operator."""

    operator: str
    line: str
    modules: tuple[nn.Module, ...]  # Those whose methods were running, from the innermost outwards.

    @classmethod
    def here(cls, operator: str) -> "Site":
        """The site of the operator that is running."""
        modules: list[nn.Module] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and len(modules) < _MAX_MODULES:
            code = frame.f_code
            if code.co_name == "forward" and code.co_argcount:
                owner = callsite.local_variables(frame).get(code.co_varnames[0])
                if isinstance(owner, nn.Module):
                    modules.append(owner)
            frame = frame.f_back
        return cls(operator, callsite.caller(), tuple(modules))


class Mixing(NamedTuple):
    """The first operator that mixed samples on the way to a value."""

    reason: Reason
    site: Site


def loss_refusal(mixing: Mixing, model: nn.Module) -> str:
    """The text that refuses a loss which depends on `mixing`."""
    site = mixing.site
    problem = (
        f"The loss would differ from one process's, since each worker has only its share of the batch: "
        f"`{site.operator}` {mixing.reason.value}.\n  At {site.line}"
    )
    return f"{problem}\n{_remedy(mixing, model)} {_INEXACT}"


def kept_gradient_refusal(mixing: Mixing) -> str:
    """The text that refuses a step, after a loop has kept something of its own backward passes' gradients."""
    return (
        "An earlier loop has kept values that differ from one process's, since each worker has only its "
        f"share of the batch: `backward` {mixing.reason.value}.\n  At {mixing.site.line}\n"
        f"{_JOINT_BACKWARD} {_INEXACT}"
    )


def skip_refusal(share: int, joint: int, bound: float) -> str:
    """The text that refuses the running line, which skips a batch by the size of its share."""
    return (
        f"{callsite.caller()} compares {share}, the size of a worker's share, with {bound:g}. The joint "
        f"batch has {joint} samples, so one process would take the other branch. "
        f"Compare executor.batch_size. {_INEXACT}"
    )


def state_refusal(name: str, site: Site | None, model: nn.Module) -> str:
    """The text that refuses a write, at `site`, of the share's values into a parameter or buffer."""
    writer = _innermost(site, model) if site else name.rpartition(".")[0]
    place = f"\n  At {site.line}" if site else ""
    remedy = "Pass the tensors that this line uses through paceline.gather first"
    if writer is not None:
        remedy = (
            f"Call {_whole_batch(writer, model)} before the executor is made, so that it sees the whole batch"
        )
    return (
        f"`{name}` would differ from one process's: the step computes it from the batch, and each worker has "
        f"only its share.{place}\n{remedy}. {_INEXACT}"
    )


def _innermost(site: Site, model: nn.Module) -> str | None:
    """The name of the model's smallest module whose `forward` was running at a site, if any was."""
    names = {id(module): name for name, module in model.named_modules()}
    return next((names[id(module)] for module in site.modules if id(module) in names), None)


def _remedy(mixing: Mixing, model: nn.Module) -> str:
    if mixing.reason is Reason.COLLECTIVE:
        return "Drop the collective and use this worker's own value, or take the total with executor.sum."
    if mixing.reason is Reason.ORDER:
        return (
            "Gather first, and reorder or concatenate afterwards: for two views of each sample, "
            "torch.cat([paceline.gather(view) for view in z.chunk(2)])."
        )
    if mixing.reason is Reason.MEAN_GRADIENT:
        return "Differentiate the sum over the samples, and divide the gradient by executor.batch_size."
    if mixing.reason is Reason.OWN_BACKWARD:
        return _JOINT_BACKWARD
    if mixing.reason is Reason.GRADIENT:
        return "Compute that loss from tensors joined by paceline.gather, the model's inputs included."
    remedy = "Pass the tensors that this line uses through paceline.gather first"
    name = _innermost(mixing.site, model)
    if name is not None:
        remedy += f", or call {_whole_batch(name, model)} before the executor is made"
    if mixing.reason in (Reason.SEQUENCE, Reason.SIZE):
        first = _SUM_FIRST if mixing.reason is Reason.SIZE else _TIME_MAJOR
        return f"{first} Otherwise {remedy[0].lower()}{remedy[1:]}."
    if mixing.reason is Reason.POSITION:
        return f"{remedy}. {_TIME_MAJOR}"
    return f"{remedy}."


def _whole_batch(name: str, model: nn.Module) -> str:
    path = "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in name.split(".") if part)
    return f"paceline.whole_batch(model{path}), on the {type(model.get_submodule(name)).__name__},"
