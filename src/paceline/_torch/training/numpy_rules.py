"""What `torch.compile` must know before NumPy's functions are replaced."""

from paceline._torch.probe import PrivateApi

NUMPY_RULES = PrivateApi("Compiling NumPy's draws beside an executor", "torch._dynamo.trace_rules:is_numpy")


def freeze_numpy_rules() -> None:
    """Have `torch.compile` list NumPy's functions now. Later it would list their replacements instead."""
    if NUMPY_RULES.is_available:
        from torch._dynamo import trace_rules

        trace_rules.is_numpy(None)
