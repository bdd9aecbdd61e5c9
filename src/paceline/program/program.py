"""`Program`: a module captured as a list of ATen operations."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from paceline._torch.module_state import ConversionCheckedModule, attach_tensor
from paceline._torch.operators.active_modes import any_requires_grad, is_autocast_or_functorch_active
from paceline.cluster import cores
from paceline.graph.ssa import Graph
from paceline.program.ir import operators
from paceline.program.ir.aliasing import AliasAnalysis
from paceline.program.ir.nodes import ProgramIR, ProgramStep
from paceline.program.ir.signature import InputSignature
from paceline.program.ir.weights import ProgramWeight
from paceline.program.runtime.cuda_graph import CudaGraph
from paceline.program.runtime.fetch import fetchable_names
from paceline.program.runtime.plans import Planner, Runner, add_to_cache
from paceline.program.runtime.threaded import dependency_graph
from paceline.program.serialization import files


class Program(ConversionCheckedModule):
    """A module captured as a list of ATen operations, its steps. Make one with `capture` or `load`.

    It is an `nn.Module` with the captured module's parameters and `state_dict`. Any number of threads may
    run it at once.

    Attributes:
        threads: How many independent branches may run side by side. With None, it is the cores that
            PyTorch's own threads leave over: all of them after `torch.set_num_threads(1)`.
    """

    def __init__(self, ir: ProgramIR, weights: Mapping[str, ProgramWeight], threads: int | None) -> None:
        super().__init__()
        # An attribute here would hide a submodule of the same name, so these names are unlikely ones.
        self.captured_ir = ir
        self.input_signature = InputSignature(ir)
        self.threads = threads
        self.training = ir.training
        self._core_count = cores.usable()
        self._runners: dict[tuple, Runner] = {}
        self._is_persistent = {path: weight.is_persistent for path, weight in weights.items()}
        slots = {path: attach_tensor(self, path, *weight) for path, weight in weights.items()}
        self._planner = Planner(ir, self.input_signature, slots)
        self._has_parameters = any(True for _ in self.parameters())
        self._thread_count()  # Refuses a bad `threads` now, and not at the first call.

    @classmethod
    def capture(
        cls,
        module: nn.Module,
        example_inputs: Any,
        *,
        free_dims: Sequence[int] = (0,),
        threads: int | None = None,
    ) -> Self:
        """Trace a module with `torch.export`.

        Args:
            module: What to trace. Its train or eval mode is fixed in the program.
            example_inputs: A tensor, a tuple of arguments, or a dict of keyword arguments.
            free_dims: The dimensions along which the inputs' sizes may vary afterwards. All other sizes,
                the dtypes, and arguments that are not tensors are fixed.
            threads: The program's `threads`.

        Returns:
            A program that shares the module's weights.

        Raises:
            TypeError: `module` is not an `nn.Module`, or the example does not fit its `forward`.
            ValueError: The module does something that a program cannot hold, or an option is invalid.
        """
        from paceline.program.capture import tracing  # A process that only loads programs needs no tracer.

        ir, weights = tracing.capture(module, example_inputs, free_dims, instantiate=partial(cls, threads=1))
        return cls(ir, weights, threads)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, threads: int | None = None) -> Self:
        """Read a saved program onto the CPU. Nothing is unpickled, and no step is run.

        Args:
            path: A file that `save` wrote.
            threads: The program's `threads`.

        Returns:
            A program with weights of its own.

        Raises:
            OSError: The file cannot be read.
            PacelineError: It is damaged, is not a program, has a newer format, or has an operation that
                a file may not hold.
        """
        ir, weights = files.read(Path(path))
        return cls(ir, weights, threads)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps and the weights to one file, whole or not at all.

        Args:
            path: The file to create or replace.

        Raises:
            ValueError: The program has something that a file may not hold, such as a custom operator.
            OSError: The file cannot be written.
        """
        files.write(Path(path), self.captured_ir, self.named_weights())

    def forward(self, *args: Any, fetch: str | Sequence[str] | None = None, **kwargs: Any) -> Any:
        """Run the program.

        Args:
            *args: The module's arguments, as at the capture.
            fetch: One of `names`, or a list of them.
            **kwargs: Those of the module's arguments that are passed by name.

        Returns:
            The module's result; or with `fetch`, that value or a dict of those values. Each is as it was
            made, even if a later step changes it in place.

        Raises:
            TypeError: The arguments have another structure than at the capture.
            ValueError: A dtype, a size or an argument that the capture fixed is different.
            KeyError: `fetch` names no value of the program.
        """
        inputs = self.input_signature.flatten(args, kwargs)
        if fetch is not None and not isinstance(fetch, str):
            fetch = tuple(fetch)
        records_grad = torch.is_grad_enabled() and (self._has_parameters or any_requires_grad(inputs))
        reuse_memory = not (records_grad or is_autocast_or_functorch_active())

        # The key has all that the inputs' checks and the choice of a runner depend on.
        traits: list[Any] = [fetch, reuse_memory, self.threads or -torch.get_num_threads()]
        for tensor in inputs:
            traits += tensor.shape, tensor.dtype, tensor.is_contiguous()
        key = tuple(traits)
        run = self._runners.get(key)
        if run is None:
            run = self._planner.runner(inputs, fetch, reuse_memory, self._thread_count())
            add_to_cache(self._runners, key, run)
        return run(*inputs)

    def cuda_graph(self, *args: Any, **kwargs: Any) -> CudaGraph:
        """Record the program as a CUDA graph, in the present grad mode.

        Args:
            *args: Arguments like those of the calls to come, with their tensors on a GPU.
            **kwargs: Those that are passed by name.

        Returns:
            A callable that takes what the program takes, and replays it with one launch.

        Raises:
            ValueError: An input is not on a GPU; or the program changes an input, returns a number, or has
                a step that the host must wait for.
        """
        return CudaGraph(self, self._planner, self.input_signature.flatten(args, kwargs))

    @property
    def names(self) -> list[str]:
        """What can be fetched: each value, and each submodule that gave one tensor."""
        return fetchable_names(self.captured_ir)

    @property
    def graph(self) -> Graph:
        """The steps in SSA form, with the edges that order them."""
        return dependency_graph(AliasAnalysis(self.captured_ir.block, self._planner.input_aliases()).accesses)

    def named_weights(self) -> dict[str, ProgramWeight]:
        """The current parameters, buffers and constants, by path."""
        return {
            path: ProgramWeight(slot.tensors[slot.key], self._is_persistent[path])
            for path, slot in self._planner.weight_slots.items()
        }

    def train(self, mode: bool = True) -> Self:
        """Change nothing, since the capture fixed the mode. Warns if the other mode would differ."""
        ir = self.captured_ir
        if mode != ir.training and any(map(_depends_on_mode, ir.block.all_steps())):
            captured = "train" if ir.training else "eval"
            message = f"This program stays in {captured} mode, in which it was captured. Capture it again."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self

    def __str__(self) -> str:
        module_paths = {name: path for path, name in reversed(self.captured_ir.module_outputs.items())}
        lines = self.captured_ir.block.lines(module_paths)
        return "\n    ".join([f"program({self.input_signature}):", *lines])

    def __repr__(self) -> str:
        return f"<Program({self.input_signature}) of {len(self.captured_ir.block.steps)} steps>"

    def _repr_svg_(self) -> str | None:
        return self.graph._repr_svg_()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runners": {}}

    def _check_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        for dtype in {weight.tensor.dtype for weight in self.named_weights().values()}:
            if convert(torch.empty(0, dtype=dtype)).dtype != dtype:
                raise ValueError("A program's dtypes are fixed. Convert the module, and capture it again.")

    def _thread_count(self) -> int:
        if self.threads is None:
            return max(1, self._core_count // torch.get_num_threads())
        if type(self.threads) is not int or self.threads < 1:
            raise ValueError(f"threads must be a positive int or None, not {self.threads!r}.")
        return self.threads


def _depends_on_mode(step: ProgramStep) -> bool:
    if not operators.is_operator(step.op):
        return False
    return not {"train", "training"}.isdisjoint(operators.named_arguments(step))
