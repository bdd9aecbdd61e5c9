"""A pytest plugin that compiles the kernels for the lanes and registers in `VECTOR_SHAPE`, on any CPU."""

import os

from llvmlite import binding

from paceline.jit import target
from paceline.jit.cache import KernelCache

target.LANES, target.REGISTERS = map(int, os.environ["VECTOR_SHAPE"].split())
target.HAS_MASKS = target.LANES == 16
_AARCH64 = "aarch64-unknown-linux-gnu"

_libraries = {}


def _remember(cache, signature, compiled):
    _libraries[cache._function.__name__, str(signature)] = compiled.library


if target.LANES == 4:  # The cache holds machine code, and not the IR that is to be compiled for aarch64.
    KernelCache.save_overload = _remember


def _for_aarch64(library):
    machine = binding.Target.from_triple(_AARCH64).create_target_machine(cpu="neoverse-n1", opt=2)
    module = binding.parse_assembly(library.get_llvm_str())
    module.triple, module.data_layout = _AARCH64, str(machine.target_data)
    return machine.emit_assembly(module)


def pytest_terminal_summary(terminalreporter):
    from paceline.kernels.fast.matmul.blocking import TILE_COLUMNS, TILE_ROWS

    terminalreporter.write_line(f"{target.LANES} lanes")
    if target.LANES == 4:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        code = {name: _for_aarch64(library) for (name, _), library in _libraries.items()}
        assert code["_gemm"].count("fmla") >= TILE_ROWS * TILE_COLUMNS // 4
        terminalreporter.write_line(f"{len(code)} kernels compiled for aarch64")
