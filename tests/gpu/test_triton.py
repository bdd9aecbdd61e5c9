"""The Triton kernels against the CPU's: on a GPU, or with TRITON_INTERPRET=1 in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from support import gpus

from paceline.kernels import compress

pytest.importorskip("triton")
from paceline.kernels import compress_triton

INTERPRETED = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")
DEVICES = [
    pytest.param("cpu", marks=[pytest.mark.triton, INTERPRETED]),
    pytest.param("cuda", marks=gpus.REAL),
]


def _bits(tensor):
    """A GPU has its own NaN."""
    return (tensor.cpu().nan_to_num(7, float("inf"), -float("inf")) if tensor.is_cuda else tensor).view(
        torch.uint8
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("count", "threshold"), [(1, 0.5), (7, 0.3), (2048, 0.5), (4099, 0.1)])
def test_codes_residuals_and_sums_have_the_same_bits(device, dtype, count, threshold):
    generator, tiny = torch.Generator().manual_seed(count), torch.finfo(dtype).tiny
    edges = [threshold, -threshold, float("nan"), float("inf"), -float("inf"), -0.0, tiny / 4]
    residual, sent = torch.zeros(count, dtype=dtype), []
    theirs = residual.to(device, copy=True)
    for _ in range(3):
        gradient = (threshold * torch.randn(count, generator=generator, dtype=torch.float64)).to(dtype)
        places = torch.randperm(count, generator=generator)[: len(edges)]
        gradient[places] = torch.tensor(edges, dtype=dtype)[: len(places)]
        sent.append(compress.encode(gradient, residual, threshold))
        assert compress_triton.encode(gradient.to(device), theirs, threshold).cpu().equal(sent[-1])
        assert _bits(theirs).equal(_bits(residual.to(device)))
    total, theirs = torch.empty_like(residual), torch.empty_like(theirs)
    compress.decode_sum(total, torch.stack(sent), threshold)
    compress_triton.decode_sum(theirs, torch.stack(sent).to(device), threshold)
    assert _bits(theirs).equal(_bits(total.to(device)))


COMPILE = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from paceline.kernels.compress_triton import _decode, _encode

for stored in ("*fp32", "*fp64", "*fp16", "*i16"):
    constants = {"THRESHOLD": 0.1, "WIDE": tl.float64 if stored == "*fp64" else tl.float32, "BLOCK": 512}
    cases = (_encode, ["*u8", stored, stored], {}), (_decode, [stored, "*u8"], {"SENDERS": 3})
    for kernel, pointers, more in cases:
        kinds = [*pointers, "i32", "i32", *["constexpr"] * len(constants | more)]
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds)), constants | more)
        assembly = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm
        assert assembly["cubin"] and ".ftz" not in assembly["ptx"]
"""


@pytest.mark.triton
def test_the_kernels_compile_for_a_gpu_and_keep_subnormal_numbers(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=env, check=True)
