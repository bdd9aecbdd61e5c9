"""Fine-tune a Hugging Face language model on Python's language reference or on a text of your own.

    paceline run examples/finetune.py [--model NAME_OR_DIR] [--text FILE] [--steps N] [--output DIR]

It needs `transformers`. Lengths differ, so each worker pads its own share of a batch and has its own count of
tokens; the step is still that of one process on the whole batch.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from gpt import read_text
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler, Subset
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import logging

import paceline

BATCH, LONGEST, MAX_HELD_OUT, IGNORED = 8, 64, 64, -100


def load(name: str) -> tuple[PreTrainedTokenizerBase, nn.Module]:
    try:
        return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name!r} as a causal language model: {error}") from None


def download(name: str) -> None:
    load(name)


def passages(text: str, tokenizer: PreTrainedTokenizerBase) -> list[Tensor]:
    """The tokens of each distinct paragraph, cut into pieces where it is long."""
    paragraphs = list(dict.fromkeys(paragraph.strip() for paragraph in text.split("\n\n")))
    encoded = tokenizer(paragraphs, verbose=False)["input_ids"]
    return [piece for tokens in encoded for piece in torch.tensor(tokens).split(LONGEST) if len(piece) > 1]


def collate(samples: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


@torch.no_grad()
def held_out_loss(model: nn.Module, executor: paceline.ParallelExecutor, loader: DataLoader) -> float:
    model.eval()
    losses = []
    for batch in executor.batches(loader):
        labels = batch.pop("labels")[:, 1:]
        logits = model(**batch).logits[:, :-1]
        is_real = labels != IGNORED
        losses.append(executor.fetch(F.cross_entropy(logits[is_real], labels[is_real], reduction="none")))
    model.train()
    return torch.cat(losses).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a Hugging Face language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or folder: %(default)s")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=1e-4, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="finetuned", help="a new folder: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit(f"--steps must be at least 1, not {args.steps}.")
    if args.output.is_file() or any(args.output.glob("*")):
        sys.exit(f"{args.output} is already there. Name a new folder with --output.")
    text = read_text(args.text) if args.text else "\n\n".join(topics.values())

    logging.disable_progress_bar()
    paceline.once(download, args.model)  # The other workers then find it in the cache.
    tokenizer, model = load(args.model)
    samples = passages(text, tokenizer)
    if len(samples) < 2:
        sys.exit(f"The tokenizer of {args.model} makes fewer than two passages of this text.")
    split = len(samples) - min(MAX_HELD_OUT, max(1, len(samples) // 10))
    training = Subset(samples, range(split))
    sampler = RandomSampler(training, num_samples=args.steps * BATCH)
    loader = DataLoader(training, BATCH, sampler=sampler, collate_fn=collate)
    held_out = DataLoader(samples[split:], BATCH, collate_fn=collate)

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    executor = paceline.ParallelExecutor(model, optimizer, max_grad_norm=1.0)

    print(f"Held-out loss before: {held_out_loss(model, executor, held_out):.4f}")
    progress = tqdm(executor.batches(loader), unit="step", disable=paceline.rank() > 0)
    for batch in progress:
        loss = executor.step(model(**batch).loss)
        schedule.step()
        progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
    print(f"Held-out loss after: {held_out_loss(model, executor, held_out):.4f}")

    paceline.once(model.save_pretrained, args.output)
    paceline.once(tokenizer.save_pretrained, args.output)
    print(f"Saved to {args.output}")


if __name__ == "__main__":
    main()
