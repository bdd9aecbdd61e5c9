"""Where an `nn.Module` keeps its tensors, and the private parts of saving and loading its state dict."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from paceline._torch.probe import PrivateApi


def _probe_module(*attributes: str) -> Callable[[], object]:
    return lambda: [getattr(nn.Module(), name) for name in attributes]


TENSOR_SLOTS = PrivateApi(
    "A program",
    probe=_probe_module("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"),
)
CONVERSION = PrivateApi("Refusing to convert a program's dtypes", "torch.nn:Module._apply")
LOAD_HOOKS = PrivateApi(
    "Loading a model without a backup copy",
    "torch.nn:Module._save_to_state_dict",
    "torch.nn:Module._load_from_state_dict",
    probe=_probe_module("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks"),
)

COMPILED_CHILD = "_orig_mod"  # The name under which `torch.compile`'s wrapper holds the module.


class TensorSlot(NamedTuple):
    """Where a module keeps a tensor: `tensors[key]` is the current one, even after it was replaced."""

    tensors: dict[str, Any]
    key: str


def attach_tensor(root: nn.Module, path: str, tensor: Tensor, is_persistent: bool) -> TensorSlot:
    """Register a parameter or a buffer at a dotted path below `root`, and add empty modules on the way.

    The public methods would refuse a name that is also an attribute of the module, such as `save`.
    """
    TENSOR_SLOTS.require()
    *parents, key = path.split(".")
    owner = root
    for name in parents:
        child = owner._modules.get(name) or nn.Module()
        owner._modules[name] = child
        owner = child
    slot = TensorSlot(owner._parameters if isinstance(tensor, nn.Parameter) else owner._buffers, key)
    slot.tensors[key] = tensor
    if not is_persistent:
        owner._non_persistent_buffers_set.add(key)
    return slot


class ConversionCheckedModule(nn.Module):
    """A module that can refuse `to`, `cuda`, `double` and the like before they change anything."""

    def _check_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Raise if `convert` must not be applied to the parameters and buffers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._check_conversion(fn)
        return super()._apply(fn, recurse)


def has_state_dict_hooks(module: nn.Module) -> bool:
    """Whether hooks of this module may change what it saves or loads. True if that cannot be told."""
    if not LOAD_HOOKS.is_available:
        return True
    return bool(
        module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks or module._state_dict_hooks
    )


def overrides_state_dict_entries(module: nn.Module) -> bool:
    """Whether code from outside `torch.nn` saves or loads its entries. True if that cannot be told."""
    if not LOAD_HOOKS.is_available:
        return True
    kind = type(module)
    return not (
        kind._save_to_state_dict.__module__.startswith("torch.nn.")
        and kind._load_from_state_dict.__module__.startswith("torch.nn.")
    )


def get_metadata(state_dict: object, default: Any = None) -> Any:
    """What a state dict records beside its entries: each submodule's version, by path."""
    return getattr(state_dict, "_metadata", default)


def set_metadata(state_dict: Any, metadata: Any) -> None:
    """Attach what `get_metadata` gave to an `OrderedDict`."""
    state_dict._metadata = metadata
