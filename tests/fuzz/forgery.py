"""Checkpoints that are edited and then given the right checksums, and what a load of one must do.

The files are taken apart and sealed here from docs/formats.md, with none of the reader's code.
"""

import copy
import json
import random
import re
from collections import deque
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import nn

import paceline

MANIFEST = "paceline-manifest.json"
ODD = [None, True, 0, 1, 2, 3, 5, -1, 64, 2**31, 2**62, 2**64, 0.5, "", "F64", "U8", "adam", [], [0], {}]
CLEAR = {
    paceline.PacelineError: "is corrupt: |has format version",
    ValueError: "does not fit the checkpoint",
    KeyError: "does not fit the checkpoint|has no object named|as a plain value",
}


def objects(version, fill):
    """What a checkpoint of this format holds, trained for a step from values of `fill`."""
    model = nn.Linear(2, 2)
    for parameter in model.parameters():
        nn.init.constant_(parameter, fill)
    optimizer = torch.optim.Adam(model.parameters(), fill / 1000)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    if version == 1:
        return {
            "model": model,
            "optimizer": optimizer,
            "lr": torch.optim.lr_scheduler.StepLR(optimizer, fill),
        }
    store = paceline.kvstore.create()
    store.init(["w", 3], [torch.full((3, 2), float(fill)), torch.full((2,), fill)])
    store.set_optimizer("adam", keys=["w"], lr=fill / 1000)
    store.set_gradient_compression({"type": "2bit"})
    store.push("w", torch.ones(3, 2))
    model.table = paceline.Embedding(
        "t", 2, store=paceline.kvstore.create(), min_count=2, max_rows=8, lr=fill
    )
    model.table(torch.tensor([fill, fill, fill + 1, -5, -5])).sum().backward()
    model.table.step()
    return {"model": model, "store": store}


def plain_values():
    square = torch.eye(2)
    tensors = square.T, square.to_sparse(), square.to_sparse_csr(), square.cfloat(), square[:0]
    others = np.ones((1, 2)), np.int8(1), b"ab", deque([1], 2), {1}, Path("a"), 1j, torch.half
    return {"tensors": tensors, "others": others}


class Forgery:
    """A checkpoint as one tree, whose files can be written again after any edit."""

    def __init__(self, folder):
        self.tree, self.data = {MANIFEST: json.loads((folder / MANIFEST).read_bytes())}, {}
        for file in sorted(folder.glob("*.safetensors"), key=lambda file: file.name.split("-")[2:]):
            whole = file.read_bytes()
            start = 8 + int.from_bytes(whole[:8], "little")
            header = self.tree[file.name] = json.loads(whole[8:start])
            self.data[file.name] = bytearray(whole[start:])
            if "__metadata__" in header:
                header["__metadata__"] = json.loads(header["__metadata__"]["pieces"])

    def edit(self, choose):
        """`choose(n)` gives a number below n."""
        places = list(_places(self.tree))[::-1]
        (parent, key), (other, other_key) = (places[choose(len(places))] for _ in range(2))
        value, data = parent[key], list(self.data.values())[choose(len(self.data))]
        match choose(8):
            case 0 | 1:
                parent[key] = copy.deepcopy(ODD[choose(len(ODD))])
            case 2 if parent is not self.tree:
                del parent[key]
            case 3:
                parent[key] = copy.deepcopy(other[other_key])
            case 4 if isinstance(parent, list):
                parent.insert(key, copy.deepcopy(value))
            case 4 if parent is not self.tree:
                parent[str(other_key)] = parent.pop(key)
            case 5 if isinstance(value, int):
                parent[key] += choose(17) - 8
            case 6 if data:
                data[choose(len(data))] = choose(256)
            case 7:
                del data[len(data) - choose(9) :]

    def write(self, folder):
        manifest = copy.deepcopy(self.tree[MANIFEST])
        entries = [parent for parent, key in _places([manifest]) if key == "xxh3_64"]
        for name, data in self.data.items():
            header = copy.copy(self.tree[name])
            if isinstance(header, dict) and "__metadata__" in header:
                header["__metadata__"] = {"pieces": _compact(header["__metadata__"]).decode()}
            text = _compact(header)
            head = (len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8)
            (folder / name).write_bytes(head + data)
            digest = xxhash.xxh3_64_hexdigest(data + head if "-pieces-" in name else head + data)
            for entry in entries:
                if entry.get("name") == name:
                    entry.update(bytes=len(head + data), xxh3_64=digest)
        if isinstance(manifest, dict):
            manifest["xxh3_64"] = xxhash.xxh3_64_hexdigest(_compact(manifest.get("contents")))
        (folder / MANIFEST).write_bytes(_compact(manifest))


class Trial:
    """Loads forgeries of one format's checkpoint into objects that hold something else."""

    def __init__(self, folder, version):
        self._version, self._folder = version, folder / "forged"
        self._folder.mkdir(parents=True)
        paceline.save(folder / "true", **objects(version, 1), **(plain_values() if version == 1 else {}))
        self._true, self._targets = Forgery(folder / "true"), None

    def run(self, edits, choose):
        """Whether it loaded. Raises unless it did so whole, or was refused clearly and changed nothing."""
        forgery = copy.copy(self._true)
        forgery.tree, forgery.data = json.loads(_compact(forgery.tree)), copy.deepcopy(forgery.data)
        for _ in range(edits):
            forgery.edit(choose)
        forgery.write(self._folder)
        if self._targets is None:
            self._targets = objects(self._version, 77)
            self._before = _state(self._targets)
        targets, self._targets, streams = self._targets, None, _streams()
        try:
            paceline.load(self._folder, **targets)
        except tuple(CLEAR) as error:
            assert re.search(CLEAR[type(error)], str(error)), f"Unclear: {error!r}"
            assert (_state(targets), _streams()) == (self._before, streams), (
                f"Something changed, despite {error!r}"
            )
            self._targets = targets
            return False
        torch.rand(1), np.random.rand(), random.random()  # The streams work.
        after = _state(targets)
        assert not _marks(self._before) & _marks(after), "Some of the earlier state is left."
        return True


def _state(targets):
    return _listed([each.state_dict() for each in targets.values()])


def _streams():
    return torch.get_rng_state().numpy().tobytes(), np.random.get_state()[1].tobytes(), random.getstate()


def _marks(state):
    """The numbers near 77, which only the targets began with."""
    return {parent[key] for parent, key in _places(state) if _is_near_77(parent[key])}


def _is_near_77(value):
    return isinstance(value, float) and 76 < value < 77


def _listed(tree):
    if isinstance(tree, torch.Tensor):
        return tree.to_dense().tolist()
    if isinstance(tree, dict):
        return {key: _listed(value) for key, value in tree.items()}
    return [_listed(each) for each in tree] if isinstance(tree, list | tuple) else tree


def _places(tree):
    """Each container with each of its keys, but for the middle of a random stream's long list."""
    keys = tree if isinstance(tree, dict) else range(len(tree)) if len(tree) < 99 else (0, len(tree) - 1)
    for key in keys:
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def _compact(tree):
    return json.dumps(tree, separators=(",", ":")).encode()
