"""Tracing takes a free size to be 2 or more, so it misses a branch such as `if x.shape[0] == 1`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


@contextlib.contextmanager
def questions() -> Iterator[list[Any]]:
    """What a module's own code asks about sizes, where a size of 1 would get another answer."""
    asked, answer = list[Any](), torch.SymBool.__bool__

    def listen(question: Any) -> bool:
        truth, claim = answer(question), question.node.expr
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        if not is_ours and any(claim.subs(size, 1) == (not truth) for size in claim.free_symbols):
            asked.append(claim)
        return truth

    with mock.patch.object(torch.SymBool, "__bool__", listen):
        yield asked


def agree(module: nn.Module, program: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether both give the same for the example's first row."""
    batch = next(len(t) for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.dim())

    def first_row(tensor: Tensor) -> Tensor:
        return (tensor[:1] if tensor.shape[:1] == (batch,) else tensor).clone()

    def result(model: nn.Module) -> list[Any]:
        given, named = pytree.tree_map_only(Tensor, first_row, (args, kwargs))
        kept = [(buffer, buffer.clone()) for buffer in module.buffers()]
        with torch.no_grad(), torch.random.fork_rng():
            try:
                return _leaves(model(*given, **named))
            finally:
                for buffer, before in kept:
                    buffer.data.copy_(before)

    try:
        torch.testing.assert_close(result(program), result(module), equal_nan=True)
    except Exception:
        return False
    return True


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, dict | list | tuple):
        return [
            leaf
            for each in (result.values() if isinstance(result, dict) else result)
            for leaf in _leaves(each)
        ]
    return [result]
