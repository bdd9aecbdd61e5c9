"""`paceline bench`."""

import re
from typing import TYPE_CHECKING

import click

from paceline.cli.bench_output import Rows, benchmark, plot

if TYPE_CHECKING:
    from rich.console import Console

MODELS = ("small-mlp", "wide-mlp", "gpt", "resnet")
MORE_MODELS = (
    *("bert", "gpt2", "vit", "resnext", "lstm", "gnn", "recommender"),
    *("llama", "convnet", "resnet18", "mobilenet", "unet", "tiny-layers"),
    *("distilbert", "distilgpt2", "smollm2", "smollm2-fp32", "smollm2-lora", "t5"),
)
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
_skip = click.option("--skip", multiple=True, metavar="WORD", help="Leave out contenders and cases so named.")
_message_sizes = click.option(
    "--bytes",
    "sizes",
    multiple=True,
    type=click.IntRange(1),
    default=MESSAGE_SIZES,
    help="Default: 1 KiB to 64 MiB.",
)


@click.group(commands=[plot])
def bench() -> None:
    """Measure Paceline beside its peers on this machine."""


@benchmark(bench)
@click.argument("models", nargs=-1, type=click.Choice([*MODELS, *MORE_MODELS, "all"]))
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True)
@click.option("--seconds", default=0.6, type=click.FloatRange(0), show_default=True, help="Of a turn of DDP.")
@click.option("--steps", type=click.IntRange(1), help="Of each turn, in place of --seconds.")
@click.option(
    "--brief/--full",
    default=None,
    help="Only Paceline and its peers, or also its variants and memory. Default: brief on pretrained models.",
)
@_skip
def train(
    models: tuple[str, ...],
    workers: int,
    turns: int,
    seconds: float,
    steps: int | None,
    brief: bool | None,
    skip: tuple[str, ...],
    console: "Console",
) -> Rows:
    """Time a training step beside DDP and one process. By default on the first four models.

    The last six are pretrained, and are downloaded from Hugging Face.
    """
    from paceline.bench.cases.train import Schedule, run

    chosen = MODELS + MORE_MODELS if "all" in models else models or MODELS
    return run(chosen, workers, Schedule(turns, seconds, steps), brief, skip, console)


@benchmark(bench)
@click.argument("operations", nargs=-1, type=click.Choice(OPERATIONS))
@click.option("-n", "--ranks", default=2, type=click.IntRange(2), show_default=True)
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 4 B to 256 MiB.")
@click.option("--dtype", default="float32", type=click.Choice(["float32", "bfloat16"]), show_default=True)
@click.option("--odd", is_flag=True, help="Use odd lengths.")
@click.option(
    "--mpi", multiple=True, type=click.Path(exists=True), help="A Python with mpi4py. Default: this one."
)
def collectives(
    operations: tuple[str, ...],
    ranks: int,
    sizes: tuple[int, ...],
    dtype: str,
    odd: bool,
    mpi: tuple[str, ...],
    turns: int,
    console: "Console",
) -> Rows:
    """Time each collective beside Gloo, MPI and memcpy."""
    from paceline.bench.cases.collectives import run

    return run(operations or OPERATIONS, sizes or SIZES, ranks, dtype, odd, turns, mpi, console)


@benchmark(bench)
@click.argument("models", nargs=-1, type=click.Choice(["small", "large", "many"]))
@click.option("-n", "--ranks", default=2, type=click.IntRange(1), show_default=True)
@_folder
def checkpoint(models: tuple[str, ...], ranks: int, folder: str, turns: int, console: "Console") -> Rows:
    """Time save and load beside torch.save, with an fsync, and torch.load."""
    from paceline.bench.cases.checkpoint import MODELS, run

    return run(models or list(MODELS), ranks, folder, turns, console)


@benchmark(bench)
@_message_sizes
@_skip
@click.option("--ray", is_flag=True, help="Add Ray, which listens on all interfaces while it runs.")
def wire(sizes: tuple[int, ...], skip: tuple[str, ...], ray: bool, turns: int, console: "Console") -> Rows:
    """Time a round trip on each carrier beside a bare socket, bare gRPC and other libraries."""
    from paceline.bench.cases.wire import run

    return run(sizes, turns, skip if ray else (*skip, "Ray"), console)


@benchmark(bench)
@click.argument("cases", nargs=-1, type=click.Choice(STORE_CASES))
@_message_sizes
@click.option(
    "--rows", multiple=True, type=click.IntRange(1, 1_000_000), help="Of a sparse push. Default: 16,384."
)
@click.option(
    "--mxnet",
    type=click.Path(exists=True, dir_okay=False),
    help="A Python with MXNet, which listens on all interfaces while it runs.",
)
@_skip
@_folder
def store(
    cases: tuple[str, ...],
    sizes: tuple[int, ...],
    rows: tuple[int, ...],
    mxnet: str | None,
    skip: tuple[str, ...],
    folder: str,
    turns: int,
    console: "Console",
) -> Rows:
    """Time a parameter server on each carrier beside MXNet's, and measure its memory."""
    from paceline.bench.cases.store import run

    chosen = cases or STORE_CASES, sizes, rows or (16_384,)
    return run(*chosen, mxnet, folder, turns, skip, console)


