"""An executor trains a model with a table, saves, and resumes on another number of ranks.

Every rank's loss at every step is compared with that of one plain PyTorch process.
"""

import errno
import itertools
import math
import re
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import paceline
from soak.scene import TIMEOUT, Scene, require, require_error

ROWS, SPREAD, STEPS_A_SAVE = 200, 2**40 + 1, 3
ERRORS = "PeerError", "TimeoutError"


class Model(nn.Module):
    """Its problem is convex, so rounding errors do not grow."""

    def __init__(self, table):
        super().__init__()
        self.table, self.dense = table, nn.Linear(8, 4, dtype=torch.float64)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x, ids, y):
        return nn.functional.mse_loss(self.dense(x) + self.table(ids), y)


def batch(step):
    draw = np.random.default_rng(step)
    arrays = draw.normal(size=(7, 8)), draw.integers(ROWS, size=7), draw.normal(size=(7, 4))
    return tuple(map(torch.from_numpy, arrays))


def plain_losses():
    model = Model(nn.Embedding(ROWS, 4, dtype=torch.float64))
    optimizers = (
        torch.optim.Adam(model.dense.parameters(), 0.01),
        torch.optim.Adagrad([model.table.weight], 0.1),
    )
    for step in itertools.count():
        model.zero_grad()
        (loss := model(*batch(step))).backward()
        for optimizer in optimizers:
            optimizer.step()
        yield loss.item()


def train(cues, meeting, rank, size, path):
    dist.init_process_group("paceline", f"file://{meeting}", timedelta(seconds=TIMEOUT), size, rank)
    with paceline.kvstore.create("dist_sync", timeout=TIMEOUT) as store:
        model = Model(paceline.Embedding("t", 4, lr=0.1, init_scale=0, dtype=torch.float64, store=store))
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}
        try:
            first = paceline.load(path, **state)["step"]
        except FileNotFoundError:
            first = 0
        cues.report("resumed", first)
        with paceline.ParallelExecutor(*state.values()) as executor:
            for step, _ in enumerate(cues.turns(), first):
                for x, ids, y in executor.batches([batch(step)]):
                    cues.report("loss", step, executor.step(model(x, ids * SPREAD, y)))
                if step % STEPS_A_SAVE == 0:
                    _save(cues, path, step + 1, state)
    dist.destroy_process_group()


def _save(cues, path, step, state):
    try:
        paceline.save(path, step=step, **state)
        cues.report("saved", step)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        cues.report("refused", step)


class Training(Scene):
    def __init__(self, name, deck, is_far):
        super().__init__(name, deck)
        self._is_far, self._oracle, self._losses = is_far, plain_losses(), []
        self._saved, self._refused = 0, set()

    def cast(self):
        if not self.actors:
            meeting, size = self.disk.with_suffix(f".{self.counts.total()}"), self.random.choice([2, 2, 3])
            self._acknowledged, self._outcomes = self._saved, {}
            for rank in range(size):
                self.start(f"rank {rank}", train, meeting, rank, size, self.disk / "run", is_far=self._is_far)

    def workers(self):
        return [*self.actors.values()]

    def victims(self, _role):
        return self.workers()

    def note(self, actor, kind, step, loss=None):
        if kind == "loss":
            self._losses += itertools.islice(self._oracle, max(0, step + 1 - len(self._losses)))
            is_right = math.isclose(loss, self._losses[step], rel_tol=1e-9)
            require(is_right, f"{actor.name} has the loss {loss} at step {step}, not {self._losses[step]}.")
        elif kind == "resumed":
            require(
                step >= self._acknowledged, f"Step {self._acknowledged} was saved, but {step} was loaded."
            )
        else:
            require(self._outcomes.setdefault(step, kind) == kind, f"Only some ranks saved step {step}.")
            if kind == "saved":
                self._saved = max(self._saved, step)
            else:
                self._refused.add(actor)

    def react(self, fault, victim, top_up):
        everyone = self.workers()
        others = [actor for actor in everyone if actor is not victim]
        if fault == "full disk":
            self._refused.clear()
            for _ in range(5):
                self.settle()
                if len(self._refused) == len(everyone):
                    return
                top_up()
                self.give_work()
            require(False, "Saves to a full disk did not fail.")
        self.bury(*others if fault == "stall" else everyone)
        culprit = rf"ranks? ([\d, -]*\D)?{victim.name[-1]}\b"
        for actor in others:  # One whose time runs out first may be waiting for another survivor.
            require_error(actor, ERRORS, culprit if fault == "kill" else r"ranks? \d")
        messages = [actor.failure.message for actor in others]
        require(re.search(culprit, str(messages)), f"Nobody names {victim.name}: {messages}")

    def heal(self, fault, victim):
        if fault == "stall":
            self.bury(victim)
        if fault in ("stall", "sever", "black hole"):
            require_error(victim, ERRORS, r"ranks? \d")

    def inspect_disk(self, names):
        text = (self.disk / "run" / "paceline-manifest.json").read_text()
        listed = ["paceline-manifest.json", *re.findall(r'"name":"([^"]+)"', text)]
        require(names == sorted(["run", *(f"run/{name}" for name in listed)]), f"The disk has {names}.")
