"""`paceline status`: asks parameter servers how they are doing."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import click

from paceline.cli.options import ADDRESS
from paceline.util import imports
from paceline.wire.address import Address

_SECONDS = click.FloatRange(0.01, 3600)


@click.command()
@click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True, type=ADDRESS)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--interval", default=0.5, type=_SECONDS, show_default=True, help="Seconds over which to take rates."
)
@click.option(
    "--timeout", default=5.0, type=_SECONDS, show_default=True, help="Seconds to wait for an answer."
)
def status(addresses: tuple[Address, ...], as_json: bool, interval: float, timeout: float) -> None:
    """Show how parameter servers are doing. The exit code is 1 if any is unreachable."""
    with imports.frozen_gc():
        from paceline.store.client.status import status as query_status

    with ThreadPoolExecutor(len(addresses)) as pool:
        reports = list(pool.map(lambda address: query_status(address, interval, timeout), addresses))
    unreachable = [report for report in reports if report["health"] == "unreachable"]
    reachable = [report for report in reports if report not in unreachable]
    if as_json:
        click.echo(json.dumps({"version": 1, "servers": reports}, indent=1))
    elif reachable:
        click.echo("\n\n".join(map(_describe, reachable)))
    if unreachable:
        raise click.ClickException(
            "\n".join(f"{each['address']} is unreachable: {each['problems'][0]}" for each in unreachable)
        )


def _describe(report: dict[str, Any]) -> str:
    rates = report["per_second"]
    storage = "durable" if report["is_durable"] else "in memory only"
    sizes = f"{_size(report['value_bytes'])} of values and {_size(report['state_bytes'])} of optimizer state"
    lines = [
        ("health", f"{report['health']}, {storage}, up for {timedelta(seconds=int(report['seconds']))}"),
        *(("problem", problem) for problem in report["problems"]),
        ("clients", f"{report['clients']:,}"),
        ("keys", f"{report['keys']:,}, with {sizes}"),
        ("pushes", f"{rates['pushes']:,.0f}/s, {report['pushes']:,} in all"),
        ("pulls", f"{rates['pulls']:,.0f}/s, {report['pulls']:,} in all"),
        ("received", f"{_size(rates['bytes_in'])}/s, {_size(report['bytes_in'])} in all"),
        ("sent", f"{_size(rates['bytes_out'])}/s, {_size(report['bytes_out'])} in all"),
        ("staleness", f"mean {report['mean_staleness']:,.1f}, most {report['most_staleness']:,}"),
        ("lead", f"{report['most_lead']:,} pushes"),
    ]
    return "\n".join([report["address"], *(f"  {label:10} {text}" for label, text in lines)])


def _size(nbytes: float) -> str:
    from rich.filesize import decimal

    return decimal(int(nbytes))
