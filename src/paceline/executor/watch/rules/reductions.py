"""Rules for operators that work on each entry, or along dimensions, and for losses and products."""

import math
from builtins import len  # The original, which is faster than a watched step's.
from collections.abc import Sequence

import numpy as np

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Reason, SamplesMix
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.rules.call import Answer, Outcome, RuleCall, rule
from paceline.util import operator_groups as groups

# Ranks exchange each entry of a sum. For a larger one, gathering its operands costs less.
MAX_SUM_ENTRIES = 1 << 20

_NO_REDUCTION = 0
_ADDITIVE = groups.name_set("all any count_nonzero mean nanmean nansum sum")
_NORMS = groups.name_set("linalg_vector_norm norm")


@rule(
    groups.POINTWISE,
    groups.DROPOUTS,
    "_conj _neg_view _prelu_kernel bernoulli binomial bucketize exponential log_normal native_dropout normal",
    "poisson random rrelu_with_noise uniform _standard_gamma _sample_dirichlet lift_fresh",
    "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask",
)
def pointwise(call: RuleCall) -> Answer:
    """The rule of any operator whose operands meet as they broadcast."""
    return row_maps.merge(list(call.known.values()), call.ndim)


@rule("copy")
def _copy(call: RuleCall) -> Answer:
    target, source = call.args[:2]
    rows = call.rows(source).broadcast(call.ndim)
    if not rows.is_known:
        return row_maps.merge([call.rows(target), rows], call.ndim)
    return rows if rows.axes else RowMap(rows.owners, call.rows(target).axes)


@rule(groups.ALONG_DIMENSIONS, "_safe_softmax aminmax mode nanmedian renorm")
def _along_dimensions(call: RuleCall) -> Answer:
    source = call.args[0]
    if len(call.known) > 1 or not call.has_rows(source):
        return pointwise(call)
    is_additive = call.name in _ADDITIVE
    if call.name in _NORMS:
        is_additive = 0 < (call.get("ord", call.get("p")) or 2) < math.inf
    dims = call.dims()
    if call.name == "renorm":
        dims = [dim for dim in range(source.dim()) if dim not in dims]
    return _reduced(call, call.rows(source), dims, is_additive)


def _reduced(call: RuleCall, rows: RowMap, dims: Sequence[int], is_additive: bool) -> RowMap | Outcome:
    along = [axis for axis in rows.axes if axis in dims]
    is_total = bool(dims) and len(dims) == rows.ndim and not rows.is_single
    if is_additive and (is_total or (along and len(along) == len(rows.axes))):
        if call.results[0].numel() > MAX_SUM_ENTRIES:
            raise SamplesMix(Reason.ACROSS)
        return Outcome.SUM
    if 0 < len(along) < len(rows.axes):  # The samples may lie along the other axes only.
        highest = rows.owners.max(tuple(along), keepdims=True)
        if not row_maps.conflict(rows.owners, highest):
            rows = RowMap(highest, tuple(axis for axis in rows.axes if axis not in along))
    return rows.without(dims, keepdim=call.ndim == rows.ndim)


@rule("sort")
def _sort(call: RuleCall) -> Answer:
    """Each entry keeps its owner, and so does its index. Only a later use of the order mixes samples."""
    source = call.args[0]
    rows, dims = call.rows(source), call.dims()
    if not dims or rows.owners.shape[dims[0]] == 1:
        return rows
    order = call.results[1].cpu().numpy()
    owners = np.take_along_axis(rows.spread(source.shape, range(rows.ndim)), order, dims[0])
    return row_maps.from_owners(owners, rows.axes)


@rule("_unique _unique2 unique_consecutive unique_dim _pdist_forward trace")
def _whole_tensor(call: RuleCall) -> Answer:
    rows = call.rows(call.args[0])
    if rows.axes:
        raise SamplesMix(Reason.ACROSS)
    return [row_maps.guess(rows, (), result.shape) for result in call.results]


@rule("bincount histc")
def _histogram(call: RuleCall) -> Answer:
    rows = row_maps.merge(list(call.known.values()), call.args[0].dim())
    if rows.is_single:
        return row_maps.guess(rows, (), call.results[0].shape)
    if call.name == "histc" and call.get("min") == call.get("max"):  # The data decides the bins.
        raise SamplesMix(Reason.ACROSS)
    return Outcome.SUM if rows.is_known else row_maps.unknown(1)


