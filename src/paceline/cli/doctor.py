"""`paceline doctor`: what a job would find on this host.

Each check returns one section of the report. Its keys are the fields of `--json`, so they must stay.
"""

import json
import math
import os
import platform
import socket
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import click

from paceline.cluster import address, cores, identity

_REPORT_VERSION = 1


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.option("--coordinator", metavar="HOST", help="Show the address for a job that meets at this host.")
def doctor(as_json: bool, coordinator: str | None) -> None:
    """Show what a job would find here. The exit code is 1 if something would stop it."""
    checks: dict[str, Callable[[], object]] = {
        "software": _check_software,
        "cores": _check_cores,
        "shared_memory": _check_shared_memory,
        "kernels": _check_kernels,
        "gpus": _check_gpus,
        "job": _check_job,
        "network": partial(_check_network, coordinator),
    }
    report: dict[str, Any] = {"version": _REPORT_VERSION}
    problems = []
    for section, check in checks.items():
        try:
            report[section] = check()
        except (OSError, ValueError) as error:
            report[section] = None
            problems.append(f"{section}: {error}")
    report["problems"] = problems
    if as_json:
        click.echo(json.dumps(report, indent=1))
    else:
        click.echo("\n".join(f"{label:14} {text}" for label, text in _labelled_lines(report)))
    if problems:
        raise SystemExit(1)


def _check_software() -> dict[str, str]:
    packages = {name: version(name) for name in ("paceline", "torch", "numba")}
    return packages | {"python": platform.python_version(), "platform": platform.platform()}


def _check_cores() -> dict[str, Any]:
    quota = cores.quota()
    return {
        "machine": os.cpu_count(),
        "allowed": len(cores.allowed()),
        "quota": None if quota == math.inf else quota,
        "usable": cores.usable(),
    }


def _check_shared_memory() -> dict[str, Any]:
    """Try the system calls that a sandbox may refuse."""
    from paceline.shm import peers, segment

    if not peers.is_enabled():
        return {"works": False, "cause": "PACELINE_SHM=0" if peers.SUPPORTED else "not on this platform"}
    try:
        os.close(os.pidfd_open(os.getpid()))
        segment.Segment.take(segment.create(1 << 20))[-1] = 1
    except OSError as error:
        return {"works": False, "cause": str(error)}
    return {"works": True, "cause": None}


def _check_kernels() -> dict[str, Any]:
    from llvmlite import binding

    from paceline.jit import cache
    from paceline.kernels.fast import routes

    try:
        cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
        is_writable = True
    except OSError:
        is_writable = False
    return {
        "cpu": binding.get_host_cpu_name(),
        "rerouted": sorted(routes.chosen()),
        "cache": str(cache.folder()),
        "cache_is_writable": is_writable,
    }


def _check_gpus() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def _check_job() -> dict[str, Any]:
    process = identity.from_environment()
    if process is None:
        return {"rank": 0, "size": 1, "source": None}
    return {"rank": process.rank, "size": process.size, "source": process.source}


def _check_network(coordinator: str | None) -> dict[str, Any]:
    coordinator = coordinator or identity.coordinator_host()
    if coordinator:
        try:
            address.route_to(coordinator)
        except (OSError, UnicodeError) as error:
            raise OSError(f"there is no route to the coordinator, {coordinator!r} ({error}).") from None
    own = address.for_other_hosts(coordinator)
    return {"hostname": socket.gethostname(), "coordinator": coordinator, "address": own}


def _labelled_lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The report in words. A section whose check failed is None, and shows only among the problems."""
    if software := report["software"]:
        yield "software", ", ".join(f"{name} {number}" for name, number in software.items())
    if counts := report["cores"]:
        yield "cores", "{usable} usable; {allowed} of the machine's {machine} allowed".format(**counts)
        yield "quota", f"{counts['quota']:g} cores" if counts["quota"] else "none"
    if memory := report["shared_memory"]:
        yield "shared memory", "works" if memory["works"] else f"off, so ranks use TCP: {memory['cause']}"
    if kernels := report["kernels"]:
        operators = dict.fromkeys(name.split(".")[0] for name in kernels["rerouted"])
        note = "" if kernels["cache_is_writable"] else " cannot be written, so kernels compile at each start"
        yield "kernels", f"for {kernels['cpu']}: {', '.join(operators)}"
        yield "cache", kernels["cache"] + note
    yield "GPUs", ", ".join(report["gpus"] or ["none"])
    if job := report["job"]:
        yield "job", "rank {rank} of {size}, from {source}".format(**job) if job["source"] else "none"
    if network := report["network"]:
        text = f"{network['address']} on {network['hostname']}"
        if network["coordinator"]:
            text += f", with the coordinator at {network['coordinator']}"
        if network["address"] == address.LOOPBACK:
            text += " (in a job across hosts: the one on the route to the others)"
        yield "address", text
    for problem in report["problems"]:
        yield "problem", problem
