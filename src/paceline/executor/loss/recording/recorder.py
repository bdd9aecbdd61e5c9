"""Records sums over samples, and the operators that the program applies to them.

A tensor that holds such a value is *marked*: it becomes a `TrackedTensor`, whose calls run under a dispatch
mode that records them. Its node is an attribute of its storage, which its views share.
"""

import contextlib
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from paceline._torch import tensors
from paceline._torch.training import compiled_frames, subclasses
from paceline.executor.data.tracked_tensor import TrackedTensor, intercept, release, tensors_among
from paceline.executor.loss.recording import loops, own_backward, reductions
from paceline.executor.loss.recording.nodes import (
    MAX_VALUES,
    Call,
    Hook,
    LossNode,
    NodeUse,
    Reduction,
    SampleSum,
    layout_of,
    node_of,
    set_node,
)
from paceline.executor.loss.recording.operands import ArgumentReader, facts_of, recorded_operand
from paceline.executor.loss.recording.sites import MEMORY, CallSite, Key, current_site, number_of
from paceline.executor.loss.recording.thresholds import Threshold
from paceline.executor.watch import Kind, ShareNumber, Watcher, running_branch

_MAX_COUNT_DEPTH = 2048  # A deeper value with no gradient is a running total, whose record would never end.
_MAX_MARKED = 4096
_MAX_READS = 256

# Python-level calls that need not be recorded.
_READS = frozenset({"item", "__float__", "__int__", "__index__"})
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"})
_BACKWARD = frozenset({"backward", "grad"})
_NO_RESULT = frozenset({"__get__", "__set__", "__bool__", "tolist", "numpy", "detach"})

# On tensors and plain numbers these are one ATen operator each, so they need no dispatch mode to be seen.
_SINGLE_OPERATORS = {
    getattr(Tensor, name): getattr(torch.ops.aten, name).Tensor
    for name in ("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_")
}
_PLAIN_OPERANDS = (TrackedTensor, float, int, Tensor)


