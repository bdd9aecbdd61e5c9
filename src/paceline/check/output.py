"""Records what a script prints, and reads the numbers in it."""

import atexit
import io
import os
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from paceline.check.records import PrintRecord
from paceline.util.callsite import caller

_STDERR = 2
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = re.compile(
    r"(?<![\w.])-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+|(?i:nan|inf)\b)"
)
# What says nothing of the training: dates, times of day, addresses, temporary names and a log's preamble.
_INCIDENTAL = re.compile(
    r"^[IWE]\d{4} \S+ \d+|\d{4}[-/]\d\d[-/]\d\d|\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?![.\d])"
    r"|0x[0-9a-f]+|/tmp/\S+"
)
_UNITS = r"[mµun]?s|secs?|seconds?|mins?|minutes?|h|hours?|[KMGT]i?B|\w*\s?/\s?(?:s|sec|it)|\w*FLOP\w*"
_LABELS = "time|elapsed|took|eta|duration|runtime|throughput|speed|seconds|mem|memory|mfu|pid|port|threads"
_UNIT_OF_COST = re.compile(rf"\s*(?:{_UNITS})\b(?![=:])", re.IGNORECASE)
_NAME_OF_COST = re.compile(rf"(?<![a-z])(?:{_LABELS})['\"]?\s*[:=]?\s*$", re.IGNORECASE)


class PrintedNumber(NamedTuple):
    """A number in a printed line.

    Attributes:
        last_digit: What its last digit is worth. It is 0 for an integer, which has not been rounded.
        is_cost: Whether its unit or its label shows it to be a time, a speed or an amount of memory.
    """

    text: str
    value: float
    last_digit: float
    is_cost: bool


def split_numbers(text: str) -> tuple[str, list[PrintedNumber]]:
    """A line's words, by which it is found in another run, and its numbers."""
    text = _INCIDENTAL.sub("", text)
    numbers = []
    for match in _NUMBER.finditer(text):
        digits, _, exponent = match[0].lower().replace(",", "").partition("e")
        decimals = len(digits.partition(".")[2])
        is_rounded = decimals or exponent
        last_digit = float(f"1e{int(exponent or 0) - decimals}") if is_rounded else 0.0
        is_cost = bool(_UNIT_OF_COST.match(text, match.end()) or _NAME_OF_COST.search(text, 0, match.start()))
        numbers.append(PrintedNumber(match[0], float(match[0].replace(",", "")), last_digit, is_cost))
    return "".join(_NUMBER.sub("#", text).split()), numbers


def install(write: Callable[[object], None] | None) -> None:
    """Replace standard output and standard error with streams that show nothing. `write` gets their lines."""
    sys.stdout = _RecordingStream(write)
    sys.stderr = _RecordingStream(write)
    # Python's shutdown goes back to the real stream, to complain of patches that outlive their modules.
    atexit.register(os.dup2, os.open(os.devnull, os.O_WRONLY), _STDERR)


class _RecordingStream(io.TextIOWrapper):
    """A text stream that records each line, except those that a progress bar draws over itself."""

    def __init__(self, write: Callable[[object], None] | None) -> None:
        super().__init__(open(os.devnull, "wb"), encoding="utf-8")  # noqa: SIM115 (closed with the stream)
        self._write_record = write
        self._process = os.getpid()
        self._unfinished = ""

    def write(self, text: str) -> int:
        if self._write_record is None or os.getpid() != self._process:  # A loader's worker.
            return len(text)
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        if "\r" in self._unfinished:
            self._unfinished = "\r"
        for line in lines:
            if line.strip() and "\r" not in line.rstrip("\r"):
                self._write_record(PrintRecord(caller(), _ESCAPES.sub("", line).strip()))
        return len(text)
