"""A whole check: which runs it takes, and what the user is told of them."""

import contextlib
import enum
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from paceline import errors
from paceline.check.comparison import RunComparison, RunDifference
from paceline.check.records import BatchRecord, CutRecord, DrawRecord, ExecutorRecord, PrintRecord, StopRecord
from paceline.check.runs import Run, ScriptRunner
from paceline.check.worker import CheckOptions, RunRole

_LAST_LINES = 5  # Of a failed run's output.
_HINTS = {
    "batch": "Pass executor.batches the one-process script's loader, with nothing that depends on the rank.",
    "parameter": "Look for a change to parameters or .grad that depends on the rank or the world size.",
    "hyperparameter": "The joint batch is one process's, so nothing is to be scaled by the world size.",
    "loss": "Look for code that compares samples, or depends on the share's size or padding, or on the rank.",
    "gradient": "The loss agrees, so look at what only the backward pass sees: hooks and custom functions.",
    "buffer": "If a module updates it from its input, pass that module to paceline.whole_batch.",
    "printed": "A rank sees only its share. Use what step returns, and executor.batch_size, sum and fetch.",
    "length": "Look for a loop whose end depends on the rank, the world size or the time.",
}


class ExitStatus(enum.IntEnum):
    """The exit status of `paceline check`. 2 is that of a wrong command line."""

    EQUAL = 0
    DIFFERENT = 1
    FAILED = 3


class CheckReport(NamedTuple):
    """The result of a check."""

    status: ExitStatus
    text: str


def check_script(options: CheckOptions, workers: int, announce: Callable[[str], None]) -> CheckReport:
    """Run a script on one worker and on `workers`, and compare. `announce` is told of each run's start.

    If they differ, a second run on one worker shows what differs in any two runs, such as timings.
    """
    with contextlib.closing(ScriptRunner(options)) as runner:
        return _check(runner, workers, announce)


def _check(runner: ScriptRunner, workers: int, announce: Callable[[str], None]) -> CheckReport:
    announce("Running on 1 worker.")
    single = runner.run(RunRole.FIRST, 1)
    if single.failure and not single.of_type(CutRecord):
        return CheckReport(ExitStatus.FAILED, _describe_failure(single))
    if not single.of_type(ExecutorRecord):
        return CheckReport(
            ExitStatus.FAILED, "Nothing was compared: the script made no ParallelExecutor in its own process."
        )
    announce(f"Running on {workers} workers.")
    several = runner.run(RunRole.SEVERAL, workers)
    comparison = RunComparison(single, several)
    found = list(comparison.differences())
    unrepeatable: list[RunDifference] = []
    if any(each.is_conclusive for each in found):
        announce("Running on 1 worker again, to see what differs in any two runs.")
        unrepeatable = list(RunComparison(single, runner.run(RunRole.REPEAT, 1)).differences())
    varying = {each.key for each in unrepeatable if each.kind == "printed"}
    shown = _first_differences(each for each in found if each.key not in varying)

    paragraphs = [_describe(each, (single.name, several.name)) for each in shown]
    if shown:
        paragraphs += _causes(shown[0], single, several, unrepeatable)
    if several.failure and _error_of(several) != _error_of(single):
        return CheckReport(ExitStatus.FAILED, "\n\n".join([*paragraphs, _describe_failure(several)]))
    if shown:
        return CheckReport(ExitStatus.DIFFERENT, "\n\n".join(paragraphs))
    if not (comparison.compared["steps"] or comparison.compared["batches"]):
        return CheckReport(
            ExitStatus.FAILED, "Nothing was compared: the script made no step, and no loop over batches."
        )
    return CheckReport(ExitStatus.EQUAL, _describe_agreement(comparison, single, several))


def _first_differences(differences: Iterable[RunDifference]) -> list[RunDifference]:
    """The first conclusive one, after any difference in a batch that may explain it."""
    explanation: list[RunDifference] = []
    for difference in differences:
        if difference.is_conclusive:
            return [*explanation, difference]
        explanation = explanation or [difference]
    return []


def _describe(difference: RunDifference, names: tuple[str, str]) -> str:
    width = max(map(len, names)) + 1
    values = [f"  {name + ':':{width}} {value}" for name, value in zip(names, difference.values, strict=True)]
    return "\n".join([f"{difference.subject} differs.", f"  at {difference.line}", *values])


def _causes(first: RunDifference, single: Run, several: Run, unrepeatable: list[RunDifference]) -> list[str]:
    """What is known of why the runs differ, or else where to look."""
    varying = [each for each in unrepeatable if each.kind not in ("printed", "length")]
    if any(each.key == first.key for each in varying):
        return [
            "It also differs between two runs on 1 worker, so the script does not repeat itself. Seed the "
            "generators that it makes, such as np.random.default_rng(), and take no seed from the clock."
        ]
    causes = []
    for executor in several.of_type(ExecutorRecord):
        if executor.inexact_options:
            options = " and ".join(executor.inexact_options)
            causes.append(f"With {options}, several workers differ from one by design: see {executor.line}.")
    if lines := _unequal_draws(single, several):
        causes.append(
            "These random draws are for each sample, differ between the runs by design, and may be the whole "
            "cause. Turn them off for the check:\n" + "\n".join(f"  {line}" for line in lines)
        )
    return causes or [_HINTS[first.kind]]


def _unequal_draws(single: Run, several: Run) -> list[str]:
    """The lines whose draws could not be made the same in both runs."""
    shapes: defaultdict[str, list[set[object]]] = defaultdict(lambda: [set(), set()])
    for index, run in enumerate((single, several)):
        for rank in range(len(run.records)):
            for record in run.of_type(DrawRecord, rank):
                shapes[record.line][index].add(record.sample_shape)
    return [line for line, (own, theirs) in shapes.items() if own and (None in own or own != theirs)]


def _error_of(run: Run) -> str | None:
    """The name of the exception that a run ended with."""
    names = re.findall(r"^([\w.]+)(?::|$)", run.failure or "", re.MULTILINE)
    return names[-1] if names else run.failure


def _describe_failure(run: Run) -> str:
    assert run.failure
    error = (_error_of(run) or "").rpartition(".")[2]
    is_refusal = error not in ("", "PeerError") and error in _subclass_names(errors.PacelineError)
    parts = [f"The run on {run.name} {'was refused' if is_refusal else 'failed'}.", _indented(run.failure)]
    if printed := [record.text for record in run.of_type(PrintRecord)[-_LAST_LINES:]]:
        parts += ["Its last output was:", _indented("\n".join(printed))]
    return "\n".join(parts)


def _subclass_names(kind: type) -> set[str]:
    return {kind.__name__}.union(*map(_subclass_names, kind.__subclasses__()))


def _indented(text: str) -> str:
    return textwrap.indent(text.rstrip(), "  ")


def _describe_agreement(comparison: RunComparison, single: Run, several: Run) -> str:
    counts = ", ".join(
        f"{name}: {comparison.compared[name]}" for name in ("batches", "steps", "printed numbers")
    )
    lines = [f"Nothing differs between {single.name} and {several.name} ({counts})."]
    if uncertain := comparison.compared["uncertain steps"]:
        lines.append(f"In {uncertain} of these steps, rounding errors were too large to compare gradients.")
    if not single.of_type(BatchRecord):
        lines.append("No loop over executor.batches was seen in the main thread, so no batch was compared.")
    if single.of_type(CutRecord) or single.of_type(StopRecord):
        lines.append("The script was not run to its end. Pass a larger --steps to compare more.")
    if single.failure:
        lines.append(f"After its loop was cut short, it raised {_error_of(single)}.")
    return "\n".join(lines)
