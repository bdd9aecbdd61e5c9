"""What a run leaves for the comparison: compact summaries, in one file for each rank."""

import contextlib
import functools
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SKETCH_SIZE = 32
_CHUNK = 1 << 20  # Elements that are summarised at a time.


@dataclass
class Sketch:
    """A tensor in a few numbers. The distance between two sketches estimates that between their tensors.

    Attributes:
        sums: Each adds up every 32nd finite element, with fixed random signs.
        first: The tensor's first element.
    """

    shape: tuple[int, ...]
    sums: np.ndarray
    norm: float
    non_finite: int
    first: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        """The sketch of a dense or sparse tensor, on any device."""
        dense = tensor.detach().to_dense()
        flat = (torch.view_as_real(dense) if dense.is_complex() else dense).flatten()
        sums = np.zeros(_SKETCH_SIZE)
        squares = 0.0
        non_finite = 0
        for chunk in flat.split(_CHUNK):
            values = chunk.to("cpu", torch.float64).numpy()
            is_finite = np.isfinite(values)
            signed = np.where(is_finite, values, 0) * _signs()[: len(values)]
            sums += np.pad(signed, (0, -len(signed) % _SKETCH_SIZE)).reshape(-1, _SKETCH_SIZE).sum(0)
            squares += float(np.square(signed).sum())
            non_finite += len(values) - int(is_finite.sum())
        return cls(tuple(tensor.shape), sums, squares**0.5, non_finite, float(flat[0]) if len(flat) else 0.0)

    def distance(self, other: "Sketch") -> float:
        """About the norm of the tensors' difference. It is infinite if only one has a NaN or an infinity."""
        if bool(self.non_finite) != bool(other.non_finite):
            return float("inf")
        return float(np.linalg.norm(self.sums - other.sums))

    def __str__(self) -> str:
        if self.shape.count(1) == len(self.shape):
            return f"{self.first:.6g}"
        text = f"norm {self.norm:.6g}, first element {self.first:.6g}"
        return f"{text}, {self.non_finite} not finite" if self.non_finite else text


@functools.cache
def _signs() -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], _CHUNK)


@dataclass
class Totals:
    """One tensor of a share, in sums that add up over the ranks whatever the order of the samples."""

    shape: tuple[int, ...]
    sum: float
    sum_of_squares: float


@dataclass
class ExecutorRecord:
    """The making of an executor.

    Attributes:
        inexact_options: Those of its options with which several workers do not give one process's result.
    """

    line: str
    parameters: dict[str, Sketch]
    inexact_options: list[str]


@dataclass
class BatchRecord:
    """A share that a loop has delivered. A filler has no samples and no tensors."""

    line: str
    samples: int | None
    tensors: dict[str, Totals]


@dataclass
class StepRecord:
    """A call of `step`, `reduce` or `backward`.

    Attributes:
        executor: The executor's number, in the order of their making.
        parameters: As the call found them.
        buffers: As it left them.
        is_half_width: Whether the run has computed in fewer bits than float32 has.
    """

    line: str
    executor: int
    hyperparameters: dict[str, str]
    parameters: dict[str, Sketch]
    is_half_width: bool
    loss: float = 0.0
    gradients: dict[str, Sketch] = field(default_factory=dict)
    buffers: dict[str, Sketch] = field(default_factory=dict)


@dataclass
class UpdateRecord:
    """An executor's parameters after some steps, just before they are aligned with the first run's."""

    line: str
    executor: int
    parameters: dict[str, Sketch]


@dataclass
class PrintRecord:
    """A line of standard output or standard error."""

    line: str
    text: str


@dataclass
class DrawRecord:
    """A line that draws for each sample.

    Attributes:
        sample_shape: What each sample gets. None if the runs cannot be made to draw alike.
    """

    line: str
    sample_shape: tuple[int, ...] | None


@dataclass
class CutRecord:
    """The early end of a loop, after the last step that is to be compared."""


@dataclass
class StopRecord:
    """The end of a run that the script had not finished."""


def write_record(folder: Path, rank: int, record: object) -> None:
    """Add to a rank's records. A loader's workers may do so at the same time."""
    with open(folder / f"{rank}.records", "ab", buffering=0) as file:
        file.write(pickle.dumps(record))


def read_records(folder: Path, rank: int) -> list[Any]:
    """A rank's records, up to where it ended or was killed."""
    records = []
    endings = (FileNotFoundError, EOFError, pickle.UnpicklingError)
    with contextlib.suppress(*endings), open(folder / f"{rank}.records", "rb") as file:
        while True:
            records.append(pickle.load(file))
    return records
