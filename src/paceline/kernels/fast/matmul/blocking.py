"""The sizes of a matrix product's blocks, for the registers and caches of Numba's target."""

from paceline.jit.target import LANES, REGISTERS

# A tile of the result, which takes three quarters of the registers.
ROWS, COLUMNS = 6, LANES * REGISTERS // 8
# HEIGHT x DEPTH of the left factor and DEPTH x WIDTH of the right one lie in the second-level cache.
HEIGHT, DEPTH, WIDTH = 48, 256, 256
