"""Draws for the whole batch are the same on all ranks, and draws for each sample differ."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import imported, ranks
from torch import nn
from torch.distributions import Beta, Categorical, Normal
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import paceline

SIZES = [9, 9, 7, 4, 3, 2]  # On three ranks: equal shares, unequal ones, some of one sample, and a filler.
BETA = Beta(torch.tensor([0.4]), torch.tensor([0.4]))
WIDE = 1 << 30


def make(optimizer=torch.optim.SGD):
    model = nn.Linear(4, 3)  # Its weight has the shape of a share of three, and its bias of a value for each.
    optimizer = optimizer(model.parameters(), 0.1)
    return model, optimizer, paceline.ParallelExecutor(model, optimizer)


def batches():
    return [torch.randn(size, 4) for size in SIZES]


def first_number(value):
    return float(np.asarray(value, dtype=np.float64).flatten()[0])


def for_the_batch(model, x):
    return {
        "rand(())": torch.rand(()),
        "rand(1)": torch.rand(1, device=x.device),
        "randn(1, 1)": torch.randn(1, 1),
        "randint": torch.randint(0, WIDE, (1,)),
        "uniform_": torch.empty(1).uniform_(0, 2),
        "Beta": Beta(0.4, 0.4).sample(),
        "Beta of one": BETA.sample(),
        "Normal": Normal(0.0, 1.0).sample([1]),
        "multinomial": torch.multinomial(torch.ones(100_000), 1),
        "poisson": torch.poisson(torch.tensor(1e9)),
        "bernoulli": sum(2**bit * torch.bernoulli(torch.tensor(0.5)) for bit in range(20)),
        "weight noise": torch.randn_like(model.weight),
        "bias noise": np.random.normal(size=model.bias.shape),
        "np.beta": np.random.beta(1.0, 1.0),
        "np.rand(1)": np.random.rand(1),
        "np.choice": np.random.choice(WIDE, size=1),
        "np.dirichlet": np.random.dirichlet([1, 1, 1]),
        "random": random.random(),
        "imported": imported.coin(),
        "gauss": random.gauss(0, 1),
        "choices": random.choices(range(WIDE)),
        "layers": [random.random() for _ in range(3)][-1],
        "time steps": [np.random.rand() for _ in range(x.shape[1])][-1],
    }


def for_each_sample(model, x):
    count, _ = x.shape
    by_index = []
    for _ in range(count):
        by_index.append(np.random.rand())
    return {
        "dropout": F.dropout(torch.ones(len(x), 50)) @ 1.5 ** torch.arange(50.0),
        "randn_like": torch.randn_like(x),
        "timesteps": torch.randint(1, WIDE, (x.shape[0],), device=model.bias.device.type).double(),
        "rand(n, 1)": torch.rand(count, 1),
        "Beta": Beta(1.0, 1.0).sample((count,)),
        "Categorical": Categorical(torch.ones(count, 100_000)).sample(),
        "np.normal": np.random.normal(size=(len(x), 4)),
        "np.rand(n)": np.random.rand(len(x)),
        "loop over rows": [imported.coin() for _ in x],
        "loop over range(len)": tuple(float(torch.rand(1)) for _ in range(len(x))),
        "loop over unbind": [random.random() for _ in x.detach().unbind(0)],
        "map": list(map(lambda _: random.random(), x)),  # noqa: C417
        "loop over range(n)": by_index,
        "own generator": np.random.default_rng().random(),
    }


def drawn_in_each_kind_of_loop():
    model, _, executor = make()
    loops = {
        "plain": lambda: executor.batches(batches()),
        "loader": lambda: executor.batches(DataLoader(torch.randn(13, 4), 9, shuffle=True)),
        "listed": lambda: list(executor.batches(batches()[:3])),
    }
    common, own = {}, {}
    for kind, loop in loops.items():
        for step, x in enumerate(loop()):
            output = model(x)
            for _ in range(paceline.rank()):  # Ranks that draw more often do not drift apart.
                _ = torch.rand(()), np.random.rand(), random.random()
            own |= {(kind, step, name): each for name, each in for_each_sample(model, x).items()}
            common |= {(kind, step, name): each for name, each in for_the_batch(model, x).items()}
            executor.step(output.mean())
    return [{key: first_number(value) for key, value in each.items()} for each in (common, own)]


def test_draws_for_the_batch_agree_and_those_for_each_sample_differ():
    results = ranks.run(drawn_in_each_kind_of_loop, ranks=3)
    common, own = zip(*results, strict=True)
    assert [key for key in common[0] if len({each[key] for each in common}) > 1] == []
    has_filler = ("plain", 5)
    assert [key for key in own[0] if key[:2] != has_filler and len({each[key] for each in own}) < 3] == []
    for name in {key[2] for key in common[0]}:
        values = [value for key, value in common[0].items() if key[2] == name]
        assert len(set(values)) == len(values), name


class Langevin(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data += torch.randn(3, 5).mean() + torch.randn(tuple(parameter.shape))


def test_noise_on_gradients_and_parameters_keeps_the_replicas_equal():
    def main():
        finals, latents = [], []
        model, optimizer, executor = make()
        for x in executor.batches(batches()):
            executor.backward(model(x).square().mean())
            for p in model.parameters():
                p.grad += torch.normal(0, 0.1, size=p.grad.shape)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model.weight += torch.randn_like(model.weight)
                model.bias.data.normal_()
            latents.append(float(torch.randn(len(x), 4)[0, 0]))
        finals.append(model.state_dict())
        model, _, executor = make(Langevin)
        model.weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
        for x in executor.batches(batches()):
            executor.step(model(x).square().mean())
        return [*finals, model.state_dict()], latents

    finals, latents = zip(*ranks.run(main, ranks=3), strict=True)
    torch.testing.assert_close(finals[1:], finals[:1] * 2, rtol=0, atol=0)
    assert len({value for each in latents for value in each}) == 3 * len(SIZES)


def test_mixup_and_layer_drop_train_as_one_process_does_with_the_same_draws():
    def train(draws=None):
        torch.manual_seed(1)
        blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3))
        optimizer = torch.optim.SGD(blocks.parameters(), 0.1)
        data, made = batches()[:4], []
        executor = None if draws else paceline.ParallelExecutor(blocks, optimizer)
        for x in executor.batches(data) if executor else data:
            made.append(draws.pop(0) if draws else (np.random.beta(1, 1), [torch.rand(()) for _ in blocks]))
            lam, coins = made[-1]
            h = blocks[0](x)
            for block, coin in zip(blocks, coins, strict=True):
                h = h if coin < 0.4 else h + block(h)
            loss = lam * F.mse_loss(h, x) + (1 - lam) * F.mse_loss(h, x.flip(1))
            if executor:
                executor.step(loss)
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return made, blocks.state_dict()

    for draws, state in ranks.run(train, ranks=3):
        torch.testing.assert_close(state, train(draws)[1], rtol=1e-3, atol=1e-4)


def test_whatever_rewinds_a_generator_repeats_its_draws():
    def main():
        model, _, executor = make()
        for x in executor.batches(batches()[:3]):
            for is_reentrant in (False, True):
                seen = []

                def block(h, seen=seen):
                    h = F.dropout(h)
                    seen.append((float(torch.rand(())), float(torch.rand(2)[0])))
                    return h.sin() * seen[-1][0]

                leaf = x.clone().requires_grad_()
                whole = checkpoint(block, leaf, use_reentrant=is_reentrant)
                rows = [checkpoint(block, row, use_reentrant=is_reentrant) for row in leaf]
                (whole + torch.stack(rows)).sum().backward()
                assert len(seen) == 2 * len(set(seen)) == 2 + 2 * len(x)
            with torch.random.fork_rng():
                forked = torch.rand(())
            assert torch.rand(()) == forked != torch.rand(())
            python, numpy = random.getstate(), np.random.get_state()
            before = random.random(), np.random.rand()
            random.setstate(python)
            np.random.set_state(numpy)
            assert (random.random(), np.random.rand()) == before
            executor.step(model(x).mean())

    ranks.run(main)


def test_a_generator_that_the_body_seeds_draws_what_one_process_does_for_that_iteration():
    def seeded(seed):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        return float(torch.rand(())), np.random.rand(), random.random()

    def main():
        *_, executor = make()
        draws, later = [], []
        for step, x in enumerate(executor.batches(batches())):
            if step in (0, 1):
                draws.append(seeded(7))
                continue
            with torch.random.fork_rng():
                torch.manual_seed(3)
            _ = torch.rand(len(x), 5), np.random.rand(len(x), 5)
            later.append((float(torch.rand(())), np.random.rand()))
        return draws, later

    first, second = ranks.run(main)
    assert first == second and first[0] == [seeded(7)] * 2


def test_seeding_decides_the_draws_and_other_threads_and_loading_keep_their_own():
    class Noise:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.tensor([torch.rand(()), np.random.rand(), random.random()])

    def main():
        *_, executor = make()
        common, own = [], []
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            common += [random.random() for _ in executor.batches([torch.ones(4)])]
        for x in executor.batches(DataLoader(Noise(), 4)):
            with ThreadPoolExecutor() as pool:
                own += pool.submit(lambda: [random.random(), float(torch.rand(()))]).result()
            own += x.flatten().tolist()
        return common, own

    (common, own), (other_common, other_own) = ranks.run(main)
    assert common == other_common and common[0] == common[2] != common[1]
    assert not set(own) & set(other_own)


@pytest.mark.slow
def test_a_resumed_job_goes_on_with_the_same_draws(tmp_path):
    def main(start):
        model, _, executor = make()
        data, draws = batches(), []
        if start:
            paceline.load(tmp_path / "saved", model=model)
        for step, x in enumerate(executor.batches(data[start:]), start):
            draws.append((float(torch.rand(())), np.random.rand(), random.random(), float(torch.rand(5)[0])))
            executor.step(model(x).mean())
            if step == 1:
                paceline.save(tmp_path / "saved", model=model)
        return draws

    whole = ranks.run(main, 0)
    assert ranks.run(main, 2) == [each[2:] for each in whole]
    assert [each[:3] for each in ranks.run(main, 2, ranks=3)[2]] == [each[:3] for each in whole[0][2:]]


def test_the_replaced_functions_pickle_and_are_put_back_and_a_job_of_one_replaces_none():
    def main():
        def functions():
            return [random.random, np.random.beta, torch.manual_seed, imported.coin]

        before = functions()
        *_, executor = make()
        replaced = [now is not old for now, old in zip(functions(), before, strict=True)]
        assert replaced == [paceline.world_size() > 1] * 4
        assert pickle.loads(pickle.dumps(random.random))() < 1
        executor.close()
        assert all(now is old for now, old in zip(functions(), before, strict=True))

    ranks.run(main)
    ranks.run(main, ranks=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_compilers_still_take_code_that_draws():
    def main():
        *_, executor = make()
        scripted = torch.jit.CompilationUnit("def coin():\n    return torch.rand([])\n").coin
        jitted = numba.njit(lambda: np.random.rand() + random.random())

        def coins(x):
            return x * 0 + torch.rand(()) + random.random()

        def with_numpy(x):
            return x + torch.from_numpy(np.random.randn(2))

        eager = torch.compile(coins, backend="aot_eager", fullgraph=True)
        traced = torch.compile(with_numpy, backend="aot_eager", fullgraph=True)
        masks = torch.compile(lambda x: F.dropout(x), fullgraph=True)
        common, own = [], []
        for x in executor.batches([torch.ones(4)] * 3):
            common += [float(scripted()), float(eager(x)[0])]
            own += [tuple(masks(torch.ones(64)).tolist()), float(traced(x)[0])]
            assert 0 < jitted() < 2
        return common, own

    (common, own), (other_common, other_own) = ranks.run(main)
    assert common == other_common and len(set(common)) == 6 and not set(own) & set(other_own)


def test_a_draw_leaves_the_dict_of_locals_alone():
    def main(rate=0.1):
        hyperparameters = locals()
        before = dict(hyperparameters)
        model, _, executor = make()
        for x in executor.batches(batches()):
            executor.step(model(x * random.random()).mean())
        assert hyperparameters == before

    ranks.run(main)


def test_either_name_of_manual_seed_gives_one_processs_number():
    def main():
        _, _, executor = make()
        for _ in executor.batches(batches()[:1]):
            for seed, seeding in enumerate((torch.manual_seed, torch.random.manual_seed)):
                seeding(seed)
                assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(seed))

    ranks.run(main)


def test_a_loop_over_captions_draws_for_each_sample_and_one_over_as_many_tasks_does_not():
    def main():
        _, _, executor = make()
        samples = [(torch.ones(4), f"caption {n}", {"boxes": torch.ones(5, 4)}) for n in range(4)]
        loader = DataLoader(samples, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
        tasks = ["depth", "edges"]
        for _, captions, targets in executor.batches(loader):
            by_caption = [random.random() for _ in captions]
            by_target = [np.random.rand() for _ in targets]
            by_task = [random.random() for _ in tasks]
        return by_caption, by_target, by_task

    assert [first == second for first, second in zip(*ranks.run(main), strict=True)] == [False, False, True]
