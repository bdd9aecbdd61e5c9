"""`Program`: a module captured as blocks of operations."""

import difflib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from paceline.cluster import cores
from paceline.graph.ssa import Graph
from paceline.program.ir import operators
from paceline.program.ir.aliasing import Hazards
from paceline.program.ir.nodes import NUMBER, Block, Description, Ref, Step
from paceline.program.ir.signature import Signature
from paceline.program.ir.weights import Weight, install, shared_memory
from paceline.program.runtime.cuda_graph import CudaGraph
from paceline.program.runtime.memory_reuse import reusing
from paceline.program.runtime.plans import Plan, graph_of
from paceline.program.serialization import files

Fetch = str | tuple[str, ...] | None
_MAX_REMEMBERED = 256
_INPUTS = "inputs"  # One memory for all: a caller may pass a tensor twice, or views of one.


class Program(nn.Module):
    """Make one with `capture` or `load`. Any number of threads may run it at once.

    `threads` is how many branches may run side by side. With None, it is the cores that PyTorch's own threads
    leave over: all of them after `torch.set_num_threads(1)`.
    """

    def __init__(self, description: Description, weights: Mapping[str, Weight], threads: int | None) -> None:
        super().__init__()
        self.description, self.signature, self.threads = description, Signature(description), threads
        self.training, self._cores = description.training, cores.usable()
        self._plans: dict[tuple[Fetch, bool], Plan] = {}
        self._runners: dict[tuple, Callable[..., Any]] = {}
        self._states = {path: weight.is_state for path, weight in weights.items()}
        self._places = install(self, weights)
        self._has_parameters = any(True for _ in self.parameters())
        self._thread_count()

    @classmethod
    def capture(
        cls,
        module: nn.Module,
        example_inputs: Any,
        *,
        free_dims: Sequence[int] = (0,),
        threads: int | None = None,
    ) -> Self:
        """Trace `module` on a tensor, a tuple of arguments or a dict of keyword arguments.

        The inputs' sizes along `free_dims` may vary afterwards. The program shares the module's weights.
        """
        from paceline.program.capture.tracing import (
            capture,  # A process that only loads programs needs no tracer.
        )

        return cls(*capture(module, example_inputs, free_dims, partial(cls, threads=1)), threads)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, threads: int | None = None) -> Self:
        """Read what `save` wrote. Nothing is unpickled, and a damaged file is a `PacelineError`."""
        return cls(*files.read(Path(path)), threads)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all."""
        files.write(Path(path), self.description, self.named_weights())

    def forward(self, *args: Any, fetch: str | Sequence[str] | None = None, **kwargs: Any) -> Any:
        """The module's result; or the value named by `fetch`, or a dict of those named in a list."""
        tensors = self.signature.tensors(args, kwargs)
        wanted = fetch if fetch is None or isinstance(fetch, str) else tuple(fetch)
        may_reuse = self._may_reuse(tensors)
        key: list[Any] = [wanted, may_reuse, self.threads or -torch.get_num_threads()]
        for tensor in tensors:
            key += tensor.shape, tensor.dtype, tensor.is_contiguous()
        if (run := self._runners.get(known := tuple(key))) is None:
            run = _remember(self._runners, known, self._runner(wanted, may_reuse, tensors))
        return run(*tensors)

    def cuda_graph(self, *args: Any, **kwargs: Any) -> CudaGraph:
        """Record this program for inputs like these, in the present grad mode, to replay in one launch."""
        return CudaGraph(self, args, kwargs)

    @property
    def names(self) -> list[str]:
        """What can be fetched: each value, and each submodule that gave one tensor."""
        return [*self.description.block.forms(), *self.description.modules]

    @property
    def graph(self) -> Graph:
        """The steps in SSA form, with the edges that order them."""
        return graph_of(Hazards(self.description.block, self._shared_memory()).accesses)

    def named_weights(self) -> dict[str, Weight]:
        return {path: Weight(home[key], self._states[path]) for path, (home, key) in self._places.items()}

    def train(self, mode: bool = True) -> Self:
        if mode != self.description.training and any(
            map(_depends_on_mode, self.description.block.all_steps())
        ):
            captured = "train" if self.description.training else "eval"
            message = f"This program stays in {captured} mode, in which it was captured. Capture it again."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self

    def __str__(self) -> str:
        modules = {name: path for path, name in reversed(self.description.modules.items())}
        lines = self.description.block.lines(modules)
        return "\n    ".join([f"program({self.signature}):", *lines])

    def __repr__(self) -> str:
        return f"<Program({self.signature}) of {len(self.description.block.steps)} steps>"

    def _repr_svg_(self) -> str | None:
        return self.graph._repr_svg_()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plans": {}, "_runners": {}}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for dtype in {weight.tensor.dtype for weight in self.named_weights().values()}:
            if fn(torch.empty(0, dtype=dtype)).dtype != dtype:
                raise ValueError("A program's dtypes are fixed. Convert the module, and capture it again.")
        return super()._apply(fn, recurse)

    def _thread_count(self) -> int:
        if self.threads is None:
            return max(1, self._cores // torch.get_num_threads())
        if type(self.threads) is not int or self.threads < 1:
            raise ValueError(f"threads must be a positive int or None, not {self.threads!r}.")
        return self.threads

    def _may_reuse(self, tensors: Sequence[Tensor]) -> bool:
        if torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
            return False
        return not torch.is_grad_enabled() or not (
            self._has_parameters or torch._C._any_requires_grad(tensors)
        )

    def _runner(
        self, fetch: Fetch, may_reuse: bool, tensors: Sequence[Tensor], threads: int = 0
    ) -> Callable[..., Any]:
        sizes = self.signature.sizes(tensors)
        if (plan := self._plans.get((fetch, may_reuse))) is None:
            block = self.description.block if fetch is None else self._fetching(fetch)
            places = {name: self._places[path] for name, path in self.description.weights.items()}
            plan = Plan(reusing(block) if may_reuse else block, places, self._shared_memory())
            _remember(self._plans, (fetch, may_reuse), plan)
        run = plan.runner(threads or self._thread_count(), sizes)
        is_direct = plan.changes_inputs or all(tensor.is_contiguous() for tensor in tensors)
        return run if is_direct else partial(_on_copies, run)

    def _shared_memory(self) -> dict[str, str]:
        shared = dict.fromkeys(self.signature.forms if len(self.signature.forms) > 1 else (), _INPUTS)
        return shared | shared_memory(self.description, self.named_weights())

    def _fetching(self, fetch: str | tuple[str, ...]) -> Block:
        """The block that gives these values, each as it was before any later step changed it in place."""
        block, forms = self.description.block, self.description.block.forms()
        names = {
            name: self.description.modules.get(name, name)
            for name in ([fetch] if isinstance(fetch, str) else fetch)
        }
        for name in names.values():
            if name not in forms:
                near = difflib.get_close_matches(str(name), self.names)
                advice = f"Is it {' or '.join(map(repr, near))}?" if near else "See its .names, or print it."
                raise KeyError(f"The program has no value {name!r}. {advice}")
        hazards, chosen = Hazards(block, self._shared_memory()), set(names.values())
        copies, changed_later, steps = dict[str, str](), set[str](), list[Step]()

        def keep(name: str) -> None:
            is_tensor = len(forms[name]) == 1 and forms[name][0].dtype != NUMBER
            if name in chosen and is_tensor and not changed_later.isdisjoint(hazards.memory_of([name])):
                copies[name] = f"copy of {name}"
                steps.append(Step(copies[name], "aten.clone.default", [Ref(name)], forms=forms[name]))

        for step, _, writes in reversed(hazards.accesses):
            keep(step.name)
            steps.append(step)
            changed_later.update(writes)
        for name in block.inputs:
            keep(name)
        results = {asked: Ref(copies.get(name, name)) for asked, name in names.items()}
        return replace(
            block, steps=steps[::-1], results=results[fetch] if isinstance(fetch, str) else results
        )


def _on_copies(run: Callable[..., Any], *tensors: Tensor) -> Any:
    """Tracing saw contiguous inputs, and the module may have asked about their strides."""
    return run(*[tensor.contiguous() for tensor in tensors])


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _MAX_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


def _depends_on_mode(step: Step) -> bool:
    return operators.is_operator(step.op) and not {"train", "training"}.isdisjoint(operators.arguments(step))
