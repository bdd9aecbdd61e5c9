"""The global random generators of torch (on the CPU), NumPy and `random`, handled as one."""

import hashlib
import random
from typing import Any, NamedTuple

import numpy as np
import torch


class RngState(NamedTuple):
    """The states of the three generators. Checkpoints store them in this order."""

    torch_state: torch.Tensor
    numpy_state: Any
    python_state: Any

    @classmethod
    def capture(cls) -> "RngState":
        """The generators' present states."""
        return cls(torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate())

    @classmethod
    def from_json(cls, states: list[Any]) -> "RngState":
        """The inverse of `to_json`."""
        torch_bytes, numpy_state, (version, words, next_gaussian) = states
        torch_state = torch.tensor(torch_bytes, dtype=torch.uint8, device="cpu")
        return cls(torch_state, numpy_state, (version, tuple(words), next_gaussian))

    def to_json(self) -> list[Any]:
        """The three states as plain values, which JSON can carry and `==` can compare."""
        arrays = {name: np.asarray(part).tolist() for name, part in self.numpy_state["state"].items()}
        return [self.torch_state.tolist(), self.numpy_state | {"state": arrays}, self.python_state]

    def install(self) -> None:
        """Give the generators these states."""
        torch.set_rng_state(self.torch_state)
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)

    def digest(self) -> str:
        """A hash that changes whenever one of the generators is seeded or drawn from."""
        parts = [np.asarray(part).tobytes() for part in self.numpy_state["state"].values()]
        parts += [self.torch_state.numpy().tobytes(), str(hash(self.python_state[1])).encode()]
        return hashlib.sha256(b"".join(parts)).hexdigest()


def seed_all(seed: int) -> None:
    """Seed the three generators, and those of the GPUs."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_from_text(text: str) -> None:
    """Give each of the three generators another part of a hash of `text`. Those of the GPUs stay."""
    seeds = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint32)
    torch.default_generator.manual_seed(int(seeds[0]))
    takes_array = np.random.get_state(legacy=False)["bit_generator"] == "MT19937"
    np.random.seed(seeds[1:3] if takes_array else int(seeds[1]))
    random.seed(seeds[3:].tobytes())
