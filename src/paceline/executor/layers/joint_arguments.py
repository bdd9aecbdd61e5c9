"""Gathers the arguments of a `whole_batch` module: those that have rows, and no others.

A tensor has rows if it differs between ranks, or is on every rank as long as the share or as such a tensor.
Any other argument must be the same on all ranks, and is passed on as it is.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.errors import MismatchError, PacelineError
from paceline.executor import gather
from paceline.executor.data import batch_context
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import untracked
from paceline.util import callsite, tree
from paceline.values.ragged import Ragged

_PERIOD = 251  # Of the weights in a checksum. It is prime, so that rows seldom line up with it.
_ROUNDING = 1e-6  # Ranks on different CPUs round differently.
_VALUE_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic)


class Checksum(NamedTuple):
    """Tells whether tensors are equal but for rounding."""

    total: float  # Each value is weighted by its position.
    tolerance: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Checksum":
        """That of a strided tensor."""
        values = untracked(tensor).detach()
        values = torch.view_as_real(values) if values.is_complex() else values
        values = values.flatten().double().nan_to_num(0.0, 1.0, -1.0)
        weighted = values * (torch.arange(len(values), device=values.device) % _PERIOD + 1)
        is_exact = not (tensor.is_floating_point() or tensor.is_complex())
        return cls(weighted.sum().item(), 0.0 if is_exact else _ROUNDING * weighted.norm().item())

    @staticmethod
    def are_equal(checksums: Sequence[Sequence[float]]) -> bool:
        """Whether these, as JSON has carried them, are of one tensor."""
        first, tolerance = checksums[0]
        return all(total == first or abs(total - first) <= tolerance for total, _ in checksums)


class JoinedTensor(NamedTuple):
    """A tensor that has been gathered. Its rows are in dimension 0, wherever the module has them."""

    given: Tensor  # As the program passed it.
    axis: int  # Where that has its rows.
    own: Tensor
    joint: Tensor
    is_own: Tensor  # For each joint row. A filler has none.
    is_padded: bool  # Whether the ranks' other dimensions differ.


class _Described(NamedTuple):
    """What a rank tells the others of its call."""

    samples: int | None
    is_filler: bool
    others: dict[str, str]  # The arguments that are no tensors, by their paths.
    shapes: dict[str, list[int]]  # The tensors, with their rows first.
    checksums: dict[str, Checksum]


class JointArguments:
    """One call's arguments for the joint batch. All ranks make it.

    Args:
        named: This rank's arguments, by name.
        dim: Where tensors have their rows. Those with fewer dimensions have them in dimension 0. If None,
            each is found as `gather` finds it.
        padding_values: By an argument's name. The others are padded as `gather` pads.

    Attributes:
        named: The joint arguments.
        joined: The tensors among them that were gathered.
        key: Text that tells this call from those with other arguments, and is the same on all ranks.

    Raises:
        MismatchError: An argument differs between ranks, and cannot be gathered.
    """

    def __init__(
        self,
        named: dict[str, Any],
        group: Group,
        share: ShareContext,
        dim: int | None,
        padding_values: Mapping[str, float],
    ) -> None:
        self._group = group
        self._share = share
        leaves = {
            path: (name, leaf)
            for name, value in named.items()
            for path, leaf in tree.leaves_with_paths(value, name, is_opaque)
        }
        given = {path: leaf for path, (_, leaf) in leaves.items() if _can_join(leaf)}
        axes = {path: self._axis_of(tensor, dim) for path, tensor in given.items()}
        tensors = {path: gather.moved(gather.hidden_input(given[path]), axes[path], 0) for path in given}
        others = {path: _describe(leaf) for path, (_, leaf) in leaves.items() if path not in tensors}
        shapes = {path: list(tensor.shape) for path, tensor in tensors.items()}
        checksums = {path: Checksum.of(tensor) for path, tensor in tensors.items()}
        own = _Described(share.samples, share.is_filler, others, shapes, checksums)
        self._ranks = [_Described(*each) for each in gather_json(group, own)]
        self.key = repr(self._ranks)
        self._require_one_structure(own)

        self.joined: list[JoinedTensor] = []
        replaced = {path: leaf for path, (_, leaf) in leaves.items()}
        for path in self._paths_with_rows():
            name, _ = leaves[path]
            self._refuse_list_of_samples(path, name, named[name])
            joint, is_own, is_padded = self._join(path, tensors[path], padding_values.get(name))
            self.joined.append(JoinedTensor(given[path], axes[path], tensors[path], joint, is_own, is_padded))
            replaced[path] = gather.moved(joint, 0, axes[path])
        in_order = iter(replaced.values())
        self.named = tree.map_leaves(lambda _: next(in_order), named, is_opaque) if self.joined else named

    def _axis_of(self, tensor: Tensor, dim: int | None) -> int:
        if dim is None:
            return gather.sample_axis(self._group, tensor, self._share, None)
        return dim if dim < tensor.dim() else 0

    def _require_one_structure(self, own: _Described) -> None:
        forms = [
            (each.others, [(path, len(shape)) for path, shape in each.shapes.items()]) for each in self._ranks
        ]
        if forms.count(forms[0]) < len(forms):
            items = own.others | {path: f"{len(shape)} dimensions" for path, shape in own.shapes.items()}
            labelled = {f"The argument {path} of a whole_batch module": text for path, text in items.items()}
            agree_on_items(
                self._group, labelled | {"The order of the arguments": repr(list(items))}, _advice()
            )

    def _paths_with_rows(self) -> list[str]:
        ranks = self._ranks
        lengths = {path: [each.shapes[path][:1] for each in ranks] for path in ranks[0].shapes}
        differing = [path for path in lengths if self._differs(path)]
        known = [lengths[path] for path in differing]
        real = [each for each in ranks if not each.is_filler]
        return [
            path
            for path in lengths
            if lengths[path] in known or all(each.shapes[path][:1] == [each.samples] for each in real)
        ]

    def _differs(self, path: str) -> bool:
        shapes = [each.shapes[path] for each in self._ranks]
        checksums = [each.checksums[path] for each in self._ranks]
        differs = shapes.count(shapes[0]) < len(shapes) or not Checksum.are_equal(checksums)
        if differs and not shapes[0]:
            raise self._mismatch(path, [f"{total:g}" for total, _ in checksums])
        return differs

    def _refuse_list_of_samples(self, path: str, name: str, value: Any) -> None:
        """The ranks' first entries would be joined with each other, then their second ones, and so on."""
        real = [each for each in self._ranks if not each.is_filler]
        is_as_long = isinstance(value, list) and all(len(value) == each.samples for each in real)
        if is_as_long and not all(each.shapes[path][0] == each.samples for each in real):
            raise PacelineError(
                f"The argument {name} of a whole_batch module is a list with an entry for each sample, "
                f"which cannot be gathered. {_advice()}"
            )

    def _join(self, path: str, own: Tensor, padding_value: float | None) -> tuple[Tensor, Tensor, bool]:
        """The last three fields of a `JoinedTensor`."""
        group = self._group
        rows = [0 if each.is_filler else each.shapes[path][0] for each in self._ranks]
        real = [each for each in self._ranks if not each.is_filler]
        shapes = [each.shapes[path] for each in real]
        is_padded = any(shape[1:] != shapes[0][1:] for shape in shapes)
        if is_padded and any(each.samples and each.shapes[path][0] % each.samples for each in real):
            raise self._mismatch(path, [f"shape {each.shapes[path]}" for each in self._ranks])
        if is_padded and padding_value is None:
            padding_value = gather.default_padding(group, own)
        if own.requires_grad and torch.is_grad_enabled():
            batch_context.note_cross_rank_grad()
        padded = gather.pad(own, np.max(shapes, 0)[1:].tolist(), padding_value or 0)
        joint = gather.join(group, padded, self._share, rows)
        is_own = torch.arange(group.size).repeat_interleave(torch.tensor(rows)) == group.rank
        order = gather.joint_order(group, self._share, rows)
        if order is not None:
            joint = joint.index_select(0, order.to(joint.device))
            is_own = is_own[order]
        return joint, is_own, is_padded

    def _mismatch(self, path: str, views: list[str]) -> MismatchError:
        by_rank = dict(zip(self._group.global_ranks, views, strict=True))
        return MismatchError.between(f"The argument {path} of a whole_batch module", by_rank, _advice())


