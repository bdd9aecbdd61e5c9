"""The sizes of a matrix product's blocks, for the registers and caches of Numba's target."""

from paceline.jit.target import LANES, REGISTERS

# The micro-kernel's tile of the result, which takes three quarters of the registers. BLIS calls these MR, NR.
TILE_ROWS = 6
TILE_COLUMNS = LANES * REGISTERS // 8

# BLOCK_M x BLOCK_K of the left factor and BLOCK_K x BLOCK_N of the right one lie in the second-level cache.
BLOCK_M = 48
BLOCK_K = 256
BLOCK_N = 256
