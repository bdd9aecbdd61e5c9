"""Records sums over samples, and the operators that the program applies to them.

A tensor that holds such a value is *marked*: it becomes a `TrackedTensor`, whose calls run under a dispatch
mode that records them. Its node is an attribute of its storage, which its views share.
"""

import contextlib
import functools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._torch import tensors
from paceline._torch.operators import op_schemas
from paceline._torch.training import compiled_frames, subclasses
from paceline.executor.data.tracked_tensor import intercept, release, tensors_among
from paceline.executor.loss.recording import reductions
from paceline.executor.loss.recording.nodes import Call, Input, Node, Operand, Reduction, SampleSum, layout_of
from paceline.executor.loss.recording.sites import MEMORY, Key, Site, current_site, number_of
from paceline.executor.loss.recording.thresholds import Threshold
from paceline.executor.watch import Kind, ShareNumber, Watcher

MAX_VALUES = 1 << 16  # In one sum. Every rank receives every other's.
_MAX_COUNT_DEPTH = 32  # A deeper value with no gradient is a running total, whose record would never end.
_MAX_MARKED = 4096
_MAX_READS = 256
_NODE = "paceline_node"

# Python-level calls that need not be recorded.
_READS = frozenset({"item", "__float__", "__int__", "__index__"})
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"})
_NO_RESULT = frozenset({"__get__", "__set__", "__bool__", "backward", "grad", "tolist", "numpy", "detach"})

# Operators whose integer arguments are values, where those of others are dimensions or sizes.
_ARITHMETIC = frozenset(
    "add sub rsub mul div true_divide floor_divide pow clamp clamp_min clamp_max fill".split()  # noqa: SIM905
)
_SHAPE_ONLY = frozenset({"empty_like", "full_like", "ones_like", "zeros_like"})


class OperatorFacts(NamedTuple):
    """What the recorder needs to know of an ATen overload."""

    name: str  # Without the overload, and without the underscore of an in-place operator.
    number: int
    is_recorded: bool
    is_in_place: bool


@functools.cache
def facts_of(op: Any) -> OperatorFacts:
    """The facts about an overload. Views, factories and random draws are not recorded."""
    name = op.overloadpacket.__name__.removesuffix("_")
    arguments = op_schemas.schema_of(op).arguments
    is_in_place = bool(arguments) and arguments[0].is_written
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    is_factory = (
        name in _SHAPE_ONLY or name.startswith("new_") or torch.Tag.nondeterministic_seeded in op.tags
    )
    writes_others = any(argument.is_written for argument in arguments[1:])
    return OperatorFacts(name, number_of(name), not (is_view or is_factory or writes_others), is_in_place)


