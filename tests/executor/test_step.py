"""The step's graph: that it is what runs, what overlaps in it, and how it is shown."""

import copy
import json
import logging
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, made, network, plain_step
from support.waiting import eventually
from torch import nn, optim

import paceline
from paceline import MismatchError, PacelineError
from paceline.executor.grads import buckets
from paceline.executor.strategies.sharded import kernel

START = ["accumulate", "compute loss weights", "backward", "all-gather metadata"]
OPERATIONS = {
    "reduce": [*START, "finalize gradients", "clip", "reduce and update"],
    "all_reduce": [*START, "all-reduce bucket 0", "finalize gradients", "clip", "optimizer"],
    "parameter_server": [*START, "all-reduce bucket 0", "finalize gradients", "clip", "send", "recv"],
    "local_sgd": [*START, "finalize gradients", "clip", "begin round", "reduce and update", "outer step"],
}


def traced(executor, path):
    """This rank's spans. All ranks call it."""
    executor.trace(path)
    events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["pid"] == paceline.rank()]


@ranks.needs_shm
@pytest.mark.parametrize("strategy", OPERATIONS)
def test_the_graph_the_trace_and_pytorchs_profiler_show_the_same_operations(strategy, tmp_path):
    def main():
        model, _, executor = made(strategy=strategy, max_grad_norm=1)
        with torch.profiler.profile() as profile:
            executor.accumulate(model(X).mean())
            executor.step(model(X).mean())
        profiled = [event.name for event in profile.events() if event.name.startswith("paceline::")]
        assert [name.removeprefix("paceline::") for name in profiled] == OPERATIONS[strategy]
        spans = [span["name"] for span in traced(executor, tmp_path / "trace.json")]
        assert [name for name in spans if name != "data and forward"] == OPERATIONS[strategy]
        assert [operation.name for operation in executor.graph.operations] == OPERATIONS[strategy]
        assert executor.graph.dot().startswith("digraph")
        assert "backward(loss@0, loss weights@1, counts@1, local gradients@1" in str(executor.graph)
        executor.close()

    ranks.run(main)


def test_the_summary_names_the_slowest_rank(tmp_path):
    def main():
        model, _, executor = made()
        for _ in range(5):
            time.sleep(0.1 * (paceline.rank() == 1))
            executor.step(model(X).mean())
        assert [span["name"] for span in traced(executor, tmp_path / "trace.json")].count("backward") == 5
        return executor.summary()

    summary = ranks.run(main, ranks=3)[2]
    assert summary.startswith("5 steps on rank 2")
    assert "The others wait for rank 1" in summary


@pytest.mark.parametrize("env", [ranks.NO_SHM, ranks.on_hosts("ab")], ids=["no shared memory", "two hosts"])
def test_over_a_network_buckets_overlap_the_backward_pass(env, tmp_path):
    def main():
        buckets.BUCKET_BYTES = 1
        model, _, executor = made()
        hidden = model[:2](X)

        def wait_for_the_last_layers_buckets(_):
            eventually(lambda: "all-reduce bucket 1" in executor._context.timeline.seconds, seconds=20)

        hidden.register_hook(wait_for_the_last_layers_buckets)
        executor.step(model[2](hidden).mean())
        ends = {span["name"]: span["ts"] + span["dur"] for span in traced(executor, tmp_path / "trace.json")}
        assert ends["all-reduce bucket 0"] < ends["all-reduce bucket 1"] < ends["backward"]
        assert "all-reduce bucket 3" in ends

    ranks.run(main, env=env)


def test_over_a_network_training_goes_on_after_every_ranks_backward_pass_has_failed():
    def main():
        buckets.BUCKET_BYTES = 1
        alone, (model, _, executor) = network(), made(optim.SGD)
        for x, y in executor.batches([(X, Y)] * 5):
            hidden = model[:2](x)
            hidden.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                executor.step(model[2](hidden).mean())
            executor.step(F.cross_entropy(model(x), y))
            plain_step(optim.SGD(alone.parameters(), lr=0.1), F.cross_entropy(alone(X), Y))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

    ranks.run(main, ranks=3, env=ranks.on_hosts("aab"))


@ranks.needs_shm
@pytest.mark.parametrize("hosts", ["aaa", "aabb", "aba"])
def test_the_ranks_of_each_host_share_the_update_evenly(hosts):
    def main():
        lines, run = [], kernel.run
        kernel.run = lambda count, *rest: lines.append(count) or run(count, *rest)
        model, _, executor = made(model=nn.Linear(3, 4096, bias=False))
        executor.step(model(X).mean())
        return sum(lines) * kernel.CACHE_LINE / model.weight.nbytes

    fractions = ranks.run(main, ranks=len(hosts), env=ranks.on_hosts(hosts))
    assert fractions == [pytest.approx(1 / hosts.count(host), abs=0.01) for host in hosts]


