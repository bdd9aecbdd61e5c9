"""`paceline bench`."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TextIO

import click

MODELS = ("small-mlp", "wide-mlp", "gpt", "resnet")
MORE_MODELS = ("bert", "gpt2", "vit", "resnext", "lstm", "gnn", "recommender")
OPERATIONS = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter"),
    *("reduce_scatter", "all_to_all", "send_recv", "barrier"),
)
SIZES = (4, 1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20)
MESSAGE_SIZES = (1 << 10, 1 << 20, 16 << 20, 64 << 20)
PROGRAM_CASES = ("branches", "chain", "transpile")
STORE_CASES = ("dense", "sparse", "many", "memory")
EMBEDDING_PARTS = ("lookup", "variants", "dlrm", "scale")

_folder = click.option(
    "--dir", "folder", default=".", type=click.Path(exists=True, file_okay=False), help="On the disk to time."
)
_turns = click.option(
    "--turns", default=9, type=click.IntRange(2), show_default=True, help="Of each contender."
)
_json = click.option(
    "--json", "output", type=click.File("w", lazy=False), help="Also write the figures here."
)


@click.group()
def bench() -> None:
    """Measure Paceline beside its peers on this machine."""


@bench.command()
@click.argument("models", nargs=-1, type=click.Choice([*MODELS, *MORE_MODELS, "all"]))
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True)
@_turns
@click.option("--seconds", default=0.4, type=click.FloatRange(0), show_default=True, help="Of each turn.")
@click.option(
    "--skip", multiple=True, metavar="WORD", help='Leave out contenders so named, such as "compiled".'
)
@_json
def train(
    models: tuple[str, ...],
    workers: int,
    turns: int,
    seconds: float,
    skip: tuple[str, ...],
    output: TextIO | None,
) -> None:
    """Time a training step beside DDP and one process. By default on the first four models."""
    from paceline.bench.train import run

    chosen = MODELS + MORE_MODELS if "all" in models else models or MODELS
    _report(lambda console: run(chosen, workers, turns, seconds, skip, console), output)


@bench.command()
@click.argument("operations", nargs=-1, type=click.Choice(OPERATIONS))
@click.option("-n", "--ranks", default=2, type=click.IntRange(2), show_default=True)
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 4 B to 256 MiB.")
@click.option("--dtype", default="float32", type=click.Choice(["float32", "bfloat16"]), show_default=True)
@click.option("--odd", is_flag=True, help="Use odd lengths.")
@click.option(
    "--mpi", multiple=True, type=click.Path(exists=True), help="A Python with mpi4py. Default: this one."
)
@_turns
@_json
def collectives(
    operations: tuple[str, ...],
    ranks: int,
    sizes: tuple[int, ...],
    dtype: str,
    odd: bool,
    mpi: tuple[str, ...],
    turns: int,
    output: TextIO | None,
) -> None:
    """Time each collective beside Gloo, MPI and memcpy."""
    from paceline.bench.collectives import run

    _report(
        lambda console: run(operations or OPERATIONS, sizes or SIZES, ranks, dtype, odd, turns, mpi, console),
        output,
    )


@bench.command()
@click.argument("models", nargs=-1, type=click.Choice(["small", "large", "many"]))
@click.option("-n", "--ranks", default=2, type=click.IntRange(1), show_default=True)
@_folder
@_turns
@_json
def checkpoint(models: tuple[str, ...], ranks: int, folder: str, turns: int, output: TextIO | None) -> None:
    """Time save and load beside torch.save, with an fsync, and torch.load."""
    from paceline.bench.checkpoint import MODELS, run

    _report(lambda console: run(models or list(MODELS), ranks, folder, turns, console), output)


@bench.command()
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 1 KiB to 64 MiB.")
@click.option("--skip", multiple=True, metavar="WORD", help='Leave out contenders so named, such as "grpc".')
@click.option("--ray", is_flag=True, help="Add Ray, which listens on all interfaces while it runs.")
@_turns
@_json
def wire(sizes: tuple[int, ...], skip: tuple[str, ...], ray: bool, turns: int, output: TextIO | None) -> None:
    """Time a round trip on each carrier beside a bare socket, bare gRPC and other libraries."""
    from paceline.bench.wire import run

    sizes = sizes or MESSAGE_SIZES
    _report(lambda console: run(sizes, turns, skip if ray else (*skip, "Ray"), console), output)


@bench.command()
@click.argument("cases", nargs=-1, type=click.Choice(STORE_CASES))
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 1 KiB to 64 MiB.")
@click.option(
    "--rows", multiple=True, type=click.IntRange(1, 1_000_000), help="Of a sparse push. Default: 16,384."
)
@click.option(
    "--mxnet",
    type=click.Path(exists=True, dir_okay=False),
    help="A Python with MXNet, which listens on all interfaces while it runs.",
)
@click.option("--skip", multiple=True, metavar="WORD", help='Leave out contenders so named, such as "grpc".')
@_folder
@_turns
@_json
def store(
    cases: tuple[str, ...],
    sizes: tuple[int, ...],
    rows: tuple[int, ...],
    mxnet: str | None,
    skip: tuple[str, ...],
    folder: str,
    turns: int,
    output: TextIO | None,
) -> None:
    """Time a parameter server on each carrier beside MXNet's, and measure its memory."""
    from paceline.bench.store import run

    chosen = cases or STORE_CASES, sizes or MESSAGE_SIZES, rows or (16_384,)
    _report(lambda console: run(*chosen, mxnet, folder, turns, skip, console), output)


