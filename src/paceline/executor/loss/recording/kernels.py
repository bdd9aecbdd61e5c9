"""Wraps the kernels of reductions, so that a step that is not watched records its sums all the same.

Full sums, full means and PyTorch's losses are always wrapped. Others are once a watched step has found one
that runs over samples.
"""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline._torch.training import autograd, subclasses
from paceline.executor.data.tracked_tensor import prepare_compiler
from paceline.executor.loss.recording import reductions
from paceline.executor.loss.recording.nodes import Reduction, node_of
from paceline.executor.loss.recording.recorder import RECORDER, has_gradient
from paceline.executor.loss.recording.sites import MEMORY, Key, current_site, number_of
from paceline.executor.watch import Kind, unwatched
from paceline.kernels import overrides

logger = logging.getLogger(__name__)

# It adds label smoothing to a reduction with no Python call between, so it is recorded as a whole. That takes
# a wrapper above autograd, where it has not been split into other operators yet.
_COMPOSITE = "cross_entropy_loss"
_ALWAYS = ("sum", "mean", *reductions.LOSSES)

# Autograd functions into which a batch can enter only along an edge, unlike the ids of an embedding.
_WITHOUT_HIDDEN_INPUTS = frozenset(
    """Abs Add Alias Cat Clone Div Exp Expand LinalgVectorNorm Log Mean Mm Mul Neg Norm Permute Pow
    ReshapeAlias Select Slice Sqrt Squeeze Stack Sub Sum T ToCopy Transpose UnsafeView
    Unsqueeze View""".split()  # noqa: SIM905
)
_PARTIAL_REDUCTIONS = ("Mean", "Sum")
_POINTWISE = frozenset("Abs Add Clamp ClampMin Div Exp Log Mul Neg Pow Relu Rsub Sqrt Sub".split())  # noqa: SIM905
_SELECTIONS = frozenset({"Index", "IndexSelect", "MaskedSelect"})
_MAX_NODES_SEARCHED = 32


