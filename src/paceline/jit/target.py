"""The CPU that Numba compiles for: the host, unless `NUMBA_CPU_NAME` or `NUMBA_CPU_FEATURES` name another."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_flags = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # "+avx2,-sve,..."
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
IS_X86 = platform.machine() == "x86_64"

# The float32 lanes of a vector register, and the number of such registers.
if "avx512f" in FEATURES:
    LANES, REGISTERS = 16, 32
elif "avx2" in FEATURES:
    LANES, REGISTERS = 8, 16
elif IS_X86:
    LANES, REGISTERS = 4, 16
else:
    LANES, REGISTERS = 4, 32

HAS_MASKS = "avx512f" in FEATURES  # Whether a partial load or store is as fast as a whole one.
HAS_FLOAT16 = "f16c" in FEATURES or not IS_X86  # Otherwise LLVM calls a library that Numba lacks.
CACHE_LINE = 64  # Bytes.