@ranks.needs_shm
def test_the_optimizers_step_triggers_the_fused_update_at_the_rate_that_it_then_has():
    def main():
        alone, (model, optimizer, executor) = network(), made(optim.SGD)
        for rate, (x, y) in enumerate(executor.batches([(X, Y)] * 2), 1):
            executor.reduce(F.cross_entropy(model(x), y))
            torch.testing.assert_close(model.state_dict(), alone.state_dict())
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            plain_step(optim.SGD(alone.parameters(), lr=rate), F.cross_entropy(alone(X), Y))
            torch.testing.assert_close(model.state_dict(), alone.state_dict())
        return executor.strategy

    assert ranks.run(main) == ["reduce"] * 2


@ranks.needs_shm
def test_reduce_refuses_what_it_cannot_do_right():
    def main():
        model, optimizer, executor = made()
        executor.reduce(model(X).mean())
        with pytest.raises(PacelineError, match="still waits for its optimizer"):
            executor.step(model(X).mean())
        optimizer.param_groups[0]["lr"] = 1 + paceline.rank()
        with pytest.raises(MismatchError, match="lr of parameter group 0"):
            optimizer.step()
        with pytest.raises(PacelineError, match="shared by all ranks"):
            optimizer.step(lambda: model(X).mean().backward())
        torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)
        executor.close()
        optimizers = [optim.SGD(layer.parameters()) for layer in (model[0], model[2])]
        with pytest.raises(PacelineError, match="exactly one"):
            paceline.ParallelExecutor(model, optimizers).reduce(model(X).mean())

    ranks.run(main)


@ranks.needs_shm
@pytest.mark.parametrize("strategy", ["auto", "parameter_server"])
def test_after_reduce_a_gradient_that_is_not_in_grad_is_never_silently_skipped(strategy):
    def main():
        model, optimizer, executor = made(optim.SGD, strategy=strategy)
        executor.reduce(model(X).mean())
        with pytest.raises(PacelineError, match="give the executor max_grad_norm"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with pytest.raises(PacelineError, match="cannot be read or changed"):
            model[0].weight.grad.mul_(2)
        optimizer.zero_grad()
        with pytest.raises(PacelineError, match="cannot be read or changed"):
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)
        executor.reduce(model(X).mean())
        executor.close()
        return [parameter.grad for parameter in model.parameters()]

    assert ranks.run(main) == [[None] * 4] * 2


def test_a_wrapper_that_takes_no_step_hooks_trains_but_is_refused_by_reduce():
    class Wrapper(optim.Optimizer):
        def __init__(self, parameters, lr):
            inner = optim.SGD(parameters, lr)
            self.param_groups = inner.param_groups
            self.step = inner.step
            self.zero_grad = inner.zero_grad

    def main():
        assert_as_one_process(network, [(X, Y)] * 2, kind=Wrapper)
        model, _, executor = made(Wrapper)
        with pytest.raises(PacelineError, match="this Wrapper takes none"):
            executor.reduce(model(X).mean())

    ranks.run(main)


@pytest.mark.parametrize("strategy", ["auto", "all_reduce", "parameter_server"])
def test_reduce_in_a_closure_equals_one_process_with_clipping_accumulation_and_a_scheduler(strategy):
    def train(is_plain):
        model = nn.Sequential(network(), nn.BatchNorm1d(2)).double()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        batches = [(X[:size].double(), Y[:size]) for size in (8, 2, 5)]
        if not is_plain:
            executor = paceline.ParallelExecutor(model, optimizer, strategy=strategy, max_grad_norm=0.1)
            batches = executor.batches(batches)

        def closure(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            if is_plain:
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            else:
                executor.accumulate(loss)
                executor.reduce()

        for x, y in batches:
            optimizer.step(partial(closure, x, y))
            scheduler.step()
        return copy.deepcopy(model.state_dict())

    torch.testing.assert_close(ranks.run(lambda: train(is_plain=False), ranks=3), [train(is_plain=True)] * 3)


def test_it_logs_its_choices_only_when_asked():
    def main():
        records = []
        handler = logging.Handler()
        handler.emit = records.append
        logging.getLogger("paceline").addHandler(handler)
        made(optim.NAdam)
        assert records == []
        logging.getLogger("paceline").setLevel(logging.INFO)
        made(optim.NAdam)
        return "\n".join(record.getMessage() for record in records)

    for text in ranks.run(main):
        assert 'strategy "all_reduce": 4 parameters' in text
        assert "because NAdam is none of" in text
