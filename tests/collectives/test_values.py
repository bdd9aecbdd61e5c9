"""Every operation, through `torch.distributed`'s own functions, against a plain reference."""

import os
import random
import warnings
from functools import reduce

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch.distributed import ReduceOp

import paceline
from paceline.collectives.multihost import hierarchical
from paceline.collectives.multihost import transport as multihost_transport
from paceline.collectives.sparse import sparse_zeros

REFERENCE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Around a header's inline scalar, a cache line, the one-round limit, and several rounds.
LENGTHS = [0, 1, 2, 3, 33, 4097, 8193, 70_001, 300_007]
_DRAWN = {}


def given(rank, length, dtype=torch.float32, salt=0):
    """What `rank` brings. Any rank can work out any other's. Nobody may change it."""
    if (key := (rank, length, dtype, salt)) not in _DRAWN:
        if len(_DRAWN) > 100:
            _DRAWN.clear()
        _DRAWN[key] = _draw(*key)
    return _DRAWN[key]


def _draw(rank, length, dtype, salt):
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        values = torch.randn(length, generator=generator, dtype=wide)
        if "PACELINE_HOST" in os.environ:  # Hosts add in another order, which these few bits do not show.
            for part in (values.real, values.imag) if dtype.is_complex else (values,):
                part.mul_(16).round_().div_(16)
        return values.to(dtype)
    return torch.randint(
        -9 if dtype.is_signed else 0, 2 if dtype == torch.bool else 9, [length], generator=generator
    ).to(dtype)


def reduced(op, tensors):
    """In the order of ranks; narrow floats in float32, rounded once."""
    dtype = tensors[0].dtype
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    wide = torch.int64 if is_whole else dtype if dtype.itemsize >= 4 else torch.float32
    total = reduce(REFERENCE[op], [tensor.to(wide) for tensor in tensors])
    if op == "AVG" and dtype.is_complex:
        total = torch.view_as_complex(torch.view_as_real(total) / len(tensors))
    elif op == "AVG":
        total = total.div(len(tensors), rounding_mode="trunc" if is_whole else None)
    return total.to(dtype)


