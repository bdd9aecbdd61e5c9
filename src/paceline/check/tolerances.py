"""How far rounding alone may take two runs apart.

The runs add up in different orders. Where their parameters are not aligned at each step, those drift apart.
That drift is measured, and widens the tolerances. It is itself bounded by a part of what training has moved.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.check.records import Sketch

_NOISE = 1e-4  # A gradient below this part of the whole, as of a bias before batch norm, is rounding error.


@dataclass
class Tolerances:
    """The relative differences that are allowed at one point of the runs.

    Attributes:
        drift: The distance between the runs' parameters, as a part of their norm.
        largest_offset: The largest distance so far between two parameters, which running statistics take on.
        gradient_error: The largest distance so far between the runs' gradients, as a part of their norm.
    """

    is_half_width: bool = False
    drift: float = 0.0
    largest_offset: float = 0.0
    gradient_error: float = 0.0

    @property
    def loss(self) -> float:
        """For a loss, and for a hyperparameter, which a scheduler may have computed from it."""
        return (1e-2 if self.is_half_width else 5e-5) + 10 * self.drift

    @property
    def printed(self) -> float:
        """For a printed number, which may be a gradient's norm."""
        return self.loss + min(self.gradient_error, 0.1)

    @property
    def buffer(self) -> float:
        """For a buffer."""
        return 10 * self.loss

    @property
    def gradient(self) -> float:
        """For the whole gradient. It is wide, since each ReLU that rounding switches changes it by a jump."""
        return (0.3 if self.is_half_width else 0.05) + 50 * math.sqrt(self.drift)

    @property
    def one_gradient(self) -> float:
        """For one parameter's gradient, in which such a jump counts for more."""
        return min(5 * self.gradient, 0.9)

    @property
    def update(self) -> float:
        """For how parameters have moved. Under Adam, each gradient whose sign differs costs a whole step."""
        return 0.1 + 2 * math.sqrt(self.gradient_error)

    @property
    def noise(self) -> float:
        """The part of the whole gradient's norm by which any parameter's may differ."""
        return _NOISE * (100 if self.is_half_width else 1)


def total_norm(sketches: Mapping[str, Sketch]) -> float:
    """The norm of all the tensors as one vector."""
    return math.hypot(*(sketch.norm for sketch in sketches.values()))


def distances(first: Mapping[str, Sketch], second: Mapping[str, Sketch]) -> dict[str, float]:
    """The distance between each two tensors of the same name and shape."""
    shared = (name for name in first if name in second and first[name].shape == second[name].shape)
    return {name: first[name].distance(second[name]) for name in shared}
