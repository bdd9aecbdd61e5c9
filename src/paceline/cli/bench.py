"""`paceline bench`: a subcommand for each registered benchmark, and `plot`."""

import functools
import importlib.util
import json
import tempfile
from collections import UserDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from paceline.bench.figures import BenchmarkFigures
    from paceline.bench.harness.registry import Benchmark, Row

_OUTPUT = click.Path(dir_okay=False, writable=True, readable=False, allow_dash=True)
_PIPED_WIDTH = 160  # Characters to a line, where no terminal says.


def _check_writable(_context: click.Context, _option: click.Parameter, path: str | None) -> str | None:
    """Refuse an output before minutes of measuring, and without emptying a file that is there."""
    if path is None or path == "-" or Path(path).is_file() or Path(path).is_char_device():
        return path
    try:
        tempfile.TemporaryFile(dir=Path(path).parent).close()
    except OSError as error:
        raise click.BadParameter(f"cannot write {path}: {error.strerror}.") from None
    return path


def _check_drawable(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Refuse a plot that could not be drawn or written."""
    if path is None:
        return None
    if Path(path).suffix.lower() not in (".svg", ".png"):
        raise click.BadParameter(f"{path} must end in .svg or .png.")
    if not importlib.util.find_spec("matplotlib"):
        raise click.ClickException("A plot needs `pip install matplotlib`, which the `plot` extra brings.")
    return _check_writable(context, option, path)


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option(
    "-o", "--output", required=True, type=_OUTPUT, callback=_check_drawable, help="An SVG or PNG file."
)
@click.option(
    "--case",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help='Draw only the bars whose "benchmark: case over peer" has this in it. * stands for any text.',
)
def plot(files: tuple[str, ...], output: str, patterns: tuple[str, ...]) -> None:
    """Draw Paceline's speed over its peers, from files that --json wrote."""
    from paceline.bench import figures

    _draw(lambda: list(map(figures.read, files)), patterns, output)


def _command(name: str, benchmark: "Benchmark") -> click.Command:
    """The subcommand of a benchmark, with its own options and those that all have."""

    @click.command(name)
    @functools.wraps(benchmark.function)  # That carries over its help and its options.
    def command(turns: int, output: str | None, picture: str | None, **options: Any) -> None:
        from paceline.bench import figures

        document = figures.document(name, {**options, "turns": turns}, _run(benchmark, turns, options))
        if output:
            with click.open_file(output, "w") as file:
                json.dump(document, file, indent=1, default=str)
        if picture:
            _draw(lambda: [figures.parse(document)], (), picture)

    command.params += [
        click.Option(
            ["--turns"],
            default=benchmark.repetitions,
            type=click.IntRange(2),
            show_default=True,
            help="Repetitions of each candidate.",
        ),
        click.Option(
            ["--json", "output"], type=_OUTPUT, callback=_check_writable, help="Also write the figures here."
        ),
        click.Option(
            ["--plot", "picture"],
            type=_OUTPUT,
            callback=_check_drawable,
            help="Also draw the ratios, as SVG or PNG.",
        ),
    ]
    return command


def _run(benchmark: "Benchmark", repetitions: int, options: dict[str, Any]) -> "list[Row]":
    from rich.console import Console

    from paceline.bench.harness.registry import NoSuchCase
    from paceline.bench.harness.runner import Runner
    from paceline.errors import Unavailable

    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    try:
        return benchmark.function(Runner(console, repetitions), **options)
    except NoSuchCase as reason:
        raise click.UsageError(str(reason)) from None
    except Unavailable as reason:
        raise click.ClickException(f"A candidate could not run: {reason}") from None


def _draw(load: "Callable[[], list[BenchmarkFigures]]", patterns: Sequence[str], path: str) -> None:
    from paceline.bench import figures
    from paceline.bench.plot import draw

    try:
        draw(figures.bars(load(), patterns), Path(path))
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


class _LazySubcommands(UserDict[str, click.Command]):
    """The subcommands by name. They are made at first use, so that other commands load no benchmark."""

    def __init__(self) -> None:
        pass  # `UserDict` would set `data`.

    @functools.cached_property
    def data(self) -> dict[str, click.Command]:  # type: ignore[override]
        """The dictionary that `UserDict` wraps."""
        from paceline.bench.harness.registry import BENCHMARKS

        commands = {name: _command(name, benchmark) for name, benchmark in BENCHMARKS.load().items()}
        return {**commands, "plot": plot}


@click.group(commands=_LazySubcommands())
def bench() -> None:
    """Measure Paceline beside its peers on this machine."""
