"""What this rank holds in the current turn of each open loop over `batches`."""

import contextlib
import inspect
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.errors import PacelineError
from paceline.executor.data.row_order import Placement

GATHER_ADVICE = (
    "Ranks have shares by length, so a rank's own rows do not start at rank * len(x) among the gathered "
    "ones. Gather all that the loss compares, queries too, and use executor.fetch for metrics. Or pass "
    "cost=False to executor.batches."
)


class Share(NamedTuple):
    """This rank's part of a joint batch."""

    batch: Any  # Or its indices, before it is loaded.
    is_filler: bool
    samples: int | None  # None where the batch does not tell.
    placement: Placement | None = None  # None for shares in order.
    joint_samples: int = 0  # Where a loader's indices are split.


@dataclass(eq=False)
class Turn:
    is_filler: bool = False
    samples: int | None = None  # None where the batch does not tell.
    is_used: bool = False  # By a step or a fetch.
    had_filler: bool = False  # In any turn of this loop so far.
    had_unused_filler: bool = False
    placement: Placement | None = None
    gathered: set[bool] = field(default_factory=set)  # Whether each gathered float tensor needs a gradient.


_open: list[Turn] = []
_ended = Turn()  # Of the loop that ended last.
_iterators: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()

begun = 0  # Turns of all loops: the same on every rank that is at the same batch.
passes = 0  # Backward passes of all executors.

# Whether a forward pass has mixed the ranks' samples, so that this rank's gradient may matter to the others
# although its own loss counts for nothing.
entangled = False


@contextlib.contextmanager
def loop() -> Iterator[Turn]:
    global _ended
    turn = Turn()
    _open.append(turn)
    try:
        yield turn
    finally:
        _open.remove(turn)
        turn.had_unused_filler |= turn.is_filler and not turn.is_used
        _ended = turn


def register(iterator: Generator[Any, None, None]) -> Iterator[Any]:
    """Count an iterator among the `loops` from now on, before its first turn."""
    _iterators.add(iterator)
    return iterator


def loops() -> int:
    """How many loops are open or about to begin."""
    return sum(inspect.getgeneratorstate(iterator) != inspect.GEN_CLOSED for iterator in _iterators)


def begin(turn: Turn, share: Share) -> None:
    global begun
    begun += 1
    turn.had_unused_filler |= turn.is_filler and not turn.is_used
    turn.is_filler, turn.samples, turn.is_used = share.is_filler, share.samples, False
    turn.had_filler |= share.is_filler
    turn.placement = share.placement
    turn.gathered.clear()
    _open.remove(turn)
    _open.append(turn)


def is_open() -> bool:
    return bool(_open)


def samples() -> int | None:
    """The size of this rank's batch, if every open loop tells the same."""
    sizes = {turn.samples for turn in _open}
    return sizes.pop() if len(sizes) == 1 else None


def is_filler() -> bool:
    """Of the loop that advanced last."""
    return bool(_open) and _open[-1].is_filler


def placement() -> Placement | None:
    """Where the latest batch's samples stand in the joint batch, if ranks have shares by length."""
    return (_open[-1] if _open else _ended).placement


def note_gather(needs_gradient: bool) -> None:
    """Record that this turn has gathered floats, which a loss may compare with this rank's own."""
    if _open:
        _open[-1].gathered.add(needs_gradient)


def has_gathered() -> bool:
    """Whether this turn has gathered rows that need a gradient."""
    return bool(_open) and True in _open[-1].gathered


def use_for_rows() -> bool:
    """Whether rows to be joined are a filler's."""
    return _use(_ended.had_unused_filler, "fetch")


def use_for_loss(has_weight: bool) -> bool:
    """Whether a loss is a filler's. It cannot count for one loop's batch and not for another's."""
    if len(_open) > 1 and len({turn.is_filler for turn in _open}) > 1:
        raise PacelineError(
            "This step runs inside two loops over executor.batches, and only one of them has samples left "
            "for this rank. Use drop_last=True, or one loop over batches that hold both."
        )
    if _open and _open[-1].placement and _open[-1].gathered == {False}:
        raise PacelineError(f"This step follows a paceline.gather with no gradient. {GATHER_ADVICE}")
    return _use(_ended.had_filler and not has_weight, "step")


def _use(may_be_filler: bool, call: str) -> bool:
    if _open:
        _open[-1].is_used = True
    elif may_be_filler:
        raise PacelineError(
            f"This {call} comes after a loop over executor.batches that gave this rank a filler, which would "
            f"now count as real. Use each batch in its own turn: do not list, cycle or prefetch the batches."
        )
    return is_filler()


def position() -> int:
    """The number of the batch that the step under way is for, among those of all loops."""
    return begun


def has_cross_rank_grad() -> bool:
    """Whether a forward pass since the last `end_backward` has mixed the ranks' samples."""
    return entangled


def end_backward() -> None:
    """Call after each backward pass of an executor, even one that failed."""
    global entangled
    entangled = False
