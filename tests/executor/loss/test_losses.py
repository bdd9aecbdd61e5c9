"""Any function of sums over samples gives one process's result. What is not one is refused with its line."""

import gc
import logging
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import ranks
from support.losses import WIDTH, batches, network, outcome, train, train_alone, view_of
from support.plain import plain_step
from torch import nn

import paceline

every_size = pytest.mark.parametrize(
    "workers", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))]
)


def errors(v):
    return (v.out - v.t).square()


def rare(v):
    return v.y == 0


def masked_mean(values, mask):
    return (values * mask).sum() / mask.sum()


def in_a_vector(v):
    terms = torch.zeros(3, dtype=torch.float64)
    terms[0] = F.cross_entropy(v.out, v.y)
    terms[2] += errors(v).mean()
    terms[2] *= 3
    return terms.sum() * len(v.x)


def added_to_zeros(v):
    total = torch.zeros(1, dtype=torch.float64)
    total += errors(v).sum()
    total /= v.mask.sum()
    return total


def sample_by_sample(v):
    total = 0
    for row, target in zip(v.out, v.t, strict=True):
        total = total + F.smooth_l1_loss(row, target)
    return total / len(v.out)


def each_sample_over_len(v):
    total = 0
    for label, row in zip(v.y, v.out, strict=True):
        total = total - row.log_softmax(0)[label] / len(v.x)
    return total


def only_if_labelled(v):
    if rare(v).any():
        return F.mse_loss(v.out[rare(v)], v.t[rare(v)])
    return torch.zeros((), requires_grad=True)


def zero_times_outputs(v):
    return errors(v)[rare(v)].mean() if rare(v).any() else v.out.sum() * 0


def mean_of_present_terms(v):
    terms = [F.cross_entropy(v.out, v.y)]
    if rare(v).any():
        terms.append(errors(v)[rare(v)].mean())
    return sum(terms) / len(terms)


def skipped_where_all_masked(v):
    loss = F.cross_entropy(v.out, v.y)
    if rare(v).any():
        loss = loss + (errors(v) * rare(v)[:, None]).mean()
    return loss


def left_out_if_nan(v):
    term = errors(v)[rare(v)].mean()
    return v.out.abs().mean() + (0 if term.isnan() else term)


def counted_without_grad(v):
    with torch.no_grad():
        counts = v.mask.sum(0) + 1
    return ((errors(v) * v.mask).sum(0) / counts).mean()


def from_the_second_step(v):
    loss = F.cross_entropy(v.out, v.y)
    return loss + 0.3 * masked_mean(errors(v), v.mask) if v.step else loss


def one_line_for_count_and_constant(v):
    return sum(values.sum() * factor for values, factor in [(errors(v), 1 / len(v.x)), (v.out.abs(), 0.1)])


def with_hook(v):
    loss = errors(v).mean() + F.cross_entropy(v.out, v.y)
    loss.register_hook(lambda gradient: gradient * 3)
    return loss


def logged_and_skipped(v):
    loss = F.cross_entropy(v.out, v.y)
    term = errors(v)[rare(v)].mean()
    assert term.item() != loss.item()
    return loss + term if rare(v).any() else loss


def mean_of_each_column(v):
    """As a decoder's loss for each time step. Shares differ in their longest sample, and skip some steps."""
    lengths = torch.where(rare(v), WIDTH, 1 + v.y % 3)
    loss = 0
    for t in range(int(lengths.max())):
        chosen = errors(v)[:, t][(lengths > t) & (rare(v) | (t != 1))]
        if len(chosen):
            loss = loss + chosen.mean() + chosen.sum() / len(chosen) * t
    return loss


def mean_of_tasks(v):
    """The number of terms equals one of the counts that are compared."""
    masks = [v.y >= 0, rare(v), v.y <= 1, v.y <= 2]
    terms = [errors(v)[mask, task].mean() for task, mask in enumerate(masks) if mask.sum() > 0]
    return sum(terms) / len(terms)


