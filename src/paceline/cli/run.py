"""`paceline run`."""

import os

import click

from paceline.errors import PeerError


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "--workers", type=click.IntRange(1), help="Default: one for each usable core, 8 at most.")
@click.option("--servers", default=0, type=click.IntRange(0), help="Also start this many parameter servers.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT names a module, as with `python -m`.")
@click.option("--all-output", is_flag=True, help="Show every rank's standard output, not only rank 0's.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    workers: int | None, servers: int, module: bool, all_output: bool, script: str, arguments: tuple[str, ...]
) -> None:
    """Run SCRIPT on several workers of this host."""
    if not module and not os.path.isfile(script):
        raise click.BadParameter(f"{script!r} is not a file.", param_hint="SCRIPT")

    from paceline.launcher.local import run_script

    try:
        run_script(script, arguments, workers, servers, module, all_output)
    except (PeerError, ValueError) as failure:
        raise click.ClickException(str(failure)) from None
