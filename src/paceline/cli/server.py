"""`paceline server`."""

import contextlib
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import click

from paceline.cli.options import bound_to, listen
from paceline.errors import PacelineError
from paceline.util import imports
from paceline.wire.address import Address


@click.command()
@listen
@click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the values here, so that a restarted server has every push that it acknowledged.",
)
@click.option("--rules", metavar="MODULE", help="Offer this module's functions as optimizers.")
def server(address: Address, folder: Path | None, rules: str | None) -> None:
    """Run a parameter server until SIGTERM or Ctrl-C. It prints its address first."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Read when torch loads.

    with imports.frozen_gc():
        from paceline.store.server.server import Server

    customs = _load_rules(rules) if rules else {}
    bound = bound_to(address)
    try:
        running = Server(address, folder, customs, bound)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: running.stop())
        click.echo(running.address)
        running.serve()
    except (PacelineError, OSError, ValueError, ImportError) as error:
        raise click.ClickException(str(error)) from None


def _load_rules(module: str) -> dict[str, Any]:
    from paceline.store.rules import TORCH_OPTIMIZERS, custom_rules

    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The address is to be the first line.
            customs = custom_rules(module)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") != module:
            frames = frames.tb_next
        cause = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise click.ClickException(f"Cannot load the rules of module {module!r}: {cause}") from None
    if not customs:
        raise click.ClickException(f"Module {module!r} defines no public function to use as a rule.")
    if taken := sorted(customs.keys() & TORCH_OPTIMIZERS):
        raise click.ClickException(f"{module}.{taken[0]} has the name of a built-in optimizer. Rename it.")
    return customs