def sum_of_each_class(v):
    masks = [v.y == label for label in range(WIDTH)]
    return sum(errors(v)[mask].sum() for mask in masks if mask.any()) / len(v.x)


def masked_mean_and_root(out, targets, mask):
    return ((out - targets).square() * mask).sum() / mask.sum() + out.abs().mean().sqrt()


def scripted(v):
    function = torch.jit.script(masked_mean_and_root) if v.gather is paceline.gather else masked_mean_and_root
    return function(v.out, v.t, v.mask)


EXACT = {
    "labels": lambda v: F.cross_entropy(v.out, v.y, ignore_index=1),
    "smoothed labels": lambda v: F.cross_entropy(v.out, v.y, ignore_index=1, label_smoothing=0.2),
    "soft labels": lambda v: F.cross_entropy(v.out, v.t.softmax(1)),
    "divergence": lambda v: F.kl_div(v.out.log_softmax(1), v.t.softmax(1), reduction="batchmean"),
    "margin": lambda v: F.multi_margin_loss(v.out, v.y) + F.l1_loss(v.out, v.t),
    "sum": lambda v: errors(v).sum(),
    "half a sum": lambda v: errors(v).sum() / 2,
    "over a constant": lambda v: errors(v).sum() / (2 * WIDTH * 4),
    "over len": lambda v: errors(v).sum() / 2 / len(v.x),
    "over numel": lambda v: errors(v).sum() / v.out.numel(),
    "over a float size": lambda v: errors(v).sum() / float(v.x.size(0)),
    "over a size tensor": lambda v: errors(v).sum() / torch.tensor(v.x.shape[0]),
    "times a reciprocal": lambda v: errors(v).sum() * (0.5 / len(v.x)),
    "times len": lambda v: errors(v).mean() * len(v.x),
    "over len and an epsilon": lambda v: errors(v).sum() / (len(v.x) + 1e-3),
    "two terms halved": lambda v: (errors(v).mean() + F.cross_entropy(v.out, v.y)) / 2,
    "masked": lambda v: masked_mean(errors(v), v.mask),
    "one helper twice": lambda v: (
        masked_mean(errors(v), v.mask) + masked_mean(v.model[0].weight, v.model[0].weight > 0)
    ),
    "clamped count": lambda v: errors(v).sum() / rare(v).sum().clamp(min=1),
    "max of count": lambda v: errors(v).sum() / max(1, rare(v).sum()),
    "max of item": lambda v: errors(v).sum() / max(rare(v).sum().item(), 1),
    "int count": lambda v: errors(v).sum() / max(int(rare(v).sum()), 1),
    "len of selected": lambda v: errors(v)[rare(v)].sum() / max(len(v.x[rare(v)]), 1),
    "selected over len": lambda v: errors(v)[rare(v)].sum() / len(v.x),
    "root": lambda v: errors(v).mean().sqrt(),
    "logarithm": lambda v: -10 * torch.log10(1 / errors(v).mean()),
    "overlap": lambda v: 1 - (v.out.sigmoid() * v.mask).sum() / (v.out.sigmoid().sum() + v.mask.sum() + 1),
    "by class": lambda v: ((v.out.sigmoid() * v.mask).sum(0) / (v.out.sigmoid().sum(0) + 1)).square().mean(),
    "batch entropy": lambda v: (v.out.softmax(1).mean(0) * v.out.softmax(1).mean(0).log()).sum(),
    "histogram": lambda v: (torch.histc(v.y.double(), WIDTH, 0, WIDTH) / len(v.y) * v.out.mean(0)).sum(),
    "bins": lambda v: v.t.new_zeros(WIDTH).scatter_add_(0, v.y, errors(v).sum(1)).square().mean(),
    "squeezed": lambda v: (out := v.out[:, :, None].squeeze()).square().sum(1).sum() / out.size(0),
    "squeezed column": lambda v: (out := torch.squeeze(v.out[:, :1])).square().sum() / len(out),
    "norms": lambda v: v.out.norm() + 0.1 * torch.linalg.vector_norm(v.out, 1, dim=0).max(),
    "second moments": lambda v: (v.out.T @ v.out / len(v.x) - torch.eye(WIDTH)).square().sum(),
    "dot product": lambda v: torch.dot(v.out.flatten(), v.t.flatten()),
    "learned weights": lambda v: (
        torch.stack([errors(v).mean(), F.cross_entropy(v.out, v.y)]) * v.model.log_weights.exp()
        - v.model.log_weights
    ).sum(),
    "penalty": lambda v: errors(v).sum() + sum(p.square().sum() for p in v.model.parameters()),
    "own scale": lambda v: (term := errors(v).mean()) / term.detach() + F.cross_entropy(v.out, v.y),
    "late penalty": lambda v: errors(v).mean() + (v.model[0].weight.sigmoid().sum() if v.step > 2 else 0),
    "annealed": lambda v: errors(v).mean() + 0.1 * v.step * v.out.abs().sum(1).mean(),
    "gathered": lambda v: v.gather(v.out).std(0).sum() + errors(v).mean(),
    "gathered sums": lambda v: v.gather(errors(v)).sum() / (v.gather(v.mask).sum() + 1),
    "scripted": scripted,
    **{
        function.__name__: function
        for function in (
            in_a_vector,
            added_to_zeros,
            sample_by_sample,
            only_if_labelled,
            zero_times_outputs,
            mean_of_present_terms,
            skipped_where_all_masked,
            left_out_if_nan,
            counted_without_grad,
            from_the_second_step,
            one_line_for_count_and_constant,
            with_hook,
            each_sample_over_len,
            mean_of_tasks,
            mean_of_each_column,
            sum_of_each_class,
            logged_and_skipped,
        )
    },
}


