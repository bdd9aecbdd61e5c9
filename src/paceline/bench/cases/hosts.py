"""`paceline bench hosts`: all-reduce and a training step across hosts, beside flat Gloo."""

import os
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from rich.console import Console

from paceline.bench.harness.columns import in_bytes, table
from paceline.bench.harness.pool import Contender, Row, interleave, summary, versus
from paceline.cluster.netns import Network

OURS, GLOO = "Paceline", "Gloo"
_TURN_SECONDS = 0.05
_CACHED_MIB = 4
_MIN_FITTED_BYTES = 512  # Smaller calls take a short cut.
_HEADINGS = (f"{OURS} µs", f"{GLOO} µs", "speed", "CPU", "switches", "bytes between hosts", "load")


def run(
    layouts: Sequence[Sequence[int]],
    sizes: Sequence[int],
    models: Sequence[str],
    gbits: float | None,
    turns: int,
    console: Console,
) -> Iterator[Row]:
    """Print tables for each layout, a number of ranks for each host, and yield their rows."""
    for layout in layouts:
        name = "+".join(map(str, layout))
        with Network(len(layout), gbits) as network:
            places = [host.namespace for host, n in zip(network.hosts, layout, strict=True) for _ in range(n)]
            players = Contender("paceline.bench.workers.hosts", (places,), len(places))
            with players, console.status(f"Timing {name}"):
                reductions, steps = [], []
                for count in (max(1, size // 4) for size in sizes):
                    players.ask("prepare_all_reduce", count)
                    figures = _race(
                        f"{name} ranks, all_reduce, {in_bytes(4 * count)}", players, network, turns
                    )
                    reductions.append({"hosts": name, "bytes": 4 * count, **figures})
                for model in models if len(layout) > 1 else ():
                    players.ask("prepare_step", model)
                    figures = _race(f"{name} ranks, a step of {model}", players, network, turns)
                    steps.append({"hosts": name, "model": model, **figures})
        cells = [(f"{row['bytes']:,}", *_cells(row)) for row in reductions]
        console.print(table(f"{name} ranks: all-reduce of float32", ("bytes", *_HEADINGS), cells))
        yield from reductions
        if len(fitted := [row for row in reductions if row["bytes"] >= _MIN_FITTED_BYTES]) > 1:
            yield _show_fit(name, fitted, console)
        if steps:
            cells = [(row["model"], *_cells(row)) for row in steps]
            console.print(table(f"{name} ranks: a step, beside DDP", ("model", *_HEADINGS), cells))
        yield from steps


def fit(sizes: Sequence[int], seconds: Sequence[float]) -> list[float]:
    """Seconds for a call, for each MiB that fits the caches and for each further one; and the worst error.

    Errors are relative, and their squares least.
    """
    mibs = np.array(sizes) / 2**20
    cached = np.minimum(mibs, _CACHED_MIB)
    terms = np.stack([np.ones_like(mibs), cached, mibs - cached], 1) / np.array(seconds)[:, None]
    solution = np.linalg.lstsq(terms, np.ones(len(terms)), rcond=None)[0]
    return [*solution.tolist(), float(abs(terms @ solution - 1).max())]


def _race(case: str, players: Contender, network: Network, turns: int) -> Row:
    """CPU seconds and switches are a rank's mean; bytes are those of all hosts."""
    costs: dict[str, list[tuple[float, float, float]]] = {OURS: [], GLOO: []}

    def time(name: str, repeats: int) -> float:
        before = sum(host.sent() for host in network.hosts)
        seconds, cpu, switches = zip(*players.ask("time", name == OURS, repeats), strict=True)
        sent = sum(host.sent() for host in network.hosts) - before
        costs[name].append((statistics.mean(cpu), statistics.mean(switches), sent / repeats))
        return max(seconds)

    for name in costs:
        time(name, 2)
    timings = interleave({name: partial(time, name) for name in costs}, turns, _TURN_SECONDS)
    (lead,) = versus(case, timings, OURS, GLOO)
    return {
        **summary(timings),
        "over_Gloo": lead["speed"],
        "comparisons": [lead],
        "load": os.getloadavg()[0],
    } | {
        key: {name: statistics.median(turn[index] for turn in costs[name][-turns:]) for name in costs}
        for index, key in enumerate(("cpu_seconds", "switches", "sent"))
    }


def _cells(row: Row) -> list[str]:
    """Speed is ours over Gloo's, and so are CPU time and bytes. Switches are ours, then Gloo's."""
    cpu, switches, sent = row["cpu_seconds"], row["switches"], row["sent"]
    return [
        *(f"{1e6 * row['seconds'][name]:,.0f}" for name in (OURS, GLOO)),
        f"{row['over_Gloo']:.2f}x",
        f"{cpu[OURS] / cpu[GLOO]:.2f}x",
        f"{switches[OURS]:,.0f} / {switches[GLOO]:,.0f}",
        f"{sent[OURS] / sent[GLOO]:.2f}x" if "+" in row["hosts"] else "",
        f"{row['load']:.1f}",
    ]


def _show_fit(name: str, rows: Sequence[Row], console: Console) -> Row:
    sizes, fits = [row["bytes"] for row in rows], {}
    for key, label in (("seconds", "time"), ("cpu_seconds", "CPU time of a rank")):
        call, near, far, error = fits[key] = fit(sizes, [row[key][OURS] for row in rows])
        terms = f"{1e6 * call:,.0f} µs + {1e6 * near:,.0f} µs a MiB"
        if max(sizes) > _CACHED_MIB << 20:
            terms += f" up to {_CACHED_MIB} MiB and {1e6 * far:,.0f} beyond"
        console.print(f"Fit of {label} on {name}: {terms}, at worst {error:.0%} off", highlight=False)
    console.print()
    return {"hosts": name, "fit": fits}
