"""What the dispatcher knows of an operator, and the quickest ways to call one.

An *overload* is an object such as `torch.ops.aten.add.Tensor`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from paceline._torch.probe import PrivateApi

SCHEMAS = PrivateApi(
    "A program",
    "torch._ops:OpOverload.has_kernel_for_dispatch_key",
    "torch._C:_dispatch_has_kernel",
    "torch._C:DispatchKey.CompositeImplicitAutograd",
    probe=lambda: torch.ops.aten.add.Tensor._schema,
)
DIRECT_CALLS = PrivateApi(
    "Calling a program's operators directly",
    "torch._C:_VariableFunctions",
    "torch._C:_nn",
    "torch._C:TensorBase",
    probe=lambda: torch.ops.aten.add.Tensor._op,
)


class SchemaArgument(NamedTuple):
    """One argument of an operator."""

    name: str
    has_default: bool
    default: Any
    is_keyword_only: bool
    is_aliased: bool  # The schema marks it as `Tensor(a)`: the result may share its memory.
    is_written: bool  # The schema marks it as `Tensor(a!)`.


class OperatorSchema(NamedTuple):
    """An operator's signature."""

    arguments: tuple[SchemaArgument, ...]
    has_result: bool
    returns_sequence: bool  # It has several results, or its result is a list.


def is_overload(value: object) -> bool:
    """Whether `value` is an overload of an operator."""
    SCHEMAS.require()
    return isinstance(value, torch._ops.OpOverload)


@functools.cache
def schema_of(overload: Any) -> OperatorSchema:
    """The signature that `overload` declares."""
    SCHEMAS.require()
    arguments = tuple(
        SchemaArgument(
            name=argument.name,
            has_default=argument.has_default_value(),
            default=argument.default_value,
            is_keyword_only=argument.kwarg_only,
            is_aliased=bool(argument.alias_info),
            is_written=bool(argument.alias_info and argument.alias_info.is_write),
        )
        for argument in overload._schema.arguments
    )
    results = overload._schema.returns
    returns_sequence = len(results) > 1 or any(isinstance(result.type, torch.ListType) for result in results)
    return OperatorSchema(arguments, has_result=bool(results), returns_sequence=returns_sequence)


def has_kernel(overload: Any) -> bool:
    """Whether the dispatcher can run it. `torch.ops` also has TorchScript's builtins, such as `add.str`."""
    SCHEMAS.require()
    return torch._C._dispatch_has_kernel(overload.name())


def is_composite(overload: Any) -> bool:
    """Whether it is implemented by calling other operators."""
    SCHEMAS.require()
    return overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def python_binding(name: str) -> Callable[..., Any] | None:
    """The C function behind `torch.<name>`, `torch.nn.functional.<name>` or `Tensor.<name>`, or None."""
    if DIRECT_CALLS.is_available:
        for namespace in (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase):
            if binding := getattr(namespace, name, None):
                return binding
    return None


def unwrapped(overload: Any) -> Callable[..., Any]:
    """A callable that does what `overload` does, if possible without its Python frame."""
    return overload._op if DIRECT_CALLS.is_available else overload
