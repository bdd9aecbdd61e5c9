"""`paceline k8s`."""

from typing import Any

import click


@click.group()
def k8s() -> None:
    """Run jobs on Kubernetes."""


@k8s.command()
@click.argument("name")
@click.argument("command", nargs=-1, required=True)
@click.option("--image", required=True, help="It must hold Paceline and your program.")
@click.option("--pods", default=1, show_default=True, help="How many pods run COMMAND.")
@click.option("--servers", default=0, help="Also run this many parameter servers, a pod each.")
@click.option("--namespace", help="Default: the one that kubectl uses.")
@click.option("--cpus", default=1, show_default=True, help="CPUs that each pod asks for.")
@click.option("--memory", help="Memory that each pod asks for, such as 16Gi.")
@click.option("--env", "variables", metavar="NAME=VALUE", multiple=True, help="Set a variable for COMMAND.")
def manifest(variables: tuple[str, ...], **options: Any) -> None:
    """Print the YAML of a job that runs COMMAND. It holds a new secret.

    \b
    paceline k8s manifest demo --image IMAGE --pods 4 -- python train.py | kubectl create -f -
    """
    try:
        from paceline.k8s.manifest import Job, to_yaml
    except ImportError as error:
        raise click.ClickException(f"This needs Paceline's `k8s` extra ({error}).") from None

    if bare := [each for each in variables if "=" not in each]:
        raise click.BadParameter(f"{bare[0]!r} is not NAME=VALUE.", param_hint="--env")
    try:
        job = Job(environment=dict(each.split("=", 1) for each in variables), **options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.echo(to_yaml(job), nl=False)
