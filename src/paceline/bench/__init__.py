"""The benchmarks behind `paceline bench`, which time Paceline beside its peers.

    cases/      One module for each subcommand: its options, candidates, cases and columns.
    harness/    What they share: the registry, worker processes, interleaved timing and printing.
    workers/    The code that is timed, which runs in the candidates' processes.
    models/     The networks, batches and losses that training benchmarks use.
    figures.py  The JSON that `--json` writes and `paceline bench plot` reads.
    plot.py     Draws that JSON's ratios.

A *candidate* is one way to do a job: Paceline in some setting, or a *peer* such as Gloo. A *case* is one
job at one size. A *repetition* times some calls of each candidate, one candidate after another.
"""
