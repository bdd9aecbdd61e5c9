"""Moves samples between ranks before they are collated."""

import contextlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather

_FAILED = -1  # In place of a payload's size.


def move(
    group: Group, samples: Callable[[], list[Any]], held: Sequence[range], wanted: Sequence[Sequence[int]]
) -> list[Any] | None:
    """The samples at this rank's `wanted` positions, or None on all ranks if any cannot be moved.

    Called by all ranks. Each holds its `samples()` at its `held` positions; both kinds of position ascend.
    """
    own = held[group.rank]
    payloads = None
    with contextlib.suppress(Exception):  # Pickling runs the program's code, which may raise anything.
        loaded = dict(zip(own, samples(), strict=True))
        payloads = [pack([loaded[position] for position in share if position in own]) for share in wanted]
    sizes = torch.empty(group.size, group.size, dtype=torch.int64)
    sent_sizes = [len(payload) for payload in payloads] if payloads else [_FAILED] * group.size
    group.exchange("the sizes of the samples that move", sizes, torch.tensor(sent_sizes))
    if not payloads or sizes.min() == _FAILED:
        return None
    received_sizes = sizes[:, group.rank].tolist()
    received = torch.empty(sum(received_sizes), dtype=torch.uint8)
    sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8)
    group.all_to_all_rows(received, sent, received_sizes, sent_sizes)
    moved = None
    with contextlib.suppress(Exception):
        moved = [
            sample for payload in received.split(received_sizes) for sample in unpack(payload.numpy().data)
        ]
    return moved if all(IntAllGather(group, "the samples' arrival").exchange(moved is not None)) else None


def pack(value: Any) -> bytes:
    """A pickle in which a view of a tensor takes only its own elements along."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


unpack = pickle.loads


class _Pickler(pickle.Pickler):
    """PyTorch's own pickle of a view holds all of the storage, which may be the whole data set."""

    def reducer_override(self, value: Any) -> Any:
        """Pickle a tensor by its elements, and refuse one that cannot move."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.requires_grad or not value.is_cpu:
            raise pickle.PicklingError("A tensor cannot leave its autograd graph or its device.")
        if type(value) is torch.Tensor and not vars(value):
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks some dtypes and layouts.
                array = value.numpy()
                return _tensor, (bytearray(array.tobytes()), array.dtype.str, array.shape)
        return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _tensor(data: bytearray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))
