"""What a collective call is, apart from its data: the key of its plan, and what ranks compare."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline.errors import MismatchError
from paceline.kernels.dtypes import dtype_name

DESCRIPTION_BYTES = 4096


class Call(NamedTuple):
    """A collective on contiguous buffers.

    The first buffer is what this rank gives, and the second what it gets; in-place calls have one. A side
    with a part for each rank is one flat buffer, or when `listed` a buffer a rank. Sizes count elements.
    """

    name: str
    dtype: torch.dtype = torch.uint8
    sizes: int | tuple[int, ...] = 0  # Of the one buffer, or of each rank's part.
    op: str = ""
    root: int = -1
    listed: bool = False
    gets: tuple[int, ...] = ()  # In an all-to-all, where `sizes` are the parts given.
    purpose: str = ""  # Of a call that is ours, and not the program's.

    def signature(self) -> int:
        """A digest of what must be the same on all ranks."""
        return _digest((self.name, self.dtype) if self.gets else self)

    def balance(self, rank: int) -> int:
        """In an all-to-all each pair's size enters from both ends: all ranks' XOR is 0 only if they agree."""
        balance = 0
        for peer, (gives, gets) in enumerate(zip(self.parts(len(self.gets)), self.gets, strict=False)):
            balance ^= _digest((rank, peer, gives)) ^ _digest((peer, rank, gets))
        return balance

    def description(self) -> torch.Tensor:
        text = str(self).encode()[:DESCRIPTION_BYTES].ljust(DESCRIPTION_BYTES)
        return torch.frombuffer(bytearray(text), dtype=torch.uint8)

    def __str__(self) -> str:
        dtype = dtype_name(self.dtype)
        if self.gets:
            return f"all_to_all({dtype}, sends {list(self.parts(0))}, receives {list(self.gets)})"
        if self.name not in DATA_CALLS:
            return self.name
        sizes = self.sizes if isinstance(self.sizes, tuple) else (self.sizes,)
        shown = sizes[:1] if len(set(sizes)) == 1 else sizes
        arguments = [f"{dtype}{list(shown)}", self.op, f"root={self.root}" if self.root >= 0 else ""]
        call = f"{self.name}({', '.join(filter(None, arguments))})"
        return f"{self.purpose}: {call}" if self.purpose else call

    def parts(self, ranks: int) -> tuple[int, ...]:
        return self.sizes if isinstance(self.sizes, tuple) else (self.sizes,) * ranks


# A call of any other name is a barrier, at which ranks compare that name.
DATA_CALLS = frozenset(
    ["all_gather", "all_reduce", "all_to_all", "broadcast", "gather", "reduce", "reduce_scatter", "scatter"]
) | {"reduce_slices"}


def mismatch(number: int, ranks: Sequence[int], descriptions: torch.Tensor) -> MismatchError:
    calls = (row.numpy().tobytes().decode(errors="replace").rstrip() for row in descriptions)
    advice = "Every rank must make the same calls in the same order."
    return MismatchError.between(f"collective {number}", dict(zip(ranks, calls, strict=True)), advice)


@functools.lru_cache(4096)
def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(str(value).encode(), digest_size=8).digest(), signed=True)
