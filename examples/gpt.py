"""Train a small GPT, character by character, on Python's language reference or on a text of your own.

    paceline run examples/gpt.py [--text FILE] [--steps N] [--strategy NAME]

This is a one-process training script but for the lines marked "Paceline", and plain `python` runs it too.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from tqdm import tqdm

import paceline

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 64, 128, 4, 4, 32
SHORTEST_TEXT = 10 * (CONTEXT + 1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.blocks(x))

    @torch.no_grad()
    def generate(self, tokens: Tensor, count: int, temperature: float = 0.7) -> Tensor:
        for _ in range(count):
            logits = self(tokens[None, -CONTEXT:])[0, -1]
            tokens = torch.cat([tokens, torch.multinomial(F.softmax(logits / temperature, 0), 1)])
        return tokens


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
    if len(text) < SHORTEST_TEXT:
        sys.exit(f"{path} is too short: it has {len(text)} characters, and {SHORTEST_TEXT} are needed.")
    return text


def windows(tokens: Tensor, stride: int) -> TensorDataset:
    """Runs of tokens, each with the tokens that come next."""
    runs = tokens.unfold(0, CONTEXT + 1, stride)
    return TensorDataset(runs[:, :-1], runs[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT, character by character.")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=800, help="default: %(default)s")
    parser.add_argument("--strategy", default="auto", help="the executor's (default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit(f"--steps must be at least 1, not {args.steps}.")

    text = read_text(args.text) if args.text else "\n".join(topics.values())
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = torch.tensor([numbers[character] for character in text])
    split = len(tokens) * 9 // 10
    training, held_out = windows(tokens[:split], 1), windows(tokens[split:], CONTEXT)
    loader = DataLoader(training, BATCH, sampler=RandomSampler(training, True, args.steps * BATCH))

    torch.manual_seed(0)
    model = GPT(len(alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 40, 1, 2 - 2 * step / args.steps)
    )
    # Paceline: every worker gets the same model.
    executor = paceline.ParallelExecutor(model, optimizer, strategy=args.strategy)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{len(text):,} characters, {size:,} parameters, workers: {paceline.world_size()}")

    batches = executor.batches(loader)  # Paceline: each worker loads its share of every batch.
    progress, start = tqdm(batches, unit="step", disable=paceline.rank() > 0), time.perf_counter()
    for step, (x, y) in enumerate(progress, 1):
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        joint_loss = executor.step(loss)  # Paceline: backward, average over the workers, update.
        schedule.step()
        speed = step * BATCH * CONTEXT / (time.perf_counter() - start)
        progress.set_postfix_str(f"loss {joint_loss:.3f}, {speed:,.0f} tokens/s", refresh=False)

    with torch.no_grad():
        losses = [
            executor.fetch(F.cross_entropy(model(x).mT, y, reduction="none"))
            for x, y in executor.batches(DataLoader(held_out, BATCH))
        ]
    print(f"Held-out loss: {torch.cat(losses).mean():.4f} nats a character\n")
    sys.stdout.reconfigure(errors="replace")
    print("".join(alphabet[number] for number in model.generate(tokens[:16], 400)))


if __name__ == "__main__":
    main()
