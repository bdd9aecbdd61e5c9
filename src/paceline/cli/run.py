"""`paceline run`."""

import contextlib
import os
import re
import socket
from typing import Any

import click

from paceline.cluster.address import RENDEZVOUS_PORT
from paceline.errors import PacelineError
from paceline.util import imports
from paceline.wire.address import Address

MAX_HOSTS = 4096
_TIMEOUTS = ("join_timeout", "last_call_timeout")


def _span(_context: Any, _option: Any, text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if 1 <= least <= most <= MAX_HOSTS:
            return least, most
    raise click.BadParameter(f"{text!r} is not N or MIN:MAX, from 1 to {MAX_HOSTS}.")


def _endpoint(_context: Any, _option: Any, text: str | None) -> Address | None:
    if text is None:
        return None
    for whole in (text, f"{text}:{RENDEZVOUS_PORT}"):
        with contextlib.suppress(ValueError):
            scheme, host, port = Address.parse(whole)
            if port and not scheme and host != "0.0.0.0" and host.encode("idna"):
                return Address("tcp", host, port)
    raise click.BadParameter(f"{text!r} is not HOST or HOST:PORT, with a host and a port that all can name.")


def _timeouts(_context: Any, _option: Any, text: str) -> dict[str, float]:
    settings = [re.fullmatch(r"(\w+)=(\d+\.?\d*)", each.strip()) for each in text.split(",") if each]
    if not all(match and match[1] in _TIMEOUTS for match in settings):
        raise click.BadParameter(f"it takes {' and '.join(_TIMEOUTS)} in seconds, as in join_timeout=60.")
    return {match[1]: float(match[2]) for match in settings if match}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    *("-n", "--workers", "--nproc-per-node", "workers"),
    type=click.IntRange(1),
    help="On this host. Default: one for each GPU; without any, one for each usable core, 8 at most.",
)
@click.option("--servers", default=0, type=click.IntRange(0), help="Parameter servers to start on this host.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT names a module, as with `python -m`.")
@click.option("--all-output", is_flag=True, help="Show every rank's standard output, not only rank 0's.")
@click.option("--max-restarts", default=0, type=click.IntRange(0, 10**9), help="After a failure. Default: 0.")
@click.option("--nnodes", default="1", metavar="MIN[:MAX]", callback=_span, help="Hosts. Default: 1.")
@click.option(
    "--rdzv-endpoint",
    metavar="HOST[:PORT]",
    callback=_endpoint,
    help=f"One of the hosts, at which all meet. Default port: {RENDEZVOUS_PORT}.",
)
@click.option("--rdzv-id", default="", help="The job's name, which keeps other jobs' hosts out.")
@click.option(
    "--rdzv-conf",
    default="",
    metavar="KEY=SECONDS,...",
    callback=_timeouts,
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
    least, most = nnodes
    if not module and not os.path.isfile(script):
        raise click.BadParameter(f"{script!r} is not a file.", param_hint="SCRIPT")
    if most > 1 and not rdzv_endpoint:
        raise click.UsageError("Several hosts need --rdzv-endpoint: the name or address of one of them.")
    if (node_rank or 0) >= most:
        raise click.BadParameter(f"there is no host {node_rank} among {most}.", param_hint="--node-rank")

    with imports.frozen_gc():
        from paceline.launcher.local import count_workers, run_script
        from paceline.launcher.rendezvous.messages import Alone, Host, Terms

    try:
        rendezvous: Any = Alone(count := count_workers(workers), max_restarts)
        if most > 1 and rdzv_endpoint:
            from paceline.launcher.rendezvous.client import Deadlines, Member

            terms, name = Terms(rdzv_id, least, most, max_restarts), socket.gethostname()
            rendezvous = Member(
                rdzv_endpoint, terms, Host(count, name, number=node_rank), Deadlines(**rdzv_conf)
            )
        with contextlib.closing(rendezvous):
            run_script(script, arguments, rendezvous, servers, module, all_output)
    except (PacelineError, ValueError) as failure:
        raise click.ClickException(str(failure)) from None
