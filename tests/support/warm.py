"""What the fork server loads once, so that each test's ranks start in a few milliseconds."""

import torch
import torch._dynamo

import paceline.executor.executor  # noqa: F401
from paceline.kernels.fold import fold

torch.set_num_threads(1)
fold(torch.zeros(1), [torch.zeros(1)] * 2, torch.float32, "sum")
