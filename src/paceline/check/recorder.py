"""Records a run's executors, batches and steps, and stops it after the last step that is to be compared."""

import contextlib
import functools
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import job
from paceline.check.alignment import ParameterAlignment
from paceline.check.equal_draws import EqualDraws
from paceline.check.records import (
    BatchRecord,
    CutRecord,
    ExecutorRecord,
    Sketch,
    StepRecord,
    StopRecord,
    Totals,
    UpdateRecord,
)
from paceline.executor import watch
from paceline.executor.data import batch_context
from paceline.executor.data.batches import Batches
from paceline.executor.data.share import Share, ShareContext
from paceline.executor.data.tracked_tensor import untracked
from paceline.executor.executor import ParallelExecutor
from paceline.executor.optimizers import Hyperparameters, parameters_of
from paceline.util import tree
from paceline.util.callsite import caller

_END = object()
_STOP_SECONDS = 60  # For the other ranks to get as far. Asynchronous ones may never.
_POLL_SECONDS = 0.01
_EXACT_OPTIONS = {"exact": True, "batch_norm": "global", "compression": None, "synchronous": True}


@dataclass
class _Trained:
    """What one executor trains.

    Attributes:
        alignment: None if the runs differ by design.
        line: Of its latest step.
    """

    number: int
    model: nn.Module
    optimizers: list[Optimizer]
    alignment: ParameterAlignment | None
    line: str = ""

    def parameters(self) -> dict[str, Tensor]:
        """Those that need a gradient, by name."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        return {
            names.get(parameter, f"parameter {index} of the optimizer"): parameter
            for index, parameter in enumerate(parameters_of(self.optimizers))
            if parameter.requires_grad
        }

    def hyperparameters(self) -> dict[str, str]:
        """Each as text, by its name and group."""
        hyperparameters = Hyperparameters(self.optimizers)
        hyperparameters.refresh()
        return hyperparameters.describe()


class RunRecorder:
    """Wraps the methods of `ParallelExecutor` and `Batches`, in this process.

    After `steps` steps the loops that are open end, so that the script goes on to its evaluation and prints
    its epoch's results. The run stops at the next step.

    Args:
        write: Stores a record.
        folder: The run's own, inside that of all runs.
    """

    def __init__(
        self, write: Callable[[object], None], draws: EqualDraws, steps: int, folder: Path, is_first_run: bool
    ) -> None:
        self._write = write
        self._draws = draws
        self._steps = self._steps_left = steps
        self._is_first_run = is_first_run
        self._folder = folder
        self._trained: weakref.WeakKeyDictionary[ParallelExecutor, _Trained] = weakref.WeakKeyDictionary()
        self._executors = 0
        self._delivered: list[ShareContext] = []  # For the batch under way. A `zip` has several.
        self._is_half_width = False

    def install(self) -> None:
        """Wrap them for good."""
        _wrap(ParallelExecutor, "__init__", self._make_executor)
        for name in ("step", "reduce", "backward"):
            _wrap(ParallelExecutor, name, self._step)
        _wrap(ParallelExecutor, "accumulate", self._accumulate)
        _wrap(Batches, "__iter__", self._begin_loop)
        _wrap(Batches, "with_contexts", self._begin_loop)
        _wrap(batch_context, "deliver", self._deliver)
        _wrap(torch.autocast, "__enter__", self._enter_autocast)

    def _make_executor(
        self, make: Callable[..., None], executor: Any, model: Any, optimizer: Any, **options: Any
    ) -> None:
        make(executor, model, optimizer, **options)
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [each for each in given if isinstance(each, Optimizer)]
        changed = [name for name, exact in _EXACT_OPTIONS.items() if options.get(name, exact) != exact]
        changed += ["strategy"] if executor.strategy == "local_sgd" else []
        inexact = [f"{name}={options.get(name)!r}" for name in changed]
        prefix = self._folder.parent / f"parameters-{self._executors}"
        alignment = None if inexact else ParameterAlignment(prefix, self._is_first_run, self._steps)
        trained = _Trained(self._executors, model, optimizers, alignment)
        self._trained[executor] = trained
        self._executors += 1
        self._draws.turn_dropout_off()
        parameters = trained.parameters()
        self._is_half_width |= any(each.element_size() < 4 or each.is_cuda for each in parameters.values())
        self._write(ExecutorRecord(caller(), _sketches(parameters), inexact))

    def _enter_autocast(self, enter: Callable[..., Any], context: Any) -> Any:
        entered = enter(context)
        if not torch.compiler.is_compiling():
            self._is_half_width |= torch.is_autocast_enabled("cpu")
        return entered

    def _accumulate(self, accumulate: Callable[..., None], executor: Any, *given: Any, **named: Any) -> None:
        self._stop_if_done()
        accumulate(executor, *given, **named)

    def _step(self, step: Callable[..., Any], executor: Any, *given: Any, **named: Any) -> Any:
        """The gradients come from hooks, which the executor shows the joint gradient before it is clipped."""
        self._stop_if_done()
        trained = self._trained[executor]
        parameters = trained.parameters()
        record = StepRecord(
            caller(), trained.number, trained.hyperparameters(), _sketches(parameters), self._is_half_width
        )
        with contextlib.ExitStack() as stack:
            for name, parameter in parameters.items():
                stack.enter_context(parameter.register_hook(functools.partial(_note_gradient, record, name)))
            loss = step(executor, *given, **named)
        record.loss = float(loss)
        record.gradients = {name: record.gradients[name] for name in parameters if name in record.gradients}
        record.buffers = _sketches(dict(trained.model.named_buffers()))
        self._write(record)
        self._steps_left -= 1
        trained.line = record.line
        if trained.alignment:
            trained.alignment.count_step()
        self._draws.turn_dropout_off()
        return loss

    def _align(self) -> None:
        """Between iterations, where the script has made its own update too."""
        for trained in sorted(self._trained.values(), key=lambda each: each.number):
            parameters = trained.parameters()
            if trained.alignment and trained.alignment.is_due(parameters):
                self._write(UpdateRecord(trained.line, trained.number, _sketches(parameters)))
                with watch.unwatched():
                    trained.alignment.align(parameters)

    def _deliver(self, deliver: Callable[..., None], loop: Any, share: Share) -> None:
        self._delivered.append(share.context)
        deliver(loop, share)

    def _begin_loop(self, begin: Callable[[Batches], Iterator[Any]], batches: Batches) -> Iterator[Any]:
        loop = begin(batches)
        if threading.current_thread() is not threading.main_thread():  # Timing decides how far it comes.
            return loop
        return self._loop(loop, caller(), may_be_cut=self._steps_left > 0)

    def _loop(self, loop: Any, line: str, may_be_cut: bool) -> Iterator[Any]:
        """It keeps no batch, which the executor would take for a sign that the script reads ahead."""
        if threading.current_thread() is not threading.main_thread():
            yield from loop
            return
        with self._draws.in_loop(), contextlib.closing(loop):
            while self._steps_left or not may_be_cut:
                coming = [self._next_batch(loop, line)]
                if coming[0] is _END:
                    return
                yield coming.pop()
            self._align()
            self._write(CutRecord())

    def _next_batch(self, loop: Iterator[Any], line: str) -> Any:
        self._draws.end_iteration()
        self._align()
        self._delivered = []
        item = next(loop, _END)
        if item is _END:
            return item
        contexts = self._delivered
        is_filler = any(context.is_filler for context in contexts)
        samples = None
        if len(contexts) == 1:
            samples = 0 if is_filler else contexts[0].samples
        batch = item.batch if isinstance(item, Share) else item
        with watch.unwatched():
            self._write(BatchRecord(line, samples, {} if is_filler else dict(_totals(batch))))
        self._draws.begin_iteration(contexts[0])
        return item

    def _stop_if_done(self) -> None:
        if not self._steps_left:
            self._write(StopRecord())
            _exit_together(self._folder)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with `wrapper`, which gets the function before its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)


def _sketches(tensors: Mapping[str, Tensor]) -> dict[str, Sketch]:
    """Only rank 0's are compared."""
    if job.rank():
        return {}
    known = {name: each for name, each in tensors.items() if not (nn.parameter.is_lazy(each) or each.is_meta)}
    with watch.unwatched():
        return {name: Sketch.of(untracked(each)) for name, each in known.items() if not each.is_quantized}


def _note_gradient(record: StepRecord, name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        record.gradients |= _sketches({name: gradient})


def _totals(batch: Any) -> Iterator[tuple[str, Totals]]:
    for path, leaf in tree.leaves_with_paths(batch, "batch"):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            leaf = untracked(leaf).detach().cpu()
            leaf = (leaf.abs() if leaf.is_complex() else leaf).double().numpy()
        if isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype.kind in "biuf":
            values = np.nan_to_num(leaf.astype(np.float64), posinf=0, neginf=0)
            yield path, Totals(values.shape, float(values.sum()), float(np.square(values).sum()))


def _exit_together(folder: Path) -> NoReturn:
    """End this worker and its loaders' workers, once no rank needs it. The script cannot catch that."""
    (folder / f"{job.rank()}.stopped").touch()
    deadline = time.monotonic() + _STOP_SECONDS
    while len(list(folder.glob("*.stopped"))) < job.world_size() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A loader raises when its worker ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)  # A worker leads a process group of its own.
    os._exit(0)
