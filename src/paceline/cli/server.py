"""`paceline server`: runs a parameter server that belongs to no job."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from paceline.cli.options import bind_or_exit, listen_option
from paceline.errors import PacelineError
from paceline.util import imports
from paceline.util.tracebacks import format_traceback
from paceline.wire.address import Address


@click.command()
@listen_option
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
        from paceline.store.server.server import StoreServer

    user_rules = _load_rules(rules) if rules else {}
    listener = bind_or_exit(address)
    try:
        parameter_server = StoreServer(address, folder, user_rules, listener)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: parameter_server.stop())
        click.echo(parameter_server.address)
        parameter_server.serve()
    except (PacelineError, OSError, ValueError, ImportError) as error:
        raise click.ClickException(str(error)) from None


def _load_rules(module: str) -> dict[str, Any]:
    """The public functions of the user's module, by name."""
    from paceline.store.rules import custom_rules, is_built_in

    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The address is to be the first line.
            user_rules = custom_rules(module)
    except Exception as error:
        cause = format_traceback(error, is_hidden=lambda name: name != module)
        raise click.ClickException(f"Cannot load the rules of module {module!r}: {cause}") from None
    if not user_rules:
        raise click.ClickException(f"Module {module!r} defines no public function to use as a rule.")
    for name in sorted(user_rules):
        if is_built_in(name):
            raise click.ClickException(f"{module}.{name} has the name of a built-in optimizer. Rename it.")
    return user_rules
