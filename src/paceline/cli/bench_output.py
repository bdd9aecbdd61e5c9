"""What all benchmarks share: their turns, their JSON and their plot."""

import functools
import importlib.util
import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

Rows = Iterable[dict[str, Any]]

_OUTPUT = click.Path(dir_okay=False, writable=True, readable=False, allow_dash=True)


def _writable(_context: Any, _option: Any, path: str | None) -> str | None:
    """Found out before minutes of measuring, and without emptying a file that is there."""
    if path not in (None, "-") and not Path(path).is_file() and not Path(path).is_char_device():
        try:
            tempfile.TemporaryFile(dir=Path(path).parent).close()
        except OSError as error:
            raise click.BadParameter(f"cannot write {path}: {error.strerror}.") from None
    return path


def _drawable(context: Any, option: Any, path: str | None) -> str | None:
    if path is not None and Path(path).suffix.lower() not in (".svg", ".png"):
        raise click.BadParameter(f"{path} must end in .svg or .png.")
    if path and not importlib.util.find_spec("matplotlib"):
        raise click.ClickException("A plot needs `pip install matplotlib`, which the `plot` extra brings.")
    return _writable(context, option, path)


def benchmark(group: click.Group, turns: int = 9) -> Callable[[Callable[..., Rows]], click.Command]:
    """Make a command of a function that takes `turns` and a `console` after its options, and gives rows."""

    def add(measure: Callable[..., Rows]) -> click.Command:
        @functools.wraps(measure)
        def report(output: str | None, picture: str | None, **options: Any) -> None:
            from paceline.bench import figures

            document = figures.document(measure.__name__, options, _measured(measure, options))
            if output:
                with click.open_file(output, "w") as file:
                    json.dump(document, file, indent=1, default=str)
            if picture:
                _draw(lambda: [figures.of(document)], (), picture)

        command = group.command()(report)
        command.params += [
            click.Option(
                ["--turns"],
                default=turns,
                type=click.IntRange(2),
                show_default=True,
                help="Of each contender.",
            ),
            click.Option(
                ["--json", "output"], type=_OUTPUT, callback=_writable, help="Also write the figures here."
            ),
            click.Option(
                ["--plot", "picture"],
                type=_OUTPUT,
                callback=_drawable,
                help="Also draw the ratios, as SVG or PNG.",
            ),
        ]
        return command

    return add


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("-o", "--output", required=True, type=_OUTPUT, callback=_drawable, help="An SVG or PNG file.")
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


def _measured(measure: Callable[..., Rows], options: dict[str, Any]) -> Rows:
    from rich.console import Console

    from paceline.bench.harness.pool import NoSuchCase
    from paceline.errors import Unavailable

    console = Console()
    if not console.is_terminal:
        console.width = 160
    try:
        return list(measure(console=console, **options))
    except NoSuchCase as reason:
        raise click.UsageError(str(reason)) from None
    except Unavailable as reason:
        raise click.ClickException(f"A contender could not run: {reason}") from None


def _draw(load: Callable[[], list[Any]], patterns: tuple[str, ...], path: str) -> None:
    from paceline.bench import figures, plot

    try:
        plot.draw(figures.bars(load(), patterns), Path(path))
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
