"""Values and objects to save in checkpoints."""

import math
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paceline


def plain_values():
    """One of every tag. The stored format-1 checkpoint holds these: add to them in another function."""
    grid = torch.arange(24.0).reshape(2, 3, 4)
    return {
        "numbers": [0, -(2**80), 0.1, -0.0, math.inf, -math.inf, math.nan, 1 - 2j, True, None],
        "texts": ("", "naïve \N{SNOWMAN}\n\0", "\udc80", b"", b"\0\xff", Path("runs/a")),
        "mappings": [
            {1: "int", "1": "str", (1, 2): None, "tensor": "x"},
            Counter([3, 3]),
            OrderedDict(b=1, a=2),
        ],
        "collections": [{1}, frozenset([2]), deque([1, 2], 5), torch.Size([2, 3]), (), [], {}],
        "settings": [torch.bfloat16, torch.device("cpu")],
        "tensors": [grid, grid.permute(2, 0, 1), grid[:, 1, ::3], grid[0, :1, 0], grid[0, 0, 1], grid[:0]],
        "views": [grid[0, :, :1].expand(3, 5), torch.complex(grid, -grid).conj(), grid.cdouble().conj().imag],
        "sparse": [
            torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2, 3], [4], check_invariants=True),
            grid.to_sparse(),
        ],
        "compressed": grid[0].to_sparse_csr(),
        "arrays": [np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">f2"), np.zeros((0, 2)), np.array(3.0)],
        "other_arrays": [np.array(["a", "bc"]), np.array(["2020-01-02"], "M8[D]"), np.broadcast_to(1j, 3)],
        "scalars": [np.float64(0.5), np.float32("nan"), np.uint8(7), np.True_, np.str_("x")],
        "clashing": {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, 1: grid + 1, "1": grid + 2},
        "__metadata__": torch.ones(2),
    }


class Odd(nn.Module):
    """Tied, transposed, channels-last, half, complex and empty tensors, and a module with a version."""

    def __init__(self, value):
        super().__init__()
        self.embedding, self.head, self.norm = nn.Embedding(3, 2), nn.Linear(2, 3), nn.BatchNorm1d(2)
        self.head.weight = self.embedding.weight
        self.convolution = nn.Conv2d(2, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        self.transposed, self.nothing = nn.Parameter(torch.zeros(3, 2).t()), nn.Parameter(torch.zeros(0, 2))
        self.register_buffer("waves", torch.zeros(3, dtype=torch.complex128))
        for tensor in self.state_dict().values():
            tensor.copy_(value + torch.arange(tensor.numel()).view(tensor.shape))


class Store:
    """A streamed object. Each rank holds some rows, and gives them through one reused buffer."""

    is_replicated = False

    def __init__(self, rows=(), width=3):
        super().__init__()
        self.rows, self.width, self.own = {key: [key / 2] * width for key in rows}, width, "untouched"

    def state_outline(self):
        return {"width": self.width, "steps": torch.tensor([7])}

    def state_pieces(self, rank, size):
        assert (rank, size) == ((0, 1) if self.is_replicated else (paceline.rank(), paceline.world_size()))
        buffer = torch.empty(self.width, dtype=torch.float64)
        for key, row in self.rows.items():
            buffer.copy_(torch.tensor(row))
            yield {"key": key, "odd": b"abc", "row": buffer, "none": buffer[:0], "flag": torch.tensor(True)}

    def own_state(self):
        return {"residual": torch.tensor(paceline.rank())}

    def check_outline(self, outline):
        if outline["width"] != self.width:
            raise ValueError("it has another width")

    def load_outline(self, outline):
        assert outline["steps"].tolist() == [7]
        self.rows = {}

    def load_pieces(self, pieces):
        for piece in pieces:
            assert piece["key"] not in self.rows and piece["odd"] == b"abc" and piece["flag"]
            self.rows[piece["key"]] = piece["row"].tolist()

    def load_own_state(self, state):
        self.own = state and state["residual"].item()
