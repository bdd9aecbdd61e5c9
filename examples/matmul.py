"""A matrix product sharded over workers. Both sides are here.

    python examples/matmul.py worker [--listen HOST:PORT]    # prints its address
    python examples/matmul.py master ADDRESS...

The master gives each worker a block of B's columns, once. For each A it then asks all of them for their
columns of A @ B, so no worker ever holds the whole of B.
"""

import argparse
import contextlib
import secrets
import time

import torch
from torch import Tensor

import paceline


def worker(address: str | None) -> None:
    blocks: dict[str, Tensor] = {}

    def answer(request: tuple) -> Tensor | None:
        match request:
            case "keep", name, block:
                blocks[name] = block
            case "multiply", name, left:
                return left @ blocks[name]
            case "forget", name:
                del blocks[name]
        return None

    with paceline.listen_and_do(answer, address) as service, contextlib.suppress(KeyboardInterrupt):
        print(service.address, flush=True)
        service.wait()


def master(workers: list[str], size: int) -> None:
    left, right = torch.randn(size, size), torch.randn(size, size)
    homes = [(address, secrets.token_hex(8)) for address in workers]  # Masters may share workers.

    def ask_all(verb: str, *operands: list[Tensor]) -> list:
        requests = zip(homes, *operands, strict=True)
        return paceline.parallel_for(requests, lambda each: ask(verb, *each))

    ask_all("keep", list(right.tensor_split(len(workers), dim=1)))
    start = time.perf_counter()
    product = torch.cat(ask_all("multiply", [left] * len(workers)), dim=1)
    seconds = time.perf_counter() - start
    ask_all("forget")
    print(f"{size} x {size} on {len(workers)} workers in {seconds:.3f} s")
    print(f"Largest difference from the local product: {(product - left @ right).abs().max():.6f}")


def ask(verb: str, home: tuple[str, str], *operands: Tensor) -> Tensor | None:
    address, name = home
    return paceline.call(address, (verb, name, *operands))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    roles = parser.add_subparsers(dest="role", required=True)
    roles.add_parser("worker").add_argument("--listen", metavar="HOST:PORT")
    asking = roles.add_parser("master")
    asking.add_argument("workers", nargs="+", metavar="ADDRESS")
    asking.add_argument("--size", type=int, default=2048)
    options = parser.parse_args()
    if options.role == "master" and options.size < 1:
        parser.error("--size must be at least 1")
    try:
        worker(options.listen) if options.role == "worker" else master(options.workers, options.size)
    except (paceline.PacelineError, ValueError, OSError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
