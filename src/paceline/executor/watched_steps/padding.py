"""Finds a step whose result depends on how far its share is padded.

It follows the padded positions from the share's tensors through operators that are known to keep them. There
are five signs, and each counts only if a gradient flows back to it:

- The first activation that is not zero at padded positions has a gradient there.
- A mean or a normalisation runs over padded positions.
- A recurrent layer runs through them to its final state, or before it reaches the real ones.
- A loss over labels counts padded ones.
- Padding is on the left, and absolute positions are added to the embeddings.

Without autograd there is no first sign, but a selection of the last position is one. A sign then counts if
its result is fetched or summed: see `Dependents`.

Other operators end the search, so that no script is refused for want of a rule.
"""

import contextlib
import enum
import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline._torch.operators import dispatch, mode_stacks
from paceline.executor.data.checks.padding import find_padding
from paceline.executor.data.share import PaddedField, Share
from paceline.executor.data.tracked_tensor import tensors_among
from paceline.executor.watched_steps.dependents import Dependents
from paceline.util import current_watcher
from paceline.util.callsite import caller

logger = logging.getLogger(__name__)

_MAX_SHIFT = 2
_MIN_GRADIENT = 1e-5  # Of the largest. A mask may add a large number, and not an infinite one.


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names("getitem transpose t permute view reshape flatten unsqueeze squeeze movedim index_select")
_TRANSPOSES = _names("T mT")
_COPIES = _names("to long int float double half bfloat16 bool type_as contiguous clone cpu cuda")
_ARITHMETIC = _names("add radd iadd sub rsub isub mul rmul imul div truediv itruediv")
_MASKING = _names("eq ne gt ge lt le invert logical_not and or masked_fill where expand expand_as")
_RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
_POSITIONWISE = _RECURRENT | _names(
    "linear layer_norm rms_norm dropout relu gelu silu tanh sigmoid abs square pow log_softmax"
)
_CONVOLUTIONS = {"conv1d": F.conv1d, "conv2d": F.conv2d}
_NORMS = _names("group_norm instance_norm batch_norm")
_ELEMENT_LOSSES = _names("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits")
_LABEL_LOSSES = _names("cross_entropy nll_loss")


class _Stage(enum.IntEnum):
    """How far a tensor is from the padded input. A result is at the earliest stage of its operands."""

    ZEROS = 0  # Activations that have been zero at padded positions so far.
    EMBEDDED = 1  # An embedding that is not, whose gradient is looked at.
    OTHER = 2  # Ids, masks and later activations, whose gradients at padded positions tell nothing.


class _Tag(NamedTuple):
    """Where a tensor's padded positions are."""

    mask: Tensor  # It broadcasts to the tensor.
    stage: _Stage
    field: PaddedField  # The share's tensor that it is from.


