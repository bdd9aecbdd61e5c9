"""The "parameter_server" strategy in step: the promise, with shares in the workers and with servers."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, made, network, plain_step
from support.servers import named_servers
from torch import nn, optim

import paceline
from paceline import PacelineError, ParallelExecutor

SERVED = {"strategy": "parameter_server"}


def test_values_cut_over_servers_tables_and_other_strides():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table, self.wide = nn.Embedding(40_000, 4, sparse=True), nn.Linear(32, 6000)
            self.convolution = nn.Conv2d(4, 8, 2).to(memory_format=torch.channels_last)
            self.scale = nn.Parameter(torch.tensor(0.5))

        def forward(self, ids):
            maps = self.convolution(self.table(ids).permute(0, 3, 1, 2))
            return self.wide(maps.flatten(1)) * self.scale

    def main():
        batches = [(torch.randint(20, (5, 3, 3)) * 1999, torch.randint(6000, [5])) for _ in range(3)]
        for kind in (optim.SGD, lambda p, lr: optim.Adagrad(p, lr, initial_accumulator_value=1)):
            assert_as_one_process(Mixed, batches, kind=kind, **SERVED)
        assert_as_one_process(Mixed, batches, kind=lambda p, lr: optim.SGD(p, lr, 0.9), **SERVED)

    with named_servers(2) as env:
        ranks.run(main, env=env)


def test_bfloat16_parameters_without_shared_memory():
    def main():
        batches = [(X.bfloat16(), Y)] * 3
        momentum = partial(optim.SGD, momentum=0.9)
        assert_as_one_process(lambda: network().bfloat16(), batches, kind=momentum, tolerance=0.01, **SERVED)

    ranks.run(main, env=ranks.NO_SHM)


def test_the_optimizer_shows_and_takes_the_servers_state():
    def main():
        alone, (model, optimizer, executor) = network(), made(**SERVED)
        oracle = optim.Adam(alone.parameters(), lr=0.1)

        def step():
            plain_step(oracle, F.cross_entropy(alone(X), Y))
            for x, y in executor.batches([(X, Y)]):
                executor.step(F.cross_entropy(model(x), y))

        assert optimizer.state_dict()["state"] == {}
        step()
        if paceline.rank() == 1:
            for seen in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
                torch.testing.assert_close(seen.state_dict()["state"], oracle.state_dict()["state"])
        oracle.state[alone[0].bias]["exp_avg"].mul_(3)
        optimizer.state[model[0].bias]["exp_avg"].mul_(3)
        step()
        oracle.state[alone[2].bias]["exp_avg_sq"].add_(1)
        paceline.once(lambda: optimizer.state[model[2].bias]["exp_avg_sq"].add_(1))
        for each, net in ((oracle, alone), (optimizer, model)):
            net[2].bias.data.add_(0.3)
            net.extra = nn.Identity()
            net.extra.unused = nn.Parameter(torch.ones(2))
            each.add_param_group({"params": [net.extra.unused]})
        step()
        executor.close()
        assert {type(state) for state in optimizer.state.values()} == {dict}
        plain_step(oracle, F.cross_entropy(alone(X), Y))
        plain_step(optimizer, F.cross_entropy(model(X), Y))
        actual, expected = (
            (m.state_dict(), o.state_dict()) for m, o in ((model, optimizer), (alone, oracle))
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    ranks.run(main)


def test_what_a_server_cannot_do_is_refused():
    def main():
        model, optimizer, executor = made(**SERVED)
        shared = nn.Linear(2, 2)
        shared.bias = nn.Parameter(shared.weight.data[0])
        for kind, message, call in [
            (ValueError, "NAdam is none of SGD", lambda: made(optim.NAdam, **SERVED)),
            (ValueError, "shares memory", lambda: made(model=shared, **SERVED)),
            (ValueError, "real numbers", lambda: made(model=nn.Linear(2, 2, dtype=torch.cfloat), **SERVED)),
            (ValueError, 'needs strategy="parameter_server"', lambda: made(synchronous=False)),
            (ValueError, "needs synchronous=False", lambda: made(staleness=1, **SERVED)),
            (ValueError, "not -1", lambda: made(staleness=-1, synchronous=False, **SERVED)),
            (TypeError, "True or False", lambda: made(synchronous="no", **SERVED)),
            (PacelineError, '"parameter_server" cannot', lambda: executor.backward(model(X).mean())),
            (PacelineError, "Leave out optimizer.step", optimizer.step),
        ]:
            with pytest.raises(kind, match=message):
                call()
        with optimizer.register_step_post_hook(print), pytest.raises(ValueError, match="step hooks"):
            executor.step(model(X).mean())
        before = model[2].bias.detach().clone()
        executor.step(model(X).mean())
        torch.testing.assert_close(model[2].bias, before - 0.1)
        return executor.strategy, [operation.name for operation in executor.graph.operations[4:]]

    assert ranks.run(main) == [("parameter_server", ["finalize gradients", "send", "recv"])] * 2


def test_a_lost_server_is_named_and_the_executor_still_closes():
    def main():
        with named_servers(1) as env, pytest.MonkeyPatch.context() as patch:
            patch.setenv("PACELINE_SERVERS", env["PACELINE_SERVERS"])
            model = network()
            executor = ParallelExecutor(model, optim.Adam(model.parameters()), **SERVED)
            executor.step(model(X).mean())
        with pytest.raises(paceline.PeerError, match=env["PACELINE_SERVERS"]), executor:
            executor.step(model(X).mean())

    ranks.run(main, ranks=1)