@rule("isin searchsorted")
def _search(call: RuleCall) -> Answer:
    table, values = call.args[:2] if call.name == "searchsorted" else call.args[1::-1]
    rows = call.rows(table)
    dims = range(rows.ndim) if call.name == "isin" else [rows.ndim - 1]
    searched = rows.without(dims, keepdim=call.name == "searchsorted" and rows.ndim > 1)
    return row_maps.merge([call.rows(values), searched], call.ndim)


@rule(
    "binary_cross_entropy binary_cross_entropy_with_logits huber_loss",
    "mse_loss smooth_l1_loss soft_margin_loss",
)
def _pointwise_loss(call: RuleCall) -> Answer:
    ndim = max(call.args[0].dim(), call.args[1].dim())
    return _loss(call, row_maps.merge(list(call.known.values()), ndim))


@rule("multi_margin_loss multilabel_margin_loss_forward nll_loss_forward nll_loss2d_forward")
def _class_loss(call: RuleCall) -> Answer:
    scores, target = call.args[:2]
    if call.rows(call.get("weight")).is_known:
        raise SamplesMix(Reason.ACROSS)
    classes = [min(1, scores.dim() - 1)]
    rows = call.rows(scores).without(classes, keepdim=False)
    labels = call.rows(target)
    if labels.ndim > rows.ndim:
        labels = labels.without(classes, keepdim=False)
    answer = _loss(call, row_maps.merge([rows, labels], rows.ndim))
    return answer if isinstance(answer, Outcome) else [answer, None][: len(call.results)]


def _loss(call: RuleCall, rows: RowMap) -> RowMap | Outcome:
    if call.get("reduction") == _NO_REDUCTION:
        return rows
    return _reduced(call, rows, range(rows.ndim), is_additive=True)


@rule("_ctc_loss")
def _ctc_loss(call: RuleCall) -> Answer:
    rows = call.rows(call.args[0])
    if 0 in rows.axes:
        raise SamplesMix(Reason.SEQUENCE)
    return [rows.moved([None, 0, None], result.dim()) for result in call.results]


@rule(groups.MATRIX_PRODUCTS - {"linear", "matmul"}, "_addmm_activation addmv dot vdot")
def _product(call: RuleCall) -> Answer:
    has_bias = call.name.lstrip("_").startswith(("add", "badd"))
    left, right = (call.rows(operand) for operand in call.args[has_bias : has_bias + 2])
    product = _contracted(call, left, right)
    if not has_bias or not call.has_rows(call.args[0]):
        if has_bias and product is Outcome.SUM:  # The bias would count once for each rank.
            raise SamplesMix(Reason.ACROSS)
        return product
    if isinstance(product, Outcome):
        raise SamplesMix(Reason.STATISTIC)
    return row_maps.merge([product, call.rows(call.args[0])], call.ndim)


def _contracted(call: RuleCall, left: RowMap, right: RowMap) -> RowMap | Outcome:
    """Both operands are placed in the result's dimensions, and one more for the contracted dimension."""
    ndim = call.ndim
    if not (right.axes or right.is_known) and left.axes and left.axes[-1] < left.ndim - 1:
        return left.leading(left.ndim - 1, ndim)
    left_targets = [*range(left.ndim - 1), ndim]
    right_targets = [*range(ndim - 2), ndim, ndim - 1] if right.ndim > 1 else [ndim]
    left, right = left.moved(left_targets, ndim + 1), right.moved(right_targets, ndim + 1)
    if left.axes and right.axes and set(left.axes).isdisjoint(right.axes):
        if left.is_known and right.is_known:
            is_attention = ndim == 3 and len(call.results[0]) > 1
            raise SamplesMix(Reason.SEQUENCE if is_attention else Reason.PAIRS)
        if ndim in right.axes and not left.is_known:  # The batch's own adjacency matrix.
            return left.without([ndim], keepdim=False)
    return _reduced(call, row_maps.merge([left, right], ndim + 1), [ndim], is_additive=True)


@rule("_cdist_forward _euclidean_dist")
def _distances(call: RuleCall) -> Answer:
    ndim = call.ndim
    left, right = (call.rows(operand).broadcast(ndim) for operand in call.args[:2])
    left = left.without([ndim - 1])
    right = right.moved([*range(ndim - 2), ndim - 1, None], ndim)
    if ndim - 2 in left.axes and ndim - 1 in right.axes:
        raise SamplesMix(Reason.PAIRS)
    return row_maps.merge([left, right], ndim)
