"""Draws ratios as bars that start at 1x, on a logarithmic axis."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paceline.bench.figures import Comparison

MAX_BARS = 500
_LINE_INCHES = 0.22
_WIDTH_INCHES = 4.6

# Each colour stands out on white and on near black.
_INK = "#767d86"
_FASTER = "#2f81f7"
_SLOWER = "#d9730d"

_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "paceline",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def draw(groups: Mapping[str, Sequence[Comparison]], path: Path) -> None:
    """Write an SVG or PNG file, by its suffix, with a titled group of bars for each benchmark.

    The same ratios give the same bytes, whatever the user's settings for Matplotlib.
    """
    count = sum(map(len, groups.values()))
    if count > MAX_BARS:
        raise ValueError(
            f"A plot holds {MAX_BARS} bars, not {count:,}. Pick some with `paceline bench plot --case`."
        )
    kind = path.suffix.removeprefix(".").lower()
    picture = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):
        metadata = {"Date": None, "Creator": None} if kind == "svg" else {}
        _figure(groups).savefig(
            picture, format=kind, dpi=130, transparent=True, bbox_inches="tight", metadata=metadata
        )
    path.write_bytes(picture.getvalue())


def _figure(groups: Mapping[str, Sequence[Comparison]]) -> Figure:
    lines: list[str | Comparison] = []
    for name, group in groups.items():
        lines += [name, *group]
    figure = Figure((_WIDTH_INCHES, _LINE_INCHES * (len(lines) + 0.5)))
    axes = figure.add_axes((0, 0, 1, 1), xscale="log", yticks=[], ylim=(len(lines), -0.5), frame_on=False)
    margin = axes.get_yaxis_transform()
    for y, line in enumerate(lines):
        if isinstance(line, str):
            axes.text(-0.02, y + 0.1, line, transform=margin, ha="right", va="center", weight="bold")
            continue
        axes.text(-0.02, y, f"{line.case} over {line.peer}", transform=margin, ha="right", va="center")
        axes.barh(y, line.speed - 1, 0.7, left=1, color=_FASTER if line.speed >= 1 else _SLOWER)
        label = f"{line.speed:,.0f}" if line.speed >= 9.95 else f"{line.speed:#.2g}"
        axes.annotate(f"{label}x", (max(line.speed, 1), y), (4, 0), textcoords="offset points", va="center")
    _draw_axis(axes, [line.speed for line in lines if isinstance(line, Comparison)])
    return figure


def _draw_axis(axes: Axes, speeds: Sequence[float]) -> None:
    """Fit the horizontal axis to these speeds and to 1x, with room on the right for the bars' labels."""
    low = min([1, *speeds]) / 1.1
    high = max([1, *speeds]) * 1.5
    steps = (1, 2, 5) if high / low < 500 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    round_numbers = [step * 10.0**power for power in powers for step in steps]
    ticks = [tick for tick in round_numbers if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set(xlim=(low, high), xlabel="Paceline's speed over its peer", axisbelow=True)
    axes.minorticks_off()
    axes.grid(axis="x", color=_INK, alpha=0.2)
    axes.axvline(1, color=_INK, linewidth=1.2)
