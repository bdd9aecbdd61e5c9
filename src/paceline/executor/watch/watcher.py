"""`Watcher`: follows the samples through one step."""

import contextlib
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils.hooks import RemovableHandle

from paceline._torch.operators import dispatch, mode_stacks
from paceline._torch.training.buffers import is_persistent
from paceline.errors import PacelineError
from paceline.executor.watch import batch as batches
from paceline.executor.watch import mixing, sizes
from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.counts import comparisons
from paceline.executor.watch.counts.numbers import ShareNumber, ShareScaling, allow_in_json
from paceline.executor.watch.functions import FunctionWatcher
from paceline.executor.watch.mixing import Reason
from paceline.executor.watch.operators import OperatorWatcher
from paceline.executor.watch.state import CountComparison, WatchState
from paceline.executor.watch.tags import Kind, SumListener, Tag
from paceline.kernels.overrides import counted
from paceline.util import current_watcher as current
from paceline.util import tree

_LEN = sizes.LenReplacement()
_MAY_FUSE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Watcher:
    """Says which of a step's reductions are sums over samples, and finds any other mixing of samples.

    It sees the thread that starts it, and is inert in a forked child. Tags last as long as it does.

    Args:
        is_first: See `WatchState`.
        strict: Raise an error in one of its own rules, for tests. Otherwise the owners are then unknown.
    """

    def __init__(self, listener: SumListener, *, is_first: bool = True, strict: bool = False) -> None:
        self._state = WatchState(listener, strict, is_first, self.paused)
        self._modes = (
            mode_stacks.dispatch_mode(OperatorWatcher(self._state)),
            mode_stacks.function_mode(FunctionWatcher(self._state)),
        )
        self._uses: frozenset[Any] = frozenset()
        self._thread: int | None = None
        self._buffer_hook: RemovableHandle | None = None
        self._calls = contextlib.ExitStack()
        self.token = self._state.token
        self.modules: dict[int, nn.Module] = {}  # By `id`: see `call_module`.

    @property
    def has_seen_rows(self) -> bool:
        """Whether any operator has run on a marked batch."""
        return self._state.has_seen_rows

    @property
    def has_share_numbers(self) -> bool:
        """Whether the running call of PyTorch's Python API has a `ShareNumber` among its arguments."""
        return bool(self._state.numbers)

    @property
    def has_squeezed_rows(self) -> bool:
        """Whether a bare `squeeze()` has run on samples. On a share of one, only a watcher makes it right."""
        return self._state.has_squeezed_rows

    @property
    def has_branched_on_size(self) -> bool:
        """Whether a loss or a skip has depended on a comparison of the share's size."""
        return self._state.has_branched_on_size

    @property
    def has_branched_on_total(self) -> bool:
        """Whether a loss has depended on a comparison of another `ShareNumber` with a bound near it."""
        return self._state.has_branched_on_total

    def start(self) -> None:
        """Begin or go on watching this thread. Any other watcher of it stops."""
        if self._thread is not None:
            return
        if other := current.active():
            other.stop()
        self._thread = threading.get_ident()
        current.RUNNING[self._thread] = self
        _LEN.update()
        allow_in_json()
        self._buffer_hook = register_module_buffer_registration_hook(self._note_buffer)
        self._calls.enter_context(_reporting_calls())
        for mode in self._modes:
            mode.insert()

    def stop(self) -> None:
        """Stop watching, wherever the program's own modes are. It may be called when not started."""
        if self._thread is None:
            return
        for mode in self._modes:
            mode.remove()
        assert self._buffer_hook is not None
        self._buffer_hook.remove()
        self._calls.close()
        with dispatch.torch_function_guard()():
            self._state.end_backward()
        del current.RUNNING[self._thread]
        self._thread = None
        _LEN.update()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block whose operators it does not see, and does not slow down."""
        removed = [mode for mode in self._modes if mode.remove()]
        self._state.pauses += 1
        try:
            yield
        finally:
            self._state.pauses -= 1
            if self._thread is not None:
                for mode in removed:
                    mode.remove()  # It may have been stopped and started in the block.
                    mode.insert()

    def mark_batch(self, batch: Any, samples: int | None, dim: int = 0, joint: int | None = None) -> None:
        """Tag a share of any form, which has `samples` of `joint` along `dim`. There may be several."""
        if samples and joint:
            self._state.joint_sizes[samples] = joint
        with self.paused(), dispatch.torch_function_guard()():
            batches.mark(self._state, batch, samples, dim)

    def await_loss(self, share_sizes: list[int]) -> None:
        """Note that the program's running loop gets a batch, of which each rank has one of these sizes."""
        self._state.share_sizes = share_sizes
        self._state.batch_requests = comparisons.running_instructions() if share_sizes else []

    def kind_of(self, tensor: Tensor) -> Kind:
        """How a tensor depends on the share."""
        tag = self._tag(tensor)
        return tag.kind if tag else Kind.COMMON

    def owners_of(self, tensor: Tensor) -> np.ndarray | None:
        """Each entry's sample, or `NOBODY`, in an array that broadcasts to the tensor."""
        tag = self._tag(tensor)
        return tag.rows.owners if tag and tag.rows else None

    def only_sample_of(self, tensor: Tensor) -> int | None:
        """The one sample of a larger share that all of a tensor is from, or None."""
        tag = self._tag(tensor)
        if not (tag and tag.rows and tag.rows.is_single) or self._state.is_share_of_one:
            return None
        return next(iter(tag.rows.samples()), None)

    def degree_of(self, tensor: Tensor) -> ShareScaling | None:
        """How a tensor that was made of a `ShareNumber` grows with the share. None for any other."""
        tag = self._tag(tensor)
        return tag.scaling if tag else None

    def is_selected(self, tensor: Tensor) -> bool:
        """Whether the data has chosen the rows that a tensor has or sums, by a mask or by `nonzero`."""
        tag = self._tag(tensor)
        return tag is not None and tag.is_selected

    def settle(self, loss: Tensor) -> None:
        """Report the loss to the listener, if it is a sum that a loop over the samples has added up."""
        with self.paused(), dispatch.torch_function_guard()():
            tag = self._tag(loss)
            if tag and self._state.is_partial_sum(loss, tag):
                self._state.settle(loss, tag)

    def find_violation(self, loss: Tensor | None, model: nn.Module) -> str | None:
        """The text of a refusal, if the loss mixes samples or the model's state depends on the share."""
        with self.paused(), dispatch.torch_function_guard()():
            store = self._state.tags
            for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
                state_tag = store.get(tensor)
                if state_tag and not _is_cache(model, name, tensor, state_tag):
                    site = store.write_site(tensor) or (state_tag.mixing and state_tag.mixing.site)
                    return mixing.state_refusal(name, site, model)
            tag = None if loss is None else store.get(loss)
            return mixing.loss_refusal(tag.mixing, model) if tag and tag.mixing else None

    def note_loss(self, loss: Tensor) -> None:
        """Remember which parts of the share a loss has used, for `find_role_by_position`."""
        tag = self._tag(loss)
        if tag:
            self._uses |= tag.uses
        if not (tag and tag.mixing):
            self._state.is_first = False

    def find_role_by_position(self, model: nn.Module) -> str | None:
        """The text of a refusal, if the noted losses together treat some samples differently by position.

        A share's chunks may each have a loss of their own, so ask only when the update is due.
        """
        found = self._state.part_uses.find_role(self._uses)
        return mixing.loss_refusal(found, model) if found else None

    def find_kept_gradient(self) -> str | None:
        """The text of a refusal, if the program holds values made of its own gradients, as for EWC."""
        shapes = self._state.gradient_shapes
        if shapes:
            for shape, tag in self._state.tags.last_writes():
                if shape and shape in shapes and tag.mixing and tag.mixing.reason is Reason.OWN_BACKWARD:
                    return mixing.kept_gradient_refusal(tag.mixing)
        return None

    def declare_common(self, tensor: Tensor) -> None:
        """See `current.declare_common`."""
        with dispatch.torch_function_guard()():
            self._state.tags.forget(tensor)

    def declare_like(self, tensor: Tensor, source: Tensor) -> None:
        """See `current.declare_like`."""
        with dispatch.torch_function_guard()():
            tag = self._state.tags.get(source)
            if tag is None:
                return
            self._state.has_seen_rows = True
            rows = tag.rows and row_maps.guess(tag.rows, source.shape, tensor.shape)
            if tag.rows and tag.rows.axes and rows and not rows.axes and tensor.dim():
                rows = row_maps.unknown(tensor.dim(), (0,))
            uses = tag.uses | {self._state.part_uses.use(tag.part, "forward", 0)} if tag.part else tag.uses
            mixed = tag.mixing if tag.kind is Kind.MIXED else None
            declared = Tag(tag.kind, rows, uses=uses, is_selected=tag.is_selected, mixing=mixed)
            self._state.tags.set_result(tensor, declared)

    def check_gathered_order(self, joined: Tensor, source: Tensor, axis: int) -> None:
        """Mark gathered rows as mixed if a rank's are out of its samples' order, as after `cat([a, b])`."""
        tag = self._tag(source)
        if not (tag and tag.rows and tag.rows.is_known and axis in tag.rows.axes):
            return
        owners = tag.rows.owners.max(tuple(dim for dim in range(source.dim()) if dim != axis))
        if (np.diff(owners[owners >= 0]) < 0).any():
            found = mixing.Mixing(mixing.Reason.ORDER, mixing.Site.here("paceline.gather"))
            with dispatch.torch_function_guard()():
                self._state.tags.set_result(joined, Tag(Kind.MIXED, mixing=found))

    def length_of(self, value: Any, length: int) -> int:
        """What `len(value)` gives the program."""
        state = self._state
        return length if state.pauses else state.conversions.given.note(sizes.length_of(state, value, length))

    def call_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run a module by `call`. It joins `modules` if its output has rows of the share, or is a loss."""
        if self._state.pauses:
            return call(module, *args, **kwargs)
        if isinstance(module, _MAY_FUSE) and _may_fuse(module):
            output = self._call_fused(call, module, args, kwargs)
        else:
            output = call(module, *args, **kwargs)
        if id(module) not in self.modules:
            self._note_output(module, output)
        return output

    def note_draw(self) -> None:
        """Called when the program draws from a global generator, which no operator may show."""
        self._state.is_random = True

    def note_result(self, number: ShareNumber) -> None:
        """Called with what one of Python's operators has made of a `ShareNumber`."""
        if not self._state.pauses:
            self._state.conversions.results.note(number)

    def note_escape(self, number: ShareNumber, is_float: bool) -> None:
        """Called when a `ShareNumber` becomes a plain one. PyTorch's own conversions do not count."""
        if not self._state.numbers:
            if not self._state.pauses:
                self._state.conversions.arguments.note(number)
            if is_float:
                self._state.note_converted(number)
            with self.paused():
                self._state.listener.on_escape(number.plain)

    def note_comparison(self, count: ShareNumber, relation: str, bound: Any) -> None:
        """Called when the program compares a size or a total with a constant.

        Raises:
            PacelineError: One process would not skip the same batches. No step follows that could raise.
        """
        state = self._state
        if state.pauses or not isinstance(bound, int | float) or bound <= 0:
            return
        state.conversions.arguments.note(count)
        branch = comparisons.running_branch()
        comparison = CountComparison(relation, count.plain, bound)
        if branch.skipped_loop and count.plain in state.share_sizes:
            self._check_skip(branch.skipped_loop, comparison)
        if relation not in ("eq", "ne"):
            state.chosen_factors.update(dict.fromkeys(branch.scalings, comparison))
            if branch.changes_loss(self._may_be_loss):
                state.note_threshold(comparison)

    def _check_skip(self, loop: comparisons.Place, comparison: CountComparison) -> None:
        """Refuse on all ranks, if any would leave the loop over batches where one process would not."""
        state = self._state
        if all(comparisons.loop_at(*instruction) != loop for instruction in state.batch_requests):
            return
        state.has_branched_on_size = True
        compare = getattr(operator, comparison.relation)
        joint = sum(state.share_sizes)
        for size in state.share_sizes:
            if compare(size, comparison.bound) != compare(joint, comparison.bound):
                raise PacelineError(mixing.skip_refusal(size, joint, comparison.bound))

    def _may_be_loss(self, value: Any) -> bool:
        with self.paused():
            return isinstance(value, Tensor) and value.requires_grad and self.kind_of(value) is Kind.SUMMED

    def _call_fused(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Under a function mode these layers would not take their fused path, and would round differently."""
        outer = self._state.fused_autocast
        self._state.fused_autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        try:
            with mode_stacks.function_modes_off():
                output = call(module, *args, **kwargs)
        finally:
            self._state.fused_autocast = outer
        tag = self._tag(output) if isinstance(output, Tensor) and not output.is_nested else None
        if tag and tag.rows and not tag.rows.is_known:  # It has been a nested tensor in between.
            self.declare_like(output, args[0] if args else kwargs["src"])
        return output

    def _note_output(self, module: nn.Module, output: Any) -> None:
        with dispatch.torch_function_guard()():
            for leaf in tree.leaves(output):
                tag = self._state.tags.get(leaf) if isinstance(leaf, Tensor) else None
                if tag and (tag.rows or leaf.requires_grad):
                    self.modules[id(module)] = module
                    return

    def _tag(self, tensor: Tensor) -> Tag | None:
        with dispatch.torch_function_guard()():
            return self._state.tags.get(tensor)

    def _note_buffer(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and current.active() is self:
            with dispatch.torch_function_guard()():
                self._state.tags.note_site(buffer, name)


def _may_fuse(module: nn.Module) -> bool:
    if module.training or (
        torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())
    ):
        return False
    return any(type(module).forward is each.forward for each in _MAY_FUSE)


def _is_cache(model: nn.Module, name: str, tensor: Tensor, tag: Tag) -> bool:
    """Whether a buffer that is not saved has only the share's size: one row, repeated for each sample."""
    owner, _, attribute = name.rpartition(".")
    if not (tag.rows and tag.rows.axes) or is_persistent(model.get_submodule(owner), attribute):
        return False
    return all(bool((tensor == tensor.narrow(axis, 0, 1)).all()) for axis in tag.rows.axes if tensor.numel())


@counted
@contextlib.contextmanager
def _reporting_calls() -> Iterator[None]:
    """A block in which each call of a module goes through the `call_module` of its thread's watcher.

    A global forward hook would do the same, but makes a compiled module warn.
    """
    original = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if watcher := current.active():
            return watcher.call_module(original, module, args, kwargs)
        return original(module, *args, **kwargs)

    nn.Module.__call__ = call  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__call__ = original  # type: ignore[method-assign]


def _stop_all() -> None:
    for watcher in list(current.RUNNING.values()):
        assert isinstance(watcher, Watcher)
        watcher.stop()


os.register_at_fork(after_in_child=_stop_all)
