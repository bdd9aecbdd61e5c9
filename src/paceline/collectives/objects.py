"""Small Python values between the ranks of a group."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from paceline.collectives.group import Group
from paceline.errors import MismatchError


class Marks:
    """One integer from every rank, cheaply enough for each batch."""

    def __init__(self, group: Group, purpose: str) -> None:
        self._group, self._purpose = group, purpose
        self._all, self._own = torch.zeros(group.size, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
        self._own_array = self._own.numpy()

    def exchange(self, mark: int) -> list[int]:
        self._own_array[0] = mark
        self._group.exchange(self._purpose, self._all, self._own)
        return self._all.tolist()


def gather_json(group: Group, value: Any) -> list[Any]:
    """Every rank's JSON value, by rank."""
    joined, counts = gather_rows(
        group, torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    )
    return [json.loads(part.numpy().tobytes()) for part in joined.split(counts)]


def gather_rows(group: Group, tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The ranks' tensors joined along dimension 0, and how many rows came from each."""
    lengths = torch.empty(group.size, dtype=torch.int64)
    group.all_gather(lengths, torch.tensor([len(tensor)]))
    counts = lengths.tolist()
    joined = tensor.new_empty(sum(counts), *tensor.shape[1:])
    group.all_gather(joined if len(set(counts)) == 1 else joined.split(counts), tensor)
    return joined, counts


def agree_on_items(group: Group, items: Mapping[str, str], advice: str) -> None:
    """Raise a `MismatchError` on every rank for the first item that is not the same on all."""
    views = gather_json(group, dict(items))
    for subject in dict.fromkeys(subject for view in views for subject in view):
        shown = [view.get(subject, "absent") for view in views]
        if len(set(shown)) > 1:
            raise MismatchError.between(subject, dict(zip(group.names, shown, strict=True)), advice)


def broadcast_object(value: Any, root: int = 0) -> Any:
    """The root's value on every rank of the job, through PyTorch's own object collective."""
    box = [value]
    dist.broadcast_object_list(box, src=root)
    return box[0]
