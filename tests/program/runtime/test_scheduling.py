"""Steps run in any order that the graph allows, on threads where that pays."""

import contextlib
import random
import threading
import weakref

import pytest
import torch
from support.programs import captured, two_branches
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from paceline import Program, parallel_for
from paceline._torch.operators import active_modes, op_schemas
from paceline.graph.scheduler import Scheduler
from paceline.program.ir.trees import substitute
from paceline.program.runtime import dispatch

F = nn.functional
# Each takes two matrices of (rows, 4), and gives one: a new tensor, a view, or an operand that it changed.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: torch.sin(a) * 2 - 1,
    lambda a, b: a.clone(),
    lambda a, b: a + torch.rand_like(b),
    lambda a, b: a + b.sum(0),
    lambda a, b: a.t().t(),
    lambda a, b: a.unflatten(1, (2, 2)).flatten(1),
    lambda a, b: F.dropout(a, 0.5, training=False),
    lambda a, b: a.type_as(b).float(),
    lambda a, b: torch.einsum("ij->ij", a),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.cos()),
    lambda a, b: (a[:, 1].fill_(3), b)[1],
    lambda a, b: (a.chunk(2, 1)[1].copy_(b[:, :2].clone()), a)[1],
    lambda a, b: F.relu(a, inplace=True),
    lambda a, b: torch.no_grad()(torch.Tensor.neg_)(a),
]


def random_function(generator):
    script = [(generator.choice(OPERATIONS), generator.random(), generator.random()) for _ in range(24)]

    def fn(*values):
        values = list(values)
        for operation, *picks in script:
            values.append(operation(*(values[int(pick * len(values))] for pick in picks)))
        return values[2::3]

    return fn


def in_a_random_order(program, generator, inputs):
    """Of all that the graph's edges allow."""
    values, left = (
        dict(zip(program.input_signature.input_types, inputs, strict=True)),
        list(program.graph.nodes),
    )
    while left:
        pending = {outcome for node in left for outcome in (node, *node.outputs)}
        ready = [node for node in left if pending.isdisjoint([*node.inputs, *node.replaced, *node.readers])]
        left.remove(node := generator.choice([ready[-1], generator.choice(ready)]))
        (result,) = node.operation.results
        values[result] = node.operation.run(*map(values.get, node.operation.arguments))
    return substitute(program.captured_ir.block.results, values.get)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 20))]
)
def test_any_schedule_gives_the_eager_values(seed, always_threads):
    generator = random.Random(seed)
    fn = random_function(generator)
    program = captured(fn, torch.randn(3, 4), torch.randn(3, 4), threads=3)
    ways = [program, lambda *inputs: in_a_random_order(program, generator, inputs)] * 3

    def outcome(run, is_aliased):
        torch.manual_seed(seed)
        first, second = torch.randn(5, 4), torch.randn(5, 4)
        inputs = first, first if is_aliased else second
        return run(*inputs), inputs

    for is_aliased in (False, True):
        for run in ways:
            assert_close(outcome(run, is_aliased), outcome(fn, is_aliased), rtol=0, atol=0)


def test_a_scheduler_runs_a_programs_graph_and_passes_values_along_its_edges():
    program = captured(lambda x: (x * x).relu_() + x.cos(), torch.randn(3), threads=1)
    x = torch.randn(5)
    values = dict.fromkeys(program.input_signature.input_types, x)
    with contextlib.closing(Scheduler(program.graph, threads=2)) as scheduler:
        scheduler.run(values)
    assert_close(values["add"], x * x + x.cos())


def test_threads_see_the_callers_modes_and_callers_do_not_see_each_other(always_threads):
    module = two_branches().eval()
    program = Program.capture(module, torch.randn(2, 4), threads=2)
    batches = [torch.randn(rows, 4) for rows in range(8)]
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(parallel_for(batches, program), list(map(module, batches)))
    with FlopCounterMode(display=False) as counter:
        program(batches[3])
    assert counter.get_total_flops() == 2 * 2 * 3 * 4 * 8


def test_only_heavy_branches_get_threads_and_they_run_side_by_side(monkeypatch):
    program = captured(lambda x: x.sin() + x.cos(), torch.randn(2, 64), threads=2)
    real = dispatch.callable_for
    threads = []
    barrier = threading.Barrier(2, timeout=60)

    def record_thread(x):
        threads.append(threading.current_thread())
        if len(x) > 2:
            barrier.wait()
        return x

    monkeypatch.setattr(
        dispatch, "callable_for", lambda step: record_thread if step.name in ("sin", "cos") else real(step)
    )
    program(torch.zeros(2, 64))
    program(torch.zeros(200_000, 64))
    assert threads[:2] == [threading.current_thread()] * 2 and threads[2] is not threads[3]


@pytest.mark.parametrize("threads", [1, 2])
def test_temporaries_are_released_early(threads, always_threads, monkeypatch):
    def fn(x):
        for _ in range(10):
            x = x.sin() + x.cos()
        return x

    made, alive, real = [], [], dispatch.callable_for

    def watched(step):
        def run(*args):
            alive.append(len({id(each()) for each in made if each() is not None}))
            made.append(weakref.ref(value := real(step)(*args)))
            return value

        return run

    monkeypatch.setattr(dispatch, "callable_for", watched)
    captured(fn, torch.randn(2), threads=threads)(torch.randn(2))
    assert len(alive) == 30 and max(alive) <= 2


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_a_program_is_right_without_the_private_api_that_only_speeds_it_up(
    monkeypatch, always_threads, grad_mode
):
    for api in (op_schemas.DIRECT_CALLS, active_modes.TRANSFORMS, active_modes.MODE_STACKS):
        monkeypatch.setitem(vars(api), "is_available", False)
    module = two_branches().eval()
    x = torch.randn(5, 4)
    program = Program.capture(module, x, threads=2)
    with grad_mode():
        assert_close(program(x), module(x), rtol=0, atol=0)
