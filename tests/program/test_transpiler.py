"""Masters and workers against the module run whole."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support.endpoints import child
from support.programs import Function
from torch import nn
from torch.testing import assert_close

from paceline import Endpoint, PeerError, Program, call, listen_and_do, transpile
from paceline.bench.models import networks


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


@pytest.mark.slow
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
