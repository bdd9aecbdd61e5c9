"""Train a 784-256-128-100-10 perceptron on Fashion-MNIST, and resume it if it was stopped.

    paceline run examples/fashion_mnist.py [--data DIR] [--checkpoint DIR] [--epochs N] [--seed N]
    paceline run --servers 1 examples/fashion_mnist.py --strategy parameter_server [--asynchronous]

On Debian and Ubuntu, `apt install dataset-fashion-mnist` brings the data.
"""

import argparse
import contextlib
import gzip
import math
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import paceline

BATCH, CLASSES = 256, 10


def read_idx(folder: Path, stem: str, shape: tuple[int, ...]) -> Tensor:
    """The samples of this shape in an IDX file, gzipped or not, anywhere under `folder`."""
    files = [path for path in folder.rglob(f"{stem}[-.]idx[13]-ubyte*") if path.is_file()]
    files = [path for path in files if path.name.endswith(("ubyte", "ubyte.gz"))]
    if not files:
        sys.exit(
            f"{folder} has no {stem}-idx{1 + len(shape)}-ubyte, gzipped or not. "
            "Install Debian's dataset-fashion-mnist, or name the data set's folder with --data."
        )
    if len({path.parent for path in files}) > 1:
        sys.exit(f"{folder} has several data sets: {', '.join(map(str, files))}. Name one with --data.")
    path = min(files)
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}.") from None
    count = int.from_bytes(data[4:8])
    header = np.array([0x801 + len(shape), count, *shape], ">u4").tobytes()
    if not count or not data.startswith(header) or len(data) != len(header) + count * math.prod(shape):
        sys.exit(f"{path} is cut short, or is not a file of Fashion-MNIST.")
    return torch.tensor(np.frombuffer(data, np.uint8, offset=len(header)))


def read_split(folder: Path, split: str) -> TensorDataset:
    images = read_idx(folder, f"{split}-images", (28, 28)).view(-1, 784)
    labels = read_idx(folder, f"{split}-labels", ()).long()
    if len(images) != len(labels) or labels.max() >= CLASSES:
        sys.exit(f"The {split} labels in {folder} are not one of {CLASSES} classes for each image.")
    return TensorDataset(images, labels)


def scaled(images: Tensor) -> Tensor:
    return (images / 255 - 0.286) / 0.353  # The training set's mean and standard deviation.


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a perceptron on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="%(default)s")
    parser.add_argument(
        "--checkpoint", type=Path, help="a folder to save to after each epoch and resume from"
    )
    parser.add_argument("--epochs", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--strategy", default="auto", help="the executor's; default: %(default)s")
    parser.add_argument("--asynchronous", action="store_true", help="for --strategy parameter_server")
    parser.add_argument("--staleness", type=int, help="how many steps a worker may be ahead of the slowest")
    parser.add_argument("--two-bit", type=float, metavar="THRESHOLD", help="send two bits a gradient value")
    parser.add_argument("--dropout", type=float, default=0.1, help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1:
        sys.exit(f"--epochs must be at least 1, not {args.epochs}.")
    if not 0 <= args.dropout < 1:
        sys.exit(f"--dropout must be at least 0 and below 1, not {args.dropout}.")

    torch.manual_seed(args.seed)
    training = DataLoader(read_split(args.data, "train"), BATCH, shuffle=True)
    test = DataLoader(read_split(args.data, "t10k"), 1000)
    model = nn.Sequential(
        *(nn.Linear(784, 256), nn.ReLU(), nn.Dropout(args.dropout)),
        *(nn.Linear(256, 128), nn.ReLU()),
        *(nn.Linear(128, 100), nn.ReLU()),
        nn.Linear(100, CLASSES),
    )
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = args.epochs * len(training)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    try:
        executor = paceline.ParallelExecutor(
            model,
            optimizer,
            strategy=args.strategy,
            synchronous=not args.asynchronous,
            staleness=args.staleness,
            compression=None if args.two_bit is None else {"type": "2bit", "threshold": args.two_bit},
        )
    except ValueError as error:
        sys.exit(str(error))

    state, done = {"model": model, "optimizer": optimizer, "schedule": schedule}, 0
    if args.checkpoint:
        with contextlib.suppress(FileNotFoundError):
            done = paceline.load(args.checkpoint, **state)["epoch"]
            print(f"Resuming after epoch {done}")
    if schedule.total_steps != steps:
        sys.exit(f"{args.checkpoint} is of a run with other --epochs or --data. Name another folder.")

    for epoch in range(done + 1, args.epochs + 1):
        losses = []
        for x, y in executor.batches(training):
            losses.append(executor.step(F.cross_entropy(model(scaled(x)), y)))
            schedule.step()
        if args.checkpoint:
            paceline.save(args.checkpoint, epoch=epoch, **state)
        print(f"Epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

    model.eval()
    with torch.no_grad():
        hits = [executor.fetch(model(scaled(x)).argmax(1) == y) for x, y in executor.batches(test)]
    print(f"Test accuracy: {torch.cat(hits).float().mean():.2%} of {len(test.dataset):,} images")


if __name__ == "__main__":
    main()
