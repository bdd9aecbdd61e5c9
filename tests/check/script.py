"""An unseeded training script with the habits of real ones. Its argument names a fault to commit."""

import logging
import os
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from tqdm import tqdm

import paceline

fault = sys.argv[1]
logging.basicConfig(level="INFO", format="%(asctime)s %(message)s")
logging.getLogger("paceline").setLevel("WARNING")


class Sequences:
    def __init__(self, count):
        self.rows = [torch.randn(random.randint(2, 30), 4) for _ in range(count)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] * np.random.uniform(0.9, 1.1) + 0.1 * torch.randn(4)
        return row + paceline.rank() if fault == "batch" else row


def collate(rows):
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * paceline.world_size()


model = nn.Sequential(nn.Linear(4, 1024), nn.BatchNorm1d(1024), nn.Tanh(), nn.Dropout(), nn.Linear(1024, 4))
model.register_buffer("seen", torch.zeros(()))
optimizer = torch.optim.Adam(model.parameters(), 1e-3 * (paceline.world_size() if fault == "lr" else 1))
executor = paceline.ParallelExecutor(model, optimizer, exact=fault != "buffer")
loader = DataLoader(Sequences(43), 12, shuffle=True, collate_fn=collate, num_workers=fault == "none")
held_out = DataLoader(Sequences(13), 6, collate_fn=collate)
own_generator = np.random.default_rng()
if os.path.exists("resume"):
    paceline.load("resume", model=model)
print(f"Training on {paceline.world_size()} workers, as process {os.getpid()}")
if paceline.rank() == 0:
    shutil.rmtree("old", ignore_errors=True)
    Path(f"started-{os.getpid()}").touch()

for epoch in range(1000):
    start, total = time.time(), 0.0
    model.train()
    for x, lengths in tqdm(executor.batches(loader), mininterval=0):
        x = x.sum(1) / lengths[:, None]
        noisy = x + torch.randn_like(x) * torch.rand(()) + torch.tensor(np.random.rand(len(x), 1)).float()
        if fault == "draw":
            noisy = noisy + torch.randn(4, len(x)).T
        if fault == "unseeded":
            noisy = noisy + paceline.once(own_generator.normal)
        output = Doubled.apply(model(noisy)) if fault == "gradient" else model(noisy)
        if fault == "buffer":
            model.seen += len(x)
        if fault == "crash" and paceline.rank() == 1:
            raise KeyError("only on rank 1")
        if fault == "refusal" and paceline.rank() == 1:
            optimizer.param_groups[0]["lr"] = 1
        loss = F.mse_loss(output, x)
        joint = executor.step(loss * paceline.world_size() if fault == "loss" else loss)
        total += joint * len(x) if fault == "printed" else joint
    model.eval()
    with torch.no_grad():
        errors = [executor.fetch(model(x[:, 0]).abs().mean(1)) for x, _ in executor.batches(held_out)]
    logging.info("epoch %d: total %.4f, in %.2f s", epoch, total, time.time() - start)
    print({"error": torch.cat(errors).mean().item(), "count": len(torch.cat(errors))}, time.time() - start)
    paceline.save("resume", model=model)
    if paceline.rank() == 0:
        torch.save(model.state_dict(), "best.pt")
