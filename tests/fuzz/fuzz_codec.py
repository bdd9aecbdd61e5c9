"""Any bytes give a value that can be sent again, or a `CodecError`.

pip install atheris
PYTHONPATH=tests python tests/fuzz/fuzz_codec.py -max_total_time=60
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["paceline"]):
    from support.values import random_value, received

    from paceline.values import codec


def framed(pieces):
    return b"".join(len(piece).to_bytes(2, "little") + piece for piece in pieces)


def check(data):
    pieces = []
    while data:
        end = 2 + int.from_bytes(data[:2], "little")
        pieces.append(data[2:end])
        data = data[end:]
    header, *parts = pieces or [b""]
    try:
        value = received(header, parts)
    except codec.CodecError:
        return
    received(*codec.encode(value))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for seed in range(300):
            header, parts = codec.encode(random_value(random.Random(seed), depth=2))
            Path(corpus, str(seed)).write_bytes(framed([header, *parts]))
        atheris.Setup([*sys.argv, "-max_len=4096", corpus], check)
        atheris.Fuzz()
