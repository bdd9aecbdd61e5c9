"""A pair of a public call and its peer, and how the two are held to one result."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from paceline.bench.harness.registry import Registry
from paceline.util import tree

JOB = None  # As a pair's `ranks`: as many as the command was asked for.
_TOLERANCE = 2e-5  # Results are integers, or floats of about 1.


class CallWithEffect(NamedTuple):
    """A call to time whose own result is not compared. What `read` returns after it is."""

    call: Callable[[], Any]
    read: Callable[[], Any]


Calls = Iterator[Callable[[], Any] | CallWithEffect]
Prepare = Callable[[bool, int], Calls]


class CallPair(NamedTuple):
    """A public call of Paceline's and its peer, at three sizes.

    Attributes:
        name: The case's name.
        prepare: A generator of `is_ours` and a size, which yields that side's call once and then cleans up.
            It starts from seed 0, in a working directory that all the side's ranks share.
        peer: The name of the other side.
        unit: What the sizes count.
        sizes: A small size, a large one, and ten times that.
        ranks: The processes of each side, or `JOB`.
    """

    name: str
    prepare: Prepare
    peer: str
    unit: str
    sizes: tuple[int, int, int]
    ranks: int | None


PAIRS = Registry[CallPair]("paceline.bench.workers.calls.topics")


def pair(
    name: str, *, peer: str, unit: str, small: int, large: int, ranks: int | None = 1
) -> Callable[[Prepare], Prepare]:
    """Register a generator as the `prepare` of a `CallPair`."""

    def register(prepare: Prepare) -> Prepare:
        sizes = small, large, 10 * large
        PAIRS.add(name, CallPair(name, prepare, peer=peer, unit=unit, sizes=sizes, ranks=ranks))
        return prepare

    return register


def flatten(result: Any) -> np.ndarray:
    """All the numbers and letters in a result, with those of its mappings' keys."""
    parts = [np.zeros(0)]
    for leaf in tree.leaves(result, is_leaf=lambda value: isinstance(value, Mapping)):
        if isinstance(leaf, Mapping):
            parts.append(flatten(list(leaf.items())))
        elif isinstance(leaf, str):
            parts.append(np.frombuffer(leaf.encode(), np.uint8))
        elif isinstance(leaf, Tensor):
            parts.append(np.ravel(leaf.detach().to_dense()))
        else:
            parts.append(np.ravel(leaf))
    return np.concatenate(parts)


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether two flattened results are the same but for rounding. Empty ones prove nothing, and are not."""
    return bool(len(ours) == len(theirs) > 0 and np.abs(ours - theirs).max() <= _TOLERANCE)
