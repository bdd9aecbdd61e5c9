"""Captured programs against the modules that they came from."""

import copy
import itertools
import pickle
import random
import threading
import weakref

import pytest
import torch
from support.programs import Assorted, Function, assorted_inputs, captured
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from paceline import Program, parallel_for
from paceline.program.ir import operators
from paceline.program.ir.nodes import Ref, Step, filled
from paceline.program.runtime.memory_reuse import reusing

F = nn.functional
# Each takes two matrices of (rows, 4), and gives one: a new tensor, a view, or an operand that it changed.
MOVES = [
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
    script = [(generator.choice(MOVES), generator.random(), generator.random()) for _ in range(24)]

    def fn(*values):
        values = list(values)
        for move, *picks in script:
            values.append(move(*(values[int(pick * len(values))] for pick in picks)))
        return values[2::3]

    return fn


def in_a_random_order(program, generator, inputs):
    """Of all that the graph's edges allow."""
    values, left = dict(zip(program.signature.forms, inputs, strict=True)), list(program.graph.nodes)
    while left:
        pending = {outcome for node in left for outcome in (node, *node.outputs)}
        ready = [node for node in left if pending.isdisjoint([*node.inputs, *node.replaced, *node.readers])]
        left.remove(node := generator.choice([ready[-1], generator.choice(ready)]))
        node.operation.run(values)
    return filled(program.description.block.results, values.get)


@pytest.mark.parametrize("seed", range(20))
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


@pytest.fixture(scope="module")
def assorted():
    module = Assorted()
    return Program.capture(copy.deepcopy(module), assorted_inputs(3)), module


@pytest.mark.parametrize("sign", [1, -1])
def test_control_flow_state_and_gradients(assorted, sign):
    program, module = copy.deepcopy(assorted)
    for each in (program, module):
        each(*assorted_inputs(5, sign))["y"].square().sum().backward()
    with torch.no_grad():
        assert_close(result := program(*assorted_inputs(2, sign)), module(*assorted_inputs(2, sign)))
    assert not result["y"].requires_grad
    assert_close(program.state_dict(), module.state_dict())
    assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (program, module)))


def branches():
    left, right = (nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(inplace=True)) for _ in range(2))
    return Function(lambda self, x: self.left(x) * self.right(x), left=left, right=right)