def failures(losses, **options):
    found = {name: outcome(loss_of, **options) for name, loss_of in losses.items()}
    return [f"{name}: {text}" for name, text in found.items() if text != "equal"]


def assert_no_failures(function, *arguments, workers=2):
    found = ranks.run(function, *arguments, ranks=workers, timeout=200)
    assert not any(found), "\n".join(next(filter(None, found)))


def exact_failures():
    return failures(EXACT)


@every_size
def test_functions_of_sums_are_exact(workers):
    assert_no_failures(exact_failures, workers=workers)


def test_only_the_first_steps_are_watched_unless_others_would_miss_a_sum():
    def main():
        watched = []
        logger = logging.getLogger("paceline.executor.watched_steps.coordinator")
        logger.setLevel("DEBUG")
        logger.addFilter(lambda record: watched.append(record.levelname) and False)
        counts = {}
        for name in (
            "labels",
            "smoothed labels",
            "by class",
            "in_a_vector",
            "bins",
            "penalty",
            "sample_by_sample",
        ):
            watched.clear()
            train(EXACT[name], list(batches([8] * 5)))
            counts[name] = watched.count("DEBUG")
        return counts

    for counts in ranks.run(main):
        assert counts == dict.fromkeys(counts, 1) | {"sample_by_sample": 4}


def test_a_factor_that_is_kept_from_zero_adds_nothing_to_the_joint_count():
    def loss_of(v):
        return errors(v).mean() * max(int(rare(v).sum()), 1)

    data = [(x, torch.tensor([0, 0, 1, 2]), *others) for x, _, *others in batches([4] * 3)]
    assert ranks.run(outcome, loss_of, data) == ["equal"] * 2


def test_a_stated_weight_cannot_make_a_recorded_loss_wrong():
    def main():
        losses = {name: EXACT[name] for name in ("labels", "root", "overlap", "sum")}
        return failures(losses, weight_of=lambda v: "samples")

    assert_no_failures(main)


def test_summed_losses_count_a_penalty_once():
    assert_no_failures(
        lambda: failures({name: EXACT[name] for name in ("sum", "penalty")}, gradient_scale="sum")
    )


