"""One small training problem for every cluster engine, and its result in one plain process."""

import torch
from torch.nn.functional import mse_loss

# What each worker runs. It leaves the trained weights in `weights`.
TRAINING = """
import torch
import paceline

data = torch.Generator().manual_seed(1)
x, y = torch.randn(21, 4, generator=data), torch.randn(21, 1, generator=data)
model = torch.nn.Linear(4, 1, bias=False)
torch.nn.init.zeros_(model.weight)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=8)
with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), lr=0.1)) as executor:
    for inputs, targets in executor.batches(loader):
        executor.step(torch.nn.functional.mse_loss(model(inputs), targets))
weights = model.weight[0].tolist()
"""


def assert_one_process_result(weights):
    data = torch.Generator().manual_seed(1)
    x, y = torch.randn(21, 4, generator=data), torch.randn(21, 1, generator=data)
    expected = torch.zeros(4, 1, requires_grad=True)
    for inputs, targets in zip(x.split(8), y.split(8), strict=True):
        expected = expected - 0.1 * torch.autograd.grad(mse_loss(inputs @ expected, targets), expected)[0]
    torch.testing.assert_close(torch.tensor(weights), expected.detach().flatten())
