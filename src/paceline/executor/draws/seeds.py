"""Which draws of a loop's body decide for the whole batch, and the seed that all ranks make each from.

1. A draw of one number does, unless it is in a Python loop over the share's samples.
2. So does a draw in a parameter's shape, after the iteration's backward pass or if the call names it.
3. So does any draw in an optimizer's `step`, or in a hook that is shown the joint gradient.
4. A draw with as many rows as the share has samples is for each sample, unless its source says otherwise.
5. A generator that the body has seeded is left alone until the iteration ends.
6. The noise that a layer keeps in buffers for its weights, as NoisyNet's do, is for the whole batch.

A seed is a hash of the iteration, the text of the line, and how often that line has drawn in the iteration.
No sequence is shared, so a rank that draws more often than another does not change what other lines get.
"""

import contextlib
import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import TypeGuard

import xxhash
from torch import Tensor
from torch.optim import Optimizer

from paceline.executor.draws import source
from paceline.executor.grads.joint import run_hooks
from paceline.rng import STREAMS
from paceline.util import current_watcher
from paceline.util.callsite import program_frames

Shape = tuple[int, ...]

_MAX_REMEMBERED = 1 << 16  # Draws, in a loop that makes no backward pass.
_OPTIMIZER_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # Around every optimizer's `step`.
_GRADIENT_HOOKS = run_hooks.__code__


@dataclasses.dataclass
class _Iteration:
    """What the body has drawn in one iteration.

    Attributes:
        counts: How many seeds each line has had, by its text.
        in_sample_loop: Whether a call is in a loop over samples, by its place and its caller's.
        seeded: For each library whose generator the body has seeded, whether that seed is still in force.
    """

    number: int
    restarts: int
    counts: Counter[str] = dataclasses.field(default_factory=Counter)
    in_sample_loop: dict[Hashable, bool] = dataclasses.field(default_factory=dict)
    seeded: dict[str, Callable[[], bool]] = dataclasses.field(default_factory=dict)


