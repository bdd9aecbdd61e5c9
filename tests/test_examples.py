"""The training examples, each as a job. tests/test_package.py starts one with `paceline run` itself."""

import builtins
import gzip
import importlib
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ranks
from support.scripts import in_job, run_script

import paceline

EXAMPLES = Path(__file__).parent.parent / "examples"
SENTENCE = "the quick brown fox jumps over the lazy dog "


def run(example, *arguments):
    """The standard output and standard error of the first of two workers."""
    return in_job(run_script, EXAMPLES / example, *arguments)[0]


def number_after(label, output):
    return float(re.search(rf"{label}: ([\d.]+)", output)[1])


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.slow
def test_gpt_learns_a_text(tmp_path):
    (tmp_path / "text").write_text(SENTENCE * 30 + "é", encoding="utf-8-sig")
    output, errors = run("gpt.py", "--text", tmp_path / "text", "--steps", 30)
    assert output.startswith("1,321 characters") and "workers: 2" in output
    assert "30/30" in errors and "tokens/s" in errors
    assert number_after("Held-out loss", output) < 1
    assert output.count("the ") > 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*: No such file"),
        (b"short", "too short: it has 5 characters"),
        (SENTENCE.encode("utf-16") * 30, "not UTF-8 text"),
        (SENTENCE.encode("utf-16-le") * 30, "not UTF-8 text"),
    ],
    ids=["missing", "short", "utf-16", "zero_bytes"],
)
def test_gpt_says_what_is_wrong_with_a_text(example, tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example("gpt").read_text(tmp_path / "text")


def idx(array):
    return np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.astype(np.uint8).tobytes()


def write_stripes(folder, split, count, suffix=""):
    """Noisy images in which a bright row tells the class."""
    random = np.random.default_rng(count)
    labels, images = random.integers(10, size=count), random.integers(100, size=(count, 28, 28))
    images[np.arange(count), labels] = 255
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in ((f"{split}-images-idx3-ubyte", images), (f"{split}-labels-idx1-ubyte", labels)):
        (folder / (name + suffix)).write_bytes(gzip.compress(idx(array), 1) if suffix else idx(array))
    return images, labels


@pytest.mark.slow
def test_fashion_mnist_learns_and_resumes_after_a_kill(tmp_path):
    write_stripes(tmp_path, "train", 700, ".gz")
    write_stripes(tmp_path, "t10k", 101)
    arguments = "--data", tmp_path, "--epochs", 40, "--checkpoint", tmp_path / "run"

    def die_after_an_epoch():
        def print_or_die(*words, original=print, **options):
            if any(str(word).startswith("Epoch 1: loss 2.") for word in words):
                os.kill(os.getpid(), signal.SIGKILL)
            original(*words, **options)

        if paceline.rank() == 0:
            builtins.print = print_or_die
        run_script(EXAMPLES / "fashion_mnist.py", *arguments)

    first, second = in_job(die_after_an_epoch, through=ranks.outcomes)
    assert first is ranks.DIED and isinstance(second, paceline.PeerError)
    output, _ = run("fashion_mnist.py", *arguments)
    assert output.startswith("Resuming after epoch 1\nEpoch 2: ")
    assert "Test accuracy: 100.00% of 101 images" in output


@pytest.mark.parametrize("layout", ["gzipped", "torchvision", "dotted", "folder_each"])
def test_fashion_mnist_reads_folders_as_users_have_them(example, tmp_path, layout):
    folder = tmp_path / "FashionMNIST" / "raw" if layout == "torchvision" else tmp_path
    for suffix in {"gzipped": [".gz"], "torchvision": ["", ".gz"]}.get(layout, [""]):
        images, labels = write_stripes(folder, "train", 5, suffix)
    for file in list(folder.iterdir()):
        if layout == "dotted":
            file.rename(file.with_name(file.name.replace("-idx", ".idx")))
        elif layout == "folder_each":
            moved = file.rename(folder / "moved")
            file.mkdir()
            moved.rename(file / file.name)
    read = example("fashion_mnist").read_split(tmp_path, "train").tensors
    assert [tensor.tolist() for tensor in read] == [images.reshape(5, -1).tolist(), labels.tolist()]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (None, None, "has no train-labels-idx1-ubyte, gzipped or not"),
        ("train-labels-idx1-ubyte.gz", gzip.compress(idx(np.zeros(5)))[:-9], "Cannot read .* ended before"),
        ("train-labels-idx1-ubyte", idx(np.zeros(5))[:-1], "is cut short"),
        ("train-labels-idx1-ubyte", b"<html>Not found</html>", "is not a file of Fashion-MNIST"),
        ("train-labels-idx1-ubyte", idx(np.zeros(4)), "for each image"),
        ("train-labels-idx1-ubyte", idx(np.full(5, 10)), "not one of 10 classes"),
        ("MNIST/train-images-idx3-ubyte", b"", "several data sets"),
    ],
    ids=["missing", "cut_gzip", "cut", "html", "too_few", "other_classes", "two_sets"],
)
def test_fashion_mnist_says_what_is_wrong_with_a_folder(example, tmp_path, name, content, message):
    write_stripes(tmp_path, "train", 5)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    if name:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example("fashion_mnist").read_split(tmp_path, "train")


