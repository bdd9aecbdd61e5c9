"""The optimizers that a worker has set. Each change travels to the servers in order with its pushes."""

from collections.abc import Mapping, Sequence
from typing import Any

from paceline.store.client.client import StoreClient
from paceline.store.client.operations import RULE_VARIABLES, StoreCall
from paceline.store.protocol import Key, Rule, RuleList, SetRule
from paceline.store.rules import is_built_in, make_rule

UPDATER_RULE = "<updater>"  # The name under which an in-process server has the function of `set_updater`.


class OptimizerSettings:
    """The rules that this worker has sent: by key, and under None for all other keys."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._rules: dict[Key | None, Rule | None] = {}

    def is_any_set(self) -> bool:
        """Whether this worker has set an optimizer for any key."""
        return any(self._rules.values())

    def of(self, key: Key | None) -> Rule | None:
        """The rule that this worker has set for a key."""
        return self._rules.get(key, self._rules.get(None))

    def change(self, name: str | None, settings: Mapping[str, Any], keys: Sequence[Key] | None) -> None:
        """Set the optimizer of some keys or all. A key that has it already keeps the settings not named."""

        def changed(before: Rule | None) -> Rule | None:
            return None if name is None else make_rule(name, settings, before)

        if keys is None:
            self._send(changed(self.of(None)), None)
            return
        keys_by_rule: dict[int, list[Key]] = {}
        for key in keys:
            keys_by_rule.setdefault(id(self.of(key)), []).append(key)
        # All rules are made before any is sent, so that bad settings change nothing.
        changes = [(changed(self.of(group[0])), group) for group in keys_by_rule.values()]
        for rule, group in changes:
            self._send(rule, group)

    def check_known(self, rules: RuleList) -> None:
        """Raise unless the servers know these rules. A custom one is tried by setting it for no keys."""
        for _, rule in rules:
            if rule and not is_built_in(rule.name):
                self._send(rule, [])

    def restore(self, rules: RuleList) -> None:
        """Set saved rules. That of all keys goes first, since it replaces those of single keys."""
        for key, rule in sorted(rules, key=lambda pair: pair[0] is not None):
            self._send(rule, None if key is None else [key])

    def _send(self, rule: Rule | None, keys: list[Key] | None) -> None:
        requests = self._client.to_all(SetRule(rule, keys))
        call = StoreCall(self._client, "set_optimizer", requests, writes=RULE_VARIABLES)
        self._client.run(call, waits_for_others=False)
        if keys is None:
            self._rules = {None: rule}
        else:
            self._rules |= dict.fromkeys(keys, rule)
