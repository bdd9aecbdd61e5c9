"""The manual's recipes for Accelerate and Lightning, on two workers, against one plain process."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.cluster

PAGE = Path(__file__).parents[2] / "docs/frameworks.md"
REPORT = """
import torch.distributed as dist

trained = [parameter.detach() for parameter in model.parameters()]
torch.save((str(dist.get_backend()), dist.get_world_size(), trained), f"rank-{dist.get_rank()}.pt")
"""


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_recipe_gives_one_process_result(framework, tmp_path):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    (recipe,) = re.findall(rf"```python\n(# with_{framework}\.py\n.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "recipe.py").write_text(recipe + REPORT)
    subprocess.run([sys.executable, "-m", "paceline", "run", "-n2", "recipe.py"], cwd=tmp_path, check=True)

    torch.manual_seed(0)
    x, y, model = torch.randn(64, 4), torch.randn(64, 1), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in zip(x.split(16), y.split(16), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    for rank in range(2):
        backend, size, trained = torch.load(tmp_path / f"rank-{rank}.pt")
        assert (backend, size) == ("paceline", 2)
        torch.testing.assert_close(trained, list(model.parameters()))
