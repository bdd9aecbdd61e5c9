"""Exchanges small values between the ranks of a group. Every rank must make the same calls."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collectives.group import Group
from paceline.errors import MismatchError


class IntAllGather:
    """An all-gather of one integer, with buffers that are kept, so that it is cheap enough for each batch.

    Args:
        group: The ranks that take part.
        purpose: What errors call this all-gather.
    """

    def __init__(self, group: Group, purpose: str) -> None:
        self._group = group
        self._purpose = purpose
        self._all = torch.zeros(group.size, dtype=torch.int64)
        self._own = torch.zeros(1, dtype=torch.int64)
        self._own_array = self._own.numpy()

    def exchange(self, value: int) -> list[int]:
        """Every rank's `value`, by rank."""
        self._own_array[0] = value
        self._group.exchange(self._purpose, self._all, self._own)
        return self._all.tolist()


def gather_json(group: Group, value: Any) -> list[Any]:
    """Every rank's JSON value, by rank."""
    encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    joined, counts = gather_rows(group, encoded)
    return [json.loads(part.numpy().tobytes()) for part in joined.split(counts)]


def gather_rows(group: Group, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The ranks' tensors joined along dimension 0, and how many rows came from each."""
    lengths = torch.empty(group.size, dtype=torch.int64)
    group.all_gather(lengths, torch.tensor([len(tensor)]))
    counts = lengths.tolist()
    joined = tensor.new_empty(sum(counts), *tensor.shape[1:])
    is_even = len(set(counts)) == 1
    group.all_gather(joined if is_even else joined.split(counts), tensor)
    return joined, counts


def agree_on_items(group: Group, items: Mapping[str, str], advice: str) -> None:
    """Check that all ranks have the same `items`, which map what is compared to its value as text.

    Raises:
        MismatchError: On every rank, for the first item that differs. It ends with `advice`.
    """
    by_rank = gather_json(group, dict(items))
    subjects = dict.fromkeys(subject for rank_items in by_rank for subject in rank_items)
    for subject in subjects:
        values = [rank_items.get(subject, "absent") for rank_items in by_rank]
        if len(set(values)) > 1:
            raise MismatchError.between(subject, dict(zip(group.global_ranks, values, strict=True)), advice)


def broadcast_object(value: Any, root: int = 0) -> Any:
    """The root's value on every rank of the job. It is pickled, by PyTorch's own object collective."""
    box = [value]
    dist.broadcast_object_list(box, src=root)
    return box[0]