@pytest.mark.parametrize("threads", [1, 2])
def test_training_a_program_trains_its_module_as_eager_would(threads, always_threads):
    module, x = branches(), torch.randn(6, 4)
    plain, program = copy.deepcopy(module), Program.capture(module, x[:1], threads=threads)
    for each in (plain, program):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(each.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (each(x).sum() + checkpoint(each, x, use_reentrant=False).sum()).backward()
            optimizer.step()
    assert_close(module.state_dict(), plain.state_dict())
    with pytest.warns(RuntimeWarning, match="stays in train mode"):
        program.eval()


def test_threads_see_the_callers_modes_and_callers_do_not_see_each_other(always_threads):
    module = branches().eval()
    program = Program.capture(module, torch.randn(2, 4), threads=2)
    batches = [torch.randn(rows, 4) for rows in range(8)]
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(parallel_for(batches, program), list(map(module, batches)))
    with FlopCounterMode(display=False) as counter:
        program(batches[3])
    assert counter.get_total_flops() == 2 * 2 * 3 * 4 * 8


def test_only_heavy_branches_get_threads_and_they_run_side_by_side(monkeypatch):
    program = captured(lambda x: x.sin() + x.cos(), torch.randn(2, 64), threads=2)
    real, threads, meeting = operators.function, [], threading.Barrier(2, timeout=60)

    def meet(x):
        threads.append(threading.current_thread())
        return (len(x) > 2 and meeting.wait(), x)[1]

    monkeypatch.setattr(
        operators, "function", lambda step: meet if step.name in ("sin", "cos") else real(step)
    )
    program(torch.zeros(2, 64)), program(torch.zeros(200_000, 64))
    assert threads[:2] == [threading.current_thread()] * 2 and threads[2] is not threads[3]


@pytest.mark.parametrize("threads", [1, 2])
def test_temporaries_are_released_early(threads, always_threads, monkeypatch):
    def fn(x):
        for _ in range(10):
            x = x.sin() + x.cos()
        return x

    made, alive, real = [], [], operators.function

    def watched(step):
        def run(*args):
            alive.append(len({id(each()) for each in made if each() is not None}))
            made.append(weakref.ref(value := real(step)(*args)))
            return value

        return run

    monkeypatch.setattr(operators, "function", watched)
    captured(fn, torch.randn(2), threads=threads)(torch.randn(2))
    assert len(alive) == 30 and max(alive) <= 2


def test_memory_is_reused_only_where_nothing_else_sees_it():
    def fn(self, x):
        shared = self.layer(x)
        return (shared.relu() + x).tanh() * shared.t().exp().t(), (x[:, :1] * 2 + x) / 3, x.exp() * 1j

    module, x = Function(fn, layer=nn.Linear(4, 4)), torch.randn(3, 4)
    program = Program.capture(module, x)
    reused = [step.name for step in reusing(program.description.block).steps if "_." in step.op]
    assert reused == ["add", "tanh", "mul", "div"]
    for mode in (torch.enable_grad(), torch.no_grad(), torch.autocast("cpu")):
        with mode:
            assert_close(program(x), module(x), rtol=0, atol=0)
    with torch.no_grad():
        assert_close(program(x, fetch=["relu", "add"])["relu"], module.layer(x).relu())


@pytest.mark.parametrize(("dims", "reuses"), [((), False), ((0,), False), (((0, 1),), False), ((-1,), True)])
def test_memory_is_not_reused_after_a_squeeze_that_may_drop_the_batch(dims, reuses):
    def fn(x):
        return x.squeeze(*dims).sin() + (x if dims == (0,) else x[:, 0])

    program, x = captured(fn, torch.randn(4, 1)), torch.randn(1, 1)
    assert_close(program(x), fn(x))
    assert (reusing(program.description.block) != program.description.block) == reuses


def test_fetch_gives_values_as_they_were_made():
    module, x = branches().eval(), torch.randn(50, 4)
    program = Program.capture(module, x)
    fetched = program(x, fetch=["left.0", "right", "mul", "left.0"])
    assert_close(fetched, {"left.0": module.left[0](x), "right": module.right(x), "mul": module(x)})
    assert_close(program(x, fetch="linear"), fetched["left.0"])
    assert program(x, fetch=program.names).keys() == set(program.names)
    with pytest.raises(KeyError, match=r"no value 'linaer'\. Is it 'linear'"):
        program(x, fetch="linaer")


def test_printing_and_pictures(assorted):
    program = Program.capture(nn.Sequential(nn.Linear(4, 2, bias=False), nn.ReLU(True)), torch.randn(3, 4))
    assert str(program) == (
        "program(input: float32[batch, 4]):\n"
        "    linear = linear(input, p_0_weight)  # float32[batch, 2], from 0\n"
        "    relu_ = relu_(linear)  # float32[batch, 2], from 1\n"
        "    return relu_"
    )
    assert str(program.graph).endswith("relu_@1, linear@2 = relu_.default(linear@1)")
    assert "linear@2" in program.graph.dot() and "        block(" in str(assorted[0])


def test_inputs_that_do_not_fit_are_named(assorted):
    program, (x, extras) = pickle.loads(pickle.dumps(assorted[0])), assorted_inputs(4)
    for inputs, kind, message in [
        ((x,), TypeError, r"takes \(x, extras\)"),
        ((x.tolist(), extras), TypeError, "x must be a tensor, not list"),
        ((x.double(), extras), ValueError, r"x must be float32\[batch, 4\].* and is float64\[4, 4\]"),
        ((x[0], extras), ValueError, r"and is float32\[4\]"),
        ((x[:3], extras), ValueError, r"batch is 3\), and is float32\[4, 4\]"),
        ((x, {"bias": x}), TypeError, "keys"),
        ((x, extras | {"fill": 2.0}), ValueError, r"extras\['fill'\] was fixed at 0.5"),
    ]:
        with pytest.raises(kind, match=message):
            program(*inputs)
    assert program.calls == 0
    with pytest.raises(ValueError, match="dtypes are fixed"):
        program.double()
    assert program(extras=extras, x=x)["rest"][3] == 4


def test_a_branch_on_a_size_is_never_taken_wrongly():
    program = captured(lambda x: x + 1 if x.shape[0] % 5 and x.shape[0] < 12 else x, torch.zeros(3))
    assert program(torch.zeros(11)).sum() == 11
    for rows, condition in [(10, r"\(batch % 5\) != 0"), (13, "batch < 12")]:
        with pytest.raises(ValueError, match=condition):
            program(torch.zeros(rows))


@pytest.mark.parametrize(
    ("fn", "free_dims", "shapes"),
    [
        (torch.sin, (0,), [(1, 4), (5, 4)]),
        (torch.sin, (), [(1, 4)]),
        (torch.sin, (1,), [(1, 4), (1, 7)]),
        (lambda x: x.view(4) * 2, (0,), [(1, 4)]),
        (lambda x: x + 1 if x.shape[0] % 2 else x, (0,), [(1, 4)]),
    ],
)
def test_a_program_captured_on_one_row_takes_its_own_example(fn, free_dims, shapes):
    program = Program.capture(Function(lambda _, x: fn(x)), torch.randn(shapes[0]), free_dims=free_dims)
    for x in map(torch.randn, shapes):
        assert_close(program(x), fn(x))


def test_strided_inputs_and_failing_steps():
    def fn(x, ids):
        return x.add_(1).contiguous().view(-1)[ids]

    program, x = captured(fn, torch.zeros(3, 2), torch.tensor([0, 1])), torch.arange(8.0).view(2, 4).t()
    assert program(x, torch.tensor([1])) == 5 and x[0, 0] == 1
    with pytest.raises(IndexError) as raised:
        program(x, torch.tensor([8]))
    assert "In the program's step index = index.Tensor(view, [" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (x.contiguous().add_(1), x.reshape(-1).mul_(2), x.flatten().neg_()),
        lambda x, y: (x.contiguous(), x.add_(1), y * 2),
        lambda x, y: x.contiguous().add_(1).view(len(x), -1),
    ],
)
def test_a_strided_input_is_changed_only_where_the_module_changes_it(fn):
    def outcome(run):
        x = torch.arange(10.0).view(2, 5).t()
        return run(x, x), x

    assert_close(outcome(captured(fn, torch.zeros(3, 2), torch.zeros(3, 2))), outcome(fn))


