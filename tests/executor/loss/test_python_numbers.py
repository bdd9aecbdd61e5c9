"""Counts that go through Python's and NumPy's functions, and branches on counts."""

import collections
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.losses import WIDTH, batches, network, outcome, train_alone, view_of

import paceline

# Shares are equal, so that no count gives itself away by differing between ranks.
every_share = pytest.mark.parametrize("share", [6, 1])


def errors(v):
    return (v.out - v.t).square()


def count(v):
    return (v.y >= 0).sum()


def named_steps(v):
    size = float(len(v.x))
    scale = 3 / size
    return errors(v).sum() * scale


def divided_in_place(v):
    weight = np.float64(0.3)
    weight /= len(v.x)
    return errors(v).sum() * weight


def scaled(total, factor):
    return total * factor


def with_clipping_hook(v):
    loss = errors(v).mean()
    loss.register_hook(lambda gradient: gradient.clamp(max=0.7))
    return loss


def with_hook_on_a_term(v):
    term = errors(v).mean()
    term.register_hook(torch.square)
    return 3 * term + F.cross_entropy(v.out, v.y)


def in_chunks_if_large(v):
    chunk = 8 if len(v.x) > 8 else 1
    parts = [v.out[index * chunk : (index + 1) * chunk] for index in range(-(-len(v.x) // chunk))]
    return torch.cat(parts).square().mean()


def logged_if_large(v):
    loss = errors(v).sum()
    if len(v.x) > 8 or loss > 60 or loss.item() > 60:
        v.log = f"{loss}"
    return loss


class Annealed:
    """Counts how often its property is read."""

    reads = 0

    @property
    def weight(self):
        self.reads += 1
        return 1 / self.reads


def with_a_property(v):
    schedule = vars(v.model).setdefault("schedule", Annealed())
    return errors(v).mean() * schedule.weight


def with_a_default_dict(v):
    weights = vars(v.model).setdefault("weights", collections.defaultdict(float))
    weight = 0.5
    if "extra" in weights:
        weight = weights["extra"]
    return errors(v).mean() * weight


def with_a_removed_hook(v):
    loss = errors(v).mean()
    loss.register_hook(torch.neg).remove()
    return loss


def with_a_hook_on_one_column(v):
    means = errors(v).mean(0)
    first = means[0]
    first.register_hook(torch.neg)
    return first + means[1]


def reused_name(v):
    n = len(v.x)
    loss = errors(v).sum() / n
    n = 6
    return loss * n


def reused_by_a_loop(v):
    k = len(v.x)
    loss = errors(v).sum() / k
    for k in (1, 6):
        loss = loss + errors(v).mean() / k
    return loss + sum([errors(v).mean() / k for k in (1, 6)])


def divided_twice(total, count, width=6):
    return total / count / width


def logged_rows(v):
    for index in range(8):
        if index >= len(v.x):
            break
        v.log = v.y[index]
    unit = 1000 if len(v.x) > 8 else 1
    v.log = len(v.x) / unit
    return errors(v).mean()


EXACT = {
    "a default beside a count": lambda v: divided_twice(errors(v).sum(), len(v.x)),
    "values of one sample": lambda v: errors(v).mean() / (np.prod(v.t.shape) / len(v.x)),
    "a bound that has no effect": lambda v: errors(v).sum() / max(count(v).item() + 1e-8, 1.0),
    "a bound that is always reached": lambda v: errors(v).mean() * min(0.5, len(v.x) / 2),
    "times a bool": lambda v: errors(v).mean() + (v.step > 1) * errors(v).sum(),
    "bits for each value": lambda v: errors(v).sum() / (np.log(2) * np.prod(v.t.shape)),
    "times a product": lambda v: errors(v).mean() * np.prod(v.t.shape),
    "times numel of a shape": lambda v: errors(v).mean() * v.t.shape.numel(),
    "over a root": lambda v: errors(v).sum() / math.sqrt(len(v.x)),
    "times a float": lambda v: errors(v).mean() * float(len(v.x)),
    "times a float's reciprocal": lambda v: errors(v).sum() * (1 / float(len(v.x))),
    "over a converted count": lambda v: errors(v).sum() / (2 * int(count(v)) + 1),
    "over a tensor of a float": lambda v: errors(v).sum() / torch.tensor(float(len(v.x)) * 2),
    "through a call": lambda v: scaled(errors(v).sum(), 0.5 / float(len(v.x))),
    "root of the width": lambda v: (v.out / math.sqrt(v.out.size(1))).square().mean(),
    "product of the other sizes": lambda v: errors(v).sum(1).mean() / (np.log(2) * np.prod(v.t.shape[1:])),
    **{
        function.__name__: function
        for function in (
            named_steps,
            divided_in_place,
            with_clipping_hook,
            with_hook_on_a_term,
            in_chunks_if_large,
            logged_if_large,
            with_a_property,
            with_a_default_dict,
            with_a_removed_hook,
            with_a_hook_on_one_column,
            reused_name,
            reused_by_a_loop,
            logged_rows,
        )
    },
}


@every_share
def test_counts_are_followed_through_conversions(share):
    def main():
        data = list(batches([2 * share] * 4))
        outcomes = {name: outcome(loss_of, data) for name, loss_of in EXACT.items()}
        return {name: text for name, text in outcomes.items() if text != "equal"}

    assert ranks.run(main) == [{}, {}]


def term_if_large(v, size):
    loss = F.cross_entropy(v.out, v.y)
    if size(v) > 10:
        loss = loss + errors(v).mean()
    return loss


def weight_if_large(v, size):
    weight = 1
    if size(v) > 10:
        weight = 2
    return weight * errors(v).mean()


# Each is given a function for the batch's size.
REFUSED = {
    "logarithm": lambda v, size: errors(v).sum() / math.log(1 + size(v)),
    "NumPy's logarithm": lambda v, size: errors(v).mean() * np.log(size(v)),
    "at least": lambda v, size: errors(v).sum() / max(size(v), 8),
    "at most": lambda v, size: errors(v).sum() / min(size(v), 8),
    "rounded down": lambda v, size: errors(v).sum() / (size(v) // 4),
    "rounded up": lambda v, size: errors(v).sum() / math.ceil(0.2 * size(v)),
    "each sample": lambda v, size: (errors(v) / (2 * float(size(v)))).sum(),
    "factor if large": lambda v, size: errors(v).mean() * (2 if size(v) > 10 else 1),
    "term if large": term_if_large,
    "weight if large": weight_if_large,
}


@pytest.mark.slow
@pytest.mark.parametrize("size", [lambda v: len(v.x), lambda v: count(v).item()], ids=["len", "item"])
def test_other_functions_of_a_count_are_refused_and_the_joint_count_is_exact(size):
    def main():
        data = list(batches([12] * 3))
        for name, loss_of in REFUSED.items():
            refusal = outcome(lambda v, loss_of=loss_of: loss_of(v, lambda v: size(v)), data)
            assert refusal.startswith("refused") and __file__ in refusal, (name, refusal)
            assert outcome(lambda v, f=loss_of: f(v, lambda v: len(v.gather(v.x))), data) == "equal", name

    ranks.run(main)


@pytest.mark.parametrize(
    "size", [lambda v: len(v.x), lambda v: errors(v).gt(-1).sum().item() / 4], ids=["len", "item"]
)
def test_a_branch_is_checked_in_a_later_smaller_batch(size):
    def loss_of(v):
        return term_if_large(v, size)

    assert ranks.run(outcome, loss_of, list(batches([24] * 5))) == ["equal"] * 2
    for text in ranks.run(outcome, loss_of, list(batches([24] * 5 + [12]))):
        assert "one process would take the other branch" in text


def test_a_branch_on_a_sum_with_a_gradient_is_refused():
    def loss_of(v):
        total = v.out.sigmoid().sum()
        return total / 2 if total > 0.3 * 12 * WIDTH else total

    for text in ranks.run(outcome, loss_of, list(batches([12]))):
        assert "one process would take the other branch" in text


def test_a_late_constant_that_was_taken_for_a_count_is_refused():
    def late(start):
        def loss_of(v):
            loss = F.cross_entropy(v.out, v.y)
            divisor = 42
            return loss + (v.step > 2) * (errors(v).sum() / divisor) if v.step >= start else loss

        return outcome(loss_of, list(batches([12] * 5)))

    assert all("from the first step on" in text for text in ranks.run(late, 3))
    assert ranks.run(late, 0) == ["equal"] * 2


@pytest.mark.parametrize(("smallest", "last"), [(12, 8), (5, 8), (2, 3)])
def test_skipping_short_batches_by_the_shares_size_is_refused_on_all_ranks(smallest, last):
    data = list(batches([12] * 4 + [last]))

    def loss_of(v):
        return errors(v).mean()

    def run(is_joint):
        model = network()
        with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.01)) as executor:
            losses = []
            for batch in executor.batches(data):
                if (executor.batch_size if is_joint else batch[0].size(0)) < smallest:
                    continue
                losses.append(executor.step(loss_of(view_of(model, batch, None))).item())
                if len(batch[0]) < 8:  # After the step, it skips nothing that matters.
                    continue
        return losses, model.state_dict()

    def main():
        with pytest.raises(paceline.PacelineError, match=r"numbers\.py.*Compare executor\.batch_size"):
            run(is_joint=False)
        return run(is_joint=True)

    expected = train_alone(loss_of, [batch for batch in data if len(batch[0]) >= smallest])
    torch.testing.assert_close(ranks.run(main), [expected] * 2)
