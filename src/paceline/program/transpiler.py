"""`transpile`: one program becomes a master that splits a batch, and a worker that runs a share of it."""

import logging
import os
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from paceline.checkpoint.storage.encoding import TreeEncoder
from paceline.csp.services.client import call
from paceline.csp.services.server import Service, listen_and_do
from paceline.csp.tasks import parallel_for
from paceline.errors import PeerError
from paceline.fileio import safetensors
from paceline.program.independence.analysis import RowDims, find_row_dims
from paceline.program.ir.sizes import BATCH
from paceline.program.ir.trees import match, referenced_names, substitute
from paceline.program.program import Program
from paceline.util.operator_groups import base_name
from paceline.wire.address import Address

logger = logging.getLogger(__name__)

# A master's request is `{_SHARE_KEY: (fingerprint, inputs)}`, and the answer has the results by name.
_SHARE_KEY = "paceline.share"


def transpile(program: Program) -> tuple["Master", "Worker"]:
    """Make the two halves that spread a program's inference over workers.

    Args:
        program: A program whose batch, the first dimension of its first input, is free.

    Returns:
        The master, which callers use in place of the program, and the worker, which serves it.

    Raises:
        TypeError: `program` is not a `Program`.
        ValueError: It is not known to treat the rows of a batch independently. The message shows the step.
    """
    if not isinstance(program, Program):
        raise TypeError(f"transpile takes a Program, not {type(program).__name__}. See Program.capture.")
    row_dims = find_row_dims(program.captured_ir)
    fingerprint = _fingerprint(program)
    logger.debug("Transpiled the program %s, whose rows lie along %s.", fingerprint, row_dims)
    return Master(program, fingerprint, row_dims), Worker(program, fingerprint)


