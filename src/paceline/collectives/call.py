"""`CollectiveCall`: a collective apart from its data. It is the key of its plan, and what ranks compare."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.errors import MismatchError
from paceline.kernels.dtypes import dtype_name

NO_OP = ""
NO_ROOT = -1
TEXT_BYTES = 4096

# The calls that move data. One of any other name is a barrier, at which ranks compare that name.
DATA_CALLS = frozenset(
    [
        "all_gather",
        "all_reduce",
        "all_to_all",
        "broadcast",
        "gather",
        "reduce",
        "reduce_scatter",
        "reduce_slices",
        "scatter",
    ]
)

# A `CollectiveCall`, or a plain tuple of its first fields. Code that runs for every call passes the latter:
# a named tuple takes several times as long to make, which shows in a collective of 2 us.
CallFields = tuple


class CollectiveCall(NamedTuple):
    """A collective on contiguous buffers, which are passed beside it: the inputs, and then the outputs.

    An in-place call has one buffer.

    Attributes:
        name: One of `DATA_CALLS`, or the name of a barrier.
        dtype: That of all the buffers.
        sizes: In elements: of the one buffer or of every rank's part, or a size for each rank's part.
        op: The reduction, such as "sum".
        root: The rank that alone gives or gets the data.
        is_list: Whether a side with a part for each rank has a buffer for each, and not one flat buffer.
        recv_sizes: In an all-to-all, the parts received. `sizes` are then the parts sent.
        purpose: For errors: what a call is for, if it is Paceline's own and not the program's.
    """

    name: str
    dtype: torch.dtype = torch.uint8
    sizes: int | tuple[int, ...] = 0
    op: str = NO_OP
    root: int = NO_ROOT
    is_list: bool = False
    recv_sizes: tuple[int, ...] = ()
    purpose: str = ""

    def part_sizes(self, ranks: int) -> tuple[int, ...]:
        """`sizes`, as one size for each of so many ranks."""
        return self.sizes if isinstance(self.sizes, tuple) else (self.sizes,) * ranks

    def signature(self) -> int:
        """A 64-bit digest of what must be the same on all ranks."""
        return _digest((self.name, self.dtype) if self.recv_sizes else self)

    def checksum(self, rank: int) -> int:
        """A digest of an all-to-all's sizes on `rank`, which differ between ranks. 0 for other calls.

        Each pair's size enters from both its ends, so the XOR of all ranks' checksums is 0 if they agree.
        """
        send_sizes = self.part_sizes(len(self.recv_sizes))
        checksum = 0
        for peer, (sent, received) in enumerate(zip(send_sizes, self.recv_sizes, strict=False)):
            checksum ^= _digest((rank, peer, sent)) ^ _digest((peer, rank, received))
        return checksum

    def __str__(self) -> str:
        dtype = dtype_name(self.dtype)
        sizes = self.part_sizes(1)
        if self.recv_sizes:
            return f"all_to_all({dtype}, sends {list(sizes)}, receives {list(self.recv_sizes)})"
        if self.name not in DATA_CALLS:
            return self.name
        shown_sizes = sizes[:1] if len(set(sizes)) == 1 else sizes
        arguments = [f"{dtype}{list(shown_sizes)}"]
        if self.op:
            arguments.append(self.op)
        if self.root >= 0:
            arguments.append(f"root={self.root}")
        text = f"{self.name}({', '.join(arguments)})"
        return f"{self.purpose}: {text}" if self.purpose else text


def pack_text(text: str) -> Tensor:
    """A text as exactly `TEXT_BYTES` bytes, for ranks to gather. A longer one is cut short."""
    data = text.encode()[:TEXT_BYTES].ljust(TEXT_BYTES)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def unpack_texts(rows: Tensor) -> list[str]:
    """The texts in a matrix whose rows came from `pack_text`."""
    return [row.numpy().tobytes().decode(errors="replace").rstrip() for row in rows]


def mismatch_error(number: int, global_ranks: Sequence[int], calls: Sequence[str]) -> MismatchError:
    """The error for a group's collective with that number, in which these ranks made these calls."""
    advice = "Every rank must make the same calls in the same order."
    return MismatchError.between(f"collective {number}", dict(zip(global_ranks, calls, strict=True)), advice)


@functools.lru_cache(4096)
def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(str(value).encode(), digest_size=8).digest(), signed=True)