def is_opaque(value: Any) -> bool:
    """Whether a container's tensors have no rows of their own, and so cannot be gathered one by one."""
    return isinstance(value, PackedSequence | Ragged)


def _can_join(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided and not isinstance(leaf, nn.Parameter)


def _describe(leaf: Any) -> str:
    """An argument that is not gathered, as text that differs between ranks if it is from their shares."""
    if isinstance(leaf, _VALUE_TYPES):
        return repr(leaf)
    total = math.fsum(Checksum.of(tensor).total for tensor in _tensors_in(leaf))
    return f"{type(leaf).__name__} with checksum {total:.5g}"


def _tensors_in(value: Any) -> list[Tensor]:
    """The data in an array, a sparse tensor, or another object that holds tensors."""
    if isinstance(value, np.ndarray):
        return [torch.tensor(value)] if value.dtype.kind in "biufc" else []
    if isinstance(value, Ragged):
        return [value.values]
    if isinstance(value, nn.Module | nn.Parameter | type):
        return []
    if isinstance(value, Tensor):
        return [value.to_sparse().coalesce().values()]
    inner = value if isinstance(value, tuple) else getattr(value, "__dict__", {})
    return list(filter(_can_join, tree.leaves(inner)))


def _advice() -> str:
    return (
        f"It was called at {callsite.caller()}. Pass what belongs to the samples as tensors with a row for "
        "each, and compute the rest inside the module. Or give paceline.whole_batch a smaller module."
    )