@bench.command()
@click.argument("parts", nargs=-1, type=click.Choice(EMBEDDING_PARTS))
@click.option(
    "--torchrec", type=click.Path(exists=True, dir_okay=False), help="A Python with FBGEMM and TorchRec."
)
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True, help="Of the DLRM.")
@click.option("--threads", default=1, type=click.IntRange(1), show_default=True, help="Of one process.")
@click.option("--skip", multiple=True, metavar="WORD", help="Leave out contenders and cases so named.")
@_folder
@_turns
@_json
def embedding(
    parts: tuple[str, ...],
    torchrec: str | None,
    workers: int,
    threads: int,
    skip: tuple[str, ...],
    folder: str,
    turns: int,
    output: TextIO | None,
) -> None:
    """Time embedding tables beside PyTorch's sparse ones, FBGEMM and TorchRec, and measure their memory."""
    from paceline.bench.embedding import run

    chosen = parts or EMBEDDING_PARTS, torchrec, workers, threads
    _report(lambda console: run(*chosen, folder, turns, skip, console), output)


@bench.command()
@click.argument("reaches", nargs=-1, type=click.Choice(["threads", "processes"]))
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 1 KiB to 64 MiB.")
@click.option(
    "--ray",
    type=click.Path(exists=True, dir_okay=False),
    help="A Python with Ray, which listens on all interfaces while it runs.",
)
@_turns
@_json
def channel(
    reaches: tuple[str, ...], sizes: tuple[int, ...], ray: str | None, turns: int, output: TextIO | None
) -> None:
    """Time channels beside queue.Queue, multiprocessing, torch.multiprocessing and Ray."""
    from paceline.bench.channel import run

    chosen = reaches or ("threads", "processes"), sizes or MESSAGE_SIZES
    _report(lambda console: run(*chosen, ray, turns, console), output)


@bench.command()
@click.argument("cases", nargs=-1, type=click.Choice(PROGRAM_CASES))
@_turns
@click.option("--seconds", default=0.2, type=click.FloatRange(0), show_default=True, help="Of each turn.")
@_json
def program(cases: tuple[str, ...], turns: int, seconds: float, output: TextIO | None) -> None:
    """Time captured programs beside eager PyTorch, and two workers beside one."""
    from paceline.bench.program import run

    _report(lambda console: run(cases or PROGRAM_CASES, turns, seconds, console), output)


@bench.command()
@click.argument("layouts", nargs=-1, metavar="[2+2]...")
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 4 B to 64 MiB.")
@click.option(
    "--model", "models", multiple=True, type=click.Choice([*MODELS, "none"]), help="Default: both MLPs."
)
@click.option("--gbits", type=click.FloatRange(0.01), help="Limit each link to this many Gbit/s.")
@_turns
@_json
def hosts(
    layouts: tuple[str, ...],
    sizes: tuple[int, ...],
    models: tuple[str, ...],
    gbits: float | None,
    turns: int,
    output: TextIO | None,
) -> None:
    """Time all-reduce and a step beside Gloo, on hosts made of network namespaces. Needs root.

    A layout gives each host's number of ranks. By default: 2, 1+1 and 2+2.
    """
    from paceline.bench.hosts import run

    if not all(re.fullmatch(r"[1-9]\d?(\+[1-9]\d?){0,63}", layout) for layout in layouts):
        raise click.BadParameter("write each host's number of ranks, as in 2+1.", param_hint="LAYOUTS")
    counts = [list(map(int, layout.split("+"))) for layout in layouts or ("2", "1+1", "2+2")]
    chosen = counts, sizes or SIZES[:-1], [name for name in models or MODELS[:2] if name != "none"]
    _report(lambda console: run(*chosen, gbits, turns, console), output)


@bench.command()
@click.argument("models", nargs=-1, type=click.Choice(MODELS))
@_turns
@_json
def gpu(models: tuple[str, ...], turns: int, output: TextIO | None) -> None:
    """Time a step beside DDP on NCCL, CUDA graphs, the nccl store and compression, on all visible GPUs."""
    from paceline.bench.gpus import run

    _report(lambda console: run(models or MODELS, turns, console), output)


def _report(measure: Callable[[Any], Iterable[dict[str, Any]]], output: TextIO | None) -> None:
    from rich.console import Console

    from paceline.bench.contest import Unavailable

    console = Console()
    if not console.is_terminal:
        console.width = 160
    try:
        rows = list(measure(console))
    except Unavailable as reason:
        raise click.ClickException(f"A contender could not run: {reason}") from None
    if output:
        json.dump({"version": 1, "rows": rows}, output, indent=1)
