"""Finds out which fields a collate function pads to the longest sample, and where a share's padding lies.

A share is padded less than its joint batch. `watched_steps.padding` refuses a step for which that matters.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.executor.data.by_length import lengths, transfer
from paceline.executor.data.by_length.rollback import rolled_back
from paceline.executor.data.containers import flatten
from paceline.executor.data.share import PaddedField, Padding, Share

_COPIES = 3  # Of the shortest sample. The second of a batch's rows is then one of them, however it is sorted.

_learned: "weakref.WeakKeyDictionary[DataLoader, Padding]" = weakref.WeakKeyDictionary()


def learn(loader: DataLoader, samples: list[Any], group: Group) -> None:
    """Try the loader's collate function on rank 0's `samples`. Called by all ranks."""
    try:
        own = _padded_fields(loader.collate_fn, samples)
    except Exception:  # The program's own code. If it is at fault, it raises again on a real batch.
        own = []
    if fields := gather_json(group, own)[0]:
        _learned[loader] = Padding([PaddedField(*field) for field in fields])


def attach(loader: DataLoader, shares: Iterator[Share]) -> Iterator[Share]:
    """The shares, whose contexts tell what has been learned of the loader."""
    padding = _learned.get(loader)
    for share in shares:
        share.context.padding = padding
        yield share


def find_padding(share: Share) -> list[tuple[Tensor, Tensor, PaddedField]]:
    """A share's padded tensors, each with a mask that broadcasts to it and is true only for padding.

    A sample may end in the padding value. So only what all fields of one length agree on counts. With no
    second field, a sample's first such position may be its end token, and does not.
    """
    padding = share.context.padding
    if padding is None:
        return []
    values = flatten(share.batch)
    present = [(values[field.path], field) for field in padding.fields if _fits(values, field, share)]
    counts = [(tensor.shape[field.axis], _trailing(tensor, field)) for tensor, field in present]
    stated = [torch.as_tensor(value).cpu() for value in values.values() if _may_be_lengths(value, share)]
    found = []
    for tensor, field in present:
        length = tensor.shape[field.axis]
        candidates = [count for other, count in counts if other == length]
        fitting = [each for each in stated if each.min() >= 0 and each.max() <= length]
        is_confirmed = len(candidates) > 1 or any(each.max() == length for each in fitting)  # Not by labels.
        candidates += [length - each for each in fitting]
        count = torch.stack(candidates).amin(0) - int(not is_confirmed)
        distance = torch.arange(length) if field.is_left else torch.arange(length).flip(0)
        mask = (distance < count[:, None]).view(len(count), length, *[1] * (tensor.dim() - 2))
        found.append((tensor, mask.movedim((0, 1), (field.sample_axis, field.axis)).to(tensor.device), field))
    return found


def _padded_fields(collate: Callable[[Any], Any], samples: list[Any]) -> list[PaddedField]:
    if len(samples) < 2 or lengths.is_unloaded(samples[0]):
        return []
    sizes = lengths.sizes(samples).sum(0)
    shortest, longest = (transfer.pack(samples[index]) for index in (sizes.argmin(), sizes.argmax()))
    trials = []
    for packed in ([shortest] * _COPIES, [shortest] * _COPIES + [longest]):
        with rolled_back(collate):
            trials.append(flatten(collate([transfer.unpack(each) for each in packed])))
    alone, together = trials
    fields = (_padded_field(path, value, together.get(path)) for path, value in alone.items())
    return [field for field in fields if field]


def _padded_field(path: str, alone: Any, together: Any) -> PaddedField | None:
    """How a field is padded along one axis, from a batch of short samples and one with a long one added."""
    if not (isinstance(alone, Tensor) and isinstance(together, Tensor) and alone.dim() == together.dim()):
        return None
    grown = [axis for axis in range(alone.dim()) if alone.shape[axis] != together.shape[axis]]
    sample_axes = [
        axis for axis in grown if (alone.shape[axis], together.shape[axis]) == (_COPIES, _COPIES + 1)
    ]
    if len(grown) != 2 or len(sample_axes) != 1:
        return None
    (sample_axis,) = sample_axes
    axis = sum(grown) - sample_axis
    short, padded = (each.movedim((sample_axis, axis), (0, 1))[1] for each in (alone, together))
    extra = len(padded) - len(short)
    if extra <= 0:
        return None
    sides = {False: (padded[:-extra], padded[-extra:]), True: (padded[extra:], padded[:extra])}
    fitting = [is_left for is_left, (_, added) in sides.items() if len(added.unique()) == 1]
    if len(fitting) > 1:  # As in a mask. Random changes, as for masked language models, rule out this test.
        fitting = [is_left for is_left in fitting if sides[is_left][0].equal(short)]
    if len(fitting) != 1:
        return None
    (is_left,) = fitting
    return PaddedField(path, sample_axis, axis, is_left, sides[is_left][1].flatten()[0].item())


def _fits(values: dict[str, Any], field: PaddedField, share: Share) -> bool:
    tensor = values.get(field.path)
    if not isinstance(tensor, Tensor) or tensor.dim() <= max(field.sample_axis, field.axis):
        return False
    return tensor.shape[field.sample_axis] == share.context.samples and tensor.numel() > 0


def _trailing(tensor: Tensor, field: PaddedField) -> Tensor:
    """For each sample, how many positions on the padded side hold only the padding value."""
    rows = tensor.detach().movedim((field.sample_axis, field.axis), (0, 1))
    is_value = (rows == field.value).reshape(*rows.shape[:2], -1).all(2).cpu()
    return (is_value if field.is_left else is_value.flip(1)).cumprod(1).sum(1)


def _may_be_lengths(value: Any, share: Share) -> bool:
    samples = share.context.samples
    if isinstance(value, Tensor):
        return value.shape == (samples,) and value.dtype in (torch.int32, torch.int64)
    return len(value) == samples and all(type(item) is int for item in value)
