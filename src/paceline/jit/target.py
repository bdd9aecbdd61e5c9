"""The CPU that Numba compiles for: the host, unless `NUMBA_CPU_NAME` or `NUMBA_CPU_FEATURES` name another."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(feature[1:] for feature in _listed.split(",") if feature.startswith("+"))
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
HAS_FLOAT16 = "f16c" in FEATURES or not IS_X86  # Without it LLVM calls a library that is not there.
CACHE_LINE = 64  # Bytes.