def same(actual, expected):
    assert actual.dtype == expected.dtype
    wide = torch.complex128 if actual.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    if not actual.equal(expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class Trial:
    """Each method starts one operation, and returns its work and a list of (output, expected)."""

    def __init__(self, length, dtype=torch.float32, op="SUM", root=0, layout="plain", async_op=False, salt=0):
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.length = length
        self.dtype = dtype
        self.op = op
        self.root = root % self.size
        self.salt = salt
        self.layout = layout
        self.options = {"async_op": async_op}
        self.reduction = {"op": getattr(ReduceOp, op), **self.options}

    def everyones(self, parts=1):
        return [given(rank, parts * self.length, self.dtype, self.salt) for rank in range(self.size)]

    def part(self, tensor, rank):
        return tensor[rank * self.length :][: self.length]

    def placed(self, values):
        if self.layout == "strided":
            return torch.zeros(len(values), 3, dtype=values.dtype)[:, 1].copy_(values)
        if self.layout in ("shared", "mixed"):
            shared = paceline.shared_empty(self.size * (self.length + self.size), values.dtype)[: len(values)]
            return shared.copy_(values) if self.layout == "shared" or self.rank else values.clone()
        return values.clone()

    def blank(self, parts=1):
        return self.placed(torch.ones(parts * self.length, dtype=self.dtype))

    def all_reduce(self):
        tensor = self.placed(self.everyones()[self.rank])
        return dist.all_reduce(tensor, **self.reduction), [(tensor, reduced(self.op, self.everyones()))]

    def reduce(self):
        own = self.everyones()[self.rank]
        tensor = self.placed(own)
        expected = reduced(self.op, self.everyones()) if self.rank == self.root else own
        return dist.reduce(tensor, self.root, **self.reduction), [(tensor, expected)]

    def reduce_scatter_single(self):
        inputs = self.everyones(self.size)
        output = self.blank()
        work = dist.reduce_scatter_tensor(output, self.placed(inputs[self.rank]), **self.reduction)
        return work, [(output, self.part(reduced(self.op, inputs), self.rank))]

    def reduce_scatter(self):
        inputs = self.everyones(self.size)
        output = self.blank()
        parts = [self.placed(self.part(inputs[self.rank], rank)) for rank in range(self.size)]
        work = dist.reduce_scatter(output, parts, **self.reduction)
        return work, [(output, self.part(reduced(self.op, inputs), self.rank))]

    def broadcast(self):
        tensor = self.placed(self.everyones()[self.rank])
        return dist.broadcast(tensor, self.root, **self.options), [(tensor, self.everyones()[self.root])]

    def all_gather_single(self):
        output = self.blank(self.size)
        work = dist.all_gather_into_tensor(output, self.placed(self.everyones()[self.rank]), **self.options)
        return work, [(output, torch.cat(self.everyones()))]

    def all_gather(self):
        outputs = [self.blank() for _ in range(self.size)]
        work = dist.all_gather(outputs, self.placed(self.everyones()[self.rank]), **self.options)
        return work, list(zip(outputs, self.everyones(), strict=True))

    def gather(self):
        outputs = [self.blank() for _ in range(self.size)][: self.size * (self.rank == self.root)]
        work = dist.gather(self.placed(self.everyones()[self.rank]), outputs, self.root, **self.options)
        return work, list(zip(outputs, self.everyones(), strict=False))

    def scatter(self):
        output, parts = self.blank(), list(map(self.placed, self.everyones()))
        work = dist.scatter(output, parts if self.rank == self.root else None, self.root, **self.options)
        return work, [(output, self.everyones()[self.rank])]

    def all_to_all_single(self):
        inputs = self.everyones(self.size)
        output = self.blank(self.size)
        work = dist.all_to_all_single(output, self.placed(inputs[self.rank]), **self.options)
        return work, [(output, torch.cat([self.part(tensor, self.rank) for tensor in inputs]))]

    def _uneven(self):
        def message(source, target):
            length = self.length * ((source + 2 * target) % 3) // 2
            return given(source * self.size + target, length, self.dtype, self.salt)

        sent = [message(self.rank, peer) for peer in range(self.size)]
        expected = [message(peer, self.rank) for peer in range(self.size)]
        return sent, expected

    def all_to_all_uneven(self):
        sent, expected = self._uneven()
        output, tensor = self.placed(torch.ones_like(torch.cat(expected))), self.placed(torch.cat(sent))
        work = dist.all_to_all_single(
            output, tensor, list(map(len, expected)), list(map(len, sent)), **self.options
        )
        return work, [(output, torch.cat(expected))]

    def all_to_all(self):
        sent, expected = self._uneven()
        outputs = [self.placed(torch.ones_like(part)) for part in expected]
        work = dist.all_to_all(outputs, list(map(self.placed, sent)), **self.options)
        return work, list(zip(outputs, expected, strict=True))

    def barrier(self):
        return dist.barrier(**self.options), []


REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter_single", "reduce_scatter"]
MOVES = [
    *("broadcast", "all_gather_single", "all_gather", "gather", "scatter"),
    *("all_to_all_single", "all_to_all_uneven", "all_to_all", "barrier"),
]


def verify(started):
    for label, (work, pairs) in started:
        if work is not None:
            work.wait()
        for output, expected in pairs:
            try:
                same(output, expected)
            except AssertionError as error:
                raise AssertionError(f"{label}: {error}") from None


def attempt(operation, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Of names that 2.13 replaced.
        return (operation, arguments, options), getattr(Trial(*arguments, **options), operation)()


def served_by_gloo():
    return dist.group.WORLD._gloo._get_sequence_number_for_group()


def every_operation(lengths, layouts):
    transport = dist.group.WORLD.group.transport
    for operation in REDUCTIONS + MOVES:
        for index, length in enumerate(lengths):
            for layout in layouts:
                before = transport.calls
                verify([attempt(operation, length, root=index, layout=layout)])
                assert transport.calls > before
    return served_by_gloo()


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_every_operation_at_every_length_and_none_by_gloo(size):
    lengths = LENGTHS if size < 5 else [0, 1, 33, 4097, 70_001]
    assert ranks.run(every_operation, lengths, ["plain"], ranks=size) == [0] * size


@pytest.mark.parametrize("size", [2, 3])
def test_strided_shared_and_partly_shared_tensors(size):
    assert (
        ranks.run(every_operation, [0, 3, 70_001], ["strided", "shared", "mixed"], ranks=size) == [0] * size
    )


@pytest.mark.parametrize("size", [1, 3])
def test_the_same_values_without_shared_memory(size):
    counts = ranks.run(
        every_operation, [0, 1, 4097], ["plain", "strided", "shared"], ranks=size, env=ranks.NO_SHM
    )
    assert counts == [0] * size


@pytest.mark.parametrize("hosts", ["aabb", "aab", "abcba"])
@ranks.needs_shm
def test_every_operation_across_hosts(hosts):
    def main():
        hierarchical._CHUNK_BYTES_PER_RANK = 50 << 10
        multihost_transport._MAX_SMALL_PIECE_BYTES = 20 << 10
        every_operation([0, 1, 33, 4097, 70_001], ["plain"])
        every_operation([33, 70_001], ["shared"])
        return dist.group.WORLD.group.transport.topology.hosts

    expected = [[rank for rank, each in enumerate(hosts) if each == host] for host in sorted(set(hosts))]
    assert ranks.run(main, ranks=len(hosts), env=ranks.on_hosts(hosts)) == [expected] * len(hosts)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "env"), [(2, {}), (3, {}), (3, ranks.on_hosts("aab"))])
