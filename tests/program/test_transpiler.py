"""Masters and workers against the module run whole, and what `transpile` must refuse."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support.endpoints import child
from support.programs import Function, captured
from torch import nn
from torch.testing import assert_close

from paceline import Endpoint, PeerError, Program, call, listen_and_do, transpile
from paceline.bench.models import networks

F = nn.functional
TABLE = torch.arange(400.0).view(100, 4)


@contextlib.contextmanager
def serving(worker, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(worker.serve()).address for _ in range(count)]


def tokens(rows, length=6):
    ids = torch.randint(1, 50, (rows, length))
    return {"input_ids": ids, "attention_mask": (torch.arange(length) <= ids[:, :1] % length).long()}


def transformer(kind, **config):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = getattr(transformers, kind)
    return model(model.config_class(**sizes, **config))


MODELS = {
    "resnet": (lambda: networks.resnet([4, 8], 3), lambda rows: (torch.randn(rows, 3, 8, 8),)),
    "vit": (lambda: networks.ViT(8, 4, 8, 1, 2, 3), lambda rows: (torch.randn(rows, 3, 8, 8),)),
    "lstm": (lambda: networks.RecurrentLanguageModel(50, 4, 2), lambda rows: (torch.randint(50, (rows, 5)),)),
    "recommender": (
        lambda: networks.Recommender(3, 2, 50, 4),
        lambda rows: (torch.randn(rows, 3), torch.randint(50, (rows, 2, 4))),
    ),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        lambda rows: (torch.randn(rows, 5, 8),),
    ),
    "bert": (lambda: transformer("BertForSequenceClassification", intermediate_size=8), tokens),
    "gpt2": (lambda: transformer("GPT2LMHeadModel", use_cache=False), tokens),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_is_captured_saved_loaded_and_transpiled(name, tmp_path):
    make, draw = MODELS[name]
    module, is_text = make().eval(), draw is tokens
    program = Program.capture(module, draw(3), free_dims=(0, 1) if is_text else (0,))
    program.save(tmp_path / "program")
    master, worker = transpile(program)[0], transpile(Program.load(tmp_path / "program"))[1]
    with serving(worker, 2) as workers:
        for rows in (1, 3, 8):
            args, kwargs = ((), tokens(rows, rows + 2)) if is_text else (draw(rows), {})
            results = [run(*args, **kwargs) for run in (module, program)]
            results.append(master(*args, **kwargs, workers=workers))
            expected, *got = [result.logits if is_text else result for result in results]
            assert_close(got, [expected] * 2)


def by_rows(x):
    return torch.arange(x.shape[0])


INDEPENDENT = {
    "transposed": lambda x: (x.t().softmax(0), x.t().reshape(-1).relu().view(4, -1).t()),
    "flat": lambda x: x.reshape(-1, 2).cumsum(1),
    "own entries": lambda x: x[by_rows(x), x.argmax(1)] + TABLE[x.argmin(1)].sum(1),
    "filled": lambda x: x.new_zeros(x.shape[0], 6).scatter(1, x.argsort(1), x) + x.new_ones(6),
    "squeezed": lambda x: torch.einsum("bi,ji->bj", x, TABLE)[:, :1].squeeze(),
    "constant too": lambda x: {"rows": x.topk(2)[0], "same": TABLE.sum()},
    "distances": lambda x: F.cosine_similarity(torch.cdist(x, TABLE[:2]).repeat_interleave(2, 1), x),
    "sized": lambda x: x + 1 if x.shape[0] > 2 else x,
    "cond": lambda x: torch.cond(TABLE.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_rows_may_move_about(name):
    fn, x = INDEPENDENT[name], torch.randn(7, 4)
    master, worker = transpile(captured(fn, x[:3]))
    with serving(worker, 1) as workers:
        assert_close([master(x, workers=workers * 2), master(x, workers=workers, rows=1)], [fn(x)] * 2)


MIXING = {
    "mean": (lambda x: x - x.mean(0), r"`mean = mean.dim\(.*` makes one value"),
    "softmax": (lambda x: x.t().softmax(-1), "across"),
    "flip": (lambda x: x.flip(0), "across"),
    "roll": (lambda x: x.roll(1), "across"),
    "twice": (lambda x: torch.cat([x, x]), "across"),
    "tiled": (lambda x: x.repeat(2, 1), "across"),
    "first": (lambda x: x + x[0], "picks some"),
    "pairs": (lambda x: (x @ x.t()).sum(1), "every other"),
    "contracted": (lambda x: torch.einsum("bi,cj->bi", x, x), "across"),
    "size": (lambda x: x / x.shape[0], "size of the batch"),
    "position": (lambda x: x + by_rows(x)[:, None], "positions"),
    "positions": (lambda x: (x, by_rows(x)), "one row after another"),
    "table": (lambda x: x + TABLE[: x.shape[0]], "across|adds or drops"),
    "looked up": (lambda x: x[x.argmax(1)], "other rows"),
    "reshaped": (lambda x: x.reshape(4, -1).sum(0), "cuts through"),
    "interleaved": (lambda x: x.t().reshape(-1), "one row after another"),
    "misaligned": (lambda x: x.t().reshape(-1) + x.reshape(-1), "different orders"),
    "one row": (lambda x: x.scatter(1, torch.zeros(1, 1, dtype=torch.long), 1.0), "across"),
    "filtered": (lambda x: x[x[:, 0] > 0], "depends on the data"),
    "normalised": (lambda x: F.layer_norm(x.t(), x.shape[:1]), "size of the batch|fixed"),
    "statistics": (lambda x: F.batch_norm(x, None, None, training=True), "statistics.*eval mode"),
    "dropout": (lambda x: F.dropout(x), "random.*eval mode"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), "across"),
    "changes": (lambda x: x.add_(1), "changes"),
    "unknown": (lambda x: torch.fft.fft(x, dim=0), "not known to keep"),
    "fixed": (lambda x: x.view(3, 4), "fixed"),
}


@pytest.mark.parametrize("name", MIXING)
def test_what_may_mix_rows_is_refused(name):
    fn, reason = MIXING[name]
    program = captured(fn, torch.randn(3, 4))
    with pytest.raises(ValueError, match=f"not known to treat rows independently: .*({reason})"):
        transpile(program)


def test_an_lstm_that_runs_along_the_batch_is_refused():
    module = Function(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 4))
    with pytest.raises(ValueError, match=r"not known to treat rows independently"):
        transpile(Program.capture(module.eval(), torch.randn(3, 2, 4)))


@pytest.fixture(scope="module")
def linear():
    module = nn.Linear(4, 2)
    return module, *transpile(Program.capture(module, torch.randn(2, 4)))


def die_on_a_share(parent):
    service = listen_and_do(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    Endpoint().send(parent, "address", service.address)
    service.wait()


def test_the_share_of_a_dead_or_stuck_worker_goes_to_another(linear):
    (module, master, worker), x, gate = linear, torch.randn(9, 4), threading.Event()
    with Endpoint() as parent, child(die_on_a_share, parent.address), serving(worker, 1) as [sound]:
        doomed = parent.recv("address", 60)
        with pytest.warns(RuntimeWarning, match=f"Lost the service at {doomed}.*Another worker took"):
            assert_close(master(x, workers=[doomed, sound]), module(x))
        with listen_and_do(lambda _: gate.wait(60)) as stuck:
            with pytest.raises(PeerError, match=f"(?s)No worker is left.*{doomed}.*{stuck.address} did not"):
                master(x, workers=[doomed, stuck.address], timeout=0.2)
            gate.set()


def test_a_worker_with_other_weights_and_bad_arguments_are_refused(linear):
    master, x = linear[1], torch.randn(4, 4)
    with serving(transpile(Program.capture(nn.Linear(4, 2), x))[1], 1) as workers:
        with pytest.raises(ValueError, match="other weights"):
            master(x, workers=workers)
        for wrong in ([], workers[0], ["nowhere"]):
            with pytest.raises(ValueError, match="address"):
                master(x, workers=wrong)
    assert "split(input, 0)" in str(master) and "cat(linear, 0)" in str(master)


def test_the_request_that_a_master_sends_is_pinned():
    module = Function(lambda self, x: x * self.scale, scale=torch.arange(4.0))
    master, worker = transpile(Program.capture(module, torch.ones(2, 4)))
    requests = []
    with listen_and_do(lambda request: requests.append(request) or worker.answer(request)) as service:
        master(torch.ones(1, 4), workers=[service.address])
    ((fingerprint, inputs),) = (request["paceline.share"] for request in requests)
    assert fingerprint == "a01fcbcd42e74667"
    assert_close(inputs, (torch.ones(1, 4),))


def test_paceline_serve(linear, tmp_path):
    (module, master, worker), x = linear, torch.randn(5, 4)
    worker.save(tmp_path / "program")
    command = [sys.executable, "-m", "paceline", "serve", tmp_path / "program", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            answers = [master(x, workers=[address]), call(address, x), call(address, {"input": x})]
            assert_close(answers, [module(x)] * 3)
        finally:
            process.terminate()
    assert process.returncode == 0