@pytest.mark.parametrize("workers", [1, 3])
def test_micro_batches_make_the_step_of_one_batch_or_are_refused(workers):
    def main():
        options = {"data": list(batches([6, 6, 6, 7, 2, 9])), "micro_batches": 3}
        names = [
            "labels",
            "smoothed labels",
            "sum",
            "over len",
            "masked",
            "clamped count",
            "max of item",
            "root",
        ]
        losses = {name: EXACT[name] for name in (*names, "two terms halved", "learned weights", "times len")}
        found = outcome(EXACT["overlap"], **options)
        assert found.startswith("refused: accumulate cannot weight the loss at " + __file__), found
        return failures(losses, **options)

    assert_no_failures(main, workers=workers)


@pytest.mark.slow
def test_a_share_may_be_accumulated_in_chunks_of_any_size():
    def run(name, chunk):
        model = network()
        with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.01)) as executor:
            losses = []
            for batch in executor.batches(list(batches([6, 6, 7, 8]))):
                for part in zip(*(each.split(chunk) for each in batch), strict=True):
                    executor.accumulate(EXACT[name](view_of(model, part, None)))
                losses.append(executor.step())
        return losses, model.state_dict()

    names = ["labels", "sum", "over len", "two terms halved", "clamped count"]
    for found in ranks.run(lambda: {(name, chunk): run(name, chunk) for name in names for chunk in (1, 2)}):
        for (name, chunk), result in found.items():
            expected = train_alone(EXACT[name], list(batches([6, 6, 7, 8])))
            torch.testing.assert_close(result, expected, msg=f"{name}, in chunks of {chunk}")


def test_accumulating_through_backward_is_exact_for_any_loss():
    def run(is_plain):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        executor = None if is_plain else paceline.ParallelExecutor(model, optimizer)
        for batch in batches() if is_plain else executor.batches(list(batches())):
            loss = EXACT["overlap"](view_of(model, batch, None)) / 5
            (torch.Tensor.backward if is_plain else executor.backward)(loss)
        optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(ranks.run(run, False), [run(True)] * 2)


def test_losses_may_wait_for_their_turn():
    def run(is_plain):
        models = [network(), network()]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        executors = [] if is_plain else list(map(paceline.ParallelExecutor, models, optimizers))
        for batch in batches() if is_plain else executors[0].batches(list(batches())):
            views = [view_of(model, batch, None) for model in models]
            count = views[0].mask.sum()
            losses = [errors(views[0]).sum() / count, (errors(views[1]).sum() / count).sqrt()]
            for index, loss in enumerate(losses):
                if is_plain:
                    plain_step(optimizers[index], loss)
                else:
                    executors[index].step(loss)
        return [model.state_dict() for model in models]

    torch.testing.assert_close(ranks.run(run, False), [run(True)] * 2)


def test_a_term_of_gathered_rows_is_accumulated_with_its_micro_batchs_weight():
    def loss_of(v):
        return errors(v).mean() + v.gather(v.out).abs().mean()

    assert ranks.run(outcome, loss_of, list(batches([6, 4, 7, 2])), network, 2) == ["equal"] * 2


class Opaque(torch.autograd.Function):
    """A mean that is computed outside PyTorch."""

    @staticmethod
    def forward(context, x):
        context.shape = x.shape
        return x.new_tensor(x.detach().numpy().mean())

    @staticmethod
    def backward(context, gradient):
        return gradient.expand(context.shape) / context.shape.numel()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def term_of_each_class(v):
    return sum(errors(v)[v.y == label].mean() for label in range(WIDTH) if (v.y == label).any())


def term_if_enough(v):
    loss = F.cross_entropy(v.out, v.y)
    return loss + masked_mean(errors(v), v.mask) if v.mask[:, 0].sum() > 1 else loss


def overlap_if_labelled(v):
    loss = F.cross_entropy(v.out, v.y)
    if rare(v).any():
        p = v.out[:, 0].sigmoid()
        loss = loss - (p * rare(v)).sum() / (p.sum() + rare(v).sum())
    return loss


def late_term_over_len(v):
    loss = F.cross_entropy(v.out, v.y)
    if v.step == 4 and rare(v)[0]:
        loss = loss + errors(v)[rare(v)].sum() / len(v.x)
    return loss


