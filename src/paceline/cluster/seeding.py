"""Common random streams for the tasks of `srun`, which no launcher has seeded.

When they join a job, all tasks go on from rank 0's state of torch, NumPy and `random`. A generator that the
program has seeded is left alone. Nothing is seeded earlier: the tasks of other programs must draw apart.

`import torch` imports this module, so it must not import, at its top, any module that imports torch.
"""

import random
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from paceline.util.generators import RngState

# What the generators held when torch was imported, before the program could seed them.
_initial_torch_seed: int | None = None
_initial_python_state: object = None


def record_initial_states() -> None:
    """Note the generators' states, to tell later which ones the program has seeded."""
    import torch

    global _initial_torch_seed, _initial_python_state
    _initial_torch_seed = torch.initial_seed()
    _initial_python_state = random.getstate()


def install_where_untouched(common: "RngState") -> None:
    """Give `common`'s state to each generator that the program has not made its own."""
    import torch

    from paceline.util.generators import RngState

    own = RngState.capture()
    RngState(
        torch_state=common.torch_state if torch.initial_seed() == _initial_torch_seed else own.torch_state,
        numpy_state=common.numpy_state if _is_numpy_untouched() else own.numpy_state,
        python_state=common.python_state if own.python_state == _initial_python_state else own.python_state,
    ).install()


def _is_numpy_untouched() -> bool:
    """Whether NumPy's global generator still has the state that it took from the system's entropy.

    This needs no earlier record, which would load `numpy.random` in every task of every program. Processes
    that a task forks later would then all draw the same numbers.
    """
    generator: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    seed = generator.seed_seq  # `np.random.seed` sets it to None.
    # The system gives 128 bits. A generator that the program has installed has a short or a spawned seed.
    is_from_system = isinstance(getattr(seed, "entropy", None), int) and seed.entropy >= 2**64
    if not is_from_system or seed.spawn_key or not isinstance(generator, np.random.MT19937):
        return False
    current = generator.state["state"]
    initial = np.random.MT19937(seed).state["state"]
    return current["pos"] == initial["pos"] and np.array_equal(current["key"], initial["key"])
