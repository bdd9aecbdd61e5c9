"""Compares tensors between the ranks by value, and removes the differences that rounding explains."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import MismatchError
from paceline.executor.data.tracked_tensor import untracked
from paceline.executor.replicas.broadcast import is_strided, stored_part
from paceline.executor.replicas.digests import digest_of
from paceline.kernels.dtypes import dtype_name

# Ranks on different CPUs round differently.
_RELATIVE_ROUNDING = 1e-5  # Of a tensor's largest value. It is larger for half-width floats.
_ABSOLUTE_ROUNDING = 1e-7


class Difference(NamedTuple):
    """How one tensor differs between the ranks.

    Attributes:
        views: What each rank has, by its global rank.
        has_one_form: Whether all ranks have it, with one shape and dtype.
        has_conflict: Whether ranks differ at a position where both have a value other than zero.
    """

    name: str
    views: dict[int, str]
    has_one_form: bool
    has_conflict: bool

    def error(self, kind: str, advice: str) -> MismatchError:
        """The refusal. `kind` says what the tensor is, as in "The buffer"."""
        return MismatchError.between(f"{kind} {self.name}", self.views, advice)


@torch.no_grad()
def find_differences(named: Mapping[str, Tensor | None], group: Group) -> list[Difference]:
    """The tensors that differ by more than rounding. Those that differ by less get rank 0's values.

    All ranks call it, and get the same result.
    """
    tensors = {name: untracked(tensor) for name, tensor in named.items() if is_strided(tensor)}
    own = {name: [dtype_name(t.dtype), list(t.shape), digest_of(t)] for name, t in tensors.items()}
    by_rank = gather_json(group, own)
    found = []
    for name in dict.fromkeys(name for described in by_rank for name in described):
        described = [each.get(name) for each in by_rank]
        if described.count(described[0]) < len(described):
            found.append(_compare(name, tensors.get(name), described, group))
    return list(filter(None, found))


def require_equal(named: Mapping[str, Tensor | None], group: Group, kind: str, advice: str) -> None:
    """Raise a `MismatchError` on all ranks for the first of the `find_differences`."""
    for difference in find_differences(named, group):
        raise difference.error(kind, advice)


def name_parameters(model: nn.Module, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
    """The parameters by their names in the model. Those that it lacks are numbered."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names.get(parameter)
        or f"number {number} of the optimizers, of shape {list(parameter.shape)},": parameter
        for number, parameter in enumerate(parameters)
    }


def _compare(name: str, tensor: Tensor | None, described: list, group: Group) -> Difference | None:
    """Compare the part that all ranks have with rank 0's."""
    forms = [f"{each[0]}{each[1]}" if each else "absent" for each in described]
    views = dict(zip(group.global_ranks, forms, strict=True))
    if not all(described) or len({(dtype, len(shape)) for dtype, shape, _ in described}) > 1:
        return Difference(name, views, has_one_form=False, has_conflict=False)
    assert tensor is not None
    shapes = [shape for _, shape, _ in described]
    own = tensor.data[tuple(slice(min(sizes)) for sizes in zip(*shapes, strict=True))]
    first = own.clone(memory_format=torch.contiguous_format)
    group.broadcast(first)
    differs = (
        ~torch.isclose(own, first, 0, _tolerance(first), equal_nan=True) if _is_inexact(own) else own != first
    )
    conflicts = differs & (own != 0) & (first != 0)
    told = bool(differs.any()), bool(conflicts.any()), _describe(own, first, differs)
    have_differences, have_conflicts, values = zip(*gather_json(group, told), strict=True)
    if len(set(forms)) > 1:
        return Difference(name, views, False, any(have_conflicts))
    if any(have_differences):
        return Difference(name, dict(zip(group.global_ranks, values, strict=True)), True, any(have_conflicts))
    if group.rank:
        stored_part(own).copy_(first[tuple(map(slice, stored_part(own).shape))])
    return None


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tolerance(tensor: Tensor) -> float:
    largest = tensor.abs().nan_to_num(0.0, 0.0).max().item() if tensor.numel() else 0.0
    return _ABSOLUTE_ROUNDING + largest * max(_RELATIVE_ROUNDING, 2 * torch.finfo(tensor.dtype).eps)


def _describe(own: Tensor, first: Tensor, differs: Tensor) -> str:
    total = f"norm {(own if _is_inexact(own) else own.double()).norm().item():.6g}"
    count = int(differs.sum())
    return f"{total}, with {count} of {first.numel()} values unlike rank 0's" if count else total
