"""The benchmarks behind `paceline bench`."""
