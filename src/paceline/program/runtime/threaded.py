"""Runs the independent branches of a block side by side, on the graph engine."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from paceline._torch.module_state import TensorSlot
from paceline._torch.operators.active_modes import are_operations_intercepted
from paceline.csp.thread_state import Modes
from paceline.graph.chains import Chain
from paceline.graph.scheduler import Scheduler
from paceline.graph.ssa import Graph, Operation
from paceline.program.ir.aliasing import StepAccess
from paceline.program.ir.nodes import NUMBER, Block, ProgramStep, ValueType
from paceline.program.ir.trees import ValueRef, referenced_names, substitute
from paceline.program.runtime.codegen import FunctionBuilder, compile_block
from paceline.util import thread_pool


def dependency_graph(accesses: Sequence[StepAccess]) -> Graph:
    """A graph with an operation for each step, which takes the step's operands and gives its value."""
    graph = Graph()
    for step, reads, writes in accesses:
        operands = tuple(dict.fromkeys(step.operands()))
        operation = Operation(
            step.op.removeprefix("aten."),
            partial(_run_step, step, operands),
            arguments=operands,
            results=(step.name,),
            reads=reads,
            writes=writes,
        )
        graph.add(operation)
    return graph


def _run_step(step: ProgramStep, operands: Sequence[str], *values: Any) -> Any:
    inputs = dict.fromkeys(operands, ValueType(NUMBER, []))
    function = compile_block(Block(inputs=inputs, steps=[step], results=ValueRef(step.name)))
    return function(*values)


class ThreadedRunner:
    """Runs a block as a graph of chains, each of which is compiled to one function.

    Values pass between chains through `pending`, a list of dicts: each chain has one for its inputs, and a
    last one is for the results. A chain empties its own, so a value lives only until its last reader is done.
    As an operation's result, the scheduler would hold it until the end of the run.

    Args:
        block: The steps to run.
        weights: Where to find those of its inputs that are weights.
        chains: How the `dependency_graph` of its steps divides into chains.
        threads: How many chains may run at once.
        run_serially: Runs the same block on the caller's thread.
    """

    def __init__(
        self,
        block: Block,
        weights: Mapping[str, TensorSlot],
        chains: Sequence[Chain],
        threads: int,
        run_serially: Callable[..., Any],
    ) -> None:
        self._weights = weights
        self._threads = threads
        self._run_serially = run_serially
        self._results = block.results
        self._input_names = [name for name in block.inputs if name not in weights]
        result_names = set(referenced_names(block.results))
        self._returned_weights = weights.keys() & result_names

        steps_by_chain = [[block.steps[position] for position in chain.members] for chain in chains]
        inputs_by_chain = [_external_operands(steps) - weights.keys() for steps in steps_by_chain]
        readers = defaultdict(list)
        for index, names in enumerate([*inputs_by_chain, result_names - weights.keys()]):
            for name in names:
                readers[name].append(index)
        self._readers = dict(readers)  # For each value, the indices of the dicts that it goes to.

        value_types = block.value_types()
        self._graph = Graph()
        for index, (chain, steps) in enumerate(zip(chains, steps_by_chain, strict=True)):
            builder = FunctionBuilder(value_types, weights)
            operation = Operation(
                steps[0].name,
                self._compile_chain(builder, index, inputs_by_chain[index], steps),
                arguments=("pending",),
                reads=tuple(map(str, chain.after)),
                writes=(str(index),),
                priority=round(chain.remaining),
            )
            self._graph.add(operation)

    def run(self, *inputs: Any) -> Any:
        """The block's results, for those of its inputs that are not weights."""
        if are_operations_intercepted():
            return self._run_serially(*inputs)
        pending: list[dict[str, Any]] = [{} for _ in range(len(self._graph.nodes) + 1)]
        for name, value in zip(self._input_names, inputs, strict=True):
            for index in self._readers.get(name, ()):
                pending[index][name] = value
        modes = Modes.current()
        scheduler = Scheduler(
            self._graph, self._threads, start=lambda job: thread_pool.start(partial(modes.run, job))
        )
        scheduler.run({"pending": pending})
        results = pending[-1]
        for name in self._returned_weights:
            slot = self._weights[name]
            results[name] = slot.tensors[slot.key]
        return substitute(self._results, results.__getitem__)

    def _compile_chain(
        self, builder: FunctionBuilder, index: int, inputs: set[str], steps: list[ProgramStep]
    ) -> Callable[..., Any]:
        for name in inputs:
            variable = builder.expression(ValueRef(name))
            builder.add_line(f"{variable} = pending[{index}].pop({builder.expression(name)})")
        for step in steps:
            builder.add_step(step)
            for reader in self._readers.get(step.name, ()):
                variable = builder.expression(ValueRef(step.name))
                builder.add_line(f"pending[{reader}][{builder.expression(step.name)}] = {variable}")
        return builder.build(["pending"])


def _external_operands(steps: Sequence[ProgramStep]) -> set[str]:
    return {name for step in steps for name in step.operands()} - {step.name for step in steps}
