"""Finds parameters and buffers that differ between ranks, before a step or a loop uses them.

A step's first exchange carries two digests: of all buffers, and of a sample of every parameter. Values are
compared only if those differ, at the first step, and after the program has changed a parameter.
The digest of tensors on a GPU is launched on a schedule, and read a step later, so that the host never waits.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import gpu, job
from paceline._torch import tensors
from paceline._torch.training.buffers import buffer_reader, is_persistent
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.executor.config import ExecutorConfig
from paceline.executor.layers.patches import keeps_local_buffers
from paceline.executor.optimizers import parameters_of
from paceline.executor.replicas import broadcast, comparison
from paceline.executor.replicas.comparison import Difference, name_parameters
from paceline.executor.replicas.data_uses import DataUses
from paceline.executor.replicas.digests import DIGEST_RANGE, MemoryDigest, readable, start_gpu_digest
from paceline.executor.replicas.outside import OutsideParameters
from paceline.util import callsite

Column = Sequence[float]  # By rank.

_GPU_PERIOD = 32  # Steps between digests on a GPU. At first they come at each power of two.
_MAX_PAUSE = 64  # Steps for which differing digests are ignored, where ranks keep rounding differently.
_MAX_SUSPECTS = 3

_PARAMETER_ADVICE = (
    "Load and change parameters alike on all ranks, through .data too, and give every rank's optimizer the "
    "same gradients and the same noise. If a module sets its parameters from the samples in its forward "
    "pass, call paceline.whole_batch(module)."
)
_BUFFER_ADVICE = (
    "If {0} updates it from the samples in its forward pass, call paceline.whole_batch({0}). If other code "
    "does, give that paceline.gather(x) in place of x. If rank 0 alone runs the model, as to draw samples, "
    "do that in paceline.once(function). Otherwise change it alike on all ranks. With exact=False, rank 0's "
    "buffers become everyone's."
)

_open: dict[int, "ReplicaChecker"] = {}  # Those of several ranks, by a number that is the same on all.
_numbers = itertools.count()


class ReplicaSummary(NamedTuple):
    """One rank's replica in a few numbers."""

    parameter_digest: float
    buffer_digest: float
    has_written: float  # To a trained parameter, in place.
    has_used_data: float  # See `DataUses.are_due`.
    has_new_outside: float  # See `OutsideParameters.has_candidates`.


class _Columns(NamedTuple):
    """Every rank's value of each field of a `ReplicaSummary`."""

    parameter_digest: Column
    buffer_digest: Column
    has_written: Column
    has_used_data: Column
    has_new_outside: Column


