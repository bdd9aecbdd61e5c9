"""Senders and receivers, near and far, on one channel.

Each value must arrive whole and at most once. One whose send returned may be lost only with a receiver.
"""

import pickle

import torch

import paceline
from soak.scene import Scene, require, require_error

HOLDERS = "near sender", "far sender", "near receiver", "far receiver"


def payload(sender, number):
    return torch.arange(30_000 if number % 3 else 5) * sender + number  # Large ones are not copied out.


def host(cues, capacity):
    channel = paceline.Channel(capacity)
    for _ in cues.turns():
        cues.report("handle", pickle.dumps(channel))


def send(cues, handle, sender):
    channel = pickle.loads(handle)
    for number, _ in enumerate(cues.turns()):
        channel.send((sender, number, payload(sender, number)))
        cues.report("sent", (sender, number))


def receive(cues, handle):
    """It receives all the time. A turn ends once it has found the channel empty."""
    channel = pickle.loads(handle)
    while True:
        is_asked = cues.orders.poll()
        try:
            sender, number, tensor = channel.recv(timeout=0 if is_asked else 0.1)
            cues.report("received" if tensor.equal(payload(sender, number)) else "torn", (sender, number))
        except TimeoutError:
            if is_asked:
                if not cues.orders.recv():
                    return
                cues.report("done")


class Channels(Scene):
    """The process "home" makes the channel, and serves it to the far holders."""

    burst = 16
    host = "home"

    def __init__(self, name, deck, capacity):
        super().__init__(name, deck)
        self._capacity = capacity
        self._handles = []
        self._senders = 0
        self._awaited = set()  # The values whose sends have returned.
        self._seen = set()
        self._excused = 0  # How many of them the last fault may have lost.

    def cast(self):
        home = self.actors.get("home") or self.start("home", host, self._capacity)
        for name in (name for name in HOLDERS if name not in self.actors):
            home.give(1)
            self.until(lambda: self._handles, "a handle")
            self._senders += 1
            if "sender" in name:
                self.start(name, send, self._handles.pop(), self._senders, is_far="far" in name)
            else:
                self.start(name, receive, self._handles.pop(), is_far="far" in name)

    def workers(self):
        return self.victims("sender")

    def victims(self, role):
        return [
            actor
            for name, actor in self.actors.items()
            if role in name or (role == "holder" and name != "home")
        ]

    def note(self, actor, kind, what):
        require(kind != "torn", f"{actor.name} got {what} with other contents.")
        if kind == "handle":
            self._handles.append(what)
        elif kind == "received":
            require(what not in self._seen, f"{what} arrived twice.")
            self._seen.add(what)
        else:
            self._awaited.add(what)

    def recover(self):
        super().recover()
        for actor in self.victims("receiver"):
            actor.give(1)
        self.settle()
        lost = self._awaited - self._seen
        self._awaited = set()
        require(len(lost) <= self._excused, f"{sorted(lost)} were sent and never arrived.")
        self._excused = 0

    def react(self, fault, victim, _renew):
        killed = [victim] if fault == "kill" else []
        if fault == "stall":  # A send with no timeout rightly goes on waiting.
            cut_off = self.victims("far receiver")
        elif victim.name == "home":
            cut_off = self.victims("far")
        else:
            cut_off = [] if killed else [victim]
        self.bury(*cut_off, *killed)
        for actor in cut_off:
            require_error(actor, ["PeerError"], r"127\.0\.0\.1:\d+")
        self._excused = int("sender" not in victim.name)
        if victim.name == "home" and fault == "kill":
            self._wind_up()

    def inspect_disk(self, names):
        require(not names, f"The disk has {names}.")

    def _wind_up(self):
        """The near holders finish their work without the home. Then they make way for a new channel."""
        self.settle()
        near = self.victims("near")
        self.actors["near receiver"].give(1)
        self.settle()
        for actor in near:
            self.dismiss(actor)
        self.bury(*near)
