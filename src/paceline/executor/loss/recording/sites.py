"""Recognises an operation of the program in later steps and on other ranks, by where it is called from."""

import dis
import functools
import os
import sys
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import xxhash

from paceline.executor.watch import ShareScaling
from paceline.util.callsite import describe, is_runtime
from paceline.util.syntax import span_at

_FRAMES = 3  # A helper such as `masked_mean` has another site for each of its callers.
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_MAX_SITES = 1 << 16  # A program may generate code without end.
_SHARED_SETS = ("without_grad", "ambiguous", "unlike_share_size", "looped", "selected", "calls", "watched")

# A site's number plus an operator's, and for an argument its position. It is the same in all processes.
Key = int


class CallSite:
    """The innermost instructions of the program's own frames, at a call of an operator."""

    def __init__(self, calls: list[tuple[CodeType, int]]) -> None:
        self._calls = calls  # This keeps the code objects alive, and so their ids unique.
        # Python calls from two neighbouring instructions as it specialises code, but at one position.
        places = [(os.path.basename(code.co_filename), span_at(code, offset)) for code, offset in calls]
        self.number = number_of(repr(places))

    def __str__(self) -> str:
        return describe((code.co_filename, span_at(code, offset).start[0]) for code, offset in self._calls)

    @functools.cached_property
    def literal(self) -> object:
        """The operand that is written out just before the operator, as in `x / 2`, or None."""
        earlier = self._instructions()[:-1]
        return earlier[-1].argval if earlier and earlier[-1].opname in _LITERALS else None

    @functools.cached_property
    def is_comparison(self) -> bool:
        """Whether the program compares here by an operator, and not through a function such as `max`."""
        return any(last.opname == "COMPARE_OP" for last in self._instructions()[-1:])

    def _instructions(self) -> list[dis.Instruction]:
        """Those of the innermost function, up to the one that is running."""
        calls = self._calls[:1]
        return [each for code, end in calls for each in dis.get_instructions(code) if each.offset <= end]


@dataclass
class SiteMemory:
    """What this process has learned about the program's operations.

    Attributes:
        is_sum: For the reductions that a watched step has seen, whether they run over samples.
        guessed_is_sum: The same for others, by their arguments.
        without_grad: The sums that a watched step has seen under `torch.no_grad()`.
        scalings: For the numbers that a watched step has seen to come from a share's size, how.
        is_count: For other numbers, what an earlier step has taken them for.
        guessed_counts: The numbers that a step has taken for counts, and no watched step has confirmed.
        ambiguous: The numbers that scale in several ways at one site, as in a loop over terms.
        unlike_share_size: The counts that have been seen to differ from the share's number of samples.
        looped: The sums and numbers that a loss has had from several iterations of a loop.
        selected: The sums over rows that the data has chosen, as by a mask.
        is_masked: Whether a sum has ever been seen to leave out values, as by zeros or by `selected` rows.
        overloads: For each sum of a watched step, its operator, and the type of its device.
        calls: The operators on sums that watched steps have seen.
        watched: The sums and numbers of the losses that watched steps have seen.
    """

    is_sum: dict[Key, bool] = field(default_factory=dict)
    guessed_is_sum: dict[Key, bool] = field(default_factory=dict)
    without_grad: set[Key] = field(default_factory=set)
    scalings: dict[Key, ShareScaling] = field(default_factory=dict)
    is_count: dict[Key, bool] = field(default_factory=dict)
    guessed_counts: set[Key] = field(default_factory=set)
    ambiguous: set[Key] = field(default_factory=set)
    unlike_share_size: set[Key] = field(default_factory=set)
    looped: set[Key] = field(default_factory=set)
    selected: set[Key] = field(default_factory=set)
    is_masked: dict[Key, bool] = field(default_factory=dict)
    overloads: dict[Key, tuple[str, str]] = field(default_factory=dict)
    calls: set[Key] = field(default_factory=set)
    watched: set[Key] = field(default_factory=set)

    def note_masked(self, key: Key, is_masked: bool) -> None:
        """Add one observation to `is_masked`."""
        self.is_masked[key] = is_masked or self.is_masked.get(key, False)

    def to_json(self) -> dict[str, Any]:
        """What other ranks need, since their shares may not have shown it."""
        return {
            "sums": [key for key, is_sum in self.is_sum.items() if is_sum],
            "sets": {name: list(getattr(self, name)) for name in _SHARED_SETS},
            "is_masked": list(self.is_masked.items()),
            "overloads": [[key, *overload] for key, overload in self.overloads.items()],
            "scalings": [[key, *scaling] for key, scaling in self.scalings.items()],
        }

    def merge(self, other: dict[str, Any]) -> None:
        """Add another rank's `to_json`."""
        self.is_sum.update(dict.fromkeys(other["sums"], True))
        for name, keys in other["sets"].items():
            getattr(self, name).update(keys)
        for key, is_masked in other["is_masked"]:
            self.note_masked(key, is_masked)
        self.overloads.update({key: (name, device) for key, name, device in other["overloads"]})
        self.scalings.update({key: ShareScaling(*scaling) for key, *scaling in other["scalings"]})

    def clear(self) -> None:
        """Forget everything."""
        for part in vars(self).values():
            part.clear()


MEMORY = SiteMemory()
_sites: dict[tuple[int, ...], CallSite] = {}


def current_site() -> CallSite:
    """The site of the operator that is running."""
    frames: list[FrameType] = []
    identity: tuple[int, ...] = ()
    frame = sys._getframe().f_back
    while frame:
        if not is_runtime(frame.f_code.co_filename):
            frames.append(frame)
            identity += (id(frame.f_code), frame.f_lasti)
            if len(frames) == _FRAMES:
                break
        frame = frame.f_back
    site = _sites.get(identity)
    if site is None:
        if len(_sites) == _MAX_SITES:
            _sites.clear()
        site = _sites[identity] = CallSite([(each.f_code, each.f_lasti) for each in frames])
    return site


@functools.lru_cache(maxsize=4096)
def number_of(text: str) -> int:
    """A hash that is the same in all processes, and that a float holds exactly."""
    return xxhash.xxh3_64_intdigest(text.encode()) >> 16