class PaddingWatcher:
    """Follows the padding of the shares that it is shown, while it is started.

    Args:
        report: Gets the text of a refusal, during a backward pass.
    """

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._mode = mode_stacks.function_mode(self._run)
        self._tags: dict[int, tuple[weakref.ref[Tensor], _Tag]] = {}
        self._has_mean_of_mask = False  # A ratio of two means does not depend on the padding.
        self._has_read_mask = False  # Without autograd, as a sign reads activations. That may cancel it.
        self._dependents = Dependents()

    def mark(self, share: Share) -> None:
        """Tag a share's padded tensors."""
        if share.context.padding is None or share.context.is_filler:
            return
        with current_watcher.unwatched(), dispatch.torch_function_guard()():
            for tensor, mask, field in find_padding(share):
                stage = _Stage.ZEROS if _is_signal(tensor) else _Stage.OTHER
                self._set(tensor, _Tag(mask, stage, field))

    def start(self, stack: contextlib.ExitStack) -> None:
        """Watch this thread until `stack` closes, if there is any padding to follow."""
        if self._tags:
            self._mode.insert()
            stack.callback(self._mode.remove)

    def refusal_of(self, value: object) -> str | None:
        """Why a value that was computed without autograd would not be one process's."""
        return None if self._has_read_mask else self._dependents.refusal_of(value)

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        name = _name_of(function)
        self._dependents.follow(name, args, kwargs, result)
        operands = [each for each in tensors_among((*args, *kwargs.values())) if self._get(each)]
        output = result[0] if isinstance(result, tuple) and result else result
        if operands and isinstance(output, Tensor):
            with current_watcher.unwatched(), dispatch.torch_function_guard()():
                try:
                    self._check_recurrence(name, args, result)
                    self._follow(function, args, kwargs, operands, output)
                except Exception:  # A form of the call that no rule expects, as inside `vmap`.
                    logger.debug("Padding is not followed through %s.", function, exc_info=True)
                    self._tags.pop(id(output), None)
        return result

    def _follow(self, function: Any, args: Any, kwargs: Any, operands: list[Tensor], output: Tensor) -> None:
        name = _name_of(function)
        source = min(operands, key=lambda operand: self._tag(operand).stage)
        tag = self._tag(source)
        is_first = bool(args) and source is args[0]
        mask = None
        if name == "embedding" and is_first:
            mask = tag.mask[..., None]
            tag = tag._replace(stage=_Stage.ZEROS)
        elif name in _VIEWS | _TRANSPOSES and is_first:
            mask = _moved(name, function, tag.mask.expand(source.shape), args[1:], kwargs)
            if name == "getitem" and not torch.is_grad_enabled():
                self._check_last_position(source, args[1], output)
        elif name in _CONVOLUTIONS and is_first:
            mask = _convolved(_CONVOLUTIONS[name], tag.mask.expand(source.shape), args[1:])
        elif name in _ARITHMETIC or (name in _COPIES | _POSITIONWISE and is_first):
            mask = _without_last(tag.mask) if name in _POSITIONWISE and tag.mask.shape[-1] > 1 else tag.mask
            self._check_positions(name, args, tag, output)
        elif name in _MASKING or (name in _ELEMENT_LOSSES and output.dim()):
            mask = tag.mask
            tag = tag._replace(stage=_Stage.OTHER)
        else:
            self._check_reduction(name, args, kwargs, source, output)
        if mask is None or not _broadcasts(mask, output):
            self._tags.pop(id(output), None)  # It may have been changed in place.
            return
        if tag.stage is _Stage.EMBEDDED and name not in _ARITHMETIC | _COPIES:
            tag = tag._replace(stage=_Stage.OTHER)
        if tag.stage is _Stage.ZEROS and output.requires_grad and (mask & (output != 0)).any():
            self._watch_gradient(output, mask & (output != 0))
            tag = tag._replace(stage=_Stage.EMBEDDED if name == "embedding" else _Stage.OTHER)
        self._set(output, tag._replace(mask=mask))

    def _check_recurrence(self, name: str, args: Any, result: Any) -> None:
        """Even zeros change a recurrent layer's state. A packed input has no tag."""
        tag = self._get(args[0]) if name in _RECURRENT else None
        if tag is None:
            return
        has_biases, is_bidirectional, is_batch_first = args[3], args[7], args[8]
        time_axis = -2 if is_batch_first else 0
        if not _varies(tag.mask.expand(args[0].shape), time_axis):  # As over the letters of each word.
            return
        states, *final_states = result
        affected = [] if tag.field.is_left else final_states
        if has_biases and (tag.field.is_left or is_bidirectional):
            affected = [states, *final_states]
        for output in affected:
            self._watch_use(output, "runs a recurrent layer through padded positions")

    def _check_positions(self, name: str, args: Any, tag: _Tag, output: Tensor) -> None:
        is_left = tag.field.is_left and tag.field.sample_axis == 0
        if not (name.endswith("add") and is_left and tag.stage is not _Stage.OTHER and tag.mask.any()):
            return
        for other in tensors_among(args):
            is_same_for_all_samples = other.numel() < output.numel()
            has_positions = sum(size > 1 for size in other.shape) > 1
            is_table = other.dim() == 2 or other.shape[:1] == (1,)
            if is_same_for_all_samples and has_positions and is_table and not self._get(other):
                self._watch_use(output, "adds absolute positions to inputs that are padded on the left")

    def _check_last_position(self, source: Tensor, index: Any, output: Tensor) -> None:
        parts = index if isinstance(index, tuple) else ()
        if len(parts) < 2 or not (isinstance(parts[0], slice) and type(parts[1]) is int and parts[1] == -1):
            return
        mask = self._tag(source).mask.expand(source.shape)
        if not (mask[:, -1].any() and _varies(mask, 1)):
            return
        if _is_signal(source):
            self._watch_use(output, "takes the last position, which may be padding")
        else:
            self._has_read_mask = True

    def _check_reduction(self, name: str, args: Any, kwargs: Any, source: Tensor, output: Tensor) -> None:
        mask = self._tag(source).mask.expand(source.shape)
        if name == "mean":
            dims = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
            if _varies(mask, dims):
                if not torch.is_grad_enabled():
                    self._has_read_mask |= not _is_signal(source)
                elif not output.requires_grad:
                    self._has_mean_of_mask |= not source[mask].any() or not source[~mask].any()
                self._watch_use(output, "takes a mean over padded positions", is_mean=True)
        elif name in _NORMS and _has_padded_statistics(name, mask, kwargs):
            self._watch_use(output, "takes statistics over padded positions")
        elif name in _ELEMENT_LOSSES and mask.any() and kwargs.get("reduction") == "mean":
            self._watch_use(output, "takes a mean over padded positions")
        elif name in _LABEL_LOSSES and not output.dim() and kwargs.get("weight") is None:
            labels = args[1] if len(args) > 1 else None
            if labels is not None and self._get(labels) and not labels.is_floating_point():
                is_counted = labels != kwargs.get("ignore_index")
                if (self._tag(labels).mask & is_counted).any():
                    self._watch_use(output, "counts the labels of padded positions")

    def _watch_gradient(self, output: Tensor, padded: Tensor) -> None:
        text = _refusal("computes values at padded positions, which reach the loss")
        device = output.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else output.dtype
        rounding = torch.finfo(dtype).eps / 2  # A softmax that is masked and normalised again leaves this.
        tolerance = max(_MIN_GRADIENT, rounding)

        def look(gradient: Tensor | None) -> None:
            if gradient is not None:
                with current_watcher.unwatched(), dispatch.torch_function_guard()():
                    sizes = gradient.detach().abs()
                    if sizes[padded].max() > tolerance * sizes.max():
                        self._report(text)

        output.register_hook(look)

    def _watch_use(self, output: Tensor, what: str, is_mean: bool = False) -> None:
        text = _refusal(what)
        if not torch.is_grad_enabled():
            self._dependents.add(output, text)
        if not output.requires_grad:
            return

        def look(gradient: Tensor | None) -> None:
            if gradient is not None and not (is_mean and self._has_mean_of_mask):
                with current_watcher.unwatched(), dispatch.torch_function_guard()():
                    if gradient.any():
                        self._report(text)

        output.register_hook(look)

    def _get(self, tensor: Tensor) -> _Tag | None:
        reference, tag = self._tags.get(id(tensor), (None, None))
        return tag if reference is not None and reference() is tensor else None

    def _tag(self, tensor: Tensor) -> _Tag:
        return self._tags[id(tensor)][1]

    def _set(self, tensor: Tensor, tag: _Tag) -> None:
        key, tags = id(tensor), self._tags
        tags[key] = weakref.ref(tensor, lambda _: tags.pop(key, None)), tag


