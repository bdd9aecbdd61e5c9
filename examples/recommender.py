"""Learn to predict ratings, with a row of an embedding table for each user and each movie.

    paceline run examples/recommender.py ratings.csv [--epochs N] [--seed N]

The file is the ratings.csv of a MovieLens data set: https://grouplens.org/datasets/movielens/.
"""

import argparse
import csv
import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import paceline

COLUMNS = np.dtype([("userId", np.int64), ("movieId", np.int64), ("rating", np.float32)])
BATCH, FACTORS, RATE, PENALTY = 1024, 64, 0.01, 0.05


class Recommender(nn.Module):
    """Matrix factorisation. A row holds a bias and then the factors; ids need no vocabulary."""

    def __init__(self, mean: float, seed: int) -> None:
        super().__init__()
        self.mean = mean
        self.tables = paceline.EmbeddingDict(
            {
                name: paceline.Embedding(
                    name, 1 + FACTORS, optimizer="rowwise_adagrad", lr=RATE, seed=2 * seed + at
                )
                for at, name in enumerate(["user", "movie"])
            }
        )

    def forward(self, users: Tensor, movies: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's rating, and the squared length of its factors."""
        user, movie = self.tables({"user": users, "movie": movies}).values()
        rating = self.mean + user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)
        return rating, (user[:, 1:].square() + movie[:, 1:].square()).sum(1)


def read_ratings(path: Path) -> list[Tensor]:
    """Users, movies and ratings."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            header = [name.strip().lower() for name in next(csv.reader(file), [])]
            if missing := [name for name in COLUMNS.names if name.lower() not in header]:
                raise ValueError(
                    f"its first line has no {missing[0]} between commas, as in userId,movieId,rating"
                )
            columns = [header.index(name.lower()) for name in COLUMNS.names]
            lines = (line for line in file if line.strip(", \t\n"))
            rows = np.loadtxt(
                lines, COLUMNS, delimiter=",", quotechar='"', comments=None, usecols=columns, ndmin=1
            )
    except (OSError, ValueError, csv.Error) as error:
        raise SystemExit(f"Cannot read {path}: {str(error).rstrip('.')}.") from None
    if len(rows) < 5 or not np.isfinite(rows["rating"]).all():
        sys.exit(f"{path} must have at least 5 ratings, all of them finite numbers.")
    return [torch.from_numpy(rows[name].copy()) for name in COLUMNS.names]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a recommender on MovieLens ratings.")
    parser.add_argument("ratings", type=Path, help="a CSV file with the columns userId, movieId and rating")
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1:
        sys.exit(f"--epochs must be at least 1, not {args.epochs}.")

    columns = users, movies, ratings = read_ratings(args.ratings)
    print(f"{len(ratings):,} ratings by {len(users.unique()):,} users of {len(movies.unique()):,} movies")
    torch.manual_seed(args.seed)
    held_out, training = torch.randperm(len(ratings)).tensor_split([len(ratings) // 5])
    known = ratings[training]
    model = Recommender(known.mean().item(), args.seed)

    def batches(rows: Tensor):
        return ([column[part] for column in columns] for part in rows.split(BATCH))

    with paceline.ParallelExecutor(model, None) as executor:  # The tables have their own optimizer.
        for epoch in range(1, args.epochs + 1):
            losses = []
            for user, movie, rating in executor.batches(batches(training[torch.randperm(len(training))])):
                predicted, size = model(user, movie)
                losses.append(executor.step(F.mse_loss(predicted, rating) + PENALTY * size.mean()))
            print(f"Epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

        model.eval()
        with torch.no_grad():
            errors = [
                executor.fetch(model(user, movie)[0].clamp(known.min(), known.max()) - rating)
                for user, movie, rating in executor.batches(batches(held_out))
            ]
    print(f"Held-out RMSE: {math.sqrt(torch.cat(errors).square().mean()):.4f} on {len(held_out):,} ratings")


if __name__ == "__main__":
    main()
