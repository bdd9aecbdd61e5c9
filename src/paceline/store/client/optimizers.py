"""The optimizers that a client has set, which travel in order with its pushes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paceline.store.client.client import Client
from paceline.store.client.operations import RULES, StoreCall
from paceline.store.protocol import Key, Rule, SetRule
from paceline.store.rules import TORCH_OPTIMIZERS, make_rule

UPDATER = "<updater>"  # The name of the rule that `set_updater` was given.

Listed = Iterable[tuple[Key | None, Rule | None]]


class Optimizers:
    def __init__(self, client: Client) -> None:
        self._client, self._rules = client, dict[Key | None, Rule | None]()

    def is_set(self) -> bool:
        return any(self._rules.values())

    def of(self, key: Key | None) -> Rule | None:
        return self._rules.get(key, self._rules.get(None))

    def change(self, name: str | None, settings: Mapping[str, Any], keys: Sequence[Key] | None) -> None:
        """Keys that had the same optimizer keep its settings that are not named."""
        groups: dict[int, list[Any]] = {}
        for key in [None] if keys is None else keys:
            groups.setdefault(id(self.of(key)), []).append(key)
        rules = [None if name is None else make_rule(name, settings, self.of(g[0])) for g in groups.values()]
        for rule, group in zip(rules, groups.values(), strict=True):
            self.assign(rule, None if keys is None else group)

    def assign(self, rule: Rule | None, keys: list[Key] | None) -> None:
        call = StoreCall(
            self._client, "set_optimizer", self._client.to_all(SetRule(rule, keys)), writes=RULES
        )
        self._client.run(call, waits_for_others=False)
        if keys is None:
            self._rules.clear()
        self._rules |= dict.fromkeys([None] if keys is None else keys, rule)

    def check(self, rules: Listed) -> None:
        """Raise unless the servers know these rules."""
        for _, rule in rules:
            if rule and rule.name not in TORCH_OPTIMIZERS:
                self.assign(rule, [])

    def restore(self, rules: Listed) -> None:
        for key, rule in sorted(rules, key=lambda pair: pair[0] is not None):
            self.assign(rule, None if key is None else [key])