class Recorder:
    """The sums that this process has computed since its last backward pass.

    Attributes:
        watcher: That of the step under way, if it is watched.
        is_nested: Whether a reduction is running, whose inner operators do not count.
        latest: The last sum at each site. Another rank's loss may use one that this rank's does not.
        reads: The values of sums that the program has turned into Python numbers, or compared with one.
        thresholds: The last comparison of a count with a literal at each site.
        watched_sums: In a watched step, how often each reduction has run over samples.
        needs_watching: The operations of watched steps that other steps would miss.
    """

    def __init__(self) -> None:
        self.watcher: Watcher | None = None
        self.is_nested = False
        self.latest: dict[Key, SampleSum] = {}
        self.reads: deque[float] = deque(maxlen=_MAX_READS)
        self.thresholds: dict[Key, Threshold] = {}
        self.watched_sums: Counter[Key] = Counter()
        self.needs_watching: set[Key] = set()
        self._marked: deque[weakref.ref[Tensor]] = deque(maxlen=_MAX_MARKED)
        self._is_in_call = False
        self._mode = subclasses.DispatchCallback(self.run_operator)

    def add_sum(
        self, site: Site, key: Key, result: Tensor, has_grad: bool, reduction: Reduction
    ) -> SampleSum | None:
        """Record that `result` is a reduction over this rank's samples, unless it is too large to."""
        if result.numel() > MAX_VALUES or result.is_complex() or result.is_inference():
            return None
        node = self.latest[key] = SampleSum(site, key, result, has_grad, reduction)
        if not self.watcher:
            node.version = tensors.version(result)
        _set_node(result, node)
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
        if overload and reductions.can_follow_unwatched(name):
            MEMORY.overloads[key] = overload, result.device.type
        else:
            self.needs_watching.add(key)
        if args and self.watcher.is_selected(args[0]):
            MEMORY.selected.add(key)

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
                _set_node(args[0], None)
            return op(*args, **kwargs)
        reader = _ArgumentReader(self.watcher, current_site(), facts, numbers)
        arguments = reader.read(args, kwargs)
        with self.nested():
            result = op(*args, **kwargs)
        self._add_calls(op, reader, arguments, args[0] if facts.is_in_place else result)
        return result

    def operand_of(self, loss: Tensor) -> Operand:
        """The use of the record that a finished loss is."""
        return _recorded_operand(loss) or _ArgumentReader(self.watcher, current_site()).operand(loss)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """A block whose operators are not recorded."""
        was_nested = self.is_nested
        self.is_nested = True
        try:
            yield
        finally:
            self.is_nested = was_nested

    def begin_iteration(self) -> None:
        """Forget what only concerns the last batch."""
        self.reads.clear()
        self.thresholds.clear()

    def end_backward(self) -> None:
        """Make the model's results plain tensors again. Counts stay, since a later loss may share them."""
        for reference in self._marked:
            tensor = reference()
            if tensor is not None:
                node = node_of(tensor)
                if node is None or node.is_of_model:
                    _set_node(tensor, None)
                    release(tensor)
        self._marked.clear()
        self.latest.clear()
        self.thresholds.clear()

    def _run_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a Python-level call that has a marked operand, and mark its results."""
        name = getattr(function, "__name__", "")
        if name in _READS:
            value = function(*args, **kwargs)
            # A `ShareNumber` tells by itself where it is from.
            if not isinstance(value, ShareNumber) and _is_count(args[0]):
                self.reads.append(value)
            return value
        if name in _COMPARISONS:
            self._note_comparison(name.strip("_"), *args)
        was_in_call = self._is_in_call
        self._is_in_call = True
        try:
            if self.watcher or name in _NO_RESULT:
                result = function(*args, **kwargs)
            else:
                result = self._mode.run(function, args, kwargs)
        finally:
            self._is_in_call = was_in_call
        for tensor in tensors_among((args[0] if name == "__setitem__" else result,)):
            if node_of(tensor):
                self._mark(tensor)
        return result

    def _note_comparison(self, relation: str, tensor: Any = None, other: Any = None, *_: Any) -> None:
        """`max(1, count)` gives the number where the count is no larger, so it is a way to read the count."""
        if isinstance(other, int | float) and tensor.numel() == 1 and tensor.is_cpu and _is_count(tensor):
            value = tensor.reshape(()).tolist()
            self.reads.append(value)
            site = current_site()
            if site.is_comparison and site.literal == other:
                self.thresholds[site.number] = Threshold(site, relation, value, other)

    def _mark(self, tensor: Tensor) -> None:
        if intercept(tensor, self._run_call):
            self._marked.append(weakref.ref(tensor))

    def _add_calls(
        self, op: Any, reader: "_ArgumentReader", arguments: tuple[list[Any], dict[str, Any]], result: Any
    ) -> None:
        is_single = isinstance(result, Tensor)
        for output, tensor in enumerate(tensors_among((result,))):
            overwritten = reader.operands[0].node if reader.facts.is_in_place else None
            layout = overwritten.layout if overwritten else layout_of(tensor)
            assert layout is not None
            index = None if is_single else output
            node = Call(reader.site, reader.key, layout, op, arguments, reader.operands, index, overwritten)
            is_endless = node.depth > _MAX_COUNT_DEPTH and not node.is_of_model
            _set_node(tensor, None if is_endless or node.size > MAX_VALUES else node)
            if overwritten and (base := tensors.base_of(tensor)) is not None:
                self._mark(base)
            if self.watcher:
                node.compiled_frames = compiled_frames.running()
                if not self._is_in_call:  # As in TorchScript, which calls no `__torch_function__`.
                    self.needs_watching.add(node.key)


class _ArgumentReader:
    """Turns the arguments of one call into `Operand`s, before the call can change them."""

    def __init__(
        self,
        watcher: Watcher | None,
        site: Site,
        facts: OperatorFacts = OperatorFacts("", 0, True, False),  # noqa: B008
        numbers: Sequence[ShareNumber] = (),
    ) -> None:
        self.site = site
        self.facts = facts
        self.key = site.number + facts.number
        self.operands: list[Operand] = []
        self._watcher = watcher
        self._numbers = numbers

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with an operand for each tensor and each number."""
        return list(map(self._read, args)), {name: self._read(value) for name, value in kwargs.items()}

    def operand(self, value: float | Tensor) -> Operand:
        """The operand for a number, or for a tensor that is not in the record."""
        whole = value
        if self.facts.is_in_place and not self.operands:  # The write changes all that shares its storage.
            assert isinstance(value, Tensor)
            base = tensors.base_of(value)
            whole = value if base is None or base.numel() > MAX_VALUES else base
        node = Input(self.site, self.key + 1 + len(self.operands), whole)
        if self._watcher:
            self._learn_origin(node, whole, self._watcher)
        layout = layout_of(value) if whole is not value and isinstance(value, Tensor) else None
        return Operand(node, layout, node.has_grad)

    def _read(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._read, value))
        if isinstance(value, Tensor):
            operand = _recorded_operand(value) or self.operand(value)
        elif type(value) is float or (type(value) is int and self.facts.name in _ARITHMETIC):
            operand = self.operand(value)
        else:
            return value
        self.operands.append(operand)
        return operand

    def _learn_origin(self, node: Input, value: float | Tensor, watcher: Watcher) -> None:
        node.is_watched = True
        if isinstance(value, Tensor):
            scaling = watcher.degree_of(value)
            node.is_share_dependent = scaling is None and watcher.kind_of(value) is not Kind.COMMON
        else:
            scaling = next((number.scaling for number in self._numbers if number == value), None)
        if scaling is not None:
            MEMORY.scalings[node.key] = scaling


