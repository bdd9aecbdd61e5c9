"""Makes torchmetrics, which sums each metric's state over the ranks by itself, give one process's result.

- An update with a filler is undone.
- A metric that all ranks have given the same values, as after `fetch`, counts them once.

Only public methods are wrapped. They stay wrapped, since a metric may be computed after the executor closes.
"""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from paceline import job
from paceline.collectives.objects import gather_json
from paceline.errors import PacelineError
from paceline.executor.data import attribution, batch_context, digests
from paceline.executor.data.loop import Use
from paceline.executor.data.share import ShareContext
from paceline.executor.data.totals import reductions
from paceline.executor.data.tracked_tensor import TrackedTensor, untracked
from paceline.util import current_watcher, tree

logger = logging.getLogger(__name__)

_HISTORY = "paceline_history"  # The attribute of a metric. It holds a plain tuple, which pickles anywhere.
_UPDATES = ("update", "forward")

_thread = threading.local()  # `is_updating`: a metric's update calls its other methods, and other metrics'.


class _History(NamedTuple):
    """What this rank has given a metric since its last reset."""

    digest: int = 0
    is_distinctive: bool = False  # Whether other ranks' shares could not have the same values by chance.
    is_incomplete: bool = False  # Whether an update was undone.
    may_hold_filler: bool = False


def adapt() -> None:
    """Wrap torchmetrics' methods, if the program has imported it and they are not wrapped yet."""
    if "torchmetrics" in sys.modules:
        _wrap(sys.modules["torchmetrics"])


@functools.cache
def _wrap(torchmetrics: Any) -> None:
    logger.debug("Wrapping the update, reset and sync of torchmetrics' metrics.")
    metric_class = torchmetrics.Metric
    reset, sync = metric_class.reset, metric_class.sync

    def get_attribute(self: Any, name: str) -> Any:  # Each metric has its own `update`, from its making.
        value = object.__getattribute__(self, name)
        if name not in _UPDATES or _is_updating():
            return value
        return functools.update_wrapper(functools.partial(_update, metric_class, self, value), value)

    @functools.wraps(reset)
    def wrapped_reset(self: Any) -> None:
        reset(self)
        if not _is_updating():
            vars(self).pop(_HISTORY, None)

    @functools.wraps(sync)
    def wrapped_sync(
        self: Any,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        is_distributed = (distributed_available or self.distributed_available_fn)()
        if should_sync and is_distributed and _is_of_job(process_group or self.process_group):
            source = _only_source(_history(self))
            if source is not None:
                gather = dist_sync_fn or torchmetrics.utilities.distributed.gather_all_tensors
                dist_sync_fn = functools.partial(_gather_one, gather, source)
        with reductions.unchecked():
            sync(self, dist_sync_fn, process_group, should_sync, distributed_available)

    metric_class.__getattribute__ = torchmetrics.MetricCollection.__getattribute__ = get_attribute
    metric_class.reset = wrapped_reset
    metric_class.sync = wrapped_sync


def _update(metric_class: Any, owner: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an update of a metric or a collection, and record it in each of its metrics that ranks sum."""
    metrics = [each for each in owner.modules() if isinstance(each, metric_class) and each.sync_on_compute]
    if _is_updating() or not metrics:
        return method(*args, **kwargs)
    values = list(tree.leaves((args, kwargs)))
    context, may_hold_filler = _context_of(values)
    if any(type(value) is TrackedTensor for value in values):  # A metric's state is of no one batch.
        args, kwargs = tree.map_leaves(untracked, (args, kwargs))
    is_filler = context is not None and context.is_filler
    with current_watcher.unwatched():
        digest = digests.digest([*args, kwargs])
        is_distinctive = _are_distinctive(values, context)
    for metric in metrics:
        old = _history(metric)
        new = _History(
            digest=hash((old.digest, digest)),
            is_distinctive=old.is_distinctive or is_distinctive,
            is_incomplete=old.is_incomplete or is_filler,
            may_hold_filler=old.may_hold_filler or may_hold_filler,
        )
        vars(metric)[_HISTORY] = tuple(new)
    _thread.is_updating = True
    try:
        with _undone(metrics if is_filler else []):
            return method(*args, **kwargs)
    finally:
        _thread.is_updating = False


def _context_of(values: list[Any]) -> tuple[ShareContext | None, bool]:
    """The share that is in use, if any; and whether a filler may be among the values all the same."""
    value = next((each for each in values if type(each) is TrackedTensor), None)
    loop = batch_context.latest_loop()
    if not attribution.is_in_batch(value) and not (loop and loop.is_kept()):
        return None, reductions.may_hold_filler()
    try:
        return attribution.context_of(value, Use.ROWS), False
    except PacelineError:  # It does not matter if the values are fetched ones.
        return None, True


def _are_distinctive(values: list[Any], context: ShareContext | None) -> bool:
    """Whether equal values on all ranks would show that they are joint ones, and not equal by chance."""
    loop = batch_context.latest_loop()
    has_joined = loop is not None and loop.has_joined
    samples = context.samples if context else None
    for value in values:
        if isinstance(value, Tensor) and value.numel() > 1:
            is_varied = bool((value != value.flatten()[0]).any())
            if is_varied and value.is_floating_point():
                return True
            if len(value) != samples and (is_varied or has_joined or context is None):
                return True
        elif isinstance(value, Tensor | Real):
            number = value.sum().item() if isinstance(value, Tensor) else value
            if number % 1 or (has_joined and number != samples):
                return True
        elif value is not None:
            return True
    return False


@contextlib.contextmanager
def _undone(metrics: list[Any]) -> Iterator[None]:
    states = [
        {name: value.clone() if isinstance(value, Tensor) else list(value) for name, value in state.items()}
        for state in (metric.metric_state for metric in metrics)
    ]
    yield
    for metric, state in zip(metrics, states, strict=True):
        for name, value in state.items():
            setattr(metric, name, value)


def _only_source(own: _History) -> int | None:
    """A rank whose state is that of one process, if all were given the same values. All ranks call it."""
    histories = [_History(*each) for each in gather_json(job.group(), own)]
    complete = [rank for rank, history in enumerate(histories) if not history.is_incomplete]
    are_equal = len({each.digest for each in histories}) == 1
    is_joint = are_equal and all(each.is_distinctive for each in histories)
    if is_joint and complete:
        return complete[0]
    if is_joint or (reductions.is_checking() and any(each.may_hold_filler for each in histories)):
        raise reductions.filler_error("The metric that is computed")
    return None


def _gather_one(gather: Callable[..., list[Any]], source: int, state: Tensor, group: Any = None) -> list[Any]:
    return [gather(state, group=group)[source]]


def _history(metric: Any) -> _History:
    return _History(*vars(metric).get(_HISTORY, ()))


def _is_of_job(group: Any) -> bool:
    return dist.is_initialized() and group in (None, dist.group.WORLD)


def _is_updating() -> bool:
    return getattr(_thread, "is_updating", False)
