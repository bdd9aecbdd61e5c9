"""What a launcher does for its workers, done by ranks that Slurm or a person started directly."""

import os
import random
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import torch

from paceline.cluster import cores, identity, slurm, tcp_store
from paceline.cluster.address import LOOPBACK
from paceline.cluster.deadline import Deadline
from paceline.cluster.rendezvous import SET_UP, Rendezvous


class _Generator(NamedTuple):
    mark: Callable[[], Any]  # Changes when the program seeds the generator.
    get: Callable[[], Any]  # Its state, as JSON.
    set: Callable[[Any], Any]


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    return state | {"state": {name: np.asarray(part).tolist() for name, part in state["state"].items()}}


_GENERATORS = (
    _Generator(
        torch.initial_seed,
        lambda: torch.get_rng_state().tolist(),
        lambda state: torch.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu")),
    ),
    _Generator(_numpy_state, _numpy_state, np.random.set_state),
    _Generator(
        random.getstate, random.getstate, lambda state: random.setstate((state[0], tuple(state[1]), state[2]))
    ),
)

_marks: list[Any] = []
_unsettled: list[identity.Identity] = []


def expect() -> None:
    """As torch loads in a task of Slurm's. Nothing changes for a program that never makes a process group.

    Seeding here would also reach programs that have nothing to do with us, whose tasks must draw apart.
    """
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    _marks[:] = [generator.mark() for generator in _GENERATORS]
    from_variables = handlers["env"]

    def from_slurm(url: str, timeout: timedelta = timedelta(minutes=30), **options: Any) -> Any:
        # A query holds a rank that the program has chosen itself.
        if not urlsplit(url).query and (place := identity.described()) and place.source == "slurm":
            arrive(place, timeout.total_seconds())
        return from_variables(url, timeout=timeout, **options)

    handlers["env"] = from_slurm


def arrive(place: identity.Identity, timeout: float) -> None:
    """Open or find the job's store, and leave the environment as torchrun would have."""
    if place.source == "launcher":
        return
    host, port = identity.coordinator() or "", os.environ.get("MASTER_PORT", "")
    patience, is_slurm = Deadline(place.rank, SET_UP, timeout), place.source == "slurm"
    opens = slurm.leads_first_node() if is_slurm and not os.environ.get("MASTER_ADDR") else not place.rank
    if is_slurm and not host:
        host = LOOPBACK
    if is_slurm and not port:
        if not opens:
            found = tcp_store.read_sign(host, slurm.step_name(), patience)
        else:
            tcp_store.put_up_sign(host, slurm.step_name(), found := tcp_store.open_store(host))
    elif not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"MASTER_ADDR={host!r} and MASTER_PORT={port!r} do not tell where rank 0 listens.")
    elif not opens:
        found = tcp_store.await_store(host, int(port), patience)
    else:
        found = tcp_store.open_store(host, int(port))
    variables = identity.variables(
        place.rank, place.size, *slurm.local_place() if is_slurm else (0, 1), host, found
    )
    if not is_slurm:  # Only whoever started the ranks knows which of them are neighbours.
        del variables["LOCAL_RANK"], variables["LOCAL_WORLD_SIZE"]
    os.environ.update(variables)
    _unsettled[:] = [place] if is_slurm else []


def settle(meeting: Rendezvous) -> bool:
    """Called by all ranks in their first group: take this rank's cores and the common random streams.

    Returns whether there was anything to do.
    """
    if not _unsettled or meeting.size != _unsettled[0].size:
        return False
    place = _unsettled.pop()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores.usable(), slurm.cpus()))
    states = meeting.exchange(None if place.rank else [generator.get() for generator in _GENERATORS])[0]
    for generator, mark, state in zip(_GENERATORS, _marks, states, strict=False):
        if generator.mark() == mark:
            generator.set(state)
    return True
