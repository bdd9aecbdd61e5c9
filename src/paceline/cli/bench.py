"""`paceline bench`."""

import click


@click.group()
def bench() -> None:
    """Measure Paceline beside its peers on this machine."""
