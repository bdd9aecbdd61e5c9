"""Mixed work under random faults, checked against independent oracles. See `python -m soak --help`."""
