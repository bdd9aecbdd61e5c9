"""`paceline run`: starts a script on several workers, on one host or as one host of many."""

import contextlib
import re
import socket

import click

from paceline.cli.options import max_restarts_option, module_option, require_script
from paceline.cluster.address import RENDEZVOUS_PORT
from paceline.errors import PacelineError
from paceline.launcher.limits import MAX_HOSTS, count_workers
from paceline.util import imports
from paceline.wire.address import Address

_TIMEOUTS = ("join_timeout", "last_call_timeout")


def _parse_nnodes(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(?P<min>\d{1,9})(:(?P<max>\d{1,9}))?", text):
        min_hosts = int(match["min"])
        max_hosts = int(match["max"] or min_hosts)
        if 1 <= min_hosts <= max_hosts <= MAX_HOSTS:
            return min_hosts, max_hosts
    raise click.BadParameter(f"{text!r} is not N or MIN:MAX, from 1 to {MAX_HOSTS}.")


def _parse_endpoint(_context: click.Context, _option: click.Parameter, text: str | None) -> Address | None:
    if text is None:
        return None
    for candidate in (text, f"{text}:{RENDEZVOUS_PORT}"):
        with contextlib.suppress(ValueError):
            scheme, host, port = Address.parse(candidate)
            host.encode("idna")  # It raises for what cannot be a host's name.
            if port and not scheme and host != "0.0.0.0":
                return Address("tcp", host, port)
    raise click.BadParameter(f"{text!r} is not HOST or HOST:PORT, with a host and a port that all can name.")


def _parse_timeouts(_context: click.Context, _option: click.Parameter, text: str) -> dict[str, float]:
    timeouts = {}
    for setting in filter(None, text.split(",")):
        match = re.fullmatch(r"(?P<key>\w+)=(?P<seconds>\d+\.?\d*)", setting.strip())
        if not match or match["key"] not in _TIMEOUTS:
            raise click.BadParameter(f"it takes {' and '.join(_TIMEOUTS)} in seconds, as in join_timeout=60.")
        timeouts[match["key"]] = float(match["seconds"])
    return timeouts


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--workers",
    "--nproc-per-node",
    "workers",
    type=click.IntRange(1),
    help="On this host. Default: one for each GPU; without any, one for each usable core, 8 at most.",
)
@click.option("--servers", default=0, type=click.IntRange(0), help="Parameter servers to start on this host.")
@module_option
@click.option("--all-output", is_flag=True, help="Show every rank's standard output, not only rank 0's.")
@max_restarts_option
@click.option("--nnodes", default="1", metavar="MIN[:MAX]", callback=_parse_nnodes, help="Hosts. Default: 1.")
@click.option(
    "--rdzv-endpoint",
    metavar="HOST[:PORT]",
    callback=_parse_endpoint,
    help=f"One of the hosts, at which all meet. Default port: {RENDEZVOUS_PORT}.",
)
@click.option("--rdzv-id", default="", help="The job's name, which keeps other jobs' hosts out.")
@click.option(
    "--rdzv-conf",
    default="",
    metavar="KEY=SECONDS,...",
    callback=_parse_timeouts,
    help="join_timeout, to wait for MIN hosts (600); last_call_timeout, to wait for more (30).",
)
@click.option("--node-rank", type=click.IntRange(0), help="This host's place in the order of ranks.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    workers: int | None,
    servers: int,
    module: bool,
    all_output: bool,
    max_restarts: int,
    nnodes: tuple[int, int],
    rdzv_endpoint: Address | None,
    rdzv_id: str,
    rdzv_conf: dict[str, float],
    node_rank: int | None,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run SCRIPT on several workers. For a job across hosts, give this command on each."""
    min_hosts, max_hosts = nnodes
    require_script(script, module)
    if max_hosts > 1 and not rdzv_endpoint:
        raise click.UsageError("Several hosts need --rdzv-endpoint: the name or address of one of them.")
    if (node_rank or 0) >= max_hosts:
        raise click.BadParameter(f"there is no host {node_rank} among {max_hosts}.", param_hint="--node-rank")

    with imports.frozen_gc():
        from paceline.launcher.api import launch_script
        from paceline.launcher.rendezvous.handler import RendezvousHandler, StandaloneHandler
        from paceline.launcher.rendezvous.messages import HostInfo, JobSpec

    try:
        workers = count_workers(workers)
        rendezvous: RendezvousHandler
        if max_hosts > 1 and rdzv_endpoint:
            # Only now, since these load Numba.
            from paceline.launcher.rendezvous.client import RendezvousClient
            from paceline.launcher.rendezvous.server import RendezvousTimeouts

            spec = JobSpec(rdzv_id, min_hosts, max_hosts, max_restarts)
            host = HostInfo(workers, socket.gethostname(), node_rank=node_rank)
            rendezvous = RendezvousClient(rdzv_endpoint, spec, host, RendezvousTimeouts(**rdzv_conf))
        else:
            rendezvous = StandaloneHandler(workers, max_restarts)
        with contextlib.closing(rendezvous):
            launch_script(
                script,
                arguments,
                as_module=module,
                rendezvous=rendezvous,
                servers=servers,
                shows_all_output=all_output,
            )
    except (PacelineError, ValueError) as failure:
        raise click.ClickException(str(failure)) from None