def has_gradient(args: Sequence[Any]) -> bool:
    """Whether the result of an operator with these arguments gets a gradient."""
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args)


def node_of(tensor: Tensor) -> Node | None:
    """The node that a tensor's storage holds, if any."""
    try:
        return getattr(tensor.untyped_storage(), _NODE, None)
    except RuntimeError:  # It is sparse, or inside `vmap`.
        return None


def _is_count(tensor: Tensor) -> bool:
    """Whether a tensor is made of plain sums of the data, such as that of a mask."""
    node = node_of(tensor)
    return node is not None and node.is_count


def _set_node(tensor: Tensor, node: Node | None) -> None:
    with contextlib.suppress(RuntimeError):
        setattr(tensor.untyped_storage(), _NODE, node)


def _recorded_operand(tensor: Tensor) -> Operand | None:
    """A use of the tensor's node. None if it has none, or if autograd knows a step that the record lacks."""
    node = node_of(tensor)
    if node is None:
        return None
    requires_grad = tensor.requires_grad
    is_custom = isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
    if isinstance(node, SampleSum):
        # A custom function may compute a sum, but not act on one.
        if is_custom and node.result() is not tensor:
            return None
        if node.value is None and node.version is not None and node.version != tensors.version(tensor):
            return None  # A composite operator has changed it.
        node.keep(tensor)
    elif is_custom or (requires_grad and not node.has_grad):
        return None
    layout = layout_of(tensor)
    return Operand(node, None if layout == node.layout else layout, requires_grad)


RECORDER = Recorder()
