"""The registry of update rules. The fused optimizer step, the parameter server and tables have all these."""

from torch.optim import Optimizer

from paceline.kernels.optim.adagrad import AdagradRule, RowwiseAdagradRule
from paceline.kernels.optim.adam import AdamRule, AdamWRule, SparseAdamRule
from paceline.kernels.optim.base import UpdateRule
from paceline.kernels.optim.rmsprop import RmspropRule
from paceline.kernels.optim.sgd import SgdRule

RULES: tuple[UpdateRule, ...] = (
    SgdRule(),
    AdamRule(),
    AdamWRule(),
    AdagradRule(),
    RmspropRule(),
    RowwiseAdagradRule(),
    SparseAdamRule(),
)

# The rules that a store or a table can be given by name.
RULES_BY_NAME = {rule.name: rule for rule in RULES if not rule.is_sparse_only}
# The rules that can stand in for an optimizer's own `step`.
_RULES_BY_CLASS = {rule.optimizer_class: rule for rule in RULES if not rule.is_rowwise}


def find_rule(optimizer: Optimizer) -> UpdateRule | None:
    """The rule for exactly this optimizer's class, or None. A subclass has none, as it may step otherwise."""
    return _RULES_BY_CLASS.get(type(optimizer))


def rule_of(optimizer: Optimizer) -> UpdateRule:
    """The rule for an optimizer that is known to have one."""
    return _RULES_BY_CLASS[type(optimizer)]


def why_no_rule(optimizer: Optimizer, allow_sparse_only: bool = False) -> str | None:
    """Why no rule can stand in for an optimizer's `step`, given its class and options, or None if one can.

    Args:
        optimizer: The user's optimizer. Its hooks, and a `step` that was replaced, are not looked at.
        allow_sparse_only: Whether the caller can run a rule that takes only sparse gradients.
    """
    rule = find_rule(optimizer)
    if rule is None or (rule.is_sparse_only and not allow_sparse_only):
        usable = [each for each in _RULES_BY_CLASS.values() if allow_sparse_only or not each.is_sparse_only]
        names = ", ".join(each.optimizer_class.__name__ for each in usable)
        return f"{type(optimizer).__name__} is none of {names} from torch.optim"
    for group in optimizer.param_groups:
        if reason := rule.why_unsupported(group):
            return reason
    return None
