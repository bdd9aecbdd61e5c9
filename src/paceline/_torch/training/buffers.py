"""Modules' buffers: read several times faster than by `Module.buffers`, and whether they are saved."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from paceline._torch.probe import PrivateApi

BUFFER_DICT = PrivateApi("Reading a model's buffers directly", probe=lambda: nn.Module()._buffers)
PERSISTENCE = PrivateApi(
    "Telling caches from saved buffers", probe=lambda: nn.Module()._non_persistent_buffers_set
)


def buffer_reader(modules: Iterable[nn.Module]) -> Callable[[], list[Tensor | None]]:
    """A function that lists the modules' own buffers as they then are. Unset ones may appear as None."""
    listed = list(modules)
    if not BUFFER_DICT.is_available:  # `buffers` skips unset ones, so any module may have one.
        return lambda: [buffer for module in listed for buffer in (*module.buffers(recurse=False), None)]
    dicts = [module._buffers for module in listed if module._buffers]
    return lambda: [buffer for buffers in dicts for buffer in buffers.values()]


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether a module's buffer is part of its `state_dict`. It is False if that cannot be told."""
    return PERSISTENCE.is_available and name not in module._non_persistent_buffers_set