def halved_if_large(v):
    loss = errors(v).mean()
    return loss / 2 if loss.item() > 1.1 else loss


def centred_by_running_mean(v):
    centre = getattr(v.model, "centre", 0)
    v.model.centre = 0.5 * centre + 0.5 * v.out.detach().mean(0)
    return (v.out - centre).square().mean()


def reduced_by_the_script(v):
    count = v.mask.sum()
    if dist.is_initialized() and v.gather is paceline.gather:
        dist.all_reduce(count)
        count = count / dist.get_world_size()
    return errors(v).sum() / count


# Each with the weight that mends it, or None if `gather` does.
REFUSED = {
    "opaque": (lambda v: Opaque.apply(errors(v)), "samples"),
    "reversed": (lambda v: Reversed.apply(errors(v).mean()), "samples"),
    "untraced count": (lambda v: errors(v).sum() / len(v.x.tolist()), "samples"),
    "number from a mean": (lambda v: errors(v).mean() / errors(v).mean().item(), None),
    "hardest": (lambda v: errors(v).sum(1).topk(2).values.mean(), None),
    "pairs": (lambda v: (v.out @ v.t.T).logsumexp(1).mean(), None),
    "centred": (lambda v: (v.out - v.out.mean(0)).square().mean(), None),
    "term of each class": (term_of_each_class, None),
    "running centre": (centred_by_running_mean, None),
    "term if many": (lambda v: errors(v).mean() * (2 if (v.y >= 0).sum() > 6 else 1), None),
    "term if enough": (term_if_enough, None),
    "term if over a variable": (lambda v: errors(v).mean() * (2 if (v.y >= 0).sum() > WIDTH else 1), None),
    "count with a floor": (lambda v: errors(v).sum() / max((v.y >= 0).sum(), 6), None),
    "term with a floor": (lambda v: v.out.abs().mean() + max(errors(v).mean(), 1.1), None),
    "skipped sum of all samples": (overlap_if_labelled, None),
    "skipped count of all samples": (late_term_over_len, None),
    "branch on a value": (halved_if_large, None),
}


def gathered(loss_of):
    def of_gathered(v):
        for name in ("x", "out", "y", "t", "mask"):
            setattr(v, name, v.gather(getattr(v, name)))
        return loss_of(v)

    return of_gathered


def test_other_losses_are_refused_with_their_line_and_the_remedy_works():
    def main():
        found = []
        for name, (loss_of, weight) in REFUSED.items():
            refusal = outcome(loss_of)
            remedy = "weight=" if weight else "paceline.gather"
            if not (refusal.startswith("refused") and "losses.py:" in refusal and remedy in refusal):
                found.append(f"{name}: {refusal}")
            found += failures(
                {name: loss_of if weight else gathered(loss_of)}, weight_of=lambda v, w=weight: w
            )
        data = [(x, torch.tensor([0, 1, 0, 2]), *others) for x, _, *others in batches([4])]
        assert "no rank has all" in outcome(term_of_each_class, data)  # Both have two classes.
        assert "same on all ranks" in outcome(
            lambda v: errors(v).mean() + (v.model[0].weight.square() * (1 + paceline.rank() / 100)).sum()
        )
        assert "executor.sum" in outcome(reduced_by_the_script)
        return found

    assert_no_failures(main)


def test_without_exactness_each_loss_stands_for_its_share():
    def of_shares(v):
        shares = zip(v.out.tensor_split(2), v.t.tensor_split(2), strict=True)
        return sum((out @ t.T).logsumexp(1).mean() * len(out) for out, t in shares) / len(v.out)

    data = list(batches())
    found = ranks.run(lambda: train(REFUSED["pairs"][0], data, exact=False))
    torch.testing.assert_close(found, [train_alone(of_shares, data)] * 2)


