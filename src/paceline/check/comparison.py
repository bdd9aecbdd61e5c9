"""Finds what differs between a run on one worker and another run, in the order in which it happened."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.check.output import PrintedNumber, split_numbers
from paceline.check.records import (
    BatchRecord,
    ExecutorRecord,
    PrintRecord,
    Sketch,
    StepRecord,
    Totals,
    UpdateRecord,
)
from paceline.check.runs import Run
from paceline.check.tolerances import Tolerances, distances, total_norm

_BATCH_TOLERANCE = 1e-5
_MAX_GRADIENT_TOLERANCE = 0.5  # Beyond it, rounding alone may make two gradients unrelated.
_ZERO = 1e-7  # A gradient's norm that rounding alone may give.
_LEAST_SCALE = 1e-2  # A smaller number may be a sum whose terms cancel, and has their rounding errors.
_WORKERS = re.compile("worker|rank|world|proc|gpu|device|replica", re.IGNORECASE)
_MAX_DRIFT_OF_COUNTS = 1e-5  # Beyond it, a count of hits may differ by rounding alone.


@dataclass
class RunDifference:
    """Something that two runs do not agree on.

    Attributes:
        kind: "batch", "parameter", "hyperparameter", "loss", "gradient", "buffer", "printed" or "length".
        subject: What differs, as the subject of a sentence.
        line: The script's line.
        values: What each run has.
        key: The same for the same thing in any comparison.
        is_conclusive: False for a batch's tensor, which may rightly depend on the split, as offsets do.
    """

    kind: str
    subject: str
    line: str
    values: tuple[str, str]
    key: Hashable = None
    is_conclusive: bool = True

    def __post_init__(self) -> None:
        self.key = self.key or self.subject


class RunComparison:
    """Goes through the records of `single`, a run on one worker, and finds each one's partner in `other`.

    Attributes:
        compared: How many batches, steps and printed numbers have been compared so far, by those words.
        tolerances: At the record that has been reached.
    """

    def __init__(self, single: Run, other: Run) -> None:
        self.compared: Counter[str] = Counter()
        self.tolerances = Tolerances()
        self._single = single
        self._other = other
        self._ranks = len(other.records)
        self._origins: dict[int, dict[str, Sketch]] = {}  # By executor: its parameters when last equal.
        self._learning: defaultdict[int, set[str]] = defaultdict(set)  # With more than noise for a gradient.

    def differences(self) -> Iterator[RunDifference]:
        """All of them, the earliest first."""
        executors = iter(self._other.of_type(ExecutorRecord))
        steps = iter(self._other.of_type(StepRecord))
        updates = iter(self._other.of_type(UpdateRecord))
        shares = zip(*(self._other.of_type(BatchRecord, rank) for rank in range(self._ranks)), strict=False)
        printed = dict(_keyed_prints(self._other))
        keys = (key for key, _ in _keyed_prints(self._single))
        for record in self._single.records[0]:
            partner: Any
            if type(record) is ExecutorRecord and (partner := next(executors, None)):
                yield from self._executors(record, partner)
            elif type(record) is BatchRecord and (partner := next(shares, None)):
                yield from self._batches(record, partner)
            elif type(record) is StepRecord and (partner := next(steps, None)):
                yield from self._steps(record, partner)
            elif type(record) is UpdateRecord and (partner := next(updates, None)):
                yield from self._updates(record, partner)
            elif type(record) is PrintRecord and (partner := printed.get(key := next(keys))):
                yield from self._prints(record, partner, key)
        if not (self._single.failure or self._other.failure):
            yield from self._lengths()

    def _executors(self, one: ExecutorRecord, other: ExecutorRecord) -> Iterator[RunDifference]:
        self._origins[len(self._origins)] = one.parameters
        offset = self.tolerances.largest_offset  # An earlier executor may have trained them.
        for name, distance in distances(one.parameters, other.parameters).items():
            if distance > self.tolerances.loss * one.parameters[name].norm + offset:
                yield _of_tensors(
                    "parameter",
                    f"The initial value of {name}",
                    one.line,
                    name,
                    one.parameters,
                    other.parameters,
                )

    def _batches(self, one: BatchRecord, shares: tuple[BatchRecord, ...]) -> Iterator[RunDifference]:
        self.compared["batches"] += 1
        batch = f"batch {self.compared['batches']}"
        sizes = [share.samples for share in shares if share.samples is not None]
        if one.samples is not None and len(sizes) == len(shares) and sum(sizes) != one.samples:
            total = f"{sum(sizes)} samples, in shares of {', '.join(map(str, sizes))}"
            yield RunDifference("batch", f"The size of {batch}", one.line, (f"{one.samples} samples", total))
            return
        for path, whole in one.tensors.items():
            parts = [share.tensors[path] for share in shares if path in share.tensors]
            size = sum(math.prod(part.shape) for part in parts)
            joined = Totals((size,), sum(p.sum for p in parts), sum(p.sum_of_squares for p in parts))
            if parts and not _differ_only_by_padding(whole, joined):
                values = (_describe_totals(whole), _describe_totals(joined))
                yield RunDifference("batch", f"In {batch}, {path}", one.line, values, is_conclusive=False)

    def _steps(self, one: StepRecord, other: StepRecord) -> Iterator[RunDifference]:
        self.compared["steps"] += 1
        step = f"step {self.compared['steps']}"
        self.tolerances.is_half_width |= one.is_half_width
        yield from self._parameters(one, other, f"before {step}")
        for name, text in one.hyperparameters.items():
            theirs = other.hyperparameters.get(name, text)
            pairs = zip(split_numbers(text)[1], split_numbers(theirs)[1], strict=False)
            if not all(
                _are_close(first.value, second.value, self.tolerances.loss, 0) for first, second in pairs
            ):
                yield RunDifference("hyperparameter", f"{name} at {step}", one.line, (text, theirs))
        if not _are_close(one.loss, other.loss, self.tolerances.loss):
            yield RunDifference(
                "loss", f"The loss of {step}", one.line, (f"{one.loss:.7g}", f"{other.loss:.7g}")
            )
        yield from self._gradients(one, other, step)
        for name, distance in distances(one.buffers, other.buffers).items():
            allowed = self.tolerances.buffer * one.buffers[name].norm + 3 * self.tolerances.largest_offset
            if distance > allowed + 1e-6:
                yield _of_tensors(
                    "buffer", f"The buffer {name} after {step}", one.line, name, one.buffers, other.buffers
                )

    def _updates(self, one: UpdateRecord, other: UpdateRecord) -> Iterator[RunDifference]:
        yield from self._parameters(one, other, f"after step {self.compared['steps']}")
        self._origins[one.executor] = one.parameters
        self.tolerances.drift = 0.0

    def _parameters(
        self, one: StepRecord | UpdateRecord, other: StepRecord | UpdateRecord, when: str
    ) -> Iterator[RunDifference]:
        """Measure the drift. Adam turns a gradient of pure noise into full steps, so those are left out."""
        apart = distances(one.parameters, other.parameters)
        learning = {name: apart[name] for name in apart if name in self._learning[one.executor]}
        moved = distances(one.parameters, self._origins[one.executor])
        allowed = self.tolerances.update * math.hypot(*(moved.get(name, math.inf) for name in learning))
        drift = math.hypot(*learning.values())
        norm = total_norm(one.parameters)
        if drift > allowed + (1e-2 if self.tolerances.is_half_width else 1e-6) * norm:
            name = max(learning, key=learning.__getitem__)
            subject = f"The parameter {name} {when}"
            yield _of_tensors("parameter", subject, one.line, name, one.parameters, other.parameters)
        elif norm and isinstance(one, StepRecord):
            self.tolerances.drift = drift / norm
            self.tolerances.largest_offset = max(self.tolerances.largest_offset, 0.0, *apart.values())

    def _gradients(self, one: StepRecord, other: StepRecord, step: str) -> Iterator[RunDifference]:
        """The one that differs most, since an error reaches all the layers before it too."""
        norm = total_norm(one.gradients)
        noise = self.tolerances.noise * norm
        self._learning[one.executor] |= {name for name, each in one.gradients.items() if each.norm > noise}
        apart = distances(one.gradients, other.gradients)
        excess = {}
        for name, gradient in (other.gradients | one.gradients).items():
            allowed = self.tolerances.one_gradient * gradient.norm + noise + _ZERO
            excess[name] = apart.get(name, gradient.norm) / allowed
        worst = max(excess, key=excess.__getitem__, default="")
        error = math.hypot(*apart.values()) / (norm + _ZERO)
        if self.tolerances.gradient > _MAX_GRADIENT_TOLERANCE:
            self.compared["uncertain steps"] += 1
        elif error > self.tolerances.gradient or excess.get(worst, 0) > 1:
            subject = f"The gradient of {worst} at {step}"
            yield _of_tensors("gradient", subject, one.line, worst, one.gradients, other.gradients)
            return
        self.tolerances.gradient_error = max(self.tolerances.gradient_error, error)

    def _prints(self, one: PrintRecord, other: PrintRecord, key: Hashable) -> Iterator[RunDifference]:
        pairs = zip(split_numbers(one.text)[1], split_numbers(other.text)[1], strict=False)
        names_workers = _WORKERS.search(f"{one.text} {one.line.partition('`')[2]}")
        for index, (first, second) in enumerate(pairs):
            is_world_size = names_workers and (first.text, second.text) == ("1", str(self._ranks))
            if first.is_cost or is_world_size:
                continue
            self.compared["printed numbers"] += 1
            if not self._are_printed_close(first, second):
                subject = f"A printed number, {first.text} against {second.text},"
                yield RunDifference("printed", subject, one.line, (one.text, other.text), key=(key, index))

    def _lengths(self) -> Iterator[RunDifference]:
        for kind, name in ((StepRecord, "steps"), (BatchRecord, "batches")):
            own, theirs = self._single.of_type(kind), self._other.of_type(kind)
            if len(own) != len(theirs):
                line = max(own, theirs, key=len)[-1].line
                yield RunDifference(
                    "length", f"The number of {name}", line, (str(len(own)), str(len(theirs)))
                )

    def _are_printed_close(self, first: PrintedNumber, second: PrintedNumber) -> bool:
        last_digit = min(first.last_digit, second.last_digit)  # Python leaves out a float's last zeros.
        if last_digit and len(first.text) != len(second.text):
            last_digit = 0.0
        is_count = not (first.last_digit or second.last_digit) and math.isfinite(first.value + second.value)
        if is_count and self.tolerances.drift < _MAX_DRIFT_OF_COUNTS and not self.tolerances.is_half_width:
            return first.value == second.value
        is_rounded_apart = abs(first.value - second.value) <= 1.01 * last_digit
        return is_rounded_apart or _are_close(first.value, second.value, self.tolerances.printed)


def _are_close(first: float, second: float, tolerance: float, floor: float = _LEAST_SCALE) -> bool:
    """Whether two numbers agree within a part of their size, or of `floor` if that is larger."""
    if math.isnan(first) and math.isnan(second):
        return True
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * floor)


def _keyed_prints(run: Run) -> Iterator[tuple[Hashable, PrintRecord]]:
    """Each printed line, by the line that printed it, its words, and how often these have come before."""
    counts: Counter[tuple[str, str]] = Counter()
    for record in run.of_type(PrintRecord):
        key = (record.line, split_numbers(record.text)[0])
        counts[key] += 1
        yield (*key, counts[key]), record


def _of_tensors(
    kind: str, subject: str, line: str, name: str, own: Mapping[str, Sketch], theirs: Mapping[str, Sketch]
) -> RunDifference:
    first, second = own.get(name), theirs.get(name)
    text = str(second or "none")
    if first and second and first.norm and math.isfinite(distance := first.distance(second)):
        percent = float(f"{100 * distance / first.norm:.1g}")  # The estimate is good to one digit.
        text += f" (roughly {percent:g}% away)"
    return RunDifference(kind, subject, line, (str(first or "none"), text))


def _differ_only_by_padding(whole: Totals, joined: Totals) -> bool:
    """Whether the elements that the whole batch has beyond its shares can all be of one value."""
    extra = math.prod(whole.shape) - math.prod(joined.shape)
    padding = (whole.sum - joined.sum) / extra if extra else 0.0
    unexplained_sum = whole.sum - joined.sum - extra * padding
    unexplained_squares = whole.sum_of_squares - joined.sum_of_squares - extra * padding**2
    is_sum_close = abs(unexplained_sum) <= _BATCH_TOLERANCE * math.sqrt(whole.sum_of_squares)
    return is_sum_close and abs(unexplained_squares) <= _BATCH_TOLERANCE * whole.sum_of_squares


def _describe_totals(totals: Totals) -> str:
    return f"sum {totals.sum:.7g}, sum of squares {totals.sum_of_squares:.7g}"
