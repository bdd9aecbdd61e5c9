"""What an update rule is: `UpdateRule` describes one optimizer, and `Update` is one step of it.

A rule's kernel is `update(values, gradients, state, buffer_stride, count, settings, step)`:

- `values` and `gradients` are the addresses of `count` elements each. It updates the values in place.
- State buffer k has `count` elements too, at the address `state + k * buffer_stride`.
- `settings` is the address of float64 hyperparameters: `SCALE`, `LR`, `WEIGHT_DECAY`, then the rule's own.
- `step` counts from 1.

Values, gradients and state have one dtype. If that is a 16-bit float, the arithmetic is in float32, and each
number is rounded once, as it is stored.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from paceline.jit.compile import helper, routine, variant
from paceline.kernels.dtypes import FORMATS, ElementFormat, dtype_name, half_format
from paceline.kernels.optim.settings import IMPLEMENTATION_OPTIONS

ParamGroup = Mapping[str, Any]  # One of an optimizer's `param_groups`, or just its hyperparameters.
StateNames = tuple[str | None, ...]  # The key in `optimizer.state` of each state buffer, or None if unused.
UpdateKernel = Callable[[int, int, int, int, int, int, int], None]

FLOAT_DTYPES = tuple(dtype for dtype in FORMATS if dtype.is_floating_point)  # All that rules can update.
MAX_STATE_BUFFERS = 3  # The store's protocol and files have the same limit.
MAX_SETTINGS = 8

# The places in `settings` that all rules share. `SCALE` multiplies the gradient: it is the factor of gradient
# clipping, negated to maximise. A rule's own settings begin at `OWN_SETTINGS`.
SCALE, LR, WEIGHT_DECAY, OWN_SETTINGS = range(4)


class Update(NamedTuple):
    """An update rule with the hyperparameters of one parameter group: all that a step needs but memory.

    Attributes:
        make_kernel: The rule's `UpdateRule.make_kernel`.
        state_names: The name of each of the rule's state buffers, or None for one that is not in use.
        settings: What the kernel is to find at `settings`.
    """

    make_kernel: Callable[..., UpdateKernel]
    state_names: StateNames
    settings: tuple[float, ...]

    @property
    def stored_names(self) -> StateNames:
        """The `state_names` of the buffers that need memory: those up to the last one in use."""
        count = max((index + 1 for index, name in enumerate(self.state_names) if name), default=0)
        return self.state_names[:count]

    def source(self, dtype: torch.dtype) -> UpdateKernel:
        """The kernel as a Python function, for another kernel to inline. Equal kernels are one object."""
        return _specialise(self.make_kernel, dtype, tuple(name is not None for name in self.state_names))

    def routine(self, dtype: torch.dtype) -> int:
        """The address of the compiled kernel, for `pointers.call`."""
        return _compile(self.source(dtype))


class UpdateRule(abc.ABC):
    """All that Paceline knows about one optimizer. Subclass it, and list an instance in `registry.RULES`.

    A subclass sets `name` and `optimizer_class`, and implements the three abstract methods. Its state must be
    a count of steps and up to `MAX_STATE_BUFFERS` tensors of the parameter's shape.

    Attributes:
        name: What users pass to `set_optimizer`. It is sent to servers and stored in checkpoints.
        optimizer_class: The optimizer whose arguments, defaults, results and `state` the rule has.
        implied_settings: Values for hyperparameters that the kernel reads and `optimizer_class` lacks.
        has_step: Whether `optimizer.state` has a "step". If not, it is empty before the first step.
        is_rowwise: Whether the kernel takes one row at a time and keeps one number for it. Only tables and
            the store's keys can use such a rule, and `optimizer_class` gives it no more than its arguments.
        is_sparse_only: Whether `optimizer_class` takes only sparse gradients.
        replaces_sparse_step: Whether the executor applies a sparse gradient with this rule on each rank,
            because `optimizer_class` would take many passes over the rows.
    """

    name: ClassVar[str]
    optimizer_class: ClassVar[type[torch.optim.Optimizer]]
    implied_settings: ClassVar[ParamGroup] = {}
    has_step: ClassVar[bool] = True
    is_rowwise: ClassVar[bool] = False
    is_sparse_only: ClassVar[bool] = False
    replaces_sparse_step: ClassVar[bool] = False

    # What every rule implements.

    @abc.abstractmethod
    def state_names(self, group: ParamGroup) -> StateNames:
        """The key in `optimizer.state` of each state buffer, or None for one that `group` does not use.

        Each buffer keeps its place whatever the options, and the places are stored in checkpoints.
        """

    @abc.abstractmethod
    def own_settings(self, group: ParamGroup) -> tuple[float, ...]:
        """The hyperparameters that the kernel reads from `OWN_SETTINGS` on. A bool becomes 0 or 1."""

    @staticmethod
    @abc.abstractmethod
    def make_kernel(element: ElementFormat, in_use: tuple[bool, ...]) -> UpdateKernel:
        """The kernel for one dtype, as a Python function for Numba. The module's docstring describes it.

        Args:
            element: How to read and write the values, the gradients and the state.
            in_use: For each of the `state_names`, whether it is not None. Branches on these cost nothing.
        """

    # What some rules override.

    def initial_state(self, group: ParamGroup) -> float:
        """The value that fills every state buffer before the first step."""
        return 0.0

    def step_entry(self, step: int) -> Tensor | int:
        """A count of steps, in the form that `optimizer.state` has it."""
        return torch.tensor(step, dtype=torch.float32)

    def why_unsupported(self, group: ParamGroup) -> str | None:
        """Why the kernel cannot do what `optimizer_class` does with these options, or None if it can."""
        if group.get("differentiable"):
            return f"this {self.optimizer_class.__name__} is differentiable"
        return None

    def skips_absent_rows(self, group: ParamGroup) -> bool:
        """Whether `optimizer_class` takes a sparse gradient, and leaves the rows that it lacks unchanged."""
        return False

    def sparse_update(self, group: ParamGroup, step: int) -> Update:
        """The update of the rows that a sparse gradient names. The other rows and their state stay."""
        return self.dense_update(group)

    # What follows from the above.

    def dense_update(self, group: ParamGroup) -> Update:
        """The update that `optimizer_class` makes with a parameter group and a dense gradient."""
        if self.implied_settings:
            group = {**self.implied_settings, **group}
        _check_betas(group)
        scale = -1 if group["maximize"] else 1
        settings = scale, group["lr"], group["weight_decay"], *self.own_settings(group)
        return Update(self.make_kernel, self.state_names(group), tuple(map(float, settings)))

    def optimizer_state(self, group: ParamGroup, step: int, buffers: Sequence[Tensor]) -> dict[str, Any]:
        """What `optimizer.state[parameter]` holds after `step` steps, given its state buffers in order."""
        names = self.dense_update(group).state_names
        state = {name: buffer for name, buffer in zip(names, buffers, strict=False) if name}
        if not self.has_step:
            return state if step else {}
        return {"step": self.step_entry(step), **state} if state else {}

    def with_defaults(self, settings: ParamGroup) -> dict[str, Any]:
        """Check plain hyperparameters as `optimizer_class` does, and add its defaults for the others.

        Raises:
            TypeError: One is unknown, or is not a number.
            ValueError: One is out of range, or the kernel does not support it.
        """
        _check_betas(settings)
        # Adding parameters would import torch.compile, which takes a second.
        overrides = {"add_param_group": lambda *_: None}
        without_parameters = type(self.optimizer_class.__name__, (self.optimizer_class,), overrides)
        defaults = without_parameters([{}], **settings).defaults
        complete = {name: value for name, value in defaults.items() if name not in IMPLEMENTATION_OPTIONS}
        for name, value in complete.items():  # PyTorch leaves some unchecked until its first step.
            numbers = value if name == "betas" else [value]
            if not all(isinstance(number, int | float) for number in numbers):
                raise TypeError(f"{name} must be a number or a bool, not {value!r}.")
        if reason := self.why_unsupported(complete):
            raise ValueError(f"The optimizer {self.name!r} cannot be used, because {reason}.")
        return complete


@helper
def effective_gradient(gradient: Any, scale: Any, value: Any, weight_decay: Any) -> Any:
    """The scaled gradient plus the L2 penalty's. Without a penalty, an infinite value makes no NaN."""
    return gradient * scale + weight_decay * value if weight_decay != 0 else gradient * scale


def _check_betas(group: ParamGroup) -> None:
    """PyTorch ignores any after the second, which would move a kernel's other settings."""
    if "betas" in group and len(group["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, not {group['betas']!r}.")


@functools.cache
def _specialise(
    make_kernel: Callable[..., UpdateKernel], dtype: torch.dtype, in_use: tuple[bool, ...]
) -> UpdateKernel:
    # Testing for NaN when rounding would cost a fifth of Adam's time. It is not needed: a NaN that comes of
    # arithmetic on bfloat16 values has no low bits set, so rounding leaves it as it is.
    element = half_format(dtype, checks_nan=False) if dtype is torch.bfloat16 else FORMATS[dtype]
    rule_class = make_kernel.__qualname__.split(".")[-2]
    return variant(make_kernel(element, in_use), rule_class, dtype_name(dtype), *map(int, in_use))


_compile = functools.cache(routine)