def _name_of(function: Any) -> str:
    """That of a function, an operator or a property, without underscores around it."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    return name.strip("_")


def _is_signal(tensor: Tensor) -> bool:
    """Whether these are features or activations, and not ids or a mask."""
    return tensor.is_floating_point() and not ((tensor == 0) | (tensor == 1)).all()


def _moved(name: str, function: Any, mask: Tensor, args: Any, kwargs: Any) -> Tensor | None:
    """The mask of a view or a selection, or None if it may not end where the share's padding does."""
    if name == "getitem" and not _keeps_end(args[0], mask):
        return None
    return mask.reshape(*args, **kwargs) if name == "view" else function(mask, *args, **kwargs)


def _keeps_end(index: Any, mask: Tensor) -> bool:
    """Whether an index only reorders samples, picks a feature, adds axes, or shifts by a position or two."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) == 1 and isinstance(parts[0], Tensor):
        return parts[0].dim() == 1
    if len(parts) == 2 and parts[0] is Ellipsis and isinstance(parts[1], int):
        return mask.dim() > 2
    if not all(part is None or part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    kept = mask[tuple(part for part in parts if part is not None)].shape
    return all(
        new == old or (new > 1 and old - new <= _MAX_SHIFT) for new, old in zip(kept, mask.shape, strict=True)
    )


def _convolved(convolve: Any, mask: Tensor, args: Any) -> Tensor | None:
    """The outputs of a convolution whose windows hold nothing but padding."""
    if len(args) < 5 or mask.dim() != args[0].dim():  # Layers pass all of these by position.
        return None
    weight, _, stride, padding, dilation = args[:5]
    is_real = (~mask).any(1, keepdim=True).float()
    return convolve(is_real, is_real.new_ones(1, 1, *weight.shape[2:]), None, stride, padding, dilation) == 0


def _without_last(mask: Tensor) -> Tensor:
    """For an operator that may mix the last axis, or change its length."""
    return mask.all(-1, keepdim=True) if not _varies(mask, -1) else mask


def _has_padded_statistics(name: str, mask: Tensor, kwargs: Any) -> bool:
    """Whether a norm mixes padded and real positions. One that takes a video's frames apart does not."""
    if name == "batch_norm":
        return kwargs.get("training", True) and bool(mask.any())
    return kwargs.get("use_input_stats", True) and _varies(mask, tuple(range(1, mask.dim())))


def _varies(mask: Tensor, dims: Any) -> bool:
    """Whether a reduction over these axes, or all, meets both padded and real positions."""
    if dims is None:
        return bool(mask.any())
    axes = tuple(map(int, dims)) if isinstance(dims, tuple | list) else (int(dims),)
    return bool((mask.any(axes) & ~mask.all(axes)).any())


def _broadcasts(mask: Tensor, tensor: Tensor) -> bool:
    if tensor.is_nested or tensor.layout is not torch.strided or mask.dim() > tensor.dim():
        return False
    return all(own in (1, size) for own, size in zip(mask.shape[::-1], tensor.shape[::-1], strict=False))


def _refusal(what: str) -> str:
    return (
        "The result depends on how far its batch is padded, and each worker's share is padded less than the "
        f"joint batch: {caller()} {what}. For one process's result, pass iter(loader) to executor.batches, "
        "in evaluation too, so that every worker pads the joint batch; add dim=1 if it is time-major. Or "
        "mask the padding, which is faster. To accept each share's own padding, pass exact=False to "
        "ParallelExecutor."
    )
