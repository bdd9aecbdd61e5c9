"""Follows a share's data through a program, so that a loss or a result tells which share it came from.

Order of use cannot tell: a loop that prefetches a batch and one that skips a batch make the same calls. Nor
can the identity of a batch's tensors, which `x.to(device)` ends. So these tensors become `TrackedTensor`s,
and so does whatever is computed from them. That costs a few microseconds an operation, and `BatchLoop` does
it only to programs that do not use each batch in its own iteration.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline._torch.training import subclasses
from paceline.executor.data.share import ShareContext
from paceline.values.ragged import Ragged

# The key in an autograd node's `metadata` for the contexts of the shares that it reduces to a number.
REDUCED_SHARES = "paceline.reduced_shares"

_MAX_DEPTH = 5  # Objects may refer to each other.
_MAX_KEYS = 256  # A larger mapping is something that a batch refers to, such as a vocabulary.
_MAX_ORIGINS = 32  # A running total would otherwise collect one for each batch.
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, type(None))

_EXPORTS = frozenset({"numpy", "tolist", "__array__", "__dlpack__"})  # The data goes on outside PyTorch.
_CONVERSIONS = frozenset({"to", "type_as"})  # A second tensor gives only its dtype and device.
_GETTERS_OF_OTHER_TENSORS = torch.overrides.get_default_nowrap_functions()


class Trace:
    """What is known of where one share's data has gone. It keeps none of that data alive."""

    __slots__ = (
        "_activations",
        "_data",
        "_tensors",
        "context",
        "has_escaped",
        "has_reached_loss",
        "has_reached_model",
    )

    def __init__(self, batch: Any, context: ShareContext) -> None:
        self.context = context
        self.has_escaped = False  # Whether some of the data has gone where it cannot be followed.
        self.has_reached_model = False
        self.has_reached_loss = False  # Whether what the model made of it has been reduced to a number.
        self._tensors: list[weakref.ref[Tensor]] = []
        self._data: weakref.ref[Origin] | None = None
        self._activations: Origin | None = None
        _find_tensors(batch, self._tensors, _MAX_DEPTH)

    @property
    def is_tracked(self) -> bool:
        """Whether `track` has taken effect."""
        return self._activations is not None

    def track(self) -> None:
        """Make those of the batch's tensors that still exist `TrackedTensor`s, in place."""
        if self.is_tracked or not subclasses.SUBCLASS_DISPATCH.is_available:
            return
        subclasses.allow_in_compiled_graphs()
        self._activations = Origin(self, is_activation=True)
        origin = Origin(self, is_activation=False)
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

    def enter_model(self) -> None:
        """Called when the share's data meets a parameter, and gives a result that has a gradient."""

    def retire_activations(self) -> None:
        """After a backward pass: what the model has made of this share so far is now carried-over state."""
        if self._activations is not None:
            self._activations.is_stale = True
            self._activations = Origin(self, is_activation=True)

    def activations(self) -> "Origin":
        """The origin of what a model now computes from this share."""
        assert self._activations is not None
        return self._activations


class Origin:
    """One source of a `TrackedTensor`: a share's data, or what a model has made of it.

    A stale activation, such as an RNN's hidden state from an earlier step, does not pass its origin on to the
    forward passes that it enters.
    """

    def __init__(self, trace: Trace, is_activation: bool) -> None:
        self.trace = trace
        self.is_activation = is_activation
        self.is_stale = False


