"""`transpile`: one program becomes a master that splits a batch, and a worker that runs a share of it."""

import os
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from paceline.checkpoint.storage import encoding, tensor_files
from paceline.csp.services.client import call
from paceline.csp.services.server import Service, listen_and_do
from paceline.csp.tasks import parallel_for
from paceline.errors import PeerError
from paceline.program.independence.analysis import row_dims
from paceline.program.ir.nodes import filled, matched, names_in
from paceline.program.ir.operators import family
from paceline.program.ir.sizes import BATCH
from paceline.program.program import Program
from paceline.wire.address import Address

_SHARE = "paceline.share"


def transpile(program: Program) -> tuple["Master", "Worker"]:
    """For inference. Raises `ValueError` unless the program is known to treat rows independently."""
    if not isinstance(program, Program):
        raise TypeError(f"transpile takes a Program, not {type(program).__name__}. See Program.capture.")
    dims, fingerprint = row_dims(program.description), _fingerprint(program)
    return Master(program, fingerprint, *dims), Worker(program, fingerprint)


class Master:
    """It keeps no weights, so it is small to pickle."""

    def __init__(
        self,
        program: Program,
        fingerprint: str,
        inputs: dict[str, int | None],
        results: dict[str, int | None],
    ) -> None:
        self._signature, self._tree = program.signature, program.description.block.results
        self._fingerprint, self._inputs, self._results = fingerprint, inputs, results
        # Of a share of one row, `squeeze` might take the batch away.
        self._least = 1 + any(family(step.op) == "squeeze" for step in program.description.block.all_steps())

    def __call__(
        self,
        *args: Any,
        workers: Sequence[str],
        rows: int | None = None,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """The program's result. Each worker gets an equal share, or with `rows` one of that size at a time.

        A worker that dies, or takes more than `timeout` seconds over a share, gets no more, and the others
        take that share. When none is left, a `PeerError` names them all.
        """
        alive = _addresses(workers)
        if rows is not None and (type(rows) is not int or rows < 1):
            raise ValueError(f"rows must be a positive int or None, not {rows!r}.")
        tensors = self._signature.tensors(args, kwargs)
        sizes = self._signature.sizes(tensors)
        count = self._count(sizes, -(-sizes[BATCH] // rows) if rows else len(alive))
        pieces = [
            [tensor] * count if dim is None else tensor.tensor_split(count, dim)
            for tensor, dim in zip(tensors, self._inputs.values(), strict=True)
        ]
        answers = self._scatter(list(zip(*pieces, strict=True)), alive, timeout)
        merged = {
            name: answers[0][name]
            if dim is None or count == 1
            else torch.cat([each[name] for each in answers], dim)
            for name, dim in self._results.items()
        }
        return filled(self._tree, merged.__getitem__)

    def __str__(self) -> str:
        def each(verb: str, dims: dict[str, int | None]) -> str:
            return ", ".join(name if dim is None else f"{verb}({name}, {dim})" for name, dim in dims.items())

        return (
            f"master({self._signature}, workers):\n"
            f"    shares = {each('split', self._inputs)}\n"
            f"    {', '.join(self._results)} = parallel_for(workers, shares: call(worker, share))\n"
            f"    return {each('cat', self._results)}"
        )

    def _count(self, sizes: dict[str, int], wanted: int) -> int:
        """The most shares, up to those wanted, for whose sizes the program holds."""
        batch = sizes[BATCH]
        for count in range(min(wanted, batch // self._least), 1, -1):
            shares = {batch // count, -(-batch // count)}
            if not any(self._signature.broken_condition(sizes | {BATCH: share}) for share in shares):
                return count
        return 1

    def _scatter(
        self, shares: list[tuple[Tensor, ...]], alive: list[str], timeout: float | None
    ) -> list[Any]:
        answers: list[Any] = [None] * len(shares)
        left, lost = deque(range(len(shares))), dict[int, str]()

        def employ(job: tuple[int, int]) -> None:
            worker, index = job
            while True:
                try:
                    answers[index] = call(
                        alive[worker], {_SHARE: (self._fingerprint, shares[index])}, timeout
                    )
                except (PeerError, TimeoutError) as error:
                    lost[worker] = str(error)
                    return left.append(index)
                except Exception:
                    left.clear()
                    raise
                try:
                    index = left.popleft()
                except IndexError:
                    return None

        while left:
            if not (free := [worker for worker in range(len(alive)) if worker not in lost]):
                raise PeerError(
                    "\n  ".join(["No worker is left.", *(lost[worker] for worker in sorted(lost))])
                )
            parallel_for([(worker, left.popleft()) for worker in free[: len(left)]], employ)
        for reason in lost.values():
            warnings.warn(f"{reason} Another worker took its share.", RuntimeWarning, stacklevel=3)
        return answers


class Worker:
    """It runs its own program on the tensors that it is sent. No program is ever taken from the wire."""

    def __init__(self, program: Program, fingerprint: str) -> None:
        self.program, self._fingerprint = program, fingerprint

    def serve(self, address: str | None = None) -> Service:
        """Answer masters; and plain calls with a tensor, a tuple of arguments or a dict of them by name."""
        return listen_and_do(self.answer, address)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The file for `paceline serve`."""
        self.program.save(path)

    @torch.no_grad()
    def answer(self, request: Any) -> Any:
        description = self.program.description
        tree, is_share = description.block.results, isinstance(request, dict) and _SHARE in request
        if is_share:
            fingerprint, tensors = request[_SHARE]
            if fingerprint != self._fingerprint:
                raise ValueError(
                    "This worker has another program, or other weights, than its master. Transpile both "
                    "from the same."
                )
            request = filled(
                description.arguments, dict(zip(self.program.signature.forms, tensors, strict=True)).get
            )
        if isinstance(request, dict):
            result = self.program(**request)
        else:
            result = self.program(*request) if isinstance(request, list | tuple) else self.program(request)
        if is_share:
            return dict(zip(names_in(tree), matched(tree, result, "The result"), strict=True))
        return _sendable(result)

    def __str__(self) -> str:
        return f"listen_and_do {self.program}"


def _sendable(result: Any) -> Any:
    if isinstance(result, dict):
        return {key: _sendable(item) for key, item in result.items()}
    return type(result)(map(_sendable, result)) if isinstance(result, list | tuple) else result


def _addresses(workers: Sequence[str]) -> list[str]:
    if isinstance(workers, str) or not (addresses := list(workers)):
        raise ValueError(f"workers must be a list of one or more addresses, not {workers!r}.")
    return [str(Address.parse(address)) for address in addresses]


def _fingerprint(program: Program) -> str:
    encoder = encoding.Encoder()
    for path, weight in sorted(program.named_weights().items()):
        encoder.encode(weight.tensor, path)
    steps = "\n".join(map(str, program.description.block.all_steps()))
    return xxhash.xxh3_64_hexdigest(f"{tensor_files.checksum(encoder.blobs)}{steps}".encode())
