"""`paceline serve`: answers calls with a saved program."""

import contextlib
import signal
from pathlib import Path

import click

from paceline.cli.options import bind_or_exit, listen_option
from paceline.errors import PacelineError
from paceline.util import imports
from paceline.wire.address import Address


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@listen_option
@click.option("--threads", type=click.IntRange(1), help="For each operation. Default: PyTorch's choice.")
def serve(file: Path, address: Address, threads: int | None) -> None:
    """Run a saved program as a worker until SIGTERM or Ctrl-C. It prints its address first."""
    with imports.frozen_gc():
        import torch

        from paceline.csp.services.server import Service
        from paceline.program.program import Program
        from paceline.program.transpiler import transpile

    if threads:
        torch.set_num_threads(threads)
    try:
        _, worker = transpile(Program.load(file, threads=1))
        service = Service(worker.answer, address, bind_or_exit(address))
    except (PacelineError, OSError, ValueError, ImportError) as error:
        raise click.ClickException(str(error)) from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It then ends the service as Ctrl-C does.
    with service, contextlib.suppress(KeyboardInterrupt):
        click.echo(service.address)
        service.wait()
