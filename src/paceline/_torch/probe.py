"""Finds out whether this release of PyTorch has the private names that a feature needs."""

import functools
import logging
import pkgutil
from collections.abc import Callable

from paceline.errors import PacelineError

logger = logging.getLogger(__name__)


class PrivateApi:
    """The private names of PyTorch that one feature needs. They are looked up at first use.

    An optimisation asks `is_available`, and takes a slower path without it. A feature that has no other
    path calls `require`, so that only programs that use that feature fail.

    Args:
        feature: What needs the names, as the subject of a sentence: "The fused optimizer step".
        names: Each in the form of `pkgutil.resolve_name`, such as `"torch._C:_storage_Use_Count"`.
        probe: For what has no importable name, such as an instance's attribute. It raises
            `AttributeError`, `ImportError` or `TypeError` if PyTorch has changed.
    """

    def __init__(self, feature: str, *names: str, probe: Callable[[], object] | None = None) -> None:
        self.feature = feature
        self.names = names
        self._probe = probe

    @functools.cached_property
    def problem(self) -> str | None:
        """What this release of PyTorch lacks, or None."""
        import torch

        try:
            for name in self.names:
                pkgutil.resolve_name(name)
            if self._probe:
                self._probe()
        except (AttributeError, ImportError, TypeError) as error:
            return f"it needs private API that torch {torch.__version__} has changed ({error})"
        return None

    @functools.cached_property
    def is_available(self) -> bool:
        """Whether all the names exist. If not, the reason is logged, once."""
        if self.problem:
            logger.warning("%s is off: %s.", self.feature, self.problem)
        return not self.problem

    def require(self) -> None:
        """Raise a `PacelineError` that names the feature, unless all the names exist."""
        if self.problem:
            raise PacelineError(
                f"{self.feature} cannot run: {self.problem}. Upgrade Paceline, or install an earlier torch."
            )
