"""Follows a share's data through a program, so that a loss or a result tells which share it came from.

Order of use cannot tell: a loop that prefetches a batch and one that skips a batch make the same calls. Nor
can the identity of a batch's tensors, which `x.to(device)` ends. So these tensors become `TrackedTensor`s,
and so does whatever is computed from them. That costs a few microseconds an operation, and `BatchLoop` does
it only to programs that do not use each batch in its own iteration.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from paceline._torch.training import subclasses
from paceline.executor.data.share import ShareContext
from paceline.util import current_watcher
from paceline.values.ragged import Ragged

_MAX_DEPTH = 5  # Objects may refer to each other.
_MAX_KEYS = 256  # A larger mapping is something that a batch refers to, such as a vocabulary.
_MAX_COPIES = 256
_MAX_ORIGINS = 32  # A running total would otherwise collect one for each batch.
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, type(None))

_EXPORTS = frozenset({"numpy", "tolist", "__array__", "__dlpack__"})  # The data goes on outside PyTorch.
_QUERIES = frozenset({"__get__", "__len__", "size", "numel"})
_CONVERSIONS = frozenset({"to", "type_as"})  # A second tensor gives only its dtype and device.
_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "vstack", "hstack"})
_REDUCTIONS = frozenset(
    "sum nansum mean nanmean std var std_mean var_mean min max amin amax aminmax median quantile norm "  # noqa: SIM905
    "bincount histc unique count_nonzero any all cov mm matmul __matmul__ einsum".split()
)
_SUMS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
_GETTERS_OF_OTHER_TENSORS = torch.overrides.get_default_nowrap_functions()


Interceptor = Callable[[Callable[..., Any], Any, Any], Any]  # Takes a function, its args and its kwargs.


class Trace:
    """What is known of where one share's data has gone. It keeps none of that data alive."""

    latest: ClassVar[object] = None  # The trace whose tensors the program has used last.

    __slots__ = (
        "_data",
        "_results",
        "_tensors",
        "context",
        "has_escaped",
        "has_joined_plain",
        "has_reached_loss",
        "has_reached_model",
    )

    def __init__(self, batch: Any, context: ShareContext) -> None:
        self.context = context
        self.has_joined_plain = (
            False  # Whether it was joined with a plain tensor, or added to a plain number.
        )
        self.has_reached_model = False
        self.has_reached_loss = False  # Whether what the model made of it has been reduced to a number.
        self._tensors: list[weakref.ref[Tensor]] = []
        self._data: weakref.ref[Origin] | None = None
        self._results: Origin | None = None
        # Whether some of the data is, or has gone, where it cannot be followed.
        self.has_escaped = _find_tensors(batch, self._tensors, _MAX_DEPTH)

    @property
    def is_tracked(self) -> bool:
        """Whether `track` has taken effect."""
        return self._results is not None

    def track(self) -> None:
        """Make those of the batch's tensors that still exist `TrackedTensor`s, in place."""
        if self.is_tracked or not subclasses.SUBCLASS_DISPATCH.is_available:
            return
        prepare_compiler()
        self._results = Origin(self, is_result=True)
        origin = Origin(self, is_result=False)
        self._data = weakref.ref(origin)
        for reference in self._tensors:
            tensor: Any = reference()
            if tensor is not None:
                tensor.__class__ = TrackedTensor
                tensor.origins = (origin,)

    def is_whole(self) -> bool:
        """Whether the program still has all of the tensors that it was given."""
        return bool(self._tensors) and all(reference() is not None for reference in self._tensors)

    def is_held(self) -> bool:
        """Whether the program still has the batch, or a tracked copy of some of it."""
        return self.is_whole() if self._data is None else self._data() is not None

    def live_tensors(self) -> list[Tensor]:
        """Those of the batch's tensors, and of their tracked copies, that still exist."""
        origin = self._data() if self._data else None
        references = (*self._tensors, *(origin.copies if origin else ()))
        return [tensor for reference in references if (tensor := reference()) is not None]

    def take_up(self, is_result: bool, is_query: bool) -> None:
        """Called before a call on the share's data, or on a result of it, unless this trace is the `latest`.

        Args:
            is_query: Whether the call may ask for a size.
        """

    def enter_model(self) -> None:
        """Called when the share's data meets a parameter, and gives a result that has a gradient."""

    def retire_results(self, are_constants: bool = False) -> None:
        """Make the results so far stale: after a backward pass, or as constants when a new loop begins."""
        if self._results is not None:
            self._results.is_stale = True
            self._results.is_constant = are_constants
            self._results = Origin(self, is_result=True)

    def results(self) -> "Origin":
        """The origin of the results that are now computed from this share."""
        assert self._results is not None
        return self._results


