"""The settings that `paceline bench train` sends to its workers. They load no PyTorch."""

from typing import Literal, NamedTuple

MAX_WARM_UP_STEPS = 10  # Timed steps are numbered from here.


class TrainSetup(NamedTuple):
    """How a candidate trains, for as long as its processes live.

    Attributes:
        kind: With Paceline's executor, with DDP, or as a single process on the joint batch.
        backend: That of the default process group.
        kernels: Whether Paceline's fast kernels are on.
        batch_norm: The executor's option.
        servers: With a number, the executor's strategy is `"parameter_server"`, with so many server
            processes. With 0, the workers hold the shards.
        synchronous: The executor's option.
        channels_last: Whether a convolutional network's weights and images have that layout.
    """

    kind: Literal["executor", "ddp", "single"]
    backend: str = "paceline"
    kernels: bool = False
    batch_norm: str = "local"
    servers: int | None = None
    synchronous: bool = True
    channels_last: bool = False


class StepMode(NamedTuple):
    """What can change between repetitions in the same processes, on the same model and optimizer.

    Attributes:
        compiled: The model runs under `torch.compile`.
        grouped: The batches come from a length-grouped sampler.
        in_order: The executor's shares are not chosen by length.
    """

    compiled: bool = False
    grouped: bool = False
    in_order: bool = False
