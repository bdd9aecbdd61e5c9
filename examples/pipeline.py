"""Train a model in two stages, a process each. Activations flow forward on a channel, and gradients back.

    python examples/pipeline.py

Each batch is cut into micro-batches, so that both stages work at once. The result is that of one process.
"""

import argparse
import collections
import multiprocessing
import time

import torch
from torch import nn

import paceline

WIDTH, CLASSES, BATCH, MICRO_BATCHES, LEARNING_RATE = 512, 10, 512, 4, 0.2


def stages():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(32, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
    return first, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES))


def batches(count):
    """Random points, each labelled with the largest of its first coordinates."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        points = torch.randn(BATCH, 32, generator=generator)
        yield points, points[:, :CLASSES].argmax(1)


def second_stage(forward, backward):
    torch.set_num_threads(1)
    stage = stages()[1]
    optimizer = torch.optim.SGD(stage.parameters(), LEARNING_RATE)
    for count, (activations, labels) in enumerate(forward, 1):
        loss = nn.functional.cross_entropy(stage(activations.requires_grad_()), labels) / MICRO_BATCHES
        loss.backward()
        backward.send((activations.grad, loss.item()))
        if count % MICRO_BATCHES == 0:
            optimizer.step()
            optimizer.zero_grad()


def first_stage(forward, backward, steps):
    """Yields each step's loss."""
    stage = stages()[0]
    optimizer = torch.optim.SGD(stage.parameters(), LEARNING_RATE)
    for points, labels in batches(steps):
        sent, loss = collections.deque(), 0.0
        for some, their_labels in zip(points.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True):
            sent.append(stage(some))
            forward.send((sent[-1], their_labels))
        while sent:
            with backward.borrow() as (gradient, part):  # It is needed only here, so it is not copied.
                sent.popleft().backward(gradient)
                loss += part
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)

    forward, backward = paceline.Channel(MICRO_BATCHES), paceline.Channel(MICRO_BATCHES)
    multiprocessing.Process(target=second_stage, args=(forward, backward)).start()
    start = time.perf_counter()
    try:
        for step, loss in enumerate(first_stage(forward, backward, steps), 1):
            if step % 20 == 0 or step == steps:
                print(f"Loss at step {step}: {loss:.5f}, {time.perf_counter() - start:.1f} s")
    finally:
        forward.close()


if __name__ == "__main__":
    main()
