"""Objects with a `state_dict`: what is stored of one, whether a saved state fits it, and how to undo a load.

Keys and paths are stored without the component that `torch.compile` adds, so that a model loads whether or
not either side is compiled.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import chain, zip_longest
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch import module_state
from paceline.checkpoint.streamed import Streamed, is_streamed


class Stateful(Protocol):
    """An object that is saved and loaded through its state dict, as modules and optimizers are."""

    def state_dict(self) -> Any:
        """The object's state."""

    def load_state_dict(self, state_dict: Any, /) -> Any:
        """Take a state that `state_dict` gave."""


def has_state_dict(value: object) -> bool:
    """Whether `value` is saved as an object, and not as a plain value."""
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))


def is_per_rank(value: object) -> bool:
    """Whether every rank's state of `value` is saved, and not only rank 0's."""
    return has_state_dict(value) and bool(getattr(value, "state_is_per_rank", False))


def find_streamed(value: object) -> dict[str, Streamed]:
    """The streamed objects that `value` is or holds, sorted by their paths in it."""
    if not isinstance(value, nn.Module):
        return {"": value} if is_streamed(value) else {}
    modules = value.named_modules(remove_duplicate=False)
    return dict(sorted((_uncompiled(path), module) for path, module in modules if is_streamed(module)))


def label_of(name: str, path: str) -> str:
    """The label of the streamed object at `path` in the object that was passed as `name`."""
    return f"{name}.{path}" if path else name


def is_fully_streamed(value: object) -> bool:
    """Whether `value` is a streamed object with no parameters or buffers, and so needs no state dict."""
    if not is_streamed(value):
        return False
    if not isinstance(value, nn.Module):
        return True
    return next(chain(value.parameters(), value.buffers()), None) is None


def current_state(target: Stateful) -> Any:
    """The target's state dict, or an empty one if it is fully streamed."""
    return {} if is_fully_streamed(target) else target.state_dict()


def state_to_store(target: Stateful) -> Any:
    """The target's state, under the keys that it would have without `torch.compile`."""
    state = current_state(target)
    return _rename_keys(state, _uncompiled) if _is_compiled(target, state) else state


def restore_keys(target: Stateful, current: Any, stored: Any) -> Any:
    """A stored state under the keys of `current`, the target's own state dict."""
    if not _is_compiled(target, current):
        return stored
    keys = {_uncompiled(key): key for key in (*module_state.get_metadata(current, ()), *current)}
    return _rename_keys(stored, lambda key: keys.get(key, key))


def structure_of(target: Stateful) -> list[str]:
    """What must match for an optimizer's or a scheduler's state to fit. PyTorch itself does not check it.

    That is the name of its nearest base class in `torch.optim`, and the shapes of an optimizer's parameters.
    These texts are stored and compared, so their wording cannot change.
    """
    bases = [base for base in type(target).__mro__ if base.__module__.startswith("torch.optim.")]
    if isinstance(target, nn.Module) or not bases:
        return []
    structure = [bases[0].__name__]
    if isinstance(target, Optimizer):
        for number, group in enumerate(target.param_groups):
            structure += (f"shape {list(each.shape)} in parameter group {number}" for each in group["params"])
    return structure


def check_structure(name: str, target: Stateful, saved: list[str]) -> None:
    """Raise a `ValueError` unless the target has the structure that was saved."""
    for expected, actual in zip_longest(saved, structure_of(target), fillvalue="nothing of the kind"):
        if expected != actual:
            raise ValueError(
                f"{name} does not fit the checkpoint: that has {expected} where {name} has {actual}."
            )


def is_plain_copy(target: Stateful, current: Any, stored: Any) -> bool:
    """Whether loading `stored` only copies tensors into others like them.

    Such a load cannot fail, and keeps no reference to the stored tensors.
    """
    return (
        isinstance(target, nn.Module)
        and _inherits(target, "load_state_dict")
        and all(map(_loads_what_it_saves, target.modules()))
        and isinstance(stored, Mapping)
        and stored.keys() == current.keys()
        and _has_same_versions(stored, current)
        and all(_can_copy(stored[key], tensor) for key, tensor in current.items())
    )


def backup(target: Stateful, current: Any) -> Any:
    """A state to roll back to. An optimizer's load replaces its tensors, so those need no copy."""
    replaces_tensors = getattr(target.load_state_dict, "__func__", None) is Optimizer.load_state_dict
    return current if replaces_tensors else copy.deepcopy(current)


def _loads_what_it_saves(module: nn.Module) -> bool:
    """Whether the module takes just the keys that it gives, and does nothing else with them."""
    if module_state.has_state_dict_hooks(module):
        return False
    return is_streamed(module) or (
        _inherits(module, "state_dict")
        and not module_state.overrides_state_dict_entries(module)
        and type(module).get_extra_state is nn.Module.get_extra_state
        and type(module).set_extra_state is nn.Module.set_extra_state
    )


def _inherits(module: nn.Module, method: str) -> bool:
    """Whether neither the module's class nor the instance has replaced this method of `nn.Module`."""
    return getattr(getattr(module, method), "__func__", None) is getattr(nn.Module, method)


def _has_same_versions(stored: Any, current: Any) -> bool:
    """Whether no submodule has to migrate its entries from another version."""
    saved = module_state.get_metadata(stored, {})
    own = module_state.get_metadata(current, {})
    return isinstance(saved, dict) and all(repr(each) == repr(own.get(key)) for key, each in saved.items())


def _can_copy(source: Any, destination: Any) -> bool:
    return (
        type(source) is type(destination) is Tensor
        and source.shape == destination.shape
        and source.layout == destination.layout
        and not destination.is_meta
        and not destination.is_inference()
        and (destination.is_contiguous() or 0 not in destination.stride())
    )


def _is_compiled(target: Stateful, state: Any) -> bool:
    return isinstance(target, nn.Module) and any(module_state.COMPILED_CHILD in key for key in state)


def _uncompiled(key: str) -> str:
    return ".".join(name for name in key.split(".") if name != module_state.COMPILED_CHILD)


def _rename_keys(state: Mapping[str, Any], rename: Callable[[str], str]) -> OrderedDict[str, Any]:
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    metadata = module_state.get_metadata(state, {})
    module_state.set_metadata(renamed, OrderedDict((rename(key), value) for key, value in metadata.items()))
    return renamed
