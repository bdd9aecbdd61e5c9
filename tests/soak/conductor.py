"""Runs the scenes side by side, looks for what they left behind, and prints the summary."""

import multiprocessing.forkserver
import os
import secrets
import subprocess
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from soak import faults
from soak.actors import SLACK
from soak.scene import Violation


def scenes():
    """In each kind of work some scene spares a process, whose memory and descriptors must then stay flat."""
    from soak.channels import Channels  # These import torch, while the fork server does.
    from soak.serving import Serving
    from soak.training import Training

    def on(role, **counts):
        return {(fault.replace("_", " "), role): count for fault, count in counts.items()}

    return [
        Training("training", on("rank", kill=10, pause=8, full_disk=5, stall=1), is_far=False),
        Training(
            "training-far", on("rank", kill=5, sever=5, pause=6, blip=6, stall=1, black_hole=1), is_far=True
        ),
        Training("training-spared", on("rank", pause=1, blip=1, full_disk=1), is_far=True),
        Serving("server", on("server", kill=6, full_disk=2, sever=2, pause=1, blip=1), port=7001),
        Serving(
            "server-spared",
            on("client", kill=8, pause=3)
            | on("far client", sever=7, blip=3, black_hole=1)
            | on("one of the pair", stall=1)
            | on("server", stall=1),
            port=7002,
        ),
        Channels(
            "channel",
            on("holder", kill=8, pause=3)
            | on("far", sever=3, blip=2)
            | on("home", kill=4, sever=2, pause=1, stall=1),
            capacity=0,
        ),
        Channels(
            "channel-spared",
            on("holder", kill=12, pause=3) | on("far", sever=5, blip=2, black_hole=2),
            capacity=4,
        ),
    ]


def conduct(faults_wanted, minutes, seed, only, quick):
    """The exit code."""
    os.environ.update(PACELINE_TOKEN=secrets.token_hex(), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    faults.prepare()
    shared = faults.mount(Path("/dev/shm"), 64)
    multiprocessing.forkserver.ensure_running()
    helpers, began = set(psutil.pids()), time.monotonic()
    chosen = [scene for scene in scenes() if not only or scene.name in only]
    if len(chosen) < len(set(only or ())):
        return f"The scenes are {', '.join(scene.name for scene in scenes())}."
    for scene in chosen if quick else ():
        scene.deck = {card: count for card, count in scene.deck.items() if card[0] not in faults.LONG}

    def is_over(count):
        return count * len(chosen) >= faults_wanted and time.monotonic() - began >= 60 * minutes

    def run(scene):
        try:
            scene.run(folder, scratch, seed, is_over)
        except Exception as error:
            cause = error if isinstance(error, Violation) else traceback.format_exc()
            violations.append(f"{scene.name}, at {scene.doing}: {cause}")
            print(f"VIOLATION in {violations[-1]}", flush=True)

    violations = []
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(chosen)) as pool:
        folder = faults.mount(Path(name), 64)
        try:
            (scratch := folder / "scratch").mkdir()
            running = [pool.submit(run, scene) for scene in chosen]
            while wait(running, 60).not_done:
                print(
                    "Faults so far:",
                    *(f"{scene.name} {scene.counts.total()}" for scene in chosen),
                    flush=True,
                )
            left = [*scratch.iterdir(), *shared.iterdir(), *map(psutil.Process, set(psutil.pids()) - helpers)]
        finally:
            subprocess.run(["umount", "--no-mtab", "--lazy", name], check=True)
    if left and not violations:
        violations.append(f"the end: left behind are {left}")
        print(f"VIOLATION at {violations[-1]}")
    _summarize(chosen, time.monotonic() - began, len(violations))
    return int(bool(violations))


def _summarize(chosen, seconds, violations):
    total = sum((scene.counts for scene in chosen), Counter())
    rows = [(scene.name, scene.counts, scene.checked) for scene in chosen]
    print(f"{'':16}", *(f"{fault:>10}" for fault in [*faults.HARMS, "checks"]))
    for name, counts, checked in [*rows, ("all", total, sum(scene.checked for scene in chosen))]:
        print(f"{name:16}", *(f"{counts[fault]:10}" for fault in faults.HARMS), f"{checked:10}")
    if growths := [growth for scene in chosen for growth in scene.growths]:
        most = ", ".join(f"{max(each[unit] for each in growths):+} {unit}" for unit in SLACK)
        print(f"Most growth among {len(growths)} long-lived processes: {most}.")
    print(f"{total.total()} faults in {seconds:.0f} s, {violations} violations.")