class DrawSeeds:
    """Applies the rules above to each draw."""

    def __init__(self) -> None:
        self._parameters: dict[object, Sequence[Tensor]] = {}  # Of each open executor.
        self._shapes: set[Shape] = set()
        self._sides: set[Shape] = set()  # Each dimension of a matrix among the parameters.
        self._iteration = _Iteration(-1, -1)
        self._remembered: dict[Hashable, int | None] = {}
        self._backward_passes = 0  # When `_remembered` was last cleared.

    @contextlib.contextmanager
    def training(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """A block in which these are among the parameters of rule 2."""
        owner = object()
        self._parameters[owner] = parameters
        self._update_shapes()
        try:
            yield
        finally:
            del self._parameters[owner]
            self._update_shapes()

    def note_seeding(self, library: str, is_in_force: Callable[[], bool]) -> None:
        """Record that the program has set the state of a library's generator, for rule 5."""
        if STREAMS.is_in_body():
            self._current().seeded[library] = is_in_force

    def is_seeded(self, library: str) -> bool:
        """Whether rule 5 applies to a library's generator."""
        is_in_force = self._current().seeded.get(library)
        return is_in_force is not None and is_in_force()

    def choose(
        self,
        library: str,
        shape: Shape,
        position: Callable[[], Hashable],
        target: Tensor | None = None,
    ) -> int | None:
        """The seed for a draw in an iteration, or None if it comes from this rank's own stream.

        Args:
            library: Names the generator that the draw would use.
            position: Tells where that generator stands. A draw from the same position gets the same answer,
                so that whatever rewinds the generator, such as activation checkpointing, repeats the draw.
            target: The tensor that the draw fills.
        """
        if watcher := current_watcher.active():
            watcher.note_draw()
        is_one_number = shape.count(1) == len(shape)
        is_in_update = _is_in_update()
        if not (is_one_number or is_in_update or shape in self._shapes or _squeezed(shape) in self._sides):
            return None
        if self.is_seeded(library):
            return None
        key = (position(), shape)
        if key not in self._remembered:
            frame = next(program_frames(), None) if is_in_update or STREAMS.is_in_body() else None
            if frame is None:
                return None
            is_common = is_in_update or self._is_for_batch(frame, shape, target)
            self._remembered[key] = self._next_seed(frame) if is_common else None
        return self._remembered[key]

    def _is_for_batch(self, frame: FrameType, shape: Shape, target: Tensor | None) -> bool:
        """Rules 1, 2, 4 and 6."""
        if _is_weight_noise(frame, shape, target):
            return True
        has_row_per_sample = shape[:1] == (STREAMS.samples,)
        if shape.count(1) == len(shape) and (not has_row_per_sample or source.spells_ones(frame, len(shape))):
            return not self._is_in_sample_loop(frame)
        if shape not in self._shapes:
            return False
        if STREAMS.is_after_backward and not has_row_per_sample:
            return True
        named = [target, *source.named_values(frame)]
        return any(self._is_parameter(value) for value in named if _has_shape(value, shape))

    def _is_parameter(self, tensor: Tensor) -> bool:
        """Whether a tensor is a parameter or its gradient, or an alias of either."""
        return any(
            known is not None and _is_alias(tensor, known)
            for parameters in self._parameters.values()
            for parameter in parameters
            if parameter.shape == tensor.shape
            for known in (parameter, parameter.grad)
        )

    def _is_in_sample_loop(self, frame: FrameType) -> bool:
        caller = frame.f_back or frame
        place = (id(frame.f_code), frame.f_lasti, id(caller.f_code), caller.f_lasti)
        known = self._iteration.in_sample_loop
        if place not in known:
            known[place] = any(source.loops_over_rows(each, STREAMS.samples) for each in program_frames())
        return known[place]

    def _next_seed(self, frame: FrameType) -> int:
        line = source.line_text(frame)
        iteration = self._iteration
        iteration.counts[line] += 1
        return xxhash.xxh32_intdigest(f"{iteration.number} {iteration.counts[line]} {line}".encode())

    def _current(self) -> _Iteration:
        """The iteration under way. Earlier ones' draws are remembered until a backward pass has used them."""
        has_restarted = self._iteration.restarts != STREAMS.restarts
        if has_restarted or self._iteration.number != STREAMS.iteration:
            self._iteration = _Iteration(STREAMS.iteration, STREAMS.restarts)
            are_used = self._backward_passes != STREAMS.backward_passes
            if has_restarted or are_used or len(self._remembered) > _MAX_REMEMBERED:
                self._backward_passes = STREAMS.backward_passes
                self._remembered.clear()
        return self._iteration

    def _update_shapes(self) -> None:
        self._shapes = set()
        self._sides = set()
        for parameters in list(self._parameters.values()):
            self._sides.update((size,) for each in parameters if each.dim() == 2 for size in each.shape)
            self._shapes.update(tuple(parameter.shape) for parameter in parameters)
            self._shapes.add((sum(parameter.numel() for parameter in parameters),))  # All in one vector.


def _is_in_update() -> bool:
    """Rule 3. The closure that an optimizer's `step` is given does not count."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _OPTIMIZER_STEP and frame.f_code is not _GRADIENT_HOOKS:
        if frame.f_code.co_name == "forward" or "closure" in frame.f_code.co_name:
            return False
        frame = frame.f_back
    return frame is not None


def _is_weight_noise(frame: FrameType, shape: Shape, target: Tensor | None) -> bool:
    """Rule 6. The draw fills such a buffer, or is under a method with no arguments, such as `reset_noise`."""
    for caller in filter(None, (frame, frame.f_back)):
        layer = source.module_of(caller)
        if layer is None:
            continue
        buffers = list(layer.buffers(recurse=False))
        takes_nothing = caller.f_code.co_argcount == 1
        if buffers and (takes_nothing or (target is not None and any(_is_alias(target, b) for b in buffers))):
            weights = [_squeezed(each.shape) for each in layer.parameters(recurse=False)]
            sides = [(size,) for each in weights for size in each]
            return _squeezed(shape) in weights + sides
    return False


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _has_shape(value: object, shape: Shape) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_nested and value.shape == shape


def _is_alias(tensor: Tensor, other: Tensor) -> bool:
    try:
        return tensor is other or tensor.data_ptr() == other.data_ptr()
    except RuntimeError:  # It has no storage, as if it is sparse.
        return False


SEEDS = DrawSeeds()
