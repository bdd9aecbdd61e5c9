"""The numbers that a step hands the program go wherever plain ones do."""

import pickle

import torch
from support import ranks

import paceline


def test_the_numbers_of_a_step_can_be_saved_and_sent(tmp_path):
    def main():
        model = torch.nn.Linear(4, 3)
        executor = paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1))
        channel, path = paceline.Channel(1), tmp_path / f"{paceline.rank()}.pt"
        numbers = []
        for x in executor.batches([torch.ones(6, 4)] * 3):
            loss = model(x).square().mean()
            numbers += [len(x), loss.item(), executor.step(loss)]
        torch.save(numbers, path)
        channel.send(numbers)
        paceline.save(tmp_path / "checkpoint", numbers=numbers)
        assert torch.load(path, weights_only=True) == numbers
        assert channel.recv() == pickle.loads(pickle.dumps(numbers)) == numbers

    ranks.run(main)