class ReplicaChecker:
    """Raises on all ranks if their replicas have parted. With `exact=False` they take rank 0's parameters.

    Attributes:
        outside: The parameters that no executor was given.
    """

    def __init__(self, config: ExecutorConfig, group: Group, stack: contextlib.ExitStack) -> None:
        self._config = config
        self._group = group
        self.outside = OutsideParameters(config, group, stack)
        self._steps = 0
        self._parameter_digest = MemoryDigest(is_sampled=True)
        self._buffer_digest = MemoryDigest(is_sampled=False)
        self._read_gpu_digest: Callable[[], int] | None = None
        self._versions: list[int] | None = None
        self._pause = 0
        self._paused_until = 0
        self._buffer_offset = 0  # The digest when values were last compared: it takes caches out.
        self._checked_digest = 0  # Of the buffers, less that offset, at the last check.
        self._loop_end_digest = 0  # The same, at the end of the last loop of any executor.
        self._are_buffers_due = False
        self._own_updates: dict[Optimizer, str] = {}  # Where the program calls each optimizer's `step`.
        self._data_uses = DataUses()
        self._read_buffers = buffer_reader([])
        if group.size > 1:
            self._number = next(_numbers)
            _open[self._number] = self
            stack.callback(_open.pop, self._number)
            stack.enter_context(job.around_once(self._noting_changes))
            stack.callback(self._data_uses.close)
            self._data_uses.start()

    def track(self, trained: Sequence[Tensor]) -> None:
        """Take the optimizers' parameters and the model's tensors as they are now."""
        config = self._config
        self._trained = trained
        self._parameters = list(dict.fromkeys([*config.model.parameters(), *trained]))
        self._list_tensors()
        self._is_on_gpu = any(map(gpu.holds, self._parameters))
        self._is_new = True
        self._reset_buffer_digest()
        self.end_step(has_updated=True)

    def summarize(self, has_moved: bool) -> ReplicaSummary:
        """This rank's summary. `has_moved` says that the program has given a parameter other memory."""
        if self._group.size == 1:
            return ReplicaSummary(0, 0, 0, 0, 0)
        parameters = self._parameter_digest.of(self._sampled, self._steps)
        if self._read_gpu_digest:
            parameters ^= self._read_gpu_digest()
            self._read_gpu_digest = None
        has_written = self._versions is not None and self._versions != tensors.versions(self._trained)
        return ReplicaSummary(
            parameters,
            self._digest_of_changes(),
            has_written or has_moved,
            self._data_uses.are_due(self._steps),
            self.outside.has_candidates,
        )

    def check_step(self, columns: Sequence[Column]) -> None:
        """Compare the ranks' summaries, given as one column for each field. All ranks call it.

        Raises:
            MismatchError: A parameter or a buffer differs.
        """
        if self._group.size == 1:
            return
        self._steps += 1
        self._are_buffers_due |= self._is_new
        named = _Columns(*columns)
        self._check_parameters(named, is_due=self._is_new)
        self._check_buffers(named)
        if self._is_on_gpu and _is_scheduled(self._steps) and not self._is_new:
            outside = self.outside.replicated.values()
            self._read_gpu_digest = start_gpu_digest([*self._parameters, *outside, *self._read_buffers()])
        self._is_new = False

    def check_loop_start(self) -> None:
        """Before a loop over `batches`, which may have no step. All ranks call it.

        Buffers that only rank 0 has changed since the last step or loop, as by evaluating alone, become
        everyone's. So do those of the other open executors, such as a discriminator's.
        """
        if self._group.size > 1:
            columns, have_changed = self._exchange("the start of a loop over batches")
            self._check_parameters(columns, is_due=False)
            if have_changed[0]:
                self._take_lone_changes()
            self._check_buffers(columns)

    def check_loop_end(self) -> None:
        """After a loop, whose last update no step may follow. All ranks call it.

        Buffers may differ here: the program may be about to add up what each rank has counted in them.
        """
        if self._group.size > 1:
            columns, _ = self._exchange("the end of a loop over batches")
            for checker in list(_open.values()):
                checker._loop_end_digest = checker._digest_of_changes()
            self._check_parameters(columns, is_due=False)

    def check_gradients(self, optimizer: Optimizer) -> None:
        """Before the program's own `optimizer.step()`. The first time, all ranks compare its gradients."""
        if optimizer in self._own_updates or self._group.size == 1 or job.is_alone():
            return
        self._own_updates[optimizer] = line = callsite.caller()
        if self._config.exact:
            named = name_parameters(self._config.model, parameters_of([optimizer]))
            advice = (
                f"It was the same after executor.backward, and has changed before {line}. Change gradients "
                "alike on all ranks, and draw noise from a generator that all ranks have seeded alike."
            )
            gradients = {name: parameter.grad for name, parameter in named.items()}
            comparison.require_equal(gradients, self._group, "The gradient of", advice)

    def end_step(self, has_updated: bool) -> None:
        """Note the parameters' versions, unless the program has yet to update them itself."""
        self._versions = tensors.versions(self._trained) if has_updated else None

    def _exchange(self, purpose: str) -> tuple[_Columns, Column]:
        """Every rank's summary, and whether any executor's buffers have changed there since their check."""
        summary = self.summarize(has_moved=False)
        if self._versions is not None:
            self.end_step(has_updated=True)
        has_changed = any(each._digest_of_changes() != each._checked_digest for each in list(_open.values()))
        own = torch.tensor([*summary, has_changed], dtype=torch.float64)
        everyones = own.new_empty(self._group.size, len(own))
        self._group.exchange(purpose, everyones, own)
        *columns, have_changed = everyones.T.tolist()
        return _Columns(*columns), have_changed

    def _check_parameters(self, columns: _Columns, is_due: bool) -> None:
        digests_differ = len(set(columns.parameter_digest)) > 1 and self._steps >= self._paused_until
        if is_due or digests_differ or any(columns.has_used_data):
            self._compare_parameters(self._parameters)
            self.outside.require_equal()
            self._are_buffers_due |= self._is_on_gpu and digests_differ  # That digest has the buffers too.
        elif any(columns.has_written):
            self._compare_parameters(self._trained)
        if digests_differ and self._config.exact:  # Only by rounding, then, which is likely to go on.
            self._pause = min(2 * self._pause + 1, _MAX_PAUSE)
            self._paused_until = self._steps + self._pause
        if any(columns.has_new_outside):
            self.outside.adopt_candidates()
            self._list_tensors()
            self._are_buffers_due = True

    def _check_buffers(self, columns: _Columns) -> None:
        digests = columns.buffer_digest
        self._checked_digest = int(digests[self._group.rank])
        if self._are_buffers_due or len(set(digests)) > 1:
            for difference, _ in self._differing_buffers():
                module = self._expression_for(_split(difference)[0])
                raise difference.error("The buffer", f"{self._when()} {_BUFFER_ADVICE.format(module)}")
            self._reset_buffer_digest()
            self._are_buffers_due = False

    def _compare_parameters(self, parameters: Sequence[Tensor]) -> None:
        named = name_parameters(self._config.model, parameters)
        for difference in comparison.find_differences(named, self._group):
            if self._config.exact or not difference.has_one_form:
                raise difference.error(
                    "The parameter", f"{self._when()} {self._suspects()}{_PARAMETER_ADVICE}"
                )
            broadcast.copy_from(0, [named[difference.name]], self._group)

    def _take_lone_changes(self) -> None:
        """Take rank 0's buffers, for each executor whose other ranks still have ones that rank 0 has had."""
        own = {
            str(number): [each._digest_of_changes(), each._checked_digest, each._loop_end_digest]
            for number, each in list(_open.items())
        }
        first, *others = gather_json(self._group, own)
        for number, (latest, *earlier) in first.items():
            digests = {each[number][0] if number in each else None for each in others}
            if len(digests) == 1 and digests <= set(earlier) - {latest}:
                _take_first_buffers(int(number))

    def _differing_buffers(self) -> list[tuple[Difference, Tensor | None]]:
        """The buffers that differ and are no caches, each with this rank's. All ranks call it."""
        self._read_buffers = buffer_reader(self._modules.values())
        named = {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, module in self._modules.items()
            for name, buffer in module.named_buffers(recurse=False)
        }
        differences = comparison.find_differences(named, self._group)
        cached = {_split(each)[0] for each in differences if self._is_cache(each)}
        found = []
        for difference in differences:
            prefix, _ = _split(difference)
            if not (self._is_cache(difference) or (prefix in cached and not self._is_persistent(difference))):
                found.append((difference, named.get(difference.name)))
        return found

    def _expression_for(self, name: str) -> str:
        """How the program can write the module of this name."""
        if name in self.outside.modules:
            return name
        return f'model.get_submodule("{name}")' if name else "model"

    def _is_cache(self, difference: Difference) -> bool:
        """Whether a buffer has grown, or has been filled further, on the ranks that have longer samples."""
        if self._is_persistent(difference):
            return not (difference.has_one_form or difference.has_conflict)
        return not (difference.has_one_form and difference.has_conflict)

    def _is_persistent(self, difference: Difference) -> bool:
        prefix, name = _split(difference)
        module = self._modules.get(prefix, nn.Module())
        return "absent" not in difference.views.values() and is_persistent(module, name)

    def _when(self) -> str:
        since = "the executor was made" if self._is_new and self._steps < 2 else "the last step"
        return f"It has changed between {since} and {callsite.caller()}."

    def _suspects(self) -> str:
        """The lines at which any rank's program may have changed parameters. All ranks call it."""
        uses = itertools.chain(*gather_json(self._group, self._data_uses.describe()))
        found = [f"The program has used .data at {line}. " for line in dict.fromkeys(uses)][:_MAX_SUSPECTS]
        found += [f"The program updates parameters at {line}. " for line in self._own_updates.values()]
        return "".join(found)

    def _list_tensors(self) -> None:
        config = self._config
        modules = self.outside.modules | dict(config.model.named_modules())
        self._modules = {
            name: each for name, each in modules.items() if not keeps_local_buffers(config, each)
        }
        self._read_buffers = buffer_reader(self._modules.values())
        self._sampled = list(map(readable, [*self._parameters, *self.outside.replicated.values()]))

    def _digest_buffers(self) -> int:
        buffers = self._read_buffers()
        if not buffers or self._group.size == 1:
            return 0
        return self._buffer_digest.of(list(map(readable, buffers)))

    def _digest_of_changes(self) -> int:
        """The digest of what has changed in the buffers since their values were last compared."""
        return (self._digest_buffers() - self._buffer_offset) % DIGEST_RANGE

    def _reset_buffer_digest(self) -> None:
        self._buffer_offset = self._digest_buffers()
        self._checked_digest = self._loop_end_digest = 0

    @contextlib.contextmanager
    def _noting_changes(self, follow_ups: list[Callable[[], None]]) -> Iterator[None]:
        """Around a function that `paceline.once` runs on rank 0."""
        before = self._digest_buffers()
        yield
        if self._digest_buffers() != before or (self._is_on_gpu and self._read_buffers()):
            follow_ups.append(functools.partial(_take_first_buffers, self._number))


def _take_first_buffers(number: int) -> None:
    """Give all ranks rank 0's buffers of an executor, unless one has closed it. All ranks call it."""
    checker = _open.get(number)
    if not all(gather_json(job.group(), checker is not None)):
        return
    assert checker is not None
    for difference, buffer in checker._differing_buffers():
        if difference.has_one_form and buffer is not None:
            broadcast.copy_from(0, [buffer], checker._group)
    checker._checked_digest = checker._digest_of_changes()
    checker._are_buffers_due = True  # The next check refuses those of another form.


def _split(difference: Difference) -> tuple[str, str]:
    """The name of a buffer's module, and its name in that."""
    prefix, _, name = difference.name.rpartition(".")
    return prefix, name


def _is_scheduled(step: int) -> bool:
    return step.bit_count() == 1 or step % _GPU_PERIOD == 0
