"""`paceline doctor`."""

import json
import math
import os
import platform
import socket
import tempfile
from functools import partial
from importlib.metadata import version
from typing import Any

import click

from paceline.cluster import address, cores, identity


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.option("--coordinator", metavar="HOST", help="Show the address for a job that meets at this host.")
def doctor(as_json: bool, coordinator: str | None) -> None:
    """Show what a job would find here. The exit code is 1 if something would stop it."""
    problems: list[str] = []
    report: dict[str, Any] = {"version": 1}
    for name, examine in (_EXAMINATIONS | {"network": partial(_network, coordinator)}).items():
        try:
            report[name] = examine()
        except (OSError, ValueError) as error:
            report[name] = None
            problems.append(f"{name}: {error}")
    report["problems"] = problems
    click.echo(json.dumps(report, indent=1) if as_json else _describe(report))
    if problems:
        raise SystemExit(1)


def _software() -> dict[str, str]:
    packages = {name: version(name) for name in ("paceline", "torch", "numba")}
    return packages | {"python": platform.python_version(), "platform": platform.platform()}


def _cores() -> dict[str, Any]:
    quota = cores.quota()
    return {
        "machine": os.cpu_count(),
        "allowed": len(cores.allowed()),
        "quota": None if quota == math.inf else quota,
        "usable": cores.usable(),
    }


def _shared_memory() -> dict[str, Any]:
    """Tries the calls that a sandbox may refuse."""
    from paceline.shm import peers, segment

    if not peers.is_enabled():
        return {"works": False, "cause": "PACELINE_SHM=0" if peers.SUPPORTED else "not on this platform"}
    try:
        os.close(os.pidfd_open(os.getpid()))
        segment.Segment.take(segment.create(1 << 20))[-1] = 1
    except OSError as error:
        return {"works": False, "cause": str(error)}
    return {"works": True, "cause": None}


def _kernels() -> dict[str, Any]:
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


def _gpus() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def _job() -> dict[str, Any]:
    place = identity.described()
    return place._asdict() if place else {"rank": 0, "size": 1, "source": None}


def _network(coordinator: str | None) -> dict[str, Any]:
    coordinator = coordinator or identity.coordinator()
    try:
        if coordinator:
            address.route_to(coordinator)
    except (OSError, UnicodeError) as error:
        raise OSError(f"there is no route to the coordinator, {coordinator!r} ({error}).") from None
    own = address.for_other_hosts(coordinator)
    return {"hostname": socket.gethostname(), "coordinator": coordinator, "address": own}


_EXAMINATIONS = {
    "software": _software,
    "cores": _cores,
    "shared_memory": _shared_memory,
    "kernels": _kernels,
    "gpus": _gpus,
    "job": _job,
}


def _describe(report: dict[str, Any]) -> str:
    lines = []
    if software := report["software"]:
        lines += [("software", ", ".join(f"{name} {number}" for name, number in software.items()))]
    if counts := report["cores"]:
        lines += [("cores", "{usable} usable; {allowed} of the machine's {machine} allowed".format(**counts))]
        lines += [("quota", f"{counts['quota']:g} cores" if counts["quota"] else "none")]
    if memory := report["shared_memory"]:
        lines += [
            ("shared memory", "works" if memory["works"] else f"off, so ranks use TCP: {memory['cause']}")
        ]
    if kernels := report["kernels"]:
        operators = dict.fromkeys(name.split(".")[0] for name in kernels["rerouted"])
        note = "" if kernels["cache_is_writable"] else " cannot be written, so kernels compile at each start"
        lines += [
            ("kernels", f"for {kernels['cpu']}: {', '.join(operators)}"),
            ("cache", kernels["cache"] + note),
        ]
    lines += [("GPUs", ", ".join(report["gpus"] or ["none"]))]
    if job := report["job"]:
        lines += [("job", "rank {rank} of {size}, from {source}".format(**job) if job["source"] else "none")]
    if network := report["network"]:
        toward = f", with the coordinator at {network['coordinator']}" if network["coordinator"] else ""
        if network["address"] == address.LOOPBACK:
            toward += " (in a job across hosts: the one on the route to the others)"
        lines += [("address", f"{network['address']} on {network['hostname']}{toward}")]
    lines += [("problem", problem) for problem in report["problems"]]
    return "\n".join(f"{label:14} {text}" for label, text in lines)
