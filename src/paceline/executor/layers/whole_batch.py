"""`whole_batch`: runs a module on the gathered batch on every rank, as one process would run it.

Gradients need no correction. Each rank's backward pass carries the gradient of its own rows, and its part of
that of the outputs that all ranks share. The pass is linear in these, and the ranks' results are summed: the
parameters' by the executor, and the inputs' by the backward pass of the gathering.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from paceline import gpu, job
from paceline._torch.operators import running_node
from paceline._torch.training import autograd
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import PacelineError
from paceline.executor import watch
from paceline.executor.data import batch_context
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import TrackedTensor, tracked_like, untracked
from paceline.executor.gather import keep_mixing
from paceline.executor.layers import scope
from paceline.executor.layers.joint_arguments import JointArguments, is_opaque
from paceline.executor.layers.own_rows import OutputSplitter, OwnRows
from paceline.rng import STREAMS
from paceline.util import callsite, tree
from paceline.util.generators import RngState

Module = TypeVar("Module", bound=nn.Module)

_KEPT_CALLS = 64  # Whose random streams a module keeps, for an activation checkpoint to run them again.

_open_executors = 0


def whole_batch(
    module: Module, *, dim: int | None = None, padding_values: Mapping[str, float] | None = None
) -> Module:
    """Make a module run on the gathered batch on every rank, each keeping its own rows of the outputs.

    It is for modules that mix samples, or update buffers or parameters from them. Outputs without rows, such
    as a loss, are the same on all ranks, and so are random draws inside. It acts while an executor of
    several ranks is open, and then all ranks must call the module.

    Args:
        module: It is changed in place, and keeps its class and its `state_dict`.
        dim: Where its arguments have their samples. By default, where `paceline.gather` would look.
        padding_values: For arguments that ranks have padded to different lengths, the value to pad with, by
            the name of `forward`'s parameter. By default it is that of `paceline.gather`.

    Returns:
        The module.

    Raises:
        TypeError, ValueError: An argument is not of the kind described.
    """
    if not isinstance(module, nn.Module) or type(module).forward is nn.Module.forward:
        raise TypeError(
            f"whole_batch needs a torch.nn.Module that has a forward, not {type(module).__name__}."
        )
    if not (dim is None or (type(dim) is int and dim >= 0)):
        raise ValueError(f"dim must be a dimension from 0, or None, not {dim!r}.")
    values = {} if padding_values is None else padding_values
    if not isinstance(values, Mapping) or not all(isinstance(value, Real) for value in values.values()):
        raise TypeError(f"padding_values must be a dict of numbers by argument, not {padding_values!r}.")
    forward = WholeBatchForward(module, dim, dict(values))
    parameters = inspect.signature(forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in values:
        if name not in parameters and not takes_any:
            raise ValueError(f"{type(module).__name__}.forward has no parameter {name!r} to pad.")
    module.forward = forward
    return module


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """A block in which `whole_batch` modules gather their arguments."""
    global _open_executors
    _open_executors += 1
    try:
        yield
    finally:
        _open_executors -= 1


class WholeBatchForward:
    """The `forward` of a `whole_batch` module. Pickled models name this class, so it must stay here."""

    def __init__(self, module: nn.Module, dim: int | None, padding_values: dict[str, float]) -> None:
        earlier = vars(module).get("forward")
        self._module = module
        self._own_forward: Any = earlier._own_forward if isinstance(earlier, WholeBatchForward) else earlier
        self._dim = dim
        self._padding_values = padding_values
        self._forget_calls()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's real `forward`. `inspect.signature` shows its parameters."""
        return self._own_forward or type(self._module).forward.__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _open_executors:
            return self._run(args, kwargs)
        if self._own_forward:
            return self._own_forward(*args, **kwargs)
        return type(self._module).forward(self._module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_module", "_own_forward", "_dim", "_padding_values")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_calls()

    def _forget_calls(self) -> None:
        self._splitter = OutputSplitter()
        self._streams_by_call: dict[str, RngState] = {}

    @torch.compiler.disable
    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tracked = [tensor for tensor in tensors if isinstance(tensor, TrackedTensor)]
        source = next(itertools.chain(tracked, tensors), torch.empty(0))
        share = scope.share_of(source, self._module.training)
        if share is None:
            return self.__wrapped__(*args, **kwargs)
        if share.may_span_batches:
            share = ShareContext()
        names = self._positional_names(len(args))
        named = dict(zip(names, args, strict=True)) | kwargs
        with scope.hidden():
            joint = JointArguments(named, job.group(), share, self._dim, self._padding_values)
            with self._common_draws(joint.key), _explaining_padding(joint), job.alone():
                output = self.__wrapped__(
                    *[joint.named[name] for name in names], **{name: joint.named[name] for name in kwargs}
                )
            for node in autograd.nodes_between(tree.leaves(output), tree.leaves(joint.named)):
                autograd.wrap_custom_backward(node, job.alone)
        return self._own_outputs(output, joint, share, source) if joint.joined else output

    def _positional_names(self, count: int) -> list[str]:
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        return names[:count] + [f"args[{number}]" for number in range(count - len(names))]

    @contextlib.contextmanager
    def _common_draws(self, key: str) -> Iterator[None]:
        """Draw what one process would. A call that a backward pass repeats draws the same again."""
        repeated = self._streams_by_call.get(key) if running_node.is_in_backward() else None
        with STREAMS.own(job.group()), STREAMS.common():
            streams = RngState.capture()
            if repeated:
                repeated.install()
            else:
                self._streams_by_call[key] = streams
            if len(self._streams_by_call) > _KEPT_CALLS:
                del self._streams_by_call[next(iter(self._streams_by_call))]
            try:
                with _gpu_seeded_from_cpu():
                    yield
            finally:
                if repeated:
                    streams.install()

    def _own_outputs(self, output: Any, joint: JointArguments, share: ShareContext, source: Tensor) -> Any:
        state = set(map(id, itertools.chain(self._module.parameters(), self._module.buffers())))
        numbers = itertools.count()

        def split(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or id(leaf) in state:
                return leaf
            with scope.hidden():
                alias = untracked(leaf)[...]
                found = self._splitter.own_part(next(numbers), alias, joint.joined)
            own, rows = found or (alias, None)
            if not rows and own.requires_grad and own.numel() == 1:
                own.register_hook(functools.partial(_part_of_loss, job.group(), share))
            if watch.active():
                _declare(own, alias, rows, joint)
            return tracked_like(own, source, is_result=True)

        return tree.map_leaves(split, output, is_opaque)


def _part_of_loss(group: Group, share: ShareContext, gradient: Tensor) -> Tensor:
    """In a backward pass of the program's own, a loss that every rank has seeded alike counts once."""
    if not batch_context.is_unweighted_backward():
        return gradient
    with scope.hidden():
        seeds = gather_json(group, gradient.item())
        real = [seed for rank, seed in enumerate(seeds) if rank not in share.filler_ranks]
        return gradient / len(real) if len(set(real)) == 1 else gradient


def _declare(own: Tensor, whole: Tensor, rows: OwnRows | None, joint: JointArguments) -> None:
    """Tell a watched step what this rank's part of an output is, and what its gradient is inside."""
    if rows:
        watch.declare_like(own, rows.example())
    for each in joint.joined:
        keep_mixing(own, each.given)
    if whole.requires_grad:
        whole.register_hook(watch.declare_common)


@contextlib.contextmanager
def _gpu_seeded_from_cpu() -> Iterator[None]:
    generator = gpu.generator()
    if generator is None:
        yield
        return
    own = generator.get_state()
    generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
    try:
        yield
    finally:
        generator.set_state(own)


@contextlib.contextmanager
def _explaining_padding(joint: JointArguments) -> Iterator[None]:
    """Integers are padded as labels by default, which an embedding does not take."""
    try:
        yield
    except IndexError as error:
        if not any(each.is_padded and not each.joint.is_floating_point() for each in joint.joined):
            raise
        raise PacelineError(
            f"The whole_batch module that was called at {callsite.caller()} got an index out of range. Ranks "
            "have padded its integers to different lengths, and the rest is filled with -100 by default. "
            'Name the value, as in paceline.whole_batch(module, padding_values={"input_ids": pad_token_id}).'
        ) from error
