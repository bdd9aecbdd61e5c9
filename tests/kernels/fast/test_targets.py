"""The kernels at the vector widths that this machine's CPU does not have, and the choice for each CPU."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from paceline.jit import cache, target
from paceline.kernels.fast import cpu, routes

HERE = Path(__file__).parent
TARGETS = {"AVX-512": (16, 32), "AVX2": (8, 16), "NEON": (4, 32)}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name", [n for n, shape in TARGETS.items() if shape != (target.LANES, target.REGISTERS)]
)
def test_the_kernels_at_another_width(name):
    """LLVM splits or pads vectors to suit the host. At NEON's width they are also compiled for aarch64."""
    lanes, registers = TARGETS[name]
    settings = {
        "VECTOR_SHAPE": f"{lanes} {registers}",
        "PACELINE_CACHE": str(cache.folder() / f"tests-{name}"),
    }
    plugins = ["-p", "support.vector_width", "-p", "no:cacheprovider"]
    compiled_code = [
        HERE / name for name in ("conv", "layers", "matmul", "test_placement.py", "test_widening.py")
    ]
    command = [sys.executable, "-m", "pytest", "-q", *plugins, "-k", "not (2 and threads)", *compiled_code]
    environment = os.environ | settings | {"PYTHONPATH": str(HERE.parents[1])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{lanes} lanes" in result.stdout
    assert ("compiled for aarch64" in result.stdout) == (name == "NEON")


@pytest.mark.parametrize(
    ("vendor", "lanes", "features", "multiplied", "convolves"),
    [
        ("AuthenticAMD", 8, {"avx2"}, {torch.float32, torch.bfloat16, torch.float16}, True),
        ("AuthenticAMD", 16, {"avx512f", "avx512bf16"}, {torch.float32, torch.float16}, True),
        ("GenuineIntel", 8, {"avx2"}, {torch.bfloat16, torch.float16}, True),
        ("GenuineIntel", 16, {"avx512f", "amx-bf16", "amx-fp16"}, set(), True),
        ("", 4, {"neon"}, {torch.bfloat16, torch.float16}, False),
        ("", 4, {"neon", "bf16"}, {torch.float16}, False),
    ],
)
def test_what_each_kind_of_cpu_gets(monkeypatch, vendor, lanes, features, multiplied, convolves):
    fresh = importlib.util.module_from_spec(cpu.__spec__)
    cpu.__spec__.loader.exec_module(fresh)
    monkeypatch.setattr(fresh, "_cpuinfo", lambda: vendor)
    monkeypatch.setattr(routes, "cpu", fresh)
    monkeypatch.setattr(target, "LANES", lanes)
    monkeypatch.setattr(target, "FEATURES", features)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: lanes > 4)
    assert fresh.gemm_dtypes() == multiplied
    assert ("max_pool2d_with_indices" in routes.chosen()) == convolves
    assert ("tanh" in routes.chosen()) == (vendor == "AuthenticAMD")
    assert "mm" in routes.chosen()