class ReductionKernels:
    """The wrapped kernels of this process.

    Attributes:
        calls: In a watched step, how often each wrapped reduction has run, over samples or not.
    """

    def __init__(self) -> None:
        self.calls: Counter[Key] = Counter()
        self._stack = contextlib.ExitStack()
        self._wrapped: set[tuple[str, str]] = set()
        self._used_without_grad: set[str] = set()
        self._labels: Tensor | None = None  # The count that the last loss over labels has returned.
        self.in_use = overrides.counted(self._in_use)

    def is_available(self) -> bool:
        """Whether this release of PyTorch lets a loss be recorded in a step that is not watched."""
        dispatch = (subclasses.MODE_STACK, subclasses.SUBCLASS_DISPATCH)
        return overrides.is_available() and all(api.is_available for api in dispatch)

    def wrap_defaults(self, device_type: str) -> None:
        """Wrap the reductions that are always wrapped. Call it inside `in_use`."""
        for overload in _ALWAYS:
            self._wrap(overload, device_type)

    def wrap_learned(self) -> None:
        """Wrap the reductions that watched steps have found in a loss."""
        for key, (overload, device_type) in MEMORY.overloads.items():
            if key in MEMORY.watched:
                self._wrap(overload, device_type)
                if key in MEMORY.without_grad:
                    self._used_without_grad.add(overload)

    def _wrap(self, overload: str, device_type: str) -> None:
        dispatch_key = ("Autograd" if overload == _COMPOSITE else "") + device_type.upper()
        if (overload, dispatch_key) in self._wrapped or not self.is_available():
            return
        logger.debug("Wrapping %s for %s, to record sums over samples.", overload, dispatch_key)
        self._wrapped.add((overload, dispatch_key))
        name = overload.partition(".")[0]
        wrapper = partial(self._run, overload, name, number_of(name))
        self._stack.enter_context(overrides.replaced({overload: wrapper}, dispatch_key))

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        prepare_compiler()
        with self._stack:
            yield
        self._wrapped.clear()
        self._used_without_grad.clear()
        MEMORY.clear()
        RECORDER.clear()

    def _run(
        self, overload: str, name: str, number: int, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run a reduction, and record it if it runs over samples."""
        recorder = RECORDER
        is_grad_enabled = torch.is_grad_enabled()
        may_count = is_grad_enabled or overload in self._used_without_grad
        if recorder.is_nested or not may_count:
            results = original(*args, **kwargs)
            if name in reductions.LABEL_LOSSES:
                self._labels = results[1]
            return results
        self._labels = None
        recorder.is_nested = True
        try:
            adds_to_other = name in reductions.INTO_BINS and bool(args[0].any())
            results = original(*args, **kwargs)
        finally:
            recorder.is_nested = False
        result = results
        if type(results) is tuple:
            result = results[0]
            self._labels = results[1] if name in reductions.LABEL_LOSSES else None
        if type(result) is not Tensor or node_of(args[0]) or adds_to_other:
            return results

        site = current_site()
        key = site.number + number
        if recorder.watcher:
            self.calls[key] += 1
            MEMORY.is_sum.setdefault(key, False)
            if name == _COMPOSITE and recorder.watcher.kind_of(result) is Kind.SUMMED:
                with unwatched():
                    recorder.add_watched_sum(overload, args, kwargs, result, self._labels)
            elif not result.dim() and (sample := recorder.watcher.only_sample_of(args[0])) is not None:
                reduction = reductions.describe(name, args, kwargs, result, self._labels)
                with unwatched():
                    node = reduction and recorder.add_sum(site, key, result, has_gradient(args), reduction)
                if node:
                    node.sample = sample
                    node.is_watched = True
        elif (is_grad_enabled or key in MEMORY.without_grad) and _is_sum(key, overload, args, result):
            reduction = reductions.describe(name, args, kwargs, result, self._labels)
            if reduction and key not in MEMORY.is_sum and name not in reductions.LOSSES:
                reduction = _after_earlier_reductions(args[0], reduction)
            if reduction:
                recorder.add_sum(site, key, result, has_gradient(args), reduction, args[0])
        return results


def _is_sum(key: Key, overload: str, args: Sequence[Any], result: Tensor) -> bool:
    """Whether a reduction runs over samples. Where no watched step has seen it, a full one is taken to."""
    is_sum = MEMORY.is_sum.get(key)
    if is_sum is None:
        is_sum = MEMORY.guessed_is_sum.get(key)
    if is_sum is None:
        is_full = overload in _ALWAYS and not result.dim()
        is_sum = MEMORY.guessed_is_sum[key] = is_full and not _is_of_parameters(args[0])
        if is_sum:
            MEMORY.note_masked(key, _may_be_masked(overload, args))
    return is_sum


def _may_be_masked(name: str, args: Sequence[Any]) -> bool:
    """A guess at `SiteMemory.is_masked`, without a watcher."""
    nearest = itertools.islice(autograd.nodes_between(args[:2]), _MAX_NODES_SEARCHED)
    if not has_gradient(args) or not _SELECTIONS.isdisjoint(map(autograd.kind_of, nearest)):
        return True
    with RECORDER.nested():
        return reductions.has_zeros(name, args)


def _after_earlier_reductions(tensor: Tensor, reduction: Reduction) -> Reduction | None:
    """Correct a guess where the samples, in dimension 0, have been reduced already, as in `x.mean(0).sum()`.

    None if other operators lie between, so that the result is no sum over samples.
    """
    if tensor.dim() > 1 and autograd.kind_of(tensor.grad_fn) not in _PARTIAL_REDUCTIONS:
        return reduction
    if not autograd.REDUCED_DIMENSIONS.is_available:
        return None
    pending: list[tuple[autograd.Node, bool]] = [(tensor.grad_fn, True)]
    for node, is_direct in itertools.islice(pending, _MAX_NODES_SEARCHED):
        kind = autograd.kind_of(node)
        if kind in _PARTIAL_REDUCTIONS and (rows := autograd.reduced_rows(node)) is not None:
            return reduction._replace(mean_over=rows if kind == "Mean" else None) if is_direct else None
        if kind in _POINTWISE or (is_direct and kind in _PARTIAL_REDUCTIONS):
            pending += [(below, is_direct and kind not in _POINTWISE) for below, _ in node.next_functions]
    return reduction


def _is_of_parameters(tensor: Tensor) -> bool:
    """Whether autograd shows that nothing but parameters goes into a tensor."""
    if tensor.grad_fn is None:
        return isinstance(tensor, torch.nn.Parameter)
    pending: list[autograd.Node] = [tensor.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        is_parameter = isinstance(getattr(node, "variable", None), torch.nn.Parameter)
        if autograd.kind_of(node) not in _WITHOUT_HIDDEN_INPUTS and not is_parameter:
            return False
        unseen = {below for below, _ in node.next_functions} - seen
        pending += unseen
        seen |= unseen
    return True


KERNELS = ReductionKernels()
