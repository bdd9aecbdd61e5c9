"""Decides how a program is run: as one function, or on threads where heavy branches are independent."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from paceline._torch.module_state import TensorSlot
from paceline.graph.chains import chains
from paceline.program.ir import operators
from paceline.program.ir.aliasing import AliasAnalysis
from paceline.program.ir.nodes import Block, ProgramIR
from paceline.program.ir.signature import InputSignature
from paceline.program.ir.trees import referenced_names
from paceline.program.ir.weights import weight_aliases
from paceline.program.runtime import cost_model
from paceline.program.runtime.codegen import compile_block
from paceline.program.runtime.fetch import Fetch, block_returning
from paceline.program.runtime.memory_reuse import with_memory_reuse
from paceline.program.runtime.threaded import ThreadedRunner, dependency_graph

logger = logging.getLogger(__name__)

Runner = Callable[..., Any]  # It takes what `InputSignature.flatten` gives.

_MAX_CACHED = 256
_MAX_THREADED_STEPS = 20_000
_GUESSED_SIZE = 16  # For the cost of a size that depends on data.
_ARGUMENT_MEMORY = "inputs"  # One variable for all: a caller may pass a tensor twice, or views of one.


class Planner:
    """Makes the functions that run one program, and caches the plans behind them.

    Attributes:
        ir: The program.
        signature: What it takes.
        weight_slots: Where its module keeps each weight, by path.
    """

    def __init__(self, ir: ProgramIR, signature: InputSignature, weight_slots: dict[str, TensorSlot]) -> None:
        self.ir = ir
        self.signature = signature
        self.weight_slots = weight_slots
        self._plans: dict[tuple[Fetch | None, bool], ExecutionPlan] = {}

    def runner(
        self, inputs: Sequence[Tensor], fetch: Fetch | None, reuse_memory: bool, threads: int
    ) -> Runner:
        """The function for all inputs that have the shapes, dtypes and contiguity of these.

        Raises:
            ValueError: The inputs do not fit the program.
            KeyError: It has no value that `fetch` names.
        """
        sizes = self.signature.bind_sizes(inputs)
        plan = self.plan(fetch, reuse_memory)
        run = plan.runner(threads, sizes)
        if plan.mutates_inputs or all(tensor.is_contiguous() for tensor in inputs):
            return run
        return partial(_run_on_contiguous, run)

    def plan(self, fetch: Fetch | None, reuse_memory: bool) -> "ExecutionPlan":
        """The plan that gives the values in `fetch`, or with None the program's own results."""
        plan = self._plans.get((fetch, reuse_memory))
        if plan is None:
            aliases = self.input_aliases()
            block = self.ir.block if fetch is None else block_returning(self.ir, fetch, aliases)
            if reuse_memory:
                block = with_memory_reuse(block)
            weights = {name: self.weight_slots[path] for name, path in self.ir.weight_paths.items()}
            plan = ExecutionPlan(block, weights, aliases)
            add_to_cache(self._plans, (fetch, reuse_memory), plan)
        return plan

    def input_aliases(self) -> dict[str, str]:
        """For those inputs of the block that may overlap, one name for their common memory."""
        tensors = {path: slot.tensors[slot.key] for path, slot in self.weight_slots.items()}
        aliases = weight_aliases(self.ir, tensors)
        if len(self.signature.input_types) > 1:
            aliases |= dict.fromkeys(self.signature.input_types, _ARGUMENT_MEMORY)
        return aliases

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}}  # Generated functions cannot be pickled, and hold these weights.


class ExecutionPlan:
    """A block without its dead code, compiled for one thread, and for more when they are asked for.

    Args:
        block: The steps to run.
        weights: Where to find those of its inputs that are weights.
        input_aliases: As for `AliasAnalysis`.

    Attributes:
        mutates_inputs: Whether it may change an input that is not a weight.
    """

    def __init__(
        self, block: Block, weights: Mapping[str, TensorSlot], input_aliases: Mapping[str, str]
    ) -> None:
        aliasing = AliasAnalysis(block, input_aliases)
        argument_memory = aliasing.memory_of(name for name in block.inputs if name not in weights)
        self.mutates_inputs = not aliasing.written.isdisjoint(argument_memory)
        self._accesses = aliasing.live_accesses(referenced_names(block.results))
        self._block = replace(block, steps=[access.step for access in self._accesses])
        self._weights = weights
        self._run_serially = compile_block(self._block, weights)
        self._runners: dict[tuple[int, ...], Runner] = {}

    def runner(self, threads: int, sizes: Mapping[str, int]) -> Runner:
        """The function that is likely to be quickest at these free sizes, with at most `threads` threads."""
        if threads == 1 or not self._may_use_threads:
            return self._run_serially
        key = threads, *(size.bit_length() for size in sizes.values())  # Sizes within a factor of 2 share.
        if key not in self._runners:
            self._runners[key] = self._choose_runner(threads, sizes)
        return self._runners[key]

    @functools.cached_property
    def _may_use_threads(self) -> bool:
        """Batch norm in training may run collectives, which all ranks must reach in one order."""
        has_collectives = any(map(operators.is_training_batch_norm, self._block.all_steps()))
        return not has_collectives and len(self._accesses) <= _MAX_THREADED_STEPS

    def _choose_runner(self, threads: int, sizes: Mapping[str, int]) -> Runner:
        costs = cost_model.step_costs(self._block, defaultdict(lambda: _GUESSED_SIZE, sizes))
        step_chains = chains(dependency_graph(self._accesses), costs)
        serial_cost = sum(costs)
        critical_path = max((chain.remaining for chain in step_chains), default=0.0)
        parallel_cost = max(serial_cost / threads, critical_path)
        if not cost_model.is_worth_threads(serial_cost, parallel_cost, len(step_chains)):
            logger.debug("At sizes %s, a program's branches are too light for threads.", sizes)
            return self._run_serially
        logger.debug(
            "At sizes %s, a program runs as %d chains on %d threads.", sizes, len(step_chains), threads
        )
        return ThreadedRunner(self._block, self._weights, step_chains, threads, self._run_serially).run


def add_to_cache(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """Add an entry to a bounded cache, which starts afresh when it is full. Threads may share it."""
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value


def _run_on_contiguous(run: Runner, *inputs: Tensor) -> Any:
    """Tracing saw contiguous inputs, and the module may have asked about their strides."""
    return run(*[tensor.contiguous() for tensor in inputs])