@pytest.mark.parametrize("is_whole", [False, True], ids=["own data", "whole batch"])
def test_outside_a_loop_means_and_ratios_are_exact(is_whole):
    def run(name):
        model = network()
        with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.01)) as executor:
            losses = []
            for batch in batches([8, 7]):
                share = batch if is_whole else [each.tensor_split(2)[paceline.rank()] for each in batch]
                losses.append(executor.step(readable[name](view_of(model, share, paceline.gather))).item())
        return losses, model.state_dict()

    def main():
        if not is_whole:
            with pytest.raises(ValueError, match="outside a loop"):
                run("sum")
        return {name: run(name) for name in readable if is_whole or name != "sum"}

    names = [
        "labels",
        "smoothed labels",
        "divergence",
        "over len",
        "masked",
        "int count",
        "root",
        "overlap",
        "sum",
    ]
    readable = {name: EXACT[name] for name in (*names, "learned weights")}
    readable["sum of means"] = lambda v: errors(v).mean(0).sum()
    for found in ranks.run(main):
        for name, result in found.items():
            torch.testing.assert_close(result, train_alone(readable[name], list(batches([8, 7]))), msg=name)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleList([network()])

    def embed(self, x):
        return self.body[0](x).tanh()

    def forward(self, x, y=None):
        out = self.embed(x)
        return out if y is None else F.cross_entropy(out, y, ignore_index=1) + out.square().mean().sqrt()


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_loss_inside_a_compiled_model_is_exact_and_the_rest_stays_compiled(fullgraph):
    def main():
        runs = []

        def backend(graph, inputs):
            return lambda *arguments: runs.append(1) or graph(*arguments)

        def loss_of(v):
            if v.gather is not paceline.gather:
                return v.model(v.x, v.y)
            return torch.compile(v.model, backend=backend, fullgraph=fullgraph, dynamic=True)(v.x, v.y)

        return outcome(loss_of, build=WithLoss), len(runs)

    assert ranks.run(main) == [("equal", 0 if fullgraph else 3)] * 2


def test_cached_gradients_of_gathered_rows_are_those_of_one_process():
    def run(is_plain):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        executor = None if is_plain else paceline.ParallelExecutor(model, optimizer)
        gather = (lambda tensor: tensor) if is_plain else paceline.gather
        data = list(batches([12, 12, 8]))
        for x, _, targets, _ in data if is_plain else executor.batches(data):
            with torch.no_grad():
                cached = torch.cat([model(chunk) for chunk in x.split(2)])
            cached.requires_grad_()
            scores = gather(cached) @ gather(targets).T
            F.cross_entropy(scores, torch.arange(len(scores))).backward()
            for chunk, gradient in zip(x.split(2), cached.grad.split(2), strict=True):
                surrogate = torch.dot(model(chunk).flatten(), gradient.flatten())
                (torch.Tensor.backward if is_plain else executor.backward)(surrogate)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(ranks.run(run, False), [run(True)] * 2)


def test_a_step_returns_a_float_that_reads_like_a_tensor_and_leaves_plain_tensors(tmp_path):
    def main():
        model = network()
        with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1)) as executor:
            for batch in executor.batches(list(batches([4, 4]))):
                own = EXACT["masked"](view_of(model, batch, None))
                joint = executor.step(own)
                assert type(own) is torch.Tensor
            assert isinstance(joint, float) and joint.detach().cpu().item() == joint
            assert type(pickle.loads(pickle.dumps(joint))) is float
            paceline.save(tmp_path / "checkpoint", best={"loss": joint})
            assert paceline.load(tmp_path / "checkpoint")["best"] == {"loss": joint}

    ranks.run(main)


def test_detached_losses_keep_no_graph_alive_and_close_leaves_plain_tensors():
    def main():
        model = network()
        with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1)) as executor:
            total, history, saved = 0, [], []
            for batch in executor.batches(list(batches([4] * 8))):  # Validation, without `no_grad`.
                view = view_of(model, batch, None)
                view.out.grad_fn.metadata["marker"] = marker = nn.Identity()
                saved.append(weakref.ref(marker))
                loss = EXACT["two terms halved"](view)
                total += loss.detach()
                history.append(loss.detach())
            gc.collect()
            assert not any(reference() for reference in saved[2:-2])
            count = view.mask.sum()
        assert type(loss) is type(total) is type(count) is torch.Tensor

    ranks.run(main)