def test_every_dtype_and_reduction(size, env):
    def main():
        cases = [
            (FLOATS, ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]),
            (INTEGERS, list(REFERENCE)),
            ([torch.bool], [op for op in REFERENCE if op != "AVG"]),
            ([torch.complex64, torch.complex128], ["SUM", "AVG"]),
        ]
        for dtypes, ops in cases:
            for dtype in dtypes:
                verify(
                    attempt(operation, 517, dtype)
                    for operation in MOVES
                    if dtype.itemsize > 1 or dtype == torch.bool
                )
                verify(attempt("all_reduce", length, dtype, op) for op in ops for length in (1, 40_001))
                verify(attempt(operation, 517, dtype, ops[-1]) for operation in REDUCTIONS)

    ranks.run(main, ranks=size, env=env)


@pytest.mark.parametrize(("size", "seed"), [(2, 0), (3, 1), (5, 2)])
def test_random_sequences_of_blocking_and_asynchronous_calls(size, seed):
    def main():
        shared, own, pending = random.Random(seed), random.Random(dist.get_rank()), []
        for salt in range(150):
            arguments = (
                shared.choice(LENGTHS[:-1]),
                shared.choice(FLOATS[:4]),
                shared.choice(["SUM", "MAX", "AVG"]),
            )
            operation, root = shared.choice(REDUCTIONS + MOVES), shared.randrange(size)
            layout = "shared" if shared.random() < 0.2 else own.choice(["plain", "strided"])
            pending.append(
                attempt(operation, *arguments, root, layout, async_op=own.random() < 0.6, salt=salt)
            )
            if own.random() < 0.3:
                verify([pending.pop(own.randrange(len(pending)))])
        verify(pending)

    ranks.run(main, ranks=size)


@pytest.mark.parametrize("env", [{}, ranks.NO_SHM, ranks.on_hosts("aabb")])
def test_bfloat16_accumulates_in_float32(env):
    def main():
        tensors = [torch.full([n], 1 if dist.get_rank() else 256, dtype=torch.bfloat16) for n in (1, 50_000)]
        for tensor in tensors:
            dist.all_reduce(tensor)
        return set(torch.cat(tensors).tolist())

    assert ranks.run(main, ranks=4, env=env) == [{260}] * 4


def test_nan_wins_minimum_and_maximum():
    def main():
        for op in (ReduceOp.MIN, ReduceOp.MAX):
            tensor = torch.zeros(3).index_fill_(0, torch.tensor(dist.get_rank()), torch.nan)
            dist.all_reduce(tensor, op)
            assert tensor.isnan().tolist() == [True, True, False]

    ranks.run(main)


def test_a_column_is_reduced_in_place_and_its_neighbours_are_untouched():
    def main():
        matrix = torch.arange(12.0).view(4, 3) * (dist.get_rank() + 1)
        dist.all_reduce(matrix[:, 1])
        return matrix

    for rank, matrix in enumerate(ranks.run(main)):
        same(matrix, torch.arange(12.0).view(4, 3) * torch.tensor([rank + 1, 3, rank + 1]))


def test_a_known_address_with_other_strides_or_sign_is_not_mistaken():
    def main():
        own, memory = (torch.arange(4.0) + 10 * dist.get_rank()).view(2, 2), torch.empty(2, 2)
        for view in (lambda x: x, lambda x: x, torch.t, torch._neg_view):
            memory.copy_(own)
            dist.all_reduce(view(memory) if dist.get_rank() else memory)
            other = view(torch.arange(4.0).view(2, 2) + 10)
            same(
                (view(memory) if dist.get_rank() else memory).resolve_neg(),
                torch.arange(4.0).view(2, 2) + other,
            )

    ranks.run(main)


def test_split_sizes_may_be_numpy_integers():
    def main():
        rank = dist.get_rank()
        for extra, convert in enumerate([np.array, lambda sizes: list(np.array(sizes))]):
            sent = [11 + extra, 13 + extra]
            output = torch.empty(2 * sent[rank])
            dist.all_to_all_single(
                output, torch.full([sum(sent)], 1.0 * rank), [sent[rank]] * 2, convert(sent)
            )
            same(output, torch.arange(2.0).repeat_interleave(sent[rank]))

    ranks.run(main)