class _Nested:
    """The context of `Recorder.nested`."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._was_nested = self._recorder.is_nested
        self._recorder.is_nested = True

    def __exit__(self, *_: object) -> None:
        self._recorder.is_nested = self._was_nested


class Recorder:
    """The sums that this process has computed since its last backward pass.

    Attributes:
        watcher: That of the step under way, if it is watched.
        is_nested: Whether a reduction is running, whose inner operators do not count.
        latest: The last sum at each site. Another rank's loss may use one that this rank's does not.
        reads: The values of sums that the program has turned into Python numbers, or compared with one.
        inspected: The values of the model that the program has read or compared, and so may branch on.
        thresholds: The last comparison of a count with a number at each site.
        watched_sums: In a watched step, how often each reduction has run over samples.
        needs_watching: The operations of watched steps that other steps would miss.
    """

    def __init__(self) -> None:
        self.watcher: Watcher | None = None
        self.is_nested = False
        self.latest: dict[Key, SampleSum] = {}
        self.reads: deque[float] = deque(maxlen=_MAX_READS)
        self.inspected: deque[LossNode] = deque(maxlen=_MAX_READS)
        self.thresholds: dict[Key, Threshold] = {}
        self.watched_sums: Counter[Key] = Counter()
        self.needs_watching: set[Key] = set()
        self._marked: deque[weakref.ref[Tensor]] = deque(maxlen=_MAX_MARKED)
        self._marked_counts: deque[weakref.ref[Tensor]] = deque(maxlen=_MAX_MARKED)  # They outlast a step.
        self._is_in_call = False
        self._mode = subclasses.DispatchCallback(self.run_operator)

    def add_sum(
        self,
        site: CallSite,
        key: Key,
        result: Tensor,
        has_grad: bool,
        reduction: Reduction,
        written: Tensor | None = None,
    ) -> SampleSum | None:
        """Record that `result` is a reduction over this rank's samples, unless it is too large to.

        Args:
            written: The operator's first argument. If it is the result, its version is about to change.
        """
        if result.numel() > MAX_VALUES or result.is_complex() or result.is_inference():
            return None
        node = self.latest[key] = SampleSum(site, key, result, has_grad, reduction)
        if not self.watcher and result is not written:
            node.version = tensors.version(result)
        if self.watcher or key in MEMORY.looped:
            node.loop_position = loops.current_position()
        set_node(result, node)
        self._mark(result)
        return node

    def add_watched_sum(
        self,
        overload: str | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Tensor,
        labels: Tensor | None,
    ) -> None:
        """Record a sum that the watcher has found, and remember its site for the steps that follow.

        Args:
            overload: Such as "sum.dim_IntList". None for a sum that a loop over the samples has added up.
            labels: The count that a loss over labels has returned.
        """
        assert self.watcher is not None
        name = (overload or "").partition(".")[0]
        site = current_site()
        key = site.number + number_of(name)
        with self.nested():
            if name in reductions.INTO_BINS and not reductions.started_from_zero(name, args, kwargs, result):
                return
            reduction = reductions.describe(name, args, kwargs, result, labels) if name else Reduction()
        has_grad = has_gradient(args) if name else result.requires_grad
        node = reduction and self.add_sum(site, key, result, has_grad, reduction)
        if not node:
            return
        node.is_watched = True
        node.compiled_frames = compiled_frames.running()
        self.watched_sums[key] += 1
        MEMORY.is_sum[key] = True
        if not torch.is_grad_enabled():
            MEMORY.without_grad.add(key)
        if overload:
            MEMORY.overloads[key] = overload, result.device.type
        else:
            self.needs_watching.add(key)
            node.loop_position = None  # A loop over the samples has other ones on each rank.
        if args and self.watcher.is_selected(args[0]):
            MEMORY.selected.add(key)
        with self.nested():
            MEMORY.note_masked(key, not args or key in MEMORY.selected or reductions.has_zeros(name, args))

    def run_operator(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], numbers: Sequence[ShareNumber] = ()
    ) -> Any:
        """Run an ATen operator, and record it if it computes on sums.

        Args:
            numbers: The arguments of the running call that a watched step has seen come from the share.
        """
        facts = facts_of(op)
        given = tensors_among((*args, *kwargs.values()))
        if self.is_nested or not any(map(node_of, given)):
            return op(*args, **kwargs)
        if not facts.is_recorded or any(tensor.numel() > MAX_VALUES for tensor in given):
            if facts.is_in_place and torch.Tag.inplace_view not in op.tags:
                set_node(args[0], None)
            return op(*args, **kwargs)
        reader = ArgumentReader(self.watcher, current_site(), facts, numbers)
        if self.watcher:
            MEMORY.calls.add(reader.key)
        elif reader.key not in MEMORY.calls and _may_meet_rows(given):
            return op(*args, **kwargs)
        arguments = reader.read(args, kwargs)
        with self.nested():
            result = op(*args, **kwargs)
        self._add_calls(op, reader, arguments, args[0] if facts.is_in_place else result)
        return result

    def operand_of(self, loss: Tensor) -> NodeUse:
        """The use of the record that a finished loss is."""
        return recorded_operand(loss) or ArgumentReader(self.watcher, current_site()).operand(loss)

    def note_threshold(self, site: CallSite, relation: str, count: float, bound: float) -> None:
        """Note a comparison of a count or a sum with a number."""
        self.thresholds[site.number] = Threshold(site, relation, count, bound)

    def nested(self) -> contextlib.AbstractContextManager[None]:
        """A block whose operators are not recorded."""
        return _Nested(self)

    def begin_iteration(self) -> None:
        """Forget what only concerns the last batch."""
        self.reads.clear()
        self._forget_step()

    def end_backward(self, used: Collection[LossNode]) -> None:
        """Unmark the tensors that a finished loss has used, and the model's detached results.

        Other losses may be waiting for their turn, and they may share this one's counts.
        """
        for _ in range(len(self._marked)):
            reference = self._marked.popleft()
            tensor = reference()
            if tensor is None:
                continue
            node = node_of(tensor)
            if node is None or (node.is_of_model and (node in used or not node.has_grad)):
                set_node(tensor, None)
                release(tensor)
            elif node.is_of_model:
                self._marked.append(reference)
            else:
                self._marked_counts.append(reference)
        self._forget_step()

    def clear(self) -> None:
        """Unmark all tensors, and forget everything."""
        self._marked_counts += self._marked
        self._marked.clear()
        with subclasses.dispatch_disabled():
            for tensor in _alive(self._marked_counts):
                _unmark(tensor)
        self._marked_counts.clear()
        self.needs_watching.clear()
        self.begin_iteration()

    def _forget_step(self) -> None:
        self.latest.clear()
        self.inspected.clear()
        self.thresholds.clear()
        if self._marked:
            with subclasses.dispatch_disabled():
                self._unmark_detached()

    def _unmark_detached(self) -> None:
        """Unmark the model's values that can no longer become a loss. Their nodes keep its graph alive."""
        marked = _alive(self._marked)
        waiting = {node_of(tensor) for tensor in marked if tensor.requires_grad}
        self._marked.clear()
        for tensor in marked:
            node = node_of(tensor)
            if node and not node.is_of_model:
                self._marked_counts.append(weakref.ref(tensor))
            elif node and node in waiting:
                self._marked.append(weakref.ref(tensor))
            else:
                _unmark(tensor)

    def _run_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a Python-level call that has a marked operand, and mark its results."""
        op = _SINGLE_OPERATORS.get(function)
        if op and not (kwargs or self.watcher) and len(args) == 2 and type(args[1]) in _PLAIN_OPERANDS:
            return self._run_single_operator(op, function, *args)
        name = getattr(function, "__name__", "")
        if name in _READS:
            value = function(*args, **kwargs)
            self._note_read(node_of(args[0]), value)
            return value
        if name in _BACKWARD:
            return own_backward.run(function, args, kwargs)
        if name in _COMPARISONS:
            self._note_comparison(name.strip("_"), *args)
        elif name == "register_hook" and (node := node_of(args[0])):
            return self._register_hook(node, *args, *kwargs.values())
        has_one_sample = self.watcher and _keep_if_of_one_sample((*args, *kwargs.values()), self.watcher)
        was_in_call = self._is_in_call
        self._is_in_call = True
        try:
            if name in _NO_RESULT or (self.watcher and not has_one_sample):
                result = function(*args, **kwargs)
            else:
                result = self._mode.run(function, args, kwargs)
        finally:
            self._is_in_call = was_in_call
        for tensor in tensors_among((args[0] if name == "__setitem__" else result,)):
            if node_of(tensor):
                self._mark(tensor)
        return result

    def _run_single_operator(
        self, op: Any, function: Callable[..., Tensor], first: Tensor, second: Any
    ) -> Tensor:
        """`_run_call`, for the arithmetic that most losses consist of."""
        if self.is_nested or first.dim() or (isinstance(second, Tensor) and second.dim()):
            result: Tensor = self._mode.run(function, (first, second), {})
        else:
            reader = ArgumentReader(None, current_site(), facts_of(op))
            arguments = reader.read((first, second), {})
            result = function(first, second)
            self._add_calls(op, reader, arguments, result)
        if node_of(result):
            self._mark(result)
        return result

    def _register_hook(self, node: LossNode, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        """Register a hook that either the formula runs, or a backward pass that has no formula."""
        hooks = node.hooks = node.hooks or OrderedDict()
        handle = RemovableHandle(hooks)
        layout = layout_of(tensor)
        hooks[handle.id] = Hook(hook, None if layout == node.layout else layout, tensor.device, tensor.dtype)
        reference = weakref.ref(node)  # The node keeps autograd's graph, which keeps the hook.

        def run_once(gradient: Tensor) -> Any:
            is_due = handle.id in hooks and not getattr(reference(), "has_run_hooks", False)
            return hook(gradient) if is_due else None

        tensor.register_hook(run_once)
        return handle

    def _note_read(self, node: LossNode | None, value: float) -> None:
        if node and node.is_of_model:
            self.inspected.append(node)
        elif node and node.is_count and not isinstance(value, ShareNumber):  # That tells where it is from.
            self.reads.append(value)

    def _note_comparison(self, relation: str, tensor: Any = None, other: Any = None, *_: Any) -> None:
        """`max(1, count)` gives the number where the count is no larger, so it is a way to read the count."""
        self.inspected += filter(None, map(node_of, tensors_among((tensor, other))))
        node = node_of(tensor) if isinstance(other, int | float) and tensor.numel() == 1 else None
        if node is None or not tensor.is_cpu:
            return
        if node.is_count:
            value = tensor.reshape(()).tolist()
            if value <= 1:
                self.reads.append(value)
            if isinstance(other, ShareNumber):
                return
            site = current_site()
            if site.is_comparison or other > 1:
                self.note_threshold(site, relation, value, other)
        elif isinstance(node, SampleSum) and node.is_plain and running_branch().changes_loss(_may_be_loss):
            self.note_threshold(current_site(), relation, tensor.reshape(()).tolist(), other)

    def _mark(self, tensor: Tensor) -> None:
        if intercept(tensor, self._run_call):
            self._marked.append(weakref.ref(tensor))

    def _add_calls(
        self, op: Any, reader: ArgumentReader, arguments: tuple[list[Any], dict[str, Any]], result: Any
    ) -> None:
        is_single = isinstance(result, Tensor)
        results = (result,) if is_single else tensors_among((result,))
        for output, tensor in enumerate(results):
            overwritten = reader.operands[0].node if reader.facts.is_in_place else None
            layout = overwritten.layout if overwritten else layout_of(tensor)
            assert layout is not None
            index = None if is_single else output
            node = Call(reader.site, reader.key, layout, op, arguments, reader.operands, index, overwritten)
            is_endless = node.depth > _MAX_COUNT_DEPTH and not node.is_of_model
            set_node(tensor, None if is_endless or node.size > MAX_VALUES else node)
            if overwritten and (base := tensors.base_of(tensor)) is not None:
                self._mark(base)
            if self.watcher:
                node.compiled_frames = compiled_frames.running()
                if not self._is_in_call:  # As in TorchScript, which calls no `__torch_function__`.
                    self.needs_watching.add(node.key)


def has_gradient(args: Sequence[Any]) -> bool:
    """Whether the result of an operator with these arguments gets a gradient."""
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args)


def _may_meet_rows(operands: Sequence[Tensor]) -> bool:
    """Whether counts alone meet a tensor that may hold samples, as a mixture of experts' offsets do."""
    nodes = list(map(node_of, operands))
    has_rows = any(node is None and tensor.dim() for tensor, node in zip(operands, nodes, strict=True))
    return has_rows and not any(node.is_of_model for node in filter(None, nodes))


def _keep_if_of_one_sample(arguments: Sequence[Any], watcher: Watcher) -> bool:
    """Whether a call's recorded operands all have the same `sample`. If not, those of one are dropped.

    The watcher takes them for that sample's values, and reports what a loop over the samples makes of them.
    """
    operands = tensors_among(arguments)
    nodes = [(tensor, node) for tensor in operands if (node := node_of(tensor))]
    samples = {node.sample for _, node in nodes}
    others = (tensor for tensor in operands if not node_of(tensor))
    is_of_one = len(samples) == 1 and samples != {None} and not watcher.has_share_numbers
    if is_of_one and all(watcher.kind_of(tensor) is Kind.COMMON for tensor in others):
        return True
    for tensor, node in nodes:
        if node.sample is not None:
            set_node(tensor, None)
    return False


def _alive(references: Iterable[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for reference in references if (tensor := reference()) is not None]


def _unmark(tensor: Tensor) -> None:
    set_node(tensor, None)
    release(tensor)


def _may_be_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and node_of(value) is not None


RECORDER = Recorder()
