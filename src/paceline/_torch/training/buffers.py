"""A model's buffers, read several times faster than `Module.buffers` walks them."""

from collections.abc import Callable

from torch import Tensor, nn

from paceline._torch.probe import PrivateApi

BUFFER_DICT = PrivateApi("Reading a model's buffers directly", probe=lambda: nn.Module()._buffers)


def buffer_reader(model: nn.Module) -> Callable[[], list[Tensor | None]]:
    """A function that lists the model's buffers as they then are. Those that are unset may appear as None."""
    if not BUFFER_DICT.is_available:
        return lambda: [*model.buffers(), None]  # It skips unset buffers, so there may always be one.
    dicts = [module._buffers for module in model.modules() if module._buffers]
    return lambda: [buffer for buffers in dicts for buffer in buffers.values()]