def test_each_binding_computes_what_its_operator_does():
    x, y, compared = torch.rand(3, 3), torch.rand(3, 3), 0
    samples = {"Tensor": y, "Optional[Tensor]": y, "number": 0.25, "Optional[number]": 0.25, "int": 1}
    samples |= {
        "List[int]": [1, 0],
        "Optional[List[int]]": [1],
        "List[Tensor]": [x, y],
        "float": 0.0,
        "bool": False,
    }
    for name in sorted({each.partition(".")[0] for each in operators._BOUND}):
        for packet in filter(None, (getattr(torch.ops.aten, name + end, None) for end in ("", "_"))):
            for op in filter(
                operators.is_storable, (str(getattr(packet, each)) for each in packet.overloads())
            ):
                declared = [each for each in operators.overload(op)._schema.arguments if not each.kwarg_only]
                args = [samples.get(str(each.type), each.default_value) for each in declared]
                args[0] = x if args[0] is y else args[0]
                try:
                    expected = operators.overload(op)(*copy.deepcopy(args))
                except (RuntimeError, IndexError, TypeError, ValueError):
                    continue
                function = operators.function(
                    Step("", op, [Ref("") if a is x or a is y else a for a in args])
                )
                assert_close(function(*copy.deepcopy(args)), expected, equal_nan=True, msg=op)
                compared += 1
    assert compared > 200


def test_a_branch_on_a_batch_of_one_is_never_silently_the_other():
    class Branching(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return x * self.factor if x.shape[0] == 1 else x + x

    row, rows = torch.ones(1, 3), torch.ones(4, 3)
    assert torch.equal(Program.capture(Branching(2), rows)(row), 2 * row)
    assert torch.equal(Program.capture(Branching(3), row)(row), 3 * row)
    program = Program.capture(Branching(3), rows)
    assert torch.equal(program(rows[:2]), 2 * rows[:2])
    with pytest.raises(ValueError, match="holds only while"):
        program(row)


SMALL = list(itertools.product(range(3), repeat=2))


@pytest.mark.parametrize(
    ("fn", "accepted"),
    [
        (lambda x: x * 3 if x.shape[1] == 1 else x, {(0, 0), (0, 2), (1, 0), (1, 2), (2, 0), (2, 2)}),
        (lambda x: x * 3 if x.shape == (1, 1) else x, set(SMALL) - {(1, 1)}),
        (lambda x: x.cumsum(1) if x.shape[1] > 1 else x, {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x.mean() if x.numel() else x.sum(), {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x.mean(1) if x.shape[1] > 0 else x.sum(1), {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x * 3 if len(x) == 1 else x * 2, {(0, 0), (0, 1), (0, 2), (2, 0), (2, 1), (2, 2)}),
        (lambda x: x.mean(0) if len(x) else x.sum(0), {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x.softmax(1).view(x.shape), set(SMALL)),
    ],
)
def test_sizes_of_zero_and_one_give_the_modules_result_or_are_refused(fn, accepted):
    program = Program.capture(Function(lambda _, x: fn(x)), torch.zeros(4, 5), free_dims=(0, 1))
    for shape in SMALL:
        x = torch.randn(shape)
        if shape in accepted:
            assert_close(program(x), fn(x))
        else:
            with pytest.raises(ValueError, match="holds only while"):
                program(x)
