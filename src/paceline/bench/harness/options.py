"""Command-line options that several benchmarks take."""

import click

FILE = click.Path(exists=True, dir_okay=False)

folder = click.option(
    "--dir", "folder", default=".", type=click.Path(exists=True, file_okay=False), help="On the disk to time."
)
skip = click.option("--skip", multiple=True, metavar="WORD", help="Leave out candidates and cases so named.")
words = click.argument("words", nargs=-1, metavar="[WORD]...")
message_sizes = click.option(
    "--bytes",
    "sizes",
    multiple=True,
    type=click.IntRange(1),
    default=(1 << 10, 1 << 20, 16 << 20, 64 << 20),
    help="Default: 1 KiB to 64 MiB.",
)
