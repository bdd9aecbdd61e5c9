"""`paceline bench embedding`: tables beside PyTorch's sparse embeddings, FBGEMM and TorchRec."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console

from paceline.bench.harness.columns import in_milliseconds, table
from paceline.bench.harness.memory import KEEPS
from paceline.bench.harness.pool import (
    Contender,
    Row,
    interleave,
    is_named,
    joined,
    scratch_folder,
    speeds,
    summary,
    versus,
)
from paceline.bench.workers.embedding.base import Clicks, LookUp

_LOOK_UPS = {
    f"{optimizer}, {'Zipf' if is_zipf else 'uniform'}": LookUp(optimizer, is_zipf)
    for optimizer in ("adagrad", "sgd", "rowwise_adagrad")
    for is_zipf in (False, True)
}
_VARIANTS = {
    "64 ids": LookUp(batch=64),
    "dim 8": LookUp(dim=8),
    "dim 256": LookUp(dim=256),
    "bags of 16": LookUp(bag=16),
    "bfloat16": LookUp(dtype=torch.bfloat16),
    "max_rows of a tenth": LookUp(max_rows=100_000),
    "a server apart": LookUp(is_served=True),
    "a server apart, prefetch": LookUp(is_served=True, prefetches=True),
}
_CLICKS = {
    "adagrad, uniform": Clicks(),
    "adagrad, Zipf": Clicks(is_zipf=True),
    "rowwise_adagrad, uniform": Clicks("rowwise_adagrad"),
    "adagrad, wide MLPs": Clicks(dim=16, bottom=(512, 256, 64), top=(512, 256)),
}
_SMALL, _LARGE = LookUp(), LookUp(rows=10_000_000)
_OURS, _PEER = "paceline.bench.workers.embedding.ours", "paceline.bench.workers.embedding.peers"
_TUNED = KEEPS | {"THP_MEM_ALLOC_ENABLE": "1"}  # Peers' tables lie on huge pages, as ours do.
_TURN_SECONDS, _STEPS_SECONDS = 0.06, 0.2

Contenders = Mapping[str, Contender]


def run(
    parts: Sequence[str],
    torchrec: str | None,
    workers: int,
    threads: int,
    folder: str,
    turns: int,
    skip: Sequence[str],
    console: Console,
) -> Iterator[Row]:
    """Print the tables, and yield a row for each case."""

    def peer(kind: str, ranks: int, python: str | None = None) -> dict[str, partial[Contender]]:
        arguments = kind, None if kind in ("DDP", "TorchRec") else threads
        return {kind: partial(Contender, _PEER, arguments, ranks, python=python, settings=_TUNED)}

    def kept(named: Mapping[str, Any]) -> dict[str, Any]:
        return {n: each for n, each in named.items() if not is_named(n, skip)}

    alone = {"Paceline": partial(Contender, _OURS, (True, threads), 1)}
    if cases := (_LOOK_UPS if "lookup" in parts else {}) | (_VARIANTS if "variants" in parts else {}):
        starters = alone | (peer("FBGEMM", 1, torchrec) if torchrec else {}) | peer("torch.nn", 1)
        with _started(kept(starters), console) as contenders:
            rows = [_race(contenders, turns, *each) for each in kept(cases).items()]
        yield from _printed("Look-up and update", rows, console)
    if "dlrm" in parts:
        starters = {
            "Paceline": partial(Contender, _OURS, (True, None), workers),
            "Paceline, 26 modules": partial(Contender, _OURS, (False, None), workers),
        }
        starters |= (peer("TorchRec", workers, torchrec) if torchrec else {}) | peer("DDP", workers)
        with _started(kept(starters), console) as contenders:
            rows = [_race(contenders, turns, *each) for each in kept(_CLICKS).items()]
        yield from _printed(f"A DLRM's step on {workers} workers", rows, console)
    if "scale" in parts:
        with _started(alone, console) as contenders:
            row = _scale(contenders["Paceline"], folder, turns)
        yield _printed_scale(row, console)


@contextlib.contextmanager
def _started(starters: Mapping[str, partial[Contender]], console: Console) -> Iterator[Contenders]:
    with contextlib.ExitStack() as stack, console.status("Measuring"):
        yield {name: stack.enter_context(start()) for name, start in starters.items()}


def _can(name: str, case: LookUp | Clicks) -> bool:
    if case.optimizer == "rowwise_adagrad" and name in ("torch.nn", "DDP"):
        return False
    return name.startswith("Paceline") or isinstance(case, Clicks) or case.is_common


def _race(contenders: Contenders, turns: int, label: str, case: LookUp | Clicks) -> Row:
    method, seconds = ("clicks", _STEPS_SECONDS) if isinstance(case, Clicks) else ("look_up", _TURN_SECONDS)
    able = {name: each for name, each in contenders.items() if _can(name, case)}
    for contender in able.values():
        contender.ask(method, label, case)
    timed = interleave({name: partial(each.time, label) for name, each in able.items()}, turns, seconds)
    for contender in able.values():
        contender.ask("forget")
    title = f"{'DLRM' if isinstance(case, Clicks) else 'look-up and update'}, {label}"
    leads = {name: versus(title, timed, "Paceline", name) for name in timed if name != "Paceline"}
    return {"case": label, **summary(timed), "speed_over": speeds(leads), "comparisons": joined(leads)}


def _scale(contender: Contender, folder: str, turns: int) -> Row:
    with scratch_folder(folder) as scratch:
        (figures,) = contender.ask("grow", _LARGE, f"{scratch}/table")
    contender.ask("forget")
    cases = {"small": _SMALL, "large": _LARGE}
    for label, case in cases.items():
        contender.ask("look_up", label, case)
    timed = interleave({label: partial(contender.time, label) for label in cases}, turns, _TURN_SECONDS)
    return {"case": "scale", "time": timed["small"].speed_over(timed["large"]), **figures}


def _printed(title: str, rows: list[Row], console: Console) -> list[Row]:
    def cell(row: Row, name: str) -> str:
        speed = f" ({row['speed_over'][name]:.2f}x)" if name in row["speed_over"] else ""
        return in_milliseconds(row["seconds"][name]) + speed if name in row["seconds"] else ""

    names = list(dict.fromkeys(name for row in rows for name in row["seconds"]))
    cells = [(row["case"], *(cell(row, name) for name in names)) for row in rows]
    console.print(table(f"{title}, milliseconds (Paceline's speed over it)", ("", *names), cells))
    return rows


def _printed_scale(row: Row, console: Console) -> Row:
    cells = {
        f"Time for an id, over that at {_SMALL.rows:,} rows": f"{row['time']:.2f}x",
        "Peak memory, over values, state and 24 bytes a row": f"{row['memory']:.3f}x",
        "More memory during a save": f"{row['save']:.1%}",
        "Mean call that adds 16,384 rows": f"{1e3 * row['mean_call']:.1f} ms",
        "Longest such call": f"{1e3 * row['longest_call']:.1f} ms",
    }
    console.print(table(f"A table of {_LARGE.rows:,} rows", ("", "Paceline"), cells.items()))
    return row
