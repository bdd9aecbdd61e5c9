"""How a program is run: as one function, or where heavy branches are independent, as strands on threads."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from paceline.csp.thread_state import Modes
from paceline.graph.chains import Chain, chains
from paceline.graph.scheduler import Scheduler
from paceline.graph.ssa import Graph, Operation
from paceline.program.ir import operators
from paceline.program.ir.aliasing import Access, Hazards, effects
from paceline.program.ir.nodes import NUMBER, Block, Form, Ref, Step, filled, names_in
from paceline.program.ir.operators import family
from paceline.program.ir.sizes import evaluated
from paceline.program.runtime import codegen
from paceline.program.runtime.codegen import Place, Routine
from paceline.util import thread_pool as pool

# Rough costs, in microseconds. They decide only whether threads are worth their hand-offs.
_CALL, _ELEMENT, _MULTIPLY_ADD = 2.0, 5e-4, 4e-5
_RUN_ON_THREADS, _STRAND = 1000.0, 15.0
_MIN_GAIN = 0.1
_MAX_THREADED_STEPS = 20_000
_UNKNOWN_SIZE = 16
_HEAVY = operators.PRODUCTS | operators.RECURRENT | {"einsum", "scaled_dot_product_attention"}


class Plan:
    """For one choice of results. `shared` is as for `Hazards`."""

    def __init__(self, block: Block, weights: Mapping[str, Place], shared: Mapping[str, str]) -> None:
        hazards = Hazards(block, shared)
        self._accesses = hazards.needed_for(names_in(block.results))
        self._block = replace(block, steps=[access.step for access in self._accesses])
        self._weights, self._forms = weights, block.forms()
        self._inputs = [name for name in block.inputs if name not in weights]
        self.changes_inputs = not hazards.written.isdisjoint(hazards.memory_of(self._inputs))
        self._in_order = codegen.of_block(self._block, weights)
        self._threaded: dict[tuple[int, ...], Callable[..., Any]] = {}

    def runner(self, threads: int, sizes: Mapping[str, int]) -> Callable[..., Any]:
        """The function of the inputs that is likely to be quickest at these sizes."""
        if threads == 1 or not self._may_use_threads:
            return self._in_order
        key = threads, *(size.bit_length() for size in sizes.values())
        if key not in self._threaded:
            self._threaded[key] = self._choose(threads, defaultdict(lambda: _UNKNOWN_SIZE, sizes))
        return self._threaded[key]

    @functools.cached_property
    def _may_use_threads(self) -> bool:
        """Batch norm in training may meet other ranks, which must all come to its layers in one order."""
        return len(self._accesses) <= _MAX_THREADED_STEPS and not any(
            family(step.op) == "batch_norm" and operators.arguments(step)["training"]
            for step in self._block.all_steps()
        )

    def _choose(self, threads: int, sizes: Mapping[str, int]) -> Callable[..., Any]:
        costs = [_cost(step, self._forms, sizes) for step in self._block.steps]
        found = chains(graph_of(self._accesses), costs)
        span = max([sum(costs) / threads, *(chain.remaining for chain in found)])
        if not is_worth_threads(sum(costs), span, len(found)):
            return self._in_order
        graph, addressees = self._weave(found)
        return partial(self._run, graph, addressees, threads)

    def _weave(self, found: list[Chain]) -> tuple[Graph, dict[str, list[int]]]:
        """Each strand has a mailbox, which it empties: a value lives until its last reader is done."""
        members = [[self._block.steps[position] for position in chain.members] for chain in found]
        wanted = [
            {name for step in steps for name in step.operands()} - {step.name for step in steps}
            for steps in members
        ]
        addressees = defaultdict(list)
        for index, names in enumerate([*wanted, set(names_in(self._block.results))]):
            for name in names - self._weights.keys():
                addressees[name].append(index)
        graph = Graph()
        for index, (chain, steps) in enumerate(zip(found, members, strict=True)):
            routine = Routine(self._forms, self._weights)
            for name in wanted[index] - self._weights.keys():
                routine.line(
                    f"{routine.expression(Ref(name))} = mail[{index}].pop({routine.expression(name)})"
                )
            for step in steps:
                routine.step(step)
                for other in addressees.get(step.name, ()):
                    key, value = routine.expression(step.name), routine.expression(Ref(step.name))
                    routine.line(f"mail[{other}][{key}] = {value}")
            after, run = tuple(map(str, chain.after)), routine.function(["mail"])
            graph.add(Operation(steps[0].name, run, after, (str(index),), round(chain.remaining)))
        return graph, dict(addressees)

    def _run(self, graph: Graph, addressees: dict[str, list[int]], threads: int, *inputs: Any) -> Any:
        if _is_intercepted():
            return self._in_order(*inputs)
        mail: list[dict[str, Any]] = [{} for _ in range(len(graph.nodes) + 1)]
        for name, value in zip(self._inputs, inputs, strict=True):
            for index in addressees.get(name, ()):
                mail[index][name] = value
        modes = Modes.current()
        Scheduler(graph, threads, start=lambda job: pool.start(partial(modes.run, job))).run(mail)
        for name in self._weights.keys() & names_in(self._block.results):
            home, key = self._weights[name]
            mail[-1][name] = home[key]
        return filled(self._block.results, mail[-1].__getitem__)


def is_worth_threads(total: float, span: float, chains: int) -> bool:
    return span + _RUN_ON_THREADS + _STRAND * chains < (1 - _MIN_GAIN) * total


def graph_of(accesses: Sequence[Access]) -> Graph:
    """An operation for each step. It takes a dict of values by name, and adds its own."""
    return Graph(
        Operation(step.op.removeprefix("aten."), partial(_perform, step), reads, writes)
        for step, reads, writes in accesses
    )


def _perform(step: Step, values: dict[str, Any]) -> None:
    operands = dict.fromkeys(step.operands(), Form(NUMBER, []))
    values[step.name] = codegen.of_block(Block(operands, [step], Ref(step.name)))(*map(values.get, operands))


def _cost(step: Step, forms: Mapping[str, list[Form]], sizes: Mapping[str, int]) -> float:
    if step.blocks:
        scopes = [(block.steps, block.forms()) for block in step.blocks]
        return max(sum(_cost(inner, known, sizes) for inner in steps) for steps, known in scopes)
    changed, viewed, _ = effects(step)
    if (viewed and not changed) or all(form.dtype == NUMBER for form in step.forms):
        return _CALL
    touched = [*step.forms, *(form for name in step.operands() for form in forms[name])]
    counts = [abs(math.prod(evaluated(size, sizes) for size in form.shape)) for form in touched]
    if family(step.op).startswith("conv"):
        return _CALL + _MULTIPLY_ADD * counts[0] * counts[2] / max(evaluated(touched[2].shape[0], sizes), 1)
    if family(step.op) in _HEAVY:  # For two matrices and their product, this root is m * n * k.
        return _CALL + _MULTIPLY_ADD * math.sqrt(math.prod(sorted(counts)[-3:]))
    return _CALL + _ELEMENT * max(counts)


def _is_intercepted() -> bool:
    """Whether something that only this thread has, such as a FLOP counter or checkpointing, must see all."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
    )
