"""Rules for layers, which keep their input's leading dimensions and work on the others."""

import numpy as np

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Reason, SamplesMix
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.rules.call import Answer, RuleCall, rule
from paceline.util import operator_groups as groups

# The forms in which `groups.LAYERS` reach the dispatcher's modes, and others like them.
_TRAILING_DIMS = {
    **groups.LAYERS,
    **{
        pattern.format(n): n
        for pattern in (
            "max_pool{}d_with_indices",
            "_adaptive_avg_pool{}d",
            "max_unpool{}d",
            "reflection_pad{}d",
            "replication_pad{}d",
            "_upsample_nearest_exact{}d",
        )
        for n in (1, 2, 3)
    },
    "_upsample_bilinear2d_aa": 2,
    "_upsample_bicubic2d_aa": 2,
    **dict.fromkeys(groups.name_set("linalg_cholesky_ex linalg_inv_ex _linalg_det _linalg_slogdet"), 2),
    **dict.fromkeys(
        groups.name_set("_linalg_eigh _linalg_svd linalg_eig linalg_pinv linalg_qr linalg_matrix_exp"), 2
    ),
    "multinomial": 1,
}


def _leading(call: RuleCall, count: int, reason: Reason = Reason.ACROSS) -> Answer:
    """Each result starts with `count` dimensions of the first operand. Other operands serve all of those."""
    source = call.args[0]
    rows = call.rows(source)
    if rows.axes and rows.axes[-1] >= count:
        raise SamplesMix(reason)
    others = [each for key, each in call.known.items() if key != id(source)]
    if any(each.axes and each.is_known for each in others):
        raise SamplesMix(Reason.PAIRS)
    answers = []
    for result in call.results:
        ndim = result.dim()
        own = (
            rows.leading(count, ndim)
            if result.shape[:count] == source.shape[:count]
            else row_maps.unknown(ndim)
        )
        singles = [row_maps.guess(each, (), result.shape) for each in others if each.is_single]
        answers.append(row_maps.merge([own, *singles], ndim))
    return answers


@rule(_TRAILING_DIMS)
def _layer(call: RuleCall) -> Answer:
    return _leading(call, call.args[0].dim() - _TRAILING_DIMS[call.name])


@rule("convolution _convolution")
def _convolution(call: RuleCall) -> Answer:
    source, weight = call.args[:2]
    rows, count = call.rows(source), call.get("groups")
    if count > 1 and 1 in rows.axes:  # A sample for each group, as in modulated convolutions.
        by_group = rows.without([0, *range(2, rows.ndim)]).spread(source.shape, [1]).reshape(count, -1)
        if rows.axes == (1,) and not row_maps.conflict(by_group, by_group.max(1, keepdims=True)):
            owners = np.repeat(by_group.max(1), call.results[0].shape[1] // count)
            return row_maps.along(1, call.ndim, owners)
    if call.has_rows(weight) and call.is_share_of_one:
        return row_maps.guess(rows, source.shape, call.results[0].shape)
    return _leading(call, 1, Reason.SEQUENCE)


@rule(groups.NORMS, "native_group_norm native_layer_norm _fused_rms_norm")
def _norm(call: RuleCall) -> Answer:
    normalized = call.get("normalized_shape")
    return _leading(call, call.args[0].dim() - len(normalized) if normalized else 1)


@rule(
    "batch_norm cudnn_batch_norm native_batch_norm",
    "_native_batch_norm_legit _native_batch_norm_legit_no_training",
)
def _batch_norm(call: RuleCall) -> Answer:
    rows = call.rows(call.args[0])
    if call.get("training") and not call.is_share_of_one:  # Instance norm passes its samples as channels.
        rows = rows.without([0, *range(2, rows.ndim)])
    return [rows] + [None] * (len(call.results) - 1)


@rule("grid_sampler_2d grid_sampler_3d")
def _grid_sampler(call: RuleCall) -> Answer:
    image, grid = (call.rows(operand) for operand in call.args[:2])
    points = grid.moved([0, *range(2, call.ndim), None], call.ndim)
    return row_maps.merge([image.leading(2, call.ndim), points], call.ndim)


@rule("_fft_c2c _fft_c2r _fft_r2c")
def _fourier_transform(call: RuleCall) -> Answer:
    return call.rows(call.args[0]).without(call.dims())


@rule(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    "scaled_dot_product_attention",
)
def _attention(call: RuleCall) -> Answer:
    query, key, value = (call.rows(operand) for operand in call.args[:3])
    ndim = call.ndim
    if any(axis >= ndim - 2 for axis in (*key.axes, *value.axes)) and key.is_known:
        raise SamplesMix(Reason.SEQUENCE)
    operands: list[RowMap] = [query.leading(ndim - 1, ndim)]
    operands += [each.leading(ndim - 2, ndim) for each in (key, value) if each.is_known]
    mask = call.rows(call.get("attn_mask", call.get("attn_bias")))
    if mask.is_known:
        operands.append(mask.broadcast(ndim).leading(ndim - 1, ndim))
    return [row_maps.merge(operands, ndim)] + [None] * (len(call.results) - 1)


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fused_attention(call: RuleCall) -> Answer:
    """Its operands and its masks are batch-first."""
    if any(rows.is_known and 1 in rows.axes for rows in call.known.values()):
        raise SamplesMix(Reason.SEQUENCE)
    rows = row_maps.merge([each.leading(1, 1) for each in call.known.values()], 1)
    return [rows.leading(1, result.dim()) for result in call.results]


@rule("_grouped_mm")
def _grouped_product(call: RuleCall) -> Answer:
    """A mixture's experts, each on its own run of rows. The offsets only say where the runs lie."""
    source = call.args[0]
    return row_maps.guess(call.rows(source), source.shape, call.results[0].shape)
