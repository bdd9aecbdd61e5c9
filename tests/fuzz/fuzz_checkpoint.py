"""Any checkpoint with the right checksums is loaded whole, or is refused clearly and changes nothing.

pip install atheris
PYTHONPATH=tests python tests/fuzz/fuzz_checkpoint.py -max_total_time=60
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris
from fuzz.forgery import Trial

# Numba cannot compile instrumented code, so whatever has kernels comes first.
import paceline.job
import paceline.wire.rpc.connector

with atheris.instrument_imports(include=["paceline"]):
    import paceline.checkpoint.loading
    import paceline.checkpoint.saving
    import paceline.tables.modules  # noqa: F401


def check(data):
    source = atheris.FuzzedDataProvider(data)

    def choose(count):
        return source.ConsumeUInt(2) % count

    trials[choose(2)].run(1 + len(data) // 14, choose)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as folder:
        trials = [Trial(Path(folder, str(version)), version) for version in (1, 2)]
        for seed in range(300):
            Path(corpus, str(seed)).write_bytes(random.Random(seed).randbytes(13))
        atheris.Setup([*sys.argv, "-max_len=64", corpus], check)
        atheris.Fuzz()
