"""A durable `paceline server`, with a synchronous pair of clients and an asynchronous one.

Each turn adds one to every element of a value and of a table, so what is read must count the turns.
"""

import contextlib
import os
import signal

import torch
from support.stores import server_status

import paceline
from paceline.cli import main
from paceline.store.persistence import journal
from soak.scene import TIMEOUT, Scene, require, require_error

CREWS = {"pair": ("dist_sync", 2), "loner": ("dist_async", 1)}
RAMP = torch.arange(1, 66_000, dtype=torch.float64)  # Two blocks.
IDS = torch.arange(-20, 20) * (2**40 + 1)


def serve(_cues, address, folder):
    journal.MIN_LOG_BYTES = 4 << 20  # So that faults also strike while a snapshot is written.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        main(["server", "--listen", address, "--dir", str(folder)], standalone_mode=False)


def count(cues, address, key, rank):
    kind, size = CREWS[key]
    with paceline.kvstore.create(
        kind, servers=[address], rank=rank, num_workers=size, timeout=TIMEOUT
    ) as store:
        store.init(key, torch.zeros_like(RAMP))
        store.set_optimizer("sgd", keys=[key], lr=1 / size)
        options = {"optimizer": "sgd", "lr": 1 / size, "init_scale": 0, "dtype": torch.float64}
        table = paceline.Embedding(key, 2, store=store, **options)
        for _ in cues.turns():
            dense, rows = store.pull(key) / RAMP, table(IDS)
            least, most = map(float, torch.cat([dense, rows.detach().flatten()]).aminmax())
            cues.report(key, least, most)
            # After a client's death, some elements may be one ahead. This turn levels them.
            store.push(key, (dense - most - 1) * RAMP)
            rows.backward(rows.detach() - most - 1)
            table.step()


class Serving(Scene):
    megabytes, host = 24, "server"

    def __init__(self, name, deck, port):
        super().__init__(name, deck)
        self._address, self._crews = f"127.0.0.1:{port}", {}
        self._read = dict.fromkeys(CREWS, (0, 0))  # The highest counts that anyone has seen.
        self._bounds, self._last = {}, {}

    def cast(self):
        if "server" not in self.actors:
            self.start("server", serve, self._address, self.disk / "server")
        if missing := [key for key in CREWS if f"{key} 0" not in self.actors]:
            if self._crews:  # What the dead had sent must not arrive after their successors' first read.
                self.until(lambda: server_status(self._address)["clients"] == len(self.workers()), "hang-ups")
            for key in missing:
                self._bounds[key] = self._read[key][0], self._read[key][1] + 1
                self._crews[key] = [
                    self.start(f"{key} {rank}", count, self._address, key, rank, is_far=not rank)
                    for rank in range(CREWS[key][1])
                ]

    def workers(self):
        return [actor for name, actor in self.actors.items() if name != "server"]

    def victims(self, role):
        return {
            "server": [self.actors["server"]],
            "client": self.workers(),
            "far client": [actor for actor in self.workers() if actor.is_far],
            "one of the pair": self._crews["pair"],
        }[role]

    def note(self, actor, key, least, most):
        low, high = (self._last[actor] + 1,) * 2 if actor in self._last else self._bounds[key]
        require(low <= least <= most <= high, f"{actor.name} read {least} to {most}, not {low} to {high}.")
        self._last[actor], self._read[key] = most, max(self._read[key], (least, most))

    def react(self, fault, victim, top_up):
        crew = next((crew for crew in self._crews.values() if victim in crew), self.workers())
        others = [actor for actor in crew if actor is not victim]
        if fault == "full disk":
            self.until(lambda: victim.has_ended or self._press(top_up), "the server to stop")
            self.bury(victim)
            require_error(victim, ["ClickException"], f"cannot write to {self.disk}.*No space left")
        elif fault == "kill" and victim.name == "server":
            self.bury(victim)
        elif fault == "kill":
            self.bury(*crew)
            for actor in others:
                require_error(actor, ["PeerError"], f"rank {victim.name[-1]} died")
        elif fault == "stall":
            self.bury(*others)
            for actor in others:
                culprit = self._address if victim.name == "server" else f"rank {victim.name[-1]}"
                require_error(actor, ["TimeoutError"], culprit)
        elif fault == "black hole":  # It dials again about when its time runs out: either may come first.
            self.until(lambda: all(actor.has_ended or not actor.due for actor in crew), "work or errors")
            if any(actor.has_ended for actor in crew):
                self.give_work()
                self.bury(*crew)
                for actor in crew:
                    require_error(
                        actor, ["TimeoutError", "PeerError"], f"{self._address}|rank [01]|gave it up"
                    )

    def heal(self, fault, victim):
        if fault == "stall" and victim.name != "server":
            self.bury(victim)
            require_error(victim, ["PeerError", "TimeoutError"], r"rank \d")

    def dismiss(self, actor):
        actor.signal(signal.SIGTERM) if actor.name == "server" else actor.give(0)

    def inspect_disk(self, names):
        require(names == ["server", "server/state"], f"The disk has {names}.")

    def _press(self, top_up):
        top_up()
        if not any(actor.due for actor in self.workers()):
            self.give_work()
