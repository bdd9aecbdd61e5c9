"""Optimizers: made into data by a client, and into something to run by a server."""

import contextlib
import importlib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from paceline.kernels.optim.row_updates import run_updater
from paceline.kernels.optim.rules import ROWWISE, Update, describe, describe_lazy
from paceline.store.protocol import Key, Rule

Custom = Callable[..., object]

TORCH_OPTIMIZERS = {
    kind.__name__.lower(): kind for kind in (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)
} | {ROWWISE: optim.Adagrad}
_IMPLEMENTATION = ("capturable", "differentiable", "foreach", "fused")  # These change no result.


def make_rule(name: str, settings: Mapping[str, Any], before: Rule | None) -> Rule:
    """The same optimizer as `before` keeps the settings that are not named. PyTorch itself checks its own."""
    if not isinstance(name, str):
        raise TypeError(f'An optimizer is given by its name, such as "sgd", not as {type(name).__name__}.')
    name = name.lower() if name.lower() in TORCH_OPTIMIZERS else plain_setting("name", name)
    given = {
        label: plain_setting(label, value)
        for label, value in settings.items()
        if label not in _IMPLEMENTATION
    }
    merged = (before.settings if before and before.name == name else {}) | given
    if name not in TORCH_OPTIMIZERS:
        return Rule(name, merged)
    kind = TORCH_OPTIMIZERS[name]
    _check_betas(merged)
    if name == "adamw" and merged.get("decoupled_weight_decay"):
        del merged["decoupled_weight_decay"]
    # Adding parameters would import torch.compile, which takes a second.
    bare = type(kind.__name__, (kind,), {"add_param_group": lambda *_: None})
    defaults = bare([{}], **merged).defaults
    rule = Rule(name, {label: value for label, value in defaults.items() if label not in _IMPLEMENTATION})
    for label, value in rule.settings.items():  # PyTorch leaves some unchecked until its first step.
        for number in value if label == "betas" else [value]:
            if not isinstance(number, int | float):
                raise TypeError(f"{label} must be a number or a bool, not {value!r}.")
    return rule


def plain_setting(label: str, value: Any) -> Any:
    if isinstance(value, Tensor | np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        return tuple(plain_setting(label, each) for each in value)
    if not (value is None or isinstance(value, int | float | str)):
        raise TypeError(f"{label} must be a number, a string or a tuple of them, not {type(value).__name__}.")
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{label} is NaN.")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{label} must fit in 64 bits.")
    return value.encode().decode() if isinstance(value, str) else value


def _check_betas(settings: Mapping[str, Any]) -> None:
    if len(betas := settings.get("betas", (0, 0))) != 2:
        raise ValueError(f"betas must be two numbers, not {betas!r}.")


def custom_rules(module: str) -> dict[str, Custom]:
    """The public functions that a module defines."""
    members = inspect.getmembers(importlib.import_module(module), inspect.isfunction)
    return {name: fn for name, fn in members if fn.__module__ == module and not name.startswith("_")}


class Updater:
    """A rule that is ready to run: one of ours, or a `custom` function of (key, summed, stored)."""

    def __init__(self, rule: Rule, customs: Mapping[str, Custom]) -> None:
        self.rule, self.name, self.is_rowwise = rule, rule.name, rule.name == ROWWISE
        self.custom = None if rule.name in TORCH_OPTIMIZERS else customs.get(rule.name)
        self._runs: dict[torch.dtype, Callable[..., None]] = {}
        if self.custom:
            with contextlib.suppress(ValueError):  # Some callables have no signature.
                inspect.signature(self.custom).bind(None, None, None, **rule.settings)
        elif rule.name in TORCH_OPTIMIZERS:
            _check_betas(rule.settings)
            self._update = describe(rule.name, rule.settings)
            self.planes = len(self._update.planes)
            self.initial = float(rule.settings.get("initial_accumulator_value", 0))
        else:
            known = ", ".join([*TORCH_OPTIMIZERS, *customs])
            raise ValueError(f"There is no optimizer {rule.name!r}. The store has {known}.")

    def for_run(self, dtype: torch.dtype) -> Callable[..., None]:
        if dtype not in self._runs:
            self._runs[dtype] = run_updater(self._update, dtype)
        return self._runs[dtype]

    def for_rows(self, step: int) -> Update:
        return describe_lazy(self.name, self.rule.settings, step)


class Rules(dict[Key | None, Updater | None]):
    """Each key's updater, and under None that of the rest. No updater means that a push replaces a value."""

    def assign(self, updater: Updater | None, keys: Iterable[Key] | None) -> None:
        if keys is None:
            for key in [key for key in self if not isinstance(key, tuple)]:
                del self[key]
        self.update(dict.fromkeys([None] if keys is None else keys, updater))

    def covers(self, key: Key) -> bool:
        return key in self or (None in self and not isinstance(key, tuple))

    def of(self, key: Key) -> Updater | None:
        return self[key] if key in self else self.get(None)

    def listed(self) -> list[tuple[Key | None, Rule | None]]:
        return [(key, updater.rule if updater else None) for key, updater in self.items()]
