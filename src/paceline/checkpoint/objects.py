"""Objects with a `state_dict`: what is stored of one, whether a state fits it, and how to undo a load."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import chain, zip_longest
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.checkpoint.streamed import Streamed, is_streamed

_COMPILED = "_orig_mod"  # What `torch.compile` adds to the names in a module that it wraps.


def has_state(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))


def streamed_in(value: Any) -> dict[str, Streamed]:
    """The streamed objects that a value is or holds, by their paths without `torch.compile`."""
    found = value.named_modules(remove_duplicate=False) if isinstance(value, nn.Module) else [("", value)]
    return dict(sorted((_bare(path), each) for path, each in found if is_streamed(each)))


def label_of(name: str, path: str) -> str:
    return f"{name}.{path}" if path else name


def is_all_streamed(value: Any) -> bool:
    """Whether it is a streamed object with no tensors beside, and so has no use for its state dict."""
    tensors = chain(value.parameters(), value.buffers()) if isinstance(value, nn.Module) else iter(())
    return is_streamed(value) and next(tensors, None) is None


def is_per_rank(value: Any) -> bool:
    return has_state(value) and bool(getattr(value, "state_is_per_rank", False))


def state_of(target: Any) -> Any:
    """The state dict, under the names that it would have without `torch.compile`."""
    state = {} if is_all_streamed(target) else target.state_dict()
    return _renamed(state, _bare) if _is_compiled(target, state) else state


def form_of(target: Any) -> list[str]:
    """What must match for an optimizer's or a scheduler's state to fit. PyTorch itself does not check it."""
    bases = (base for base in type(target).__mro__ if base.__module__.startswith("torch.optim."))
    if isinstance(target, nn.Module) or (base := next(bases, None)) is None:
        return []
    groups = target.param_groups if isinstance(target, Optimizer) else []
    return [base.__name__] + [
        f"shape {list(parameter.shape)} in parameter group {number}"
        for number, group in enumerate(groups)
        for parameter in group["params"]
    ]


def check_form(name: str, target: Any, saved: list[str]) -> None:
    for then, now in zip_longest(saved, form_of(target), fillvalue="nothing of the kind"):
        if then != now:
            raise ValueError(f"{name} does not fit the checkpoint: that has {then} where {name} has {now}.")


def named_for(target: Any, current: Any, state: Any) -> Any:
    """A stored state under the names of `current`, the target's own state dict."""
    if not _is_compiled(target, current):
        return state
    names = {_bare(key): key for key in (*getattr(current, "_metadata", ()), *current)}
    return _renamed(state, lambda key: names.get(key, key))


def is_plain_copy(target: Any, current: Any, state: Any) -> bool:
    """Whether loading only copies tensors into others like them, so that it cannot fail and keeps nothing."""
    return (
        isinstance(target, nn.Module)
        and _inherits(target, "load_state_dict")
        and all(map(_loads_as_usual, target.modules()))
        and isinstance(state, Mapping)
        and state.keys() == current.keys()
        and _has_same_versions(state, current)
        and all(_are_alike(state[key], tensor) for key, tensor in current.items())
    )


def backup(target: Any, current: Any) -> Any:
    """A state to go back to. An optimizer's load replaces its tensors, so those need no copy."""
    is_replaced = getattr(target.load_state_dict, "__func__", None) is Optimizer.load_state_dict
    return current if is_replaced else copy.deepcopy(current)


def _loads_as_usual(module: nn.Module) -> bool:
    """Whether it takes just the keys that it gives."""
    kind = type(module)
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks or module._state_dict_hooks:
        return False
    return is_streamed(module) or (
        _inherits(module, "state_dict")
        and kind._save_to_state_dict.__module__.startswith("torch.nn.")
        and kind._load_from_state_dict.__module__.startswith("torch.nn.")
        and kind.get_extra_state is nn.Module.get_extra_state
        and kind.set_extra_state is nn.Module.set_extra_state
    )


def _inherits(module: nn.Module, method: str) -> bool:
    return getattr(getattr(module, method), "__func__", None) is getattr(nn.Module, method)


def _has_same_versions(state: Any, current: Any) -> bool:
    saved, own = getattr(state, "_metadata", {}), getattr(current, "_metadata", {})
    return isinstance(saved, dict) and all(repr(each) == repr(own.get(key)) for key, each in saved.items())


def _are_alike(saved: Any, current: Any) -> bool:
    return (
        type(saved) is type(current) is Tensor
        and saved.shape == current.shape
        and saved.layout == current.layout
        and not current.is_meta
        and not current.is_inference()
        and (current.is_contiguous() or 0 not in current.stride())
    )


def _is_compiled(target: Any, state: Any) -> bool:
    return isinstance(target, nn.Module) and any(_COMPILED in key for key in state)


def _bare(key: str) -> str:
    return ".".join(step for step in key.split(".") if step != _COMPILED)


def _renamed(state: Any, rename: Callable[[str], str]) -> Any:
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    renamed._metadata = OrderedDict(
        (rename(key), value) for key, value in getattr(state, "_metadata", {}).items()
    )
    return renamed