class Origin:
    """One source of a `TrackedTensor`: a share's data, or a result, which a model or a reduction made of it.

    A stale result, such as an RNN's hidden state from an earlier step, does not pass its origin on to the
    forward passes that it enters. A constant one, such as the mean of an earlier loop's data, is stale too,
    and inside a loop counts as plain.
    """

    def __init__(self, trace: Trace, is_result: bool) -> None:
        self.trace = trace
        self.is_result = is_result
        self.is_stale = False
        self.is_constant = False
        self.copies: list[weakref.ref[Tensor]] = []  # For a share's data: the tensors that are made of it.

    def note_copy(self, tensor: Tensor) -> None:
        """Record a tensor that is made of the share's data alone."""
        if len(self.copies) >= _MAX_COPIES:
            self.copies = [each for each in self.copies if each() is not None][-_MAX_COPIES // 2 :]
        self.copies.append(weakref.ref(tensor))


class TrackedTensor(Tensor):
    """A tensor that knows which shares it was computed from. It prints and pickles as a plain one."""

    saves_as_plain = True  # For checkpoints, and for the codec of messages.
    origins: tuple[Origin, ...] = ()
    interceptor: Interceptor | None = None  # See `intercept`.

    @property
    def is_filler(self) -> bool:
        """Whether it comes from fillers alone. Embedding tables take no gradient for such ids."""
        return bool(self.origins) and all(origin.trace.context.is_filler for origin in self.origins)

    def track_output(self, output: Tensor) -> None:
        """Record that an embedding table has made `output` from these ids, outside PyTorch's operations."""
        tracked_like(output, self, is_result=True)

    def split(self, split_size: Any, dim: int = 0) -> Any:
        """As `Tensor.split`, which `torch.compile` cannot trace on a subclass."""
        if isinstance(split_size, (int, torch.SymInt)):
            return tuple(torch.ops.aten.split.Tensor(self, split_size, dim))
        if isinstance(split_size, (list, tuple)):
            return torch.split_with_sizes(self, split_size, dim)
        return Tensor.split(self, split_size, dim)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1 and any(kind not in (Tensor, cls) for kind in types):
            return _defer_to_other_subclass(function, args, kwargs)
        with subclasses.dispatch_disabled():
            operands = tensors_among((*args, *kwargs.values()))
            if torch.compiler.is_dynamo_compiling():
                return _follow_in_compiler(function(*args, **kwargs), operands)
            interceptor = None
            has_origins = False
            for operand in operands:
                if type(operand) is cls:
                    interceptor = interceptor or operand.interceptor
                    for origin in operand.origins:
                        has_origins = True
                        if origin.trace is not Trace.latest and not origin.is_stale:
                            is_query = getattr(function, "__name__", "") in _QUERIES
                            origin.trace.take_up(origin.is_result, is_query)
            result = interceptor(function, args, kwargs) if interceptor else function(*args, **kwargs)
            if has_origins:
                _follow(function, result, args, kwargs)
        return result

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        with subclasses.dispatch_disabled():
            return untracked(self.detach()).__repr__(**options)

    def __format__(self, specification: str) -> str:
        return format(untracked(self), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return untracked(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        copied = copy.deepcopy(untracked(self.detach()), memo).requires_grad_(self.requires_grad)
        current_watcher.declare_like(copied, self)
        return tracked_like(copied, self)


def untracked(tensor: Tensor) -> Tensor:
    """The tensor itself, or for a tracked one a plain alias through which gradients flow."""
    return tensor.as_subclass(Tensor) if type(tensor) is TrackedTensor else tensor


def prepare_compiler() -> None:
    """Call before the program gets its first `TrackedTensor`, which it may pass to a compiled function."""
    subclasses.allow_in_compiled_graphs()
    subclasses.compile_only_inline(TrackedTensor.__torch_function__.__code__)


def intercept(tensor: Any, interceptor: Interceptor) -> bool:
    """Have a function run each call on this tensor, until `release`. Returns whether that is new."""
    if type(tensor) is Tensor:
        tensor.__class__ = TrackedTensor
    if type(tensor) is not TrackedTensor or tensor.interceptor:
        return False
    tensor.interceptor = interceptor
    return True


def release(tensor: Any) -> None:
    """Undo `intercept`."""
    if vars(tensor).pop("interceptor", None) and not tensor.origins:
        tensor.__class__ = Tensor


def tracked_like(result: Tensor, source: Tensor, is_result: bool = False) -> Tensor:
    """Give a new tensor the origins of `source`, if that has any, and return it.

    Args:
        is_result: Whether a layer has made it, even if `source` is the share's own data.
    """
    if type(source) is TrackedTensor:
        origins = source.origins
        if is_result:
            origins = tuple(dict.fromkeys(origin.trace.results() for origin in origins))
        _set_origins(result, origins)
    return result


def _find_tensors(value: Any, found: list[weakref.ref[Tensor]], depth: int) -> bool:
    """Collect the tensors of a batch of any form, and clear an earlier loop's tracking from them.

    Returns:
        Whether the batch also holds its samples in another form: an array, or a list of Python values.
    """
    kind = type(value)
    children: Iterable[Any]
    if kind is Tensor:
        if not value.requires_grad and value.dim():
            found.append(weakref.ref(value))
        return False
    if kind is tuple or kind is list or isinstance(value, (list, tuple)):
        if len(value) > _MAX_KEYS and isinstance(value[0], _PLAIN):
            return True
        children = value
    elif kind is TrackedTensor:
        value.__class__ = Tensor
        vars(value).pop("origins", None)
        vars(value).pop("interceptor", None)
        children = (value,)
    elif isinstance(value, (Tensor, nn.Module, type, *_PLAIN)):
        return isinstance(value, np.ndarray)
    elif isinstance(value, Mapping):
        children = value.values() if len(value) <= _MAX_KEYS else ()
    elif kind is Ragged:
        children = (value.values,)
    else:
        children = getattr(value, "__dict__", {}).values()
    count = len(found)
    has_other_form = False
    if not depth:
        return False
    for child in children:
        if type(child) is Tensor and not child.requires_grad and child.dim():  # Saves the usual batch a call.
            found.append(weakref.ref(child))
        elif _find_tensors(child, found, depth - 1):
            has_other_form = True
    is_list_of_values = len(found) == count and children is value and len(value) > 0
    return has_other_form or is_list_of_values


def tensors_among(arguments: Iterable[Any]) -> list[Tensor]:
    """The tensors among a call's arguments, and in the lists among them."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, (list, tuple)):
            tensors += tensors_among(argument)
    return tensors


def _follow(function: Callable[..., Any], result: Any, args: Any, kwargs: Any) -> None:
    """Give the results of a call the origins of its operands."""
    name = getattr(function, "__name__", "")
    if name in _EXPORTS or (name == "size" and subclasses.is_asked_by_vmap()):
        _mark_escaped(args[0].origins)
        return
    results = [args[0]] if name == "__setitem__" else tensors_among([result])
    if not results or function in _GETTERS_OF_OTHER_TENSORS:
        return
    operands = tensors_among(args[:1] if name in _CONVERSIONS else (*args, *kwargs.values()))
    meets_model = any(map(_is_of_model, operands))
    origins = _joined_origins(operands, meets_model, _may_reduce_samples(name, args, kwargs))
    if not origins:
        return
    is_join = name in _JOINS or (name in _SUMS and not results[0].dim())
    if is_join and any(type(operand) is Tensor for operand in operands):
        for origin in origins:
            origin.trace.has_joined_plain = True
    is_in_place = name == "__setitem__" or "out" in kwargs or (name[-1:] == "_" and name[-2:] != "__")
    for tensor in results:
        is_operand = any(tensor is operand for operand in operands)
        if is_operand and not is_in_place:
            continue
        if is_operand and type(tensor) is not TrackedTensor and tensor.grad_fn is None:
            _mark_escaped(origins)  # Into a buffer, which outlives the batch.
        else:
            _set_origins(tensor, origins)
            _note_result(tensor, operands, origins, meets_model)


def _is_of_model(tensor: Tensor) -> bool:
    """Whether a tensor is a parameter, or an untracked result of one."""
    return type(tensor) is not TrackedTensor and (tensor.requires_grad or isinstance(tensor, nn.Parameter))


def _may_reduce_samples(name: str, args: Any, kwargs: Any) -> bool:
    """Whether a call may combine a batch's samples. Shapes do not decide, since they differ between ranks."""
    if name not in _REDUCTIONS:
        return False
    dim = kwargs.get("dim", args[1] if len(args) > 1 else 0)
    return 0 in dim if isinstance(dim, (tuple, list)) else type(dim) is not int or dim == 0


def _joined_origins(operands: list[Tensor], meets_model: bool, is_reduction: bool) -> tuple[Origin, ...]:
    """The origins of a result of these operands."""
    origins: tuple[Origin, ...] = ()
    for operand in operands:
        if type(operand) is TrackedTensor and operand.origins != origins:
            origins += operand.origins
    if len(origins) == 1 and not (meets_model or is_reduction):
        return origins
    fresh = [origin for origin in origins if not origin.is_stale]
    if not (fresh or meets_model):
        return _thinned(list(dict.fromkeys(origins)))
    has_model_result = any(origin.is_result and origin.trace.has_reached_model for origin in fresh)
    if meets_model or is_reduction or has_model_result:
        fresh = [origin.trace.results() for origin in fresh]
    return _thinned(list(dict.fromkeys(fresh)))


def _thinned(origins: list[Origin]) -> tuple[Origin, ...]:
    """Of too many origins, the latest, and one for each set of ranks with fillers."""
    if len(origins) <= _MAX_ORIGINS:
        return tuple(origins)
    earlier, latest = origins[: -_MAX_ORIGINS // 2], origins[-_MAX_ORIGINS // 2 :]
    examples = {origin.trace.context.filler_ranks: origin for origin in earlier}
    return (*examples.values(), *latest)


def _note_result(
    result: Tensor, operands: list[Tensor], origins: tuple[Origin, ...], meets_model: bool
) -> None:
    """Tell the traces that a forward pass is under way, or has reached a loss."""
    if not origins[0].is_result:
        return
    node: Any = result.grad_fn
    for origin in origins:
        if meets_model or node is not None:
            origin.trace.has_reached_model = True
        if node is not None and not origin.is_stale:
            origin.trace.enter_model()
    if node is not None and result.dim() == 0 and any(operand.dim() for operand in operands):
        for origin in origins:
            origin.trace.has_reached_loss = True


def _follow_in_compiler(result: Any, operands: list[Tensor]) -> Any:
    """Like `_follow`, in code that `torch.compile` can trace once for all batches: with no side effects."""
    origins: list[Origin] = []
    for operand in operands:
        if isinstance(operand, TrackedTensor):
            for origin in operand.origins:
                if not origin.is_stale and not any(origin.trace is known.trace for known in origins):
                    origins.append(origin.trace.results())
    return _wrapped(result, operands, tuple(origins)) if origins else result


def _wrapped(result: Any, operands: list[Tensor], origins: tuple[Origin, ...]) -> Any:
    """A result with tracked aliases in place of its new tensors."""
    if type(result) in (list, tuple):
        return type(result)([_wrapped(item, operands, origins) for item in result])
    if not isinstance(result, Tensor) or isinstance(result, (TrackedTensor, nn.Parameter)):
        return result
    alias = result.as_subclass(TrackedTensor)
    alias.origins = origins
    return alias


def _defer_to_other_subclass(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Leave a call to another tensor subclass among its operands, where the data cannot be followed."""

    def plain(value: Any) -> Any:
        if isinstance(value, TrackedTensor):
            _mark_escaped(value.origins)
            return untracked(value)
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

    return function(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def _set_origins(tensor: Any, origins: tuple[Origin, ...]) -> None:
    """Make a tensor tracked in place. An alias would add a node to the autograd graph for each operation."""
    if type(tensor) is Tensor:
        tensor.__class__ = TrackedTensor
    if type(tensor) is TrackedTensor:
        tensor.origins = origins
        if len(origins) == 1 and not origins[0].is_result:
            origins[0].note_copy(tensor)


def _mark_escaped(origins: Iterable[Origin]) -> None:
    for origin in origins:
        origin.trace.has_escaped = True