def test_outputs_that_overlap_inputs():
    def main():
        rank, length = dist.get_rank(), 100_000
        inputs = [given(r, 2 * length) for r in range(2)]
        for part in (slice(rank * length, (rank + 1) * length), slice(7, 7 + length)):
            for whole in (inputs[rank].clone(), paceline.shared_empty(2 * length).copy_(inputs[rank])):
                dist.group.WORLD._reduce_scatter_base(whole[part], whole).wait()
                same(whole[part], sum(inputs)[rank * length :][:length])
                whole.copy_(inputs[rank])
                dist.group.WORLD._allgather_base(whole, whole[part]).wait()
                owns = [slice(r * length, (r + 1) * length) if part.start != 7 else part for r in range(2)]
                same(whole, torch.cat([tensor[own] for tensor, own in zip(inputs, owns, strict=True)]))
        whole = inputs[rank].clone()
        dist.all_to_all_single(whole, whole)
        same(whole, torch.cat([tensor[rank * length :][:length] for tensor in inputs]))

    ranks.run(main)


@pytest.mark.parametrize("async_op", [False, True])
def test_coalesced_forms(async_op):
    def main():
        warnings.simplefilter("ignore", FutureWarning)
        rank, lengths = dist.get_rank(), (4, 50_000)
        inputs = [[given(r, length) for length in lengths] for r in range(2)]
        sums = [first + second for first, second in zip(*inputs, strict=True)]
        tensors, gathered = (
            [x.clone() for x in inputs[rank]],
            [[torch.empty(n) for n in lengths] for _ in range(2)],
        )
        joined, halves = [torch.empty(2 * n) for n in lengths], [torch.empty(n // 2) for n in lengths]
        works = [
            dist.all_reduce_coalesced(tensors, async_op=async_op),
            dist.all_gather_coalesced(gathered, inputs[rank], async_op=async_op),
        ]
        for collective, outputs in (
            (dist.all_gather_into_tensor, joined),
            (dist.reduce_scatter_tensor, halves),
        ):
            with dist._coalescing_manager(async_ops=async_op) as manager:
                for output, tensor in zip(outputs, inputs[rank], strict=True):
                    collective(output, tensor)
            works.append(manager)
        for work in filter(None, works):
            work.wait()
        expected = (
            sums,
            inputs,
            list(map(torch.cat, zip(*inputs, strict=True))),
            [x.chunk(2)[rank] for x in sums],
        )
        torch.testing.assert_close((tensors, gathered, joined, halves), expected, rtol=0, atol=0)
        return served_by_gloo()

    assert ranks.run(main) == [0, 0]


@pytest.mark.parametrize("size", [1, 3])
def test_sparse_all_reduce(size):
    def brought(rank):
        rows = torch.tensor([[7, 1, 7, rank][: 4 * (rank != 1)]], dtype=torch.int64)
        return torch.sparse_coo_tensor(
            rows, given(rank, 2 * rows.numel()).clone().view(-1, 2), (9, 2), check_invariants=True
        )

    def main():
        tensor = brought(dist.get_rank())
        (result,) = dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert result.is_sparse
        assert served_by_gloo() == 0
        return tensor.to_dense()

    for result in ranks.run(main, ranks=size):
        torch.testing.assert_close(result, sum(brought(rank).to_dense() for rank in range(size)))


@pytest.mark.parametrize("env", [{}, ranks.NO_SHM], ids=["shm", "tcp"])
def test_a_sparse_sum_keeps_every_entry_in_the_order_of_ranks(env):
    def main():
        rank = dist.get_rank()
        own = sparse_zeros(torch.empty(5, 2), sparse_dim=1)
        if rank != 1:
            values = torch.full([2, 2], rank + 1.0)
            own = torch.sparse_coo_tensor([[4, rank]], values, (5, 2), check_invariants=True)
        total = dist.group.WORLD.group.sum_sparse(own)
        return total._indices().tolist(), total._values()[:, 0].tolist()

    assert ranks.run(main, ranks=3, env=env) == [([[4, 0, 4, 2]], [1, 1, 3, 3])] * 3


def test_premultiplied_sum_and_short_forms():
    def main():
        group, rank = dist.group.WORLD, dist.get_rank()
        scaled, largest, sent, total = (torch.tensor([rank + 1.0]) for _ in range(4))
        dist.all_reduce(scaled, dist._make_nccl_premul_sum(0.5 + rank))
        group.allreduce(largest, ReduceOp.MAX).wait()
        group.broadcast(sent, root=1).wait()
        group.allreduce([total]).wait()
        group.barrier().wait()
        return [tensor.item() for tensor in (scaled, largest, sent, total)]

    assert ranks.run(main) == [[3.5, 2, 2, 3]] * 2
