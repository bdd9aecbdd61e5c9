import contextlib
import subprocess
import sys
import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from paceline.kernels.overrides import counted, replaced

ONE = torch.ones(1, 1)


def plus(amount):
    return replaced({"mm": lambda original, a, b: original(a, b) + amount})


def product(_=None):
    return torch.mm(ONE, ONE).item()


def test_blocks_compose_and_end_in_any_order():
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(plus(10))
    second.enter_context(plus(100))
    assert product() == 111
    first.close()
    assert product() == 101
    second.close()
    assert product() == 1


def test_an_unknown_operator_changes_nothing():
    with (
        pytest.raises(RuntimeError, match="no_such_operator"),
        replaced({"mm": pytest.fail, "no_such_operator": pytest.fail}),
    ):
        pass
    assert product() == 1


def test_overloads_and_keywords():
    with replaced(
        {"sum.dim_IntList": lambda original, *arguments, **options: -original(*arguments, **options)}
    ):
        result = ONE.sum(0, keepdim=True, dtype=torch.float64)
    torch.testing.assert_close(result, -ONE.double())


def test_layers_above_see_an_ordinary_kernel():
    with plus(10):
        assert torch.func.grad(lambda a: torch.mm(a, ONE).sum())(ONE).item() == 11
        with torch.autocast("cpu"):
            assert torch.mm(ONE, ONE).dtype is torch.bfloat16
        with torch.inference_mode():
            assert product() == 11
        with FlopCounterMode(display=False) as counter:
            assert product() == 11
        assert counter.get_total_flops() == 2
    with replaced({"mm": pytest.fail}), FakeTensorMode():
        assert torch.mm(torch.ones(2, 3), torch.ones(3, 4)).shape == (2, 4)


def test_torch_function_modes_do_not_see_inside():
    with replaced({"mm": lambda original, a, b: torch.zeros(1, 1)}), torch.device("meta"):
        a = torch.ones(1, 1, device="cpu", requires_grad=True)
        assert torch.autograd.grad(torch.mm(a, ONE), a, ONE)[0].device.type == "cpu"


def test_dynamo_does_not_trace_a_replacement():
    operators = []

    def backend(graph, _):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    @torch.compiler.disable(recursive=False)
    def eager(a):
        return torch.mm(a, a)

    with replaced({"mm": lambda original, a, b: original(a, b).cosh()}):
        result = torch.compile(lambda a: eager(torch.mm(a, a)) + 1, backend=backend)(ONE)
    torch.testing.assert_close(result, ONE.cosh().square().cosh() + 1)
    assert operators
    assert "cosh" not in operators


def test_a_forked_loader_worker_inherits_it():
    with plus(10):
        assert list(DataLoader([0], collate_fn=product, num_workers=1)) == [11]


def test_a_block_may_end_while_another_thread_is_inside_the_kernel():
    inside, ended, results = threading.Event(), threading.Event(), []

    def wait(original, a, b):
        inside.set()
        ended.wait()
        return original(a, b) + 10

    thread = threading.Thread(target=lambda: results.append(product()))
    with replaced({"mm": wait}):
        thread.start()
        inside.wait()
    with plus(100):
        ended.set()
        thread.join()
    assert results == [11]


@pytest.mark.slow
def test_blocks_may_begin_and_end_while_other_threads_call_the_operator():
    """A thread that waits for the GIL inside a registration must not find it freed."""
    script = """
import sys, threading, torch
from paceline.kernels.overrides import replaced
sys.setswitchinterval(1e-4)
torch.set_num_threads(1)
a, results, done = torch.ones(64, 64), set(), threading.Event()

def multiply():
    while not done.is_set():
        results.add(torch.mm(a, a)[0, 0].item())

threads = [threading.Thread(target=multiply) for _ in range(2)]
for thread in threads:
    thread.start()
for _ in range(3000):
    with replaced({"mm": lambda original, a, b: original(a, b) + 1}):
        pass
done.set()
for thread in threads:
    thread.join()
assert 64 in results and results <= {64, 65}
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_counted_setting_is_made_and_undone_once():
    events = []

    @counted
    @contextlib.contextmanager
    def setting():
        events.append("set")
        yield
        events.append("reset")

    with pytest.raises(KeyError), setting():
        with setting():
            pass
        assert events == ["set"]
        raise KeyError
    assert events == ["set", "reset"]