def random_loss(generator):
    """A random function of random reductions, some of which mix samples."""
    rows = [
        errors,
        lambda v: v.out.sigmoid() * v.mask,
        lambda v: v.out.softmax(1)[rare(v)],
        lambda v: F.cross_entropy(v.out, v.y, reduction="none"),
        lambda v: v.out.T.abs(),
        lambda v: v.mask + 0.5,
        lambda v: errors(v).flatten(),
    ]
    mixed = [
        lambda v: errors(v).cumsum(0),
        lambda v: v.out.softmax(0),
        lambda v: errors(v) / errors(v).mean(),
        lambda v: errors(v)[:1],
        lambda v: errors(v) * errors(v).flip(0),
    ]
    reductions = [
        torch.sum,
        torch.mean,
        torch.linalg.vector_norm,
        lambda x: x.mean(0).square().sum(),
        lambda x: x.sum(-1).mean(),
        lambda x: x.sum(0).sum(),
    ]
    numbers = [
        lambda v: len(v.x),
        lambda v: v.out.numel(),
        lambda v: 1 / v.x.shape[0],
        lambda v: float(v.y.size(0)),
        lambda v: max(int(rare(v).sum()), 1),
        lambda v: v.mask.sum().item() + 1e-4,
        lambda v: int(np.prod(v.t.shape)),
        lambda v: v.model.log_weights[0].exp(),
        *(lambda v, constant=constant: constant for constant in (2, 3, 4, 8, 0.5, WIDTH)),
    ]
    unary = [torch.sqrt, torch.log1p, torch.square, torch.tanh, lambda x: x.clamp(min=1)]
    binary = [torch.add, torch.mul, lambda a, b: a / (b + 1), lambda a, b: a + a.detach() * b]

    def draw(depth):
        kind = generator.randrange(4) if depth else 0
        if kind == 0:
            source = generator.choice(mixed if generator.random() < 0.05 else rows)
            reduction = generator.choice(
                reductions if generator.random() < 0.9 else [torch.max, torch.median]
            )
            return lambda v: (
                reduction(source(v)) if source(v).numel() or reduction in reductions else v.out.sum() * 0
            )
        first = draw(depth - 1)
        if kind == 1:
            function = generator.choice(unary)
            return lambda v: function(first(v) + 0.1)
        if kind == 2:
            number, divides = generator.choice(numbers), generator.random() < 0.7
            return lambda v: first(v) / number(v) if divides else first(v) * number(v)
        second, function = draw(depth - 1), generator.choice(binary)
        return lambda v: function(first(v), second(v))

    term = draw(generator.randrange(1, 4))
    return lambda v: torch.log1p(term(v)) + v.out.abs().mean()


def random_network(generator):
    width = generator.choice([2, 4, 6])
    middle = generator.choice([nn.Tanh, nn.GELU, lambda: nn.LayerNorm(width), lambda: nn.BatchNorm1d(width)])

    def build():
        model = network()
        model[0], model[1], model[2] = nn.Linear(3, width), middle(), nn.Linear(width, WIDTH)
        return model.double()

    return build


@pytest.mark.slow
@every_size
def test_random_losses_are_equal_or_refused(workers):
    def main():
        found = []
        for seed in range(60):
            generator = random.Random(f"{workers} {seed}")
            sizes = [
                generator.choice([workers * generator.randint(1, 4), generator.randint(2, 13)])
                for _ in range(3)
            ]
            text = outcome(random_loss(generator), list(batches(sizes, seed)), random_network(generator))
            found.append(f"{text[:300]} (seed {seed}, sizes {sizes})")
        return found

    found, *_ = ranks.run(main, ranks=workers, timeout=200)
    assert not [text for text in found if text.startswith("WRONG")]
    assert sum(text.startswith("equal") for text in found) > 30, "\n".join(found)