class Master:
    """Splits a batch among workers, and joins their results. It has no weights, so it is small to pickle."""

    def __init__(self, program: Program, fingerprint: str, row_dims: RowDims) -> None:
        self._signature = program.input_signature
        self._results = program.captured_ir.block.results
        self._fingerprint = fingerprint
        self._row_dims = row_dims
        # From a share of one row, `squeeze` might remove the batch's dimension.
        has_squeeze = any(base_name(step.op) == "squeeze" for step in program.captured_ir.block.all_steps())
        self._min_share_rows = 2 if has_squeeze else 1

    def __call__(
        self,
        *args: Any,
        workers: Sequence[str],
        rows: int | None = None,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run the program on the workers.

        A worker that dies or times out gets no more shares. Another takes that share, with a warning.

        Args:
            *args: The program's arguments.
            workers: The addresses of services that `Worker.serve` or `paceline serve` started.
            rows: Hand out shares of about this many rows, as workers become free. By default each worker
                gets one equal share.
            timeout: The seconds that a worker may take over one share. A worker that times out goes on
                computing, and its answer is dropped.
            **kwargs: Those of the program's arguments that are passed by name.

        Returns:
            The program's result, without gradients.

        Raises:
            PeerError: No worker is left. The message says what became of each.
            ValueError: An argument is invalid, or a worker has another program or other weights.
            TypeError: The arguments have another structure than at the capture.
        """
        addresses = _parse_addresses(workers)
        if rows is not None and (type(rows) is not int or rows < 1):
            raise ValueError(f"rows must be a positive int or None, not {rows!r}.")
        inputs = self._signature.flatten(args, kwargs)
        sizes = self._signature.bind_sizes(inputs)
        wanted = _ceil_div(sizes[BATCH], rows) if rows else len(addresses)
        shares = self._split(inputs, self._share_count(sizes, wanted))
        return self._join(self._run_shares(shares, addresses, timeout))

    def __str__(self) -> str:
        def show(function: str, dims: Mapping[str, int | None]) -> str:
            return ", ".join(
                name if dim is None else f"{function}({name}, {dim})" for name, dim in dims.items()
            )

        return (
            f"master({self._signature}, workers):\n"
            f"    shares = {show('split', self._row_dims.inputs)}\n"
            f"    {', '.join(self._row_dims.results)} = parallel_for(workers, shares: call(worker, share))\n"
            f"    return {show('cat', self._row_dims.results)}"
        )

    def _share_count(self, sizes: dict[str, int], wanted: int) -> int:
        """The largest number of shares, up to `wanted`, whose sizes pass the program's guards."""
        batch = sizes[BATCH]
        for count in range(min(wanted, batch // self._min_share_rows), 1, -1):
            share_sizes = {batch // count, _ceil_div(batch, count)}
            if not any(self._signature.failed_guard(sizes | {BATCH: size}) for size in share_sizes):
                return count
        return 1

    def _split(self, inputs: Sequence[Tensor], count: int) -> list[tuple[Tensor, ...]]:
        """The inputs for each share. One that has no rows goes whole into all."""
        split_inputs = [
            [tensor] * count if dim is None else tensor.tensor_split(count, dim)
            for tensor, dim in zip(inputs, self._row_dims.inputs.values(), strict=True)
        ]
        return list(zip(*split_inputs, strict=True))

    def _join(self, answers: list[dict[str, Any]]) -> Any:
        joined = {}
        for name, dim in self._row_dims.results.items():
            if dim is None or len(answers) == 1:
                joined[name] = answers[0][name]
            else:
                joined[name] = torch.cat([answer[name] for answer in answers], dim)
        return substitute(self._results, joined.__getitem__)

    def _run_shares(
        self, shares: list[tuple[Tensor, ...]], addresses: list[str], timeout: float | None
    ) -> list[dict[str, Any]]:
        """The answer for each share. Workers take shares from one queue, and a lost one's goes back in."""
        answers: list[Any] = [None] * len(shares)
        queue = deque(range(len(shares)))
        lost: dict[int, str] = {}  # Why, by the worker's index.

        def keep_busy(assignment: tuple[int, int]) -> None:
            worker, share = assignment
            while True:
                request = {_SHARE_KEY: (self._fingerprint, shares[share])}
                try:
                    answers[share] = call(addresses[worker], request, timeout)
                except (PeerError, TimeoutError) as error:
                    lost[worker] = str(error)
                    queue.append(share)
                    return
                except Exception:
                    queue.clear()
                    raise
                try:
                    share = queue.popleft()
                except IndexError:
                    return

        while queue:
            alive = [worker for worker in range(len(addresses)) if worker not in lost]
            if not alive:
                reasons = [lost[worker] for worker in sorted(lost)]
                raise PeerError("\n  ".join(["No worker is left.", *reasons]))
            parallel_for([(worker, queue.popleft()) for worker in alive[: len(queue)]], keep_busy)
        for reason in lost.values():
            warnings.warn(f"{reason} Another worker took its share.", RuntimeWarning, stacklevel=3)
        return answers


class Worker:
    """Runs its own program on the tensors that it is sent. It never takes a program from the network."""

    def __init__(self, program: Program, fingerprint: str) -> None:
        self.program = program
        self._fingerprint = fingerprint
        self._result_names = referenced_names(program.captured_ir.block.results)

    def serve(self, address: str | None = None) -> Service:
        """Start a service in this process.

        It answers masters, and also `paceline.call` with a tensor, a tuple of arguments or a dict of them.

        Args:
            address: Where to listen, as for `listen_and_do`.

        Returns:
            The running service, which has the `address` to give to masters.
        """
        return listen_and_do(self.answer, address)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program's file, for `paceline serve`.

        Args:
            path: The file to create or replace.

        Raises:
            ValueError: The program has something that a file may not hold.
            OSError: The file cannot be written.
        """
        self.program.save(path)

    @torch.no_grad()
    def answer(self, request: Any) -> Any:
        """The service's handler: the answer to a master's request, or to a plain call."""
        if isinstance(request, dict) and _SHARE_KEY in request:
            return self._answer_master(*request[_SHARE_KEY])
        if isinstance(request, dict):
            result = self.program(**request)
        elif isinstance(request, list | tuple):
            result = self.program(*request)
        else:
            result = self.program(request)
        return _with_plain_dicts(result)

    def __str__(self) -> str:
        return f"listen_and_do {self.program}"

    def _answer_master(self, fingerprint: str, inputs: Sequence[Tensor]) -> dict[str, Any]:
        if fingerprint != self._fingerprint:
            raise ValueError(
                "This worker has another program, or other weights, than its master. Transpile both "
                "from the same."
            )
        ir = self.program.captured_ir
        inputs_by_name = dict(zip(self.program.input_signature.input_types, inputs, strict=True))
        result = self.program(**substitute(ir.arguments, inputs_by_name.__getitem__))
        return dict(zip(self._result_names, match(ir.block.results, result, "The result"), strict=True))


def _with_plain_dicts(result: Any) -> Any:
    """`result` with a dict for each `AttributeDict`, which cannot be sent."""
    if isinstance(result, dict):
        return {key: _with_plain_dicts(item) for key, item in result.items()}
    if isinstance(result, list | tuple):
        return type(result)(map(_with_plain_dicts, result))
    return result


def _parse_addresses(workers: Sequence[str]) -> list[str]:
    addresses = [] if isinstance(workers, str) else list(workers)
    if not addresses:
        raise ValueError(f"workers must be a list of one or more addresses, not {workers!r}.")
    return [str(Address.parse(address)) for address in addresses]


def _fingerprint(program: Program) -> str:
    """A digest of the steps and the weights. Masters send it, so how it is computed cannot change."""
    encoder = TreeEncoder()
    for path, weight in sorted(program.named_weights().items()):
        encoder.encode(weight.tensor, path)
    steps = "\n".join(map(str, program.captured_ir.block.all_steps()))
    return xxhash.xxh3_64_hexdigest(f"{safetensors.checksum(encoder.blobs)}{steps}".encode())


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
