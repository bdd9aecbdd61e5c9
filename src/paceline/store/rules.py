"""A store's optimizers. A client makes one into data (`Rule`), and a server makes that ready to run.

The built-in optimizers are those of `kernels.optim.registry`. Nothing in the store names any one of them.
"""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from paceline.kernels.optim.base import Update, UpdateRule
from paceline.kernels.optim.registry import RULES_BY_NAME
from paceline.kernels.optim.row_updates import run_updater
from paceline.kernels.optim.settings import plain_setting, plain_settings
from paceline.store.protocol import Key, Rule, RuleList

CustomRule = Callable[..., object]  # Called as `rule(key, summed, stored, **settings)`, to change `stored`.


def is_built_in(name: str) -> bool:
    """Whether every server has the optimizer of this name."""
    return name in RULES_BY_NAME


def is_rowwise(name: str) -> bool:
    """Whether this is a built-in optimizer that keeps one number of state for each row."""
    return name in RULES_BY_NAME and RULES_BY_NAME[name].is_rowwise


def make_rule(name: str, settings: Mapping[str, Any], before: Rule | None) -> Rule:
    """A checked rule from a user's arguments. A built-in one gets PyTorch's defaults.

    Args:
        name: A built-in optimizer, in any letter case, or a custom rule.
        settings: Its hyperparameters.
        before: The rule that it replaces. If that has the same name, it gives the settings not named.
    """
    if not isinstance(name, str):
        raise TypeError(f'An optimizer is given by its name, such as "sgd", not as {type(name).__name__}.')
    name = name.lower() if is_built_in(name.lower()) else plain_setting("name", name)
    kept = before.settings if before and before.name == name else {}
    merged = kept | plain_settings(settings)
    if not is_built_in(name):
        return Rule(name, merged)
    return Rule(name, RULES_BY_NAME[name].with_defaults(merged))


def custom_rules(module: str) -> dict[str, CustomRule]:
    """Import a module, and return the public functions that it defines."""
    members = inspect.getmembers(importlib.import_module(module), inspect.isfunction)
    return {name: fn for name, fn in members if fn.__module__ == module and not name.startswith("_")}


class Updater:
    """A `Rule` that is ready to run: a built-in optimizer, or else a `custom` function.

    Only a built-in one has the attributes from `update_rule` on, and the methods.

    Attributes:
        update_rule: Its entry in the registry.
        num_buffers: How many state buffers it needs with these settings.
        initial_state: The value that they start with.

    Raises:
        ValueError: The rule is neither built in nor among `functions`, or its settings are out of range.
        TypeError: A custom function does not take its settings.
    """

    update_rule: UpdateRule

    def __init__(self, rule: Rule, functions: Mapping[str, CustomRule]) -> None:
        self.rule = rule
        self.name = rule.name
        self.custom: CustomRule | None = None
        if rule.name in RULES_BY_NAME:
            self.update_rule = RULES_BY_NAME[rule.name]
            self._dense_update = self.update_rule.dense_update(rule.settings)
            self._dense_kernels: dict[torch.dtype, Callable[..., None]] = {}
            self.num_buffers = len(self._dense_update.stored_names)
            self.initial_state = self.update_rule.initial_state(rule.settings)
        elif rule.name in functions:
            self.custom = functions[rule.name]
            with contextlib.suppress(ValueError):  # Some callables have no signature.
                inspect.signature(self.custom).bind(None, None, None, **rule.settings)
        else:
            known = ", ".join([*RULES_BY_NAME, *functions])
            raise ValueError(f"There is no optimizer {rule.name!r}. The store has {known}.")

    @property
    def state_names(self) -> tuple[str | None, ...]:
        """The key in `optimizer.state` of each state buffer, or None for one that is not in use."""
        return self._dense_update.stored_names

    def dense_kernel(self, dtype: torch.dtype) -> Callable[..., None]:
        """`kernel(values, gradients, state, buffer_stride, count, step)`, for consecutive values."""
        if dtype not in self._dense_kernels:
            self._dense_kernels[dtype] = run_updater(self._dense_update, dtype)
        return self._dense_kernels[dtype]

    def sparse_update(self, step: int) -> Update:
        """The update of the rows that a sparse push names, at this step."""
        return self.update_rule.sparse_update(self.rule.settings, step)


class UpdaterMap(dict[Key | None, Updater | None]):
    """Each key's updater, and under None that of all other keys but tables.

    An entry of None is a setting too: it means that pushes replace the value.
    """

    def assign(self, updater: Updater | None, keys: Iterable[Key] | None) -> None:
        """Set the updater of these keys, or with None for `keys`, of all but tables."""
        if keys is not None:
            self.update(dict.fromkeys(keys, updater))
            return
        replaced = [key for key in self if not isinstance(key, tuple)]
        for key in replaced:
            del self[key]
        self[None] = updater

    def covers(self, key: Key) -> bool:
        """Whether anything has been set for this key."""
        return key in self or (None in self and not isinstance(key, tuple))

    def of(self, key: Key) -> Updater | None:
        """The updater of this key."""
        return self[key] if key in self else self.get(None)

    def as_rules(self) -> RuleList:
        """All the settings, as data."""
        return [(key, updater.rule if updater else None) for key, updater in self.items()]
