"""`paceline check`: compares a script's run on several workers with its run on one."""

import sys

import click

from paceline.cli.options import module_option, require_script
from paceline.errors import PacelineError
from paceline.launcher.limits import MAX_SERVERS, MAX_WORKERS
from paceline.util import imports


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--workers",
    default=2,
    type=click.IntRange(2, MAX_WORKERS),
    help="How many to compare with one. Default: 2.",
)
@click.option(
    "--steps",
    default=20,
    type=click.IntRange(1),
    help="The training loop ends after so many, and the run stops at the next. Default: 20.",
)
@click.option(
    "--servers",
    default=0,
    type=click.IntRange(0, MAX_SERVERS),
    help="Parameter servers to start for each run.",
)
@module_option
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def check(
    workers: int, steps: int, servers: int, module: bool, script: str, arguments: tuple[str, ...]
) -> None:
    """Show where SCRIPT's results on several workers first differ from those on one.

    It compares batches, losses, gradients, buffers and printed numbers, and undoes what the script does to
    files. The exit status is 0 if nothing differs, 1 if something does, and 3 if a run was refused or failed.
    """
    require_script(script, module)
    with imports.frozen_gc():
        from paceline.check.report import ExitStatus, check_script
        from paceline.check.worker import CheckOptions

    options = CheckOptions(script, arguments, module, steps, servers)
    try:
        report = check_script(options, workers, announce=lambda text: click.echo(text, err=True))
    except PacelineError as failure:
        click.echo(f"Error: {failure}", err=True)
        sys.exit(ExitStatus.FAILED)
    click.echo(report.text)
    sys.exit(report.status)
