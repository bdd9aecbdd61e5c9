"""The examples of services and programs, run as their users run them."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support.endpoints import child, eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        output = capsys.readouterr().out
        assert float(re.search(r"Largest difference .*: (.*)", output)[1]) < 1e-4
        return output

    return run


def matmul_worker(output):
    with open(output, "w") as sys.stdout:
        sys.argv = ["matmul.py", "worker"]
        runpy.run_path(str(EXAMPLES / "matmul.py"), run_name="__main__")


@pytest.mark.slow
def test_matmul(run, tmp_path):
    (output := tmp_path / "address").touch()
    with child(matmul_worker, output):
        eventually(output.read_text)
        address = output.read_text().strip()
        assert "50 x 50 on 3 workers" in run("matmul.py", "master", *[address] * 3, "--size", 50)
    with pytest.raises(SystemExit, match=address):
        run("matmul.py", "master", address, "--size", 2)


@pytest.mark.slow
def test_search_finds_a_passage_by_its_own_words(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["red", "green", "blue", "fish", "bird", "tree"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    config = transformers.BertConfig(
        vocab_size=11, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    passages = [f"{first} {second} " * count for first in words for second in words for count in (1, 3)]
    (tmp_path / "text").write_text("\n\n".join(passages))
    output = run("search.py", "green bird", "--model", tmp_path, "--text", tmp_path / "text", "-n", 1)
    assert output.startswith("72 passages") and output.splitlines()[2] == "1.00  green bird"
