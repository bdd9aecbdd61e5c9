"""How Python becomes machine code here: Numba, a disk cache, raw pointers and threads."""
