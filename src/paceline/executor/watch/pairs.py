"""Follows a matrix of all pairs of samples, in case only its diagonal is used, as in DETR's box loss.

Such a tensor is MIXED. Its tag also has a `RowMap`, in which entries of two samples belong to `SEVERAL`.
"""

import logging

import numpy as np
from torch import Tensor

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import SamplesMix
from paceline.executor.watch.operation import OperatorRun
from paceline.executor.watch.rows import NOBODY, OWNER_TYPE, RowMap
from paceline.executor.watch.tags import Kind
from paceline.util.operator_groups import name_set

logger = logging.getLogger(__name__)

SEVERAL = np.iinfo(OWNER_TYPE).max

_MAX_ENTRIES = 1 << 20
_PICKS = name_set("diagonal diagonal_copy index")
_MOVES = _PICKS | name_set("_unsafe_view permute select slice squeeze t transpose unsqueeze view")


def pairs_of(operation: OperatorRun, result: Tensor) -> RowMap | None:
    """The owners of a MIXED result's entries, if nothing but pairing has mixed them."""
    maps = {
        id(tensor): tag.pairs if tag.kind is Kind.MIXED else tag.rows for tensor, tag in operation.operands
    }
    known = {key: rows for key, rows in maps.items() if rows}
    if not known or len(known) < len(maps) or result.numel() > _MAX_ENTRIES:
        return None
    facts, ndim = operation.facts, result.dim()
    try:
        if facts.is_pointwise:
            return _overlaid([rows.broadcast(ndim) for rows in known.values()])
        if facts.name == "mm" and len(known) == 2:
            left, right = known.values()
            return _overlaid([left.without([1]), right.without([0])])
        if facts.name in _MOVES:
            answer = operation.apply_rule([result], known, is_share_of_one=False)
            return answer if isinstance(answer, RowMap) else None
    except SamplesMix:
        logger.debug("%s mixes more than pairs of samples.", operation.op)
    return None


def is_diagonal(operation: OperatorRun, pairs: RowMap) -> bool:
    """Whether an operator has picked only entries in which a sample meets itself."""
    return (
        operation.facts.name in _PICKS
        and pairs.is_known
        and len(pairs.axes) == 1
        and SEVERAL not in pairs.samples()
    )


def _overlaid(operands: list[RowMap]) -> RowMap:
    owners = operands[0].owners
    for other in operands[1:]:
        is_pair = (owners != other.owners) & (np.minimum(owners, other.owners) != NOBODY)
        owners = np.where(is_pair, SEVERAL, np.maximum(owners, other.owners))
    return row_maps.from_owners(owners, {axis for rows in operands for axis in rows.axes})
