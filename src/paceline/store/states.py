"""`paceline.kvstore.State`. Users pickle it with `torch.save`, and a pickle names this module."""

from typing import NamedTuple

from torch import Tensor


class State(NamedTuple):
    """A key's optimizer state, as `KVStore.read_state` gives it and `KVStore.write_state` takes it.

    Attributes:
        optimizer: The optimizer's name, or None if none has updated the key.
        step: How many updates it has made.
        planes: Its state tensors, each of the key's shape: for Adam, `exp_avg` and `exp_avg_sq`.
    """

    optimizer: str | None
    step: int
    planes: list[Tensor]