class TrackedTensor(Tensor):
    """A tensor that knows which shares it was computed from. It prints and pickles as a plain one."""

    saves_as_plain = True  # For checkpoints, and for the codec of messages.
    origins: tuple[Origin, ...] = ()

    @property
    def is_filler(self) -> bool:
        """Whether it comes from fillers alone. Embedding tables take no gradient for such ids."""
        return bool(self.origins) and all(origin.trace.context.is_filler for origin in self.origins)

    def track_output(self, output: Tensor) -> None:
        """Record that an embedding table has made `output` from these ids, outside PyTorch's operations."""
        tracked_like(output, self, is_activation=True)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1 and any(kind not in (Tensor, cls) for kind in types):
            return _defer_to_other_subclass(function, args, kwargs)
        with subclasses.dispatch_disabled():
            result = function(*args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                return _follow_in_compiler(result, _operands((*args, *kwargs.values())))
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
        return tracked_like(copied, self)


def untracked(tensor: Tensor) -> Tensor:
    """The tensor itself, or for a tracked one a plain alias through which gradients flow."""
    return tensor.as_subclass(Tensor) if type(tensor) is TrackedTensor else tensor


def tracked_like(result: Tensor, source: Tensor, is_activation: bool = False) -> Tensor:
    """Give a new tensor the origins of `source`, if that has any, and return it.

    Args:
        is_activation: Whether a layer has made it, even if `source` is the share's own data.
    """
    if type(source) is TrackedTensor:
        origins = source.origins
        if is_activation:
            origins = tuple(dict.fromkeys(origin.trace.activations() for origin in origins))
        _set_origins(result, origins)
    return result


def _find_tensors(value: Any, found: list[weakref.ref[Tensor]], depth: int) -> None:
    """Collect the tensors of a batch of any form, and clear an earlier loop's tracking from them."""
    kind = type(value)
    children: Iterable[Any]
    if kind is Tensor:
        if not value.requires_grad and value.dim():
            found.append(weakref.ref(value))
        return
    if kind is tuple or kind is list or isinstance(value, (list, tuple)):
        is_column = len(value) > _MAX_KEYS and isinstance(value[0], _PLAIN)
        children = () if is_column else value
    elif kind is TrackedTensor:
        value.__class__ = Tensor
        del value.origins
        children = (value,)
    elif isinstance(value, (Tensor, nn.Module, type, *_PLAIN)):
        return
    elif isinstance(value, Mapping):
        children = value.values() if len(value) <= _MAX_KEYS else ()
    elif kind is Ragged:
        children = (value.values,)
    else:
        children = getattr(value, "__dict__", {}).values()
    if depth:
        for child in children:
            _find_tensors(child, found, depth - 1)


def _operands(arguments: Iterable[Any]) -> list[Tensor]:
    """The tensors among a call's arguments, and in the lists among them."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, (list, tuple)):
            tensors += _operands(argument)
    return tensors


def _follow(function: Callable[..., Any], result: Any, args: Any, kwargs: Any) -> None:
    """Give the results of a call the origins of its operands."""
    name = getattr(function, "__name__", "")
    if name in _EXPORTS:
        _mark_escaped(args[0].origins)
        return
    results = [args[0]] if name == "__setitem__" else _operands([result])
    if not results or function in _GETTERS_OF_OTHER_TENSORS:
        return
    operands = _operands(args[:1] if name in _CONVERSIONS else (*args, *kwargs.values()))
    origins = _joined_origins(operands)
    if not origins:
        return
    is_in_place = name == "__setitem__" or "out" in kwargs or (name[-1:] == "_" and name[-2:] != "__")
    for tensor in results:
        is_operand = any(tensor is operand for operand in operands)
        if is_operand and not is_in_place:
            continue
        if is_operand and type(tensor) is not TrackedTensor and tensor.grad_fn is None:
            _mark_escaped(origins)  # Into a buffer, which outlives the batch.
        else:
            _set_origins(tensor, origins)
            _note_result(tensor, operands, origins)


def _joined_origins(operands: list[Tensor]) -> tuple[Origin, ...]:
    """The origins of a result of these operands."""
    origins: tuple[Origin, ...] = ()
    meets_model = False
    for operand in operands:
        if type(operand) is not TrackedTensor:
            meets_model = meets_model or operand.requires_grad or isinstance(operand, nn.Parameter)
        elif operand.origins != origins:
            origins += operand.origins
    if len(origins) == 1 and not meets_model:
        return origins
    fresh = [origin for origin in origins if not origin.is_stale]
    if meets_model or any(origin.is_activation for origin in fresh):
        joined = dict.fromkeys(origin.trace.activations() for origin in fresh)
    else:
        joined = dict.fromkeys(fresh or origins)
    return _thinned(list(joined))


def _thinned(origins: list[Origin]) -> tuple[Origin, ...]:
    """Of too many origins, the latest, and one for each set of ranks with fillers."""
    if len(origins) <= _MAX_ORIGINS:
        return tuple(origins)
    earlier, latest = origins[: -_MAX_ORIGINS // 2], origins[-_MAX_ORIGINS // 2 :]
    examples = {origin.trace.context.filler_ranks: origin for origin in earlier}
    return (*examples.values(), *latest)


def _note_result(result: Tensor, operands: list[Tensor], origins: tuple[Origin, ...]) -> None:
    """Tell the traces that a forward pass is under way, and mark the node of a term of a loss."""
    if not origins[0].is_activation:
        return
    node: Any = result.grad_fn
    for origin in origins:
        origin.trace.has_reached_model = True
        if node is not None and not origin.is_stale:
            origin.trace.enter_model()
    if node is not None and result.dim() == 0 and any(operand.dim() for operand in operands):
        node.metadata[REDUCED_SHARES] = tuple(origin.trace.context for origin in origins)
        for origin in origins:
            origin.trace.has_reached_loss = True


def _follow_in_compiler(result: Any, operands: list[Tensor]) -> Any:
    """Like `_follow`, in code that `torch.compile` can trace once for all batches: with no side effects."""
    origins: list[Origin] = []
    for operand in operands:
        if isinstance(operand, TrackedTensor):
            for origin in operand.origins:
                if not origin.is_stale and not any(origin.trace is known.trace for known in origins):
                    origins.append(origin.trace.activations())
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


def _mark_escaped(origins: Iterable[Origin]) -> None:
    for origin in origins:
        origin.trace.has_escaped = True