@pytest.mark.slow
def test_finetune_lowers_the_held_out_loss_and_saves_that_model(example, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = SENTENCE.split() * 4
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(sorted(set(words)))}, "dog"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2)).save_pretrained(
        tmp_path / "tiny"
    )
    paragraphs = [" ".join(words[start:end]) for start in range(5) for end in range(20, 26)]
    (tmp_path / "text").write_text("\n\n".join(paragraphs))

    arguments = "--model", tmp_path / "tiny", "--text", tmp_path / "text", "--output", tmp_path / "tuned"
    output, _ = run("finetune.py", *arguments, "--lr", 0.02)
    assert number_after("after", output) < number_after("before", output) / 2

    tokenizer, model = example("finetune").load(tmp_path / "tuned")
    held_out = [torch.tensor([tokenizer.encode(paragraph)]) for paragraph in paragraphs[-3:]]
    losses = [model(tokens, labels=tokens).loss.item() for tokens in held_out]
    unpadded = np.average(losses, weights=[tokens.numel() - 1 for tokens in held_out])
    assert number_after("after", output) == pytest.approx(unpadded, abs=2e-4)


@pytest.mark.slow
def test_recommender_learns_tastes(tmp_path):
    random = np.random.default_rng(0)
    users, movies = random.integers(60, size=(2, 6000))
    ratings = 3 + users % 2 * 0.5 + np.where(users % 3 == movies % 3, 1, -1)
    rows = (
        f"{user},{2**63 - 1 - movie},{rating},0\n"
        for user, movie, rating in zip(users, movies.tolist(), ratings, strict=True)
    )
    (tmp_path / "ratings.csv").write_text("userId,movieId,rating,timestamp\n" + "".join(rows))
    output, _ = run("recommender.py", tmp_path / "ratings.csv", "--epochs", 40)
    assert output.startswith("6,000 ratings by 60 users of 60 movies") and "on 1,200 ratings" in output
    assert number_after("RMSE", output) < 0.4  # Biases alone reach 0.94.


def test_recommender_finds_its_columns_by_name(example, tmp_path):
    text = '"title", Rating ,movieid,userId\r\n' + f'"Se7en, #1",4.5,{2**53 + 1},-1\r\n' * 5
    (tmp_path / "ratings.csv").write_text(text + " \r\n,,,\r\n", encoding="utf-8-sig", newline="")
    columns = example("recommender").read_ratings(tmp_path / "ratings.csv")
    assert [column.tolist() for column in columns] == [[-1] * 5, [2**53 + 1] * 5, [4.5] * 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("1::2::5::0\n", "no userId between commas"),
        ("userId,movieId,rating\n1,2.5,4\n", "could not convert string '2.5' to int64"),
        ("userId,movieId,rating\n" + "1,2,nan\n" * 5, "finite"),
        ("userId,movieId,rating\n1,2,3\n", "at least 5"),
    ],
    ids=["missing", "no_header", "float_id", "nan", "few"],
)
def test_recommender_says_what_is_wrong_with_a_file(example, tmp_path, content, message):
    if content:
        (tmp_path / "ratings.csv").write_text(content)
    with pytest.raises(SystemExit, match=message):
        example("recommender").read_ratings(tmp_path / "ratings.csv")
