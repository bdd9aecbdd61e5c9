"""`WatchState`: all that the parts of a watcher share."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.executor.watch.counts import comparisons
from paceline.executor.watch.counts.conversions import Conversions
from paceline.executor.watch.counts.numbers import ShareNumber, ShareScaling, share_number
from paceline.executor.watch.mixing import Mixing, Site
from paceline.executor.watch.positions import PartUses
from paceline.executor.watch.store import TagStore
from paceline.executor.watch.tags import Content, Kind, SumListener, Tag
from paceline.util import callsite

logger = logging.getLogger(__name__)

_SAFE_MARGIN = 4  # A total this many times its bound is taken to stay above it in later batches.


class BackwardPass(NamedTuple):
    """What is known of the value that has been differentiated."""

    output: Tag
    is_of_mean: bool
    site: Site
    tagged: set[int]  # The `id` of each tensor whose `grad` has been tagged.


class CountComparison(NamedTuple):
    """A count that the program has compared with a constant, by a relation such as "gt"."""

    relation: str
    count_value: float
    bound: float


class WatchState:
    """What is known so far in one watched step.

    Attributes:
        is_strict: Whether an error in a rule is raised. Otherwise the result's owners are unknown.
        is_first: Whether a loop has yet to make a step, so that its body has carried no state over.
        paused: Opens a block of unwatched code.
        token: Stands for this step in its `ShareNumber`s.
        pauses: How many blocks of unwatched code are open.
        samples_by_size: The numbers that stand for the samples of shares, by the shares' size.
        sample_lists: The lists and objects in a share whose length is its size, by `id`.
        plain_sizes: The sizes of shares that hold their samples in Python values or arrays.
        exported_sizes: The numbers of rows of the tensors that have gone to NumPy, and may come back.
        fused_autocast: While a transformer layer may take its fused path, the dtype of CPU autocast.
        share_sizes: Every rank's number of samples, in the latest batch.
        batch_requests: Where the program has asked for that batch. Empty once it has had a loss.
        chosen_factors: The comparisons that have chosen a number, by where it multiplies or divides.
        joint_sizes: The joint batch's number of samples, by the size of a share of it.
        drawn_shapes: Those of the common tensors that have been filled with random numbers.
        converted: The `ShareNumber`s that became floats, by value, each with the function that did it.
        numbers: The `ShareNumber`s among the arguments of the program's call that is under way.
        implied_numbers: Those that this call computes for itself, out of sight.
        has_pieces: Whether a share has been split into pieces, of which the only one looks like the share.
        is_random: Whether the step has drawn a random number, or permuted its data by what may be some.
        backward: The program's own last backward pass.
        parameter_gradients: Those from such passes that the program has read since the watcher started.
        gradient_shapes: The shapes of all that it has read.
    """

    def __init__(
        self,
        listener: SumListener,
        is_strict: bool,
        is_first: bool,
        paused: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.listener = listener
        self.is_strict = is_strict
        self.is_first = is_first
        self.paused = paused
        self.token = object()
        self.tags = TagStore()
        self.part_uses = PartUses()
        self.conversions = Conversions()
        self.pauses = 0
        self.samples_by_size: dict[int, range] = {}
        self.sample_lists: dict[int, object] = {}
        self.plain_sizes: set[int] = set()
        self.exported_sizes: set[int] = set()
        self.joint_sizes: dict[int, int] = {}
        self.share_sizes: list[int] = []
        self.batch_requests: list[comparisons.Instruction] = []
        self.chosen_factors: dict[comparisons.Place, CountComparison] = {}
        self.drawn_shapes: set[tuple[int, ...]] = set()
        self.converted: dict[float, tuple[ShareNumber, CodeType | None]] = {}
        self.numbers: Sequence[ShareNumber] = ()
        self.implied_numbers: Sequence[ShareNumber] = ()
        self.has_seen_rows = False
        self.is_share_of_one = False
        self.has_squeezed_rows = False
        self.has_branched_on_size = False
        self.has_branched_on_total = False
        self.has_pieces = False
        self.fused_autocast: torch.dtype | None = None
        self.is_random = False
        self.backward: BackwardPass | None = None
        self.parameter_gradients: list[Tensor] = []
        self.gradient_shapes: set[tuple[int, ...]] = set()

    @contextlib.contextmanager
    def tagging(self) -> Iterator[None]:
        """A block of the watcher's own work in the function mode. An error in it leaves tags as they are."""
        self.pauses += 1
        try:
            yield
        except Exception:
            if self.is_strict:
                raise
            logger.debug("The results of a call could not be tagged.", exc_info=True)
        finally:
            self.pauses -= 1

    def note_threshold(self, comparison: CountComparison) -> None:
        """Note that the loss depends on a comparison, which later steps may then need a watcher for."""
        _, count, bound = comparison
        if isinstance(count, int) and count in self.joint_sizes:
            self.has_branched_on_size = True
        elif bound > 1 and count < _SAFE_MARGIN * bound:
            self.has_branched_on_total = True
        self.listener.on_threshold(*comparison)

    def end_backward(self) -> None:
        """Forget the program's own backward pass. The executor's may follow, into the same gradients."""
        self.backward = None
        while self.parameter_gradients:
            self.tags.forget(self.parameter_gradients.pop())

    def samples_of(self, size: int) -> range:
        """The numbers of a share's samples. Shares of one size have the same, so their rows may meet."""
        if size not in self.samples_by_size:
            start = sum(self.samples_by_size)
            self.samples_by_size[size] = range(start, start + size)
            self.is_share_of_one |= size == 1
        return self.samples_by_size[size]

    def number(
        self,
        value: int | float,
        scaling: ShareScaling,
        mixing: Mixing | None = None,
        sample: int | None = None,
    ) -> Any:
        """A `ShareNumber` of this step."""
        return share_number(value, scaling, self.token, mixing, sample)

    def note_converted(self, number: ShareNumber) -> None:
        """Remember that the program has made a plain float of a number."""
        if number.plain not in (0, 1):
            self.converted[number.plain] = number, _running_function()

    def converted_among(self, scalars: Sequence[int | float]) -> list[ShareNumber]:
        """The converted numbers among these scalars. In another function, a whole one may be chance."""
        found = [self.converted[each] for each in scalars if type(each) is float and each in self.converted]
        return [number for number, code in found if number.plain % 1 or code is _running_function()]

    def is_partial_sum(self, tensor: Tensor, tag: Tag) -> bool:
        """Whether a loop over the samples may have added a tensor up. It may have had only one to add."""
        if tag.content is Content.PARTIAL_SUM:
            return True
        return tag.rows is not None and tag.rows.is_single and (tensor.numel() == 1 or self.is_share_of_one)

    def settle(self, tensor: Tensor, tag: Tag) -> Tag:
        """Report a partial sum as complete, and return its new tag."""
        settled = Tag(Kind.SUMMED, uses=tag.uses, is_selected=tag.is_selected)
        if tag.part:
            settled = settled._replace(uses=tag.uses | {self.part_uses.use(tag.part, "select", 0)})
        self.tags.set_view(tensor, settled)
        self.listener.on_sum(None, (), {}, tensor)
        return settled


def _running_function() -> CodeType | None:
    frame = next(callsite.program_frames(), None)
    return frame.f_code if frame else None
