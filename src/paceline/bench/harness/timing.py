"""Times candidates in alternation. A machine's speed drifts, but the ratio of neighbouring times does not."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

Sample = TypeVar("Sample")
Timer = Callable[[int], float]  # Makes that many calls, and returns the mean seconds of one.

_CALIBRATION_RUNS = 2
_MAX_GROWTH = 300  # Of the number of calls, from one calibration run to the next.


class Timing(NamedTuple):
    """One candidate's seconds a call, with a sample from each repetition."""

    samples: Sequence[float]

    @property
    def median(self) -> float:
        """The median seconds a call."""
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    def speed_over(self, other: "Timing") -> float:
        """How many times faster this is than `other`: the median of the ratios within each repetition."""
        pairs = zip(self.samples, other.samples, strict=True)
        return statistics.median(theirs / ours for ours, theirs in pairs)


Timings = Mapping[str, Timing]  # By candidate.


def interleave(timers: Mapping[str, Timer], repetitions: int, seconds: float) -> dict[str, Timing]:
    """Warm up each timer, and then alternate between them, giving each about `seconds` in a repetition."""
    runs = {name: partial(timer, _calibrate(timer, seconds)) for name, timer in timers.items()}
    return {name: Timing(samples) for name, samples in alternate(runs, repetitions).items()}


def alternate(runs: Mapping[str, Callable[[], Sample]], repetitions: int) -> dict[str, list[Sample]]:
    """Call every function once in each repetition, and return what each gave.

    Every other repetition is in reverse order, so that no function always follows the same one.
    """
    samples: dict[str, list[Sample]] = {name: [] for name in runs}
    order = list(runs)
    for _ in range(repetitions):
        for name in order:
            samples[name].append(runs[name]())
        order.reverse()
    return samples


def _calibrate(timer: Timer, seconds: float) -> int:
    """The number of calls that take about `seconds`."""
    calls = 1
    for _ in range(_CALIBRATION_RUNS):
        wanted = round(seconds / timer(calls))
        calls = max(1, min(wanted, _MAX_GROWTH * calls))
    return calls
