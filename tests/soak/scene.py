"""What all workloads share: a round of work with one fault in its midst, and the checks on how it ends."""

import random
import re
import signal
import time
from collections import Counter
from multiprocessing.connection import wait

from soak import faults
from soak.actors import SLACK, Actor

TIMEOUT = 10  # Of the groups and stores under test.
HANG_SECONDS = 60


class Violation(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def require_error(actor, kinds, culprit):
    """It ended with one of these errors, in which the pattern `culprit` is found."""
    failure = actor.failure
    require(failure, f"{actor.name} ended with code {actor.exit_code} and no error.")
    require({*kinds} & {*failure.kinds}, f"{actor.name} raised no {' or '.join(kinds)}:\n{failure.trace}")
    require(re.search(culprit, failure.message), f"{actor.name} does not name {culprit}:\n{failure.trace}")


class Scene:
    """`deck` has how often each pair of a fault and its kind of victim comes up, in one pass through it.

    A workload defines `cast` (start whoever is missing), `victims`, `note` (check a report), `react` (check
    the answer to a lasting fault) and `inspect_disk`. Its `workers` take a `burst` of turns at a time, and
    its `host` leaves last.
    """

    burst, megabytes, host = 4, 4, None

    def __init__(self, name, deck):
        self.name, self.deck, self.actors = name, deck, {}
        self.counts, self.growths, self.checked, self.doing = Counter(), [], 0, "the start"

    def run(self, folder, scratch, seed, is_over):
        self.disk, self.scratch = faults.mount(folder / self.name, self.megabytes), scratch
        self.random, cards, dealer = (
            random.Random(f"{seed} {self.name}"),
            [],
            random.Random(f"{self.name} {seed}"),
        )
        try:
            self.recover()
            while not is_over(self.counts.total()):
                cards = cards or dealer.sample(
                    [*self.deck], sum(self.deck.values()), counts=self.deck.values()
                )
                self._suffer(*cards.pop())
            self.doing = "the end"
            self._finish()
        finally:
            for actor in self.actors.values():
                actor.signal(signal.SIGKILL)

    def start(self, name, play, *args, is_far=False):
        self.actors[name] = Actor(name, play, *args, scratch=self.scratch, is_far=is_far)
        return self.actors[name]

    def give_work(self):
        for actor in self.workers():
            actor.give(self.burst)

    def recover(self):
        self.cast()
        self.give_work()
        self.settle()

    def settle(self):
        """All the work that was given gets done, and nobody fails."""
        everyone = self.actors.values()
        self.until(lambda: any(a.has_ended for a in everyone) or not any(a.due for a in everyone), "work")
        for actor in everyone:
            cause = actor.failure.trace if actor.failure else f"Its exit code is {actor.exit_code}."
            require(not actor.has_ended, f"{actor.name} ended for no good reason.\n{cause}")

    def bury(self, *actors):
        """Wait for their end."""
        self.until(lambda: all(each.has_ended for each in actors), f"the end of {[a.name for a in actors]}")
        for actor in actors:
            self.actors.pop(actor.name, None)

    def until(self, condition, awaited):
        """Check reports meanwhile."""
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            living = {actor.reports: actor for actor in self.actors.values() if not actor.has_ended}
            if time.monotonic() > deadline:
                for actor in living.values():
                    actor.signal(signal.SIGUSR1)  # It prints its stacks.
                    time.sleep(0.2)
                raise Violation(f"A hang: waited {HANG_SECONDS} s for {awaited}.")
            for pipe in wait(living, 0.05):
                if report := living[pipe].hear():
                    self.note(living[pipe], *report)
                    self.checked += 1

    def dismiss(self, actor):
        actor.give(0)

    def _suffer(self, fault, role):
        victim, leader = self.random.choice(self.victims(role)), self.workers()[0]
        self.doing = f"fault {self.counts.total() + 1}, {fault} of {victim.name}"
        self.give_work()
        left = self.random.randint(self.burst // 2, self.burst)
        self.until(lambda: leader.due <= left or leader.has_ended, "work")
        time.sleep(self.random.uniform(0, 0.005))
        with faults.HARMS[fault](victim, self.disk) as renew:
            self.give_work()
            if fault in faults.BRIEF:
                time.sleep(self.random.uniform(0.01, 0.4))
            else:
                self.react(fault, victim, renew)
        self.heal(fault, victim)
        self.recover()
        self.counts[fault] += 1
        for actor in self.actors.values():
            actor.measure()

    def heal(self, fault, victim):
        """Once the harm has given way, and before the missing actors are replaced."""

    def _finish(self):
        everyone = [*self.actors.values()]
        for actor in everyone:
            if growth := actor.growth():
                self.growths.append(growth)
                require(
                    all(growth[unit] <= SLACK[unit] for unit in SLACK),
                    f"{actor.name} grew by {growth}: {actor.samples}",
                )
        hosts = [actor for actor in everyone if actor.name == self.host]
        for group in ([actor for actor in everyone if actor not in hosts], hosts):
            for actor in group:
                self.dismiss(actor)
            self.bury(*group)
        for actor in everyone:
            require(actor.exit_code == 0, f"{actor.name} left with code {actor.exit_code}: {actor.failure}")
        self.inspect_disk(sorted(str(path.relative_to(self.disk)) for path in self.disk.rglob("*")))
