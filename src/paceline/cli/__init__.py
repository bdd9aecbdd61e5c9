"""The `paceline` command. Each subcommand imports what it needs when it runs, so that `--help` is instant.

run, check: start a job; compare its result with one worker's.
doctor, k8s: check a host, print a Kubernetes manifest.
server, status: run a parameter server, and ask how some are doing.
serve: run a saved program as a service.
bench: the benchmarks, with their JSON files and plots.
options: the options that several subcommands share.
"""

import click

from paceline.cli.bench import bench
from paceline.cli.check import check
from paceline.cli.doctor import doctor
from paceline.cli.k8s import k8s
from paceline.cli.run import run
from paceline.cli.serve import serve
from paceline.cli.server import server
from paceline.cli.status import status


@click.group(
    commands=[run, check, server, serve, status, bench, doctor, k8s],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="paceline")
def main() -> None:
    """Train ordinary PyTorch models on many cores, with one process's result."""
