"""Batch inference through `transpile`: embed a text's paragraphs on several workers, and search them.

    python examples/search.py [QUESTION] [--model NAME_OR_DIR] [--text FILE] [-n WORKERS]

It needs `transformers`. The workers, which are `paceline serve` on the saved program, do not.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from gpt import read_text
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

import paceline

BATCH, LONGEST = 64, 128


class Embedder(nn.Module):
    """The mean of a passage's token vectors, scaled to length 1."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        vectors = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return F.normalize((vectors * mask[..., None]).sum(1))


@contextlib.contextmanager
def local_workers(file: Path, count: int) -> Iterator[list[str]]:
    command = [sys.executable, "-m", "paceline", "serve", str(file), "--threads", "1"]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            processes.append(
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            )
            stack.callback(processes[-1].terminate)
        yield [process.stdout.readline().strip() for process in processes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default="What does the with statement do?")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--text", type=Path)
    parser.add_argument("-n", "--workers", type=int, default=2)
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("-n must be at least 1")
    text = read_text(options.text) if options.text else "\n\n".join(topics.values())
    passages = sorted(
        dict.fromkeys(filter(None, (" ".join(each.split()) for each in text.split("\n\n")))), key=len
    )
    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = Embedder(AutoModel.from_pretrained(options.model).float()).eval()
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {options.model!r} as a text encoder: {error}") from None

    def tokens(texts: list[str]) -> tuple[Tensor, Tensor]:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    batches = [tokens(passages[start : start + BATCH]) for start in range(0, len(passages), BATCH)]
    program = paceline.Program.capture(model, tokens(["Any batch size", "and any length."]), free_dims=(0, 1))
    master, worker = paceline.transpile(program)
    with tempfile.TemporaryDirectory() as folder:
        worker.save(Path(folder, "embedder"))
        with local_workers(Path(folder, "embedder"), options.workers) as workers:
            start = time.perf_counter()
            vectors = torch.cat([master(*batch, workers=workers) for batch in batches])
            print(
                f"{len(passages):,} passages on {len(workers)} workers in {time.perf_counter() - start:.1f} s"
            )

    with torch.no_grad():
        difference = (vectors[-len(batches[-1][0]) :] - model(*batches[-1])).abs().max()
        scores = vectors @ model(*tokens([options.question]))[0]
    print(f"Largest difference from the model run here, on the last batch: {difference:.7f}")
    for score, index in zip(*scores.topk(min(3, len(scores))), strict=True):
        print(f"{score:.2f}  {passages[index]:.100}")


if __name__ == "__main__":
    main()
