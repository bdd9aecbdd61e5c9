"""`paceline k8s`."""

from typing import Any

import click

from paceline.cli.run import MAX_HOSTS


@click.group()
def k8s() -> None:
    """Run jobs on Kubernetes."""


@k8s.command()
@click.argument("name")
@click.argument("program", metavar="SCRIPT [ARGUMENTS]...", nargs=-1, required=True)
@click.option("--image", required=True, help="It must hold Paceline and SCRIPT.")
@click.option("--pods", default=1, type=click.IntRange(1, MAX_HOSTS), help="Pods of workers. Default: 1.")
@click.option("-n", "--workers", default=1, type=click.IntRange(1, 1024), help="In each pod. Default: 1.")
@click.option("--servers", default=0, type=click.IntRange(0, 256), help="Parameter servers, a pod each.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT names a module, as with `python -m`.")
@click.option("--max-restarts", default=0, type=click.IntRange(0, 10**9), help="After a failure. Default: 0.")
@click.option("--namespace", help="Default: the one that kubectl uses.")
@click.option("--cpus", type=click.IntRange(1), help="For each pod. Default: one for each worker.")
@click.option("--memory", help="For each pod, such as 16Gi.")
@click.option(
    "--env", "variables", metavar="NAME=VALUE", multiple=True, help="Set a variable for the workers."
)
def manifest(variables: tuple[str, ...], **options: Any) -> None:
    """Print the YAML of a job that runs SCRIPT. It holds a new secret.

    \b
    paceline k8s manifest demo --image IMAGE --pods 4 -n 8 -- train.py | kubectl create -f -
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
