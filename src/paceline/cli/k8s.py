"""`paceline k8s`: the commands for Kubernetes."""

from typing import Any

import click

from paceline.cli.options import max_restarts_option, module_option
from paceline.launcher.limits import MAX_HOSTS, MAX_SERVERS, MAX_WORKERS


@click.group()
def k8s() -> None:
    """Run jobs on Kubernetes."""


@k8s.command()
@click.argument("name")
@click.argument("program", metavar="SCRIPT [ARGUMENTS]...", nargs=-1, required=True)
@click.option("--image", required=True, help="It must hold Paceline and SCRIPT.")
@click.option("--pods", default=1, type=click.IntRange(1, MAX_HOSTS), help="Pods of workers. Default: 1.")
@click.option(
    "-n", "--workers", default=1, type=click.IntRange(1, MAX_WORKERS), help="In each pod. Default: 1."
)
@click.option(
    "--servers", default=0, type=click.IntRange(0, MAX_SERVERS), help="Parameter servers, a pod each."
)
@module_option
@max_restarts_option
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
        from paceline.k8s.manifest import KubernetesJob, to_yaml
    except ImportError as error:
        raise click.ClickException(f"This needs Paceline's `k8s` extra ({error}).") from None

    environment = {}
    for assignment in variables:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise click.BadParameter(f"{assignment!r} is not NAME=VALUE.", param_hint="--env")
        environment[name] = value
    try:
        job = KubernetesJob(environment=environment, **options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.echo(to_yaml(job), nl=False)