@benchmark(bench)
@click.argument("parts", nargs=-1, type=click.Choice(EMBEDDING_PARTS))
@click.option(
    "--torchrec", type=click.Path(exists=True, dir_okay=False), help="A Python with FBGEMM and TorchRec."
)
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True, help="Of the DLRM.")
@click.option("--threads", default=1, type=click.IntRange(1), show_default=True, help="Of one process.")
@_skip
@_folder
def embedding(
    parts: tuple[str, ...],
    torchrec: str | None,
    workers: int,
    threads: int,
    skip: tuple[str, ...],
    folder: str,
    turns: int,
    console: "Console",
) -> Rows:
    """Time embedding tables beside PyTorch's sparse ones, FBGEMM and TorchRec, and measure their memory."""
    from paceline.bench.cases.embedding import run

    chosen = parts or EMBEDDING_PARTS, torchrec, workers, threads
    return run(*chosen, folder, turns, skip, console)


@benchmark(bench)
@click.argument("reaches", nargs=-1, type=click.Choice(["threads", "processes"]))
@_message_sizes
@click.option(
    "--ray",
    type=click.Path(exists=True, dir_okay=False),
    help="A Python with Ray, which listens on all interfaces while it runs.",
)
def channel(
    reaches: tuple[str, ...], sizes: tuple[int, ...], ray: str | None, turns: int, console: "Console"
) -> Rows:
    """Time channels beside queue.Queue, multiprocessing, torch.multiprocessing and Ray."""
    from paceline.bench.cases.channel import run

    chosen = reaches or ("threads", "processes"), sizes
    return run(*chosen, ray, turns, console)


@benchmark(bench)
@click.argument("cases", nargs=-1, type=click.Choice(PROGRAM_CASES))
@click.option("--seconds", default=0.2, type=click.FloatRange(0), show_default=True, help="Of each turn.")
def program(cases: tuple[str, ...], turns: int, seconds: float, console: "Console") -> Rows:
    """Time captured programs beside eager PyTorch, and two workers beside one."""
    from paceline.bench.cases.program import run

    return run(cases or PROGRAM_CASES, turns, seconds, console)


@benchmark(bench)
@click.argument("layouts", nargs=-1, metavar="[2+2]...")
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 4 B to 64 MiB.")
@click.option(
    "--model", "models", multiple=True, type=click.Choice([*MODELS, "none"]), help="Default: both MLPs."
)
@click.option("--gbits", type=click.FloatRange(0.01), help="Limit each link to this many Gbit/s.")
def hosts(
    layouts: tuple[str, ...],
    sizes: tuple[int, ...],
    models: tuple[str, ...],
    gbits: float | None,
    turns: int,
    console: "Console",
) -> Rows:
    """Time all-reduce and a step beside Gloo, on hosts made of network namespaces. Needs root.

    A layout gives each host's number of ranks. By default: 2, 1+1 and 2+2.
    """
    from paceline.bench.cases.hosts import run

    if not all(re.fullmatch(r"[1-9]\d?(\+[1-9]\d?){0,63}", layout) for layout in layouts):
        raise click.BadParameter("write each host's number of ranks, as in 2+1.", param_hint="LAYOUTS")
    counts = [list(map(int, layout.split("+"))) for layout in layouts or ("2", "1+1", "2+2")]
    chosen = counts, sizes or SIZES[:-1], [name for name in models or MODELS[:2] if name != "none"]
    return run(*chosen, gbits, turns, console)


@benchmark(bench)
@click.argument("models", nargs=-1, type=click.Choice(MODELS))
def gpu(models: tuple[str, ...], turns: int, console: "Console") -> Rows:
    """Time a step beside DDP on NCCL, CUDA graphs, the nccl store and compression, on all visible GPUs."""
    from paceline.bench.cases.gpu import run

    return run(models or MODELS, turns, console)


@benchmark(bench, turns=5)
@click.argument("words", nargs=-1, metavar="[WORD]...")
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True)
@click.option("--torchrun", is_flag=True, help="Add torchrun, which listens on all interfaces while it runs.")
def startup(words: tuple[str, ...], workers: int, torchrun: bool, turns: int, console: "Console") -> Rows:
    """Time how soon commands and jobs start, beside PyTorch's launchers. Words pick cases by name."""
    from paceline.bench.cases.startup import run

    commands = click.get_current_context().find_root().command.commands  # type: ignore[attr-defined]
    return run(words, list(commands), workers, torchrun, turns, console)


@benchmark(bench, turns=5)
@click.argument("words", nargs=-1, metavar="[WORD]...")
@click.option("-n", "--ranks", default=2, type=click.IntRange(2), show_default=True, help="Of a job's cases.")
@_folder
def calls(words: tuple[str, ...], ranks: int, folder: str, turns: int, console: "Console") -> Rows:
    """Time the other public calls beside their peers, at three sizes. Words pick cases by name."""
    from paceline.bench.cases.calls import run

    return run(words, ranks, folder, turns, console)
