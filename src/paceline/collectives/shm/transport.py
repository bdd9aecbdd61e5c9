"""`ShmTransport`: collectives among ranks that share memory."""

import functools
import itertools
import mmap
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.call import (
    TEXT_BYTES,
    CallFields,
    CollectiveCall,
    mismatch_error,
    pack_text,
    unpack_texts,
)
from paceline.collectives.failures import ExitReason
from paceline.collectives.shm import rounds
from paceline.collectives.shm.liveness import LivenessMonitor
from paceline.collectives.shm.p2p import ShmPointToPoint
from paceline.collectives.shm.plans import CollectivePlan, SlotLayout
from paceline.errors import MismatchError, PeerError
from paceline.jit.compile import entry
from paceline.shm import segment as segments
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment, aligned

MAX_PLANS = 512
_MIN_DIRECT_BYTES = 8 << 10  # Below this, a copy costs less than the second round of reading directly.
# A location is one word: an allocation's number, which is never 0, above an offset in it.
_OFFSET_BITS = 44
_MAX_ALLOCATIONS = 1 << 18

_address_of = Tensor.data_ptr


@dataclass(slots=True)
class BoundPlan:
    """A plan together with its buffers' addresses: all that there is to work out before a call runs.

    Attributes:
        arguments: Those of `rounds.run`. They point into `plan` and `addresses`.
    """

    arguments: tuple[int, int, int, int]
    call: CollectiveCall
    plan: CollectivePlan
    addresses: np.ndarray


class _Placement(NamedTuple):
    """Where a buffer lies in shared memory, and the bytes from one rank's buffer to the next's."""

    location: int
    spacing: int


_STAGED = _Placement(location=0, spacing=0)


class ShmTransport:
    """The `Transport` of ranks that all share memory. Across hosts, each host's ranks have one too.

    Their segment holds the liveness records, two slots for each rank, and the rings for send and recv.

    Attributes:
        bound_plans: The `BoundPlan`s, by a call's fields followed by its buffers' addresses.
        calls: How many collectives have started.
        outer_call: The call across hosts that this host's calls are part of. Errors show it in their place.
        on_stall: Told the global ranks that a stalled call is waiting for, whenever they change.
    """

    def __init__(self, rendezvous: Rendezvous, local_peers: LocalPeers) -> None:
        self.bound_plans: dict[tuple, BoundPlan] = {}
        self.calls = 0
        self.outer_call: CollectiveCall | None = None
        self.on_stall: Callable[[list[int]], None] | None = None
        self._rendezvous = rendezvous
        self._local_peers = local_peers
        self._rank = rank = rendezvous.rank
        self._size = size = rendezvous.size

        slots_offset = LivenessMonitor.nbytes(size)
        slots = SlotLayout(rank, size, address=0, capacity=_slot_capacity(size))
        slots_bytes = 2 * size * slots.stride
        p2p_offset = slots_offset + slots_bytes
        self._segment = self._share_segment(p2p_offset + ShmPointToPoint.nbytes(size))
        slots = slots._replace(address=self._segment.address + slots_offset)
        # With no bound plans left, every call reaches `_bind`, which refuses it.
        self.liveness = LivenessMonitor(
            self._segment, local_peers, rendezvous, on_leave=self.bound_plans.clear
        )
        self.p2p = ShmPointToPoint(self._segment, p2p_offset, rendezvous, self.liveness)
        slot_words = np.frombuffer(self._segment, np.int64, count=slots_bytes // 8, offset=slots_offset)
        self._stamps = slot_words.reshape(size, 2, -1)[:, :, rounds.STAMP]  # By rank and parity of the round.

        self._operands = np.zeros(2 * size + 1, np.int64)
        self._state = np.zeros(rounds.STATE_WORDS, np.int64)
        self._state[rounds.RANK] = rank
        self._state[rounds.SIZE] = size
        self._state[rounds.SLOTS] = slots.address
        self._state[rounds.SLOT_STRIDE] = slots.stride
        self._state[rounds.OPERANDS] = self._operands.ctypes.data
        self._state_address: int = self._state.ctypes.data
        self._run_rounds = entry(rounds.run)

        self._plan = functools.lru_cache(MAX_PLANS)(
            lambda call, spacing: CollectivePlan(call, slots, spacing)
        )
        self._allocations: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
        self._allocation_numbers = itertools.count(1)

    def run(self, call: CallFields, buffers: Sequence[Tensor], timeout: float | None = None) -> None:
        """Run a collective. See `Transport.run`."""
        key = (*call, *map(_address_of, buffers))
        self.execute(self.bound_plans.get(key) or self._bind(key, call, buffers), timeout)

    def execute(self, bound: BoundPlan, timeout: float | None = None) -> None:
        """Run a collective whose plan has been looked up."""
        self.calls += 1
        try:
            status = self._run_rounds(*bound.arguments)
            if not status:  # `rounds.FINISHED`.
                return
            status = self._wait_out_stalls(status, bound, timeout)
            if status == rounds.MISPLACED:  # Only some ranks brought shared tensors, so all start again.
                bound = self._make_bound_plan(bound.call, bound.addresses, _STAGED)
                status = self._wait_out_stalls(self._run_rounds(*bound.arguments), bound, timeout)
        except BaseException as error:
            self.liveness.fail(error)
            raise
        if status == rounds.MISMATCHED:
            raise self._describe_mismatch(bound.call)

    def allocate(self, purpose: str, nbytes: int, per_rank: bool) -> Segment:
        """Make memory that all ranks map. See `Transport.allocate`."""
        barrier = CollectiveCall(purpose)
        self.run(barrier, ())
        nbytes = aligned(max(nbytes, 1), mmap.PAGESIZE)
        if not per_rank:
            return self._share_segment(nbytes, barrier)
        segment = self._share_segment(nbytes * self._size, barrier)
        self._allocations[next(self._allocation_numbers) % _MAX_ALLOCATIONS + 1] = segment
        # Bound plans know whether an address is shared. These were private, and may be so again.
        self.bound_plans.clear()
        segment.on_unmap = self.bound_plans.clear
        return segment

    def find_failure(self, ranks: Iterable[int], call: str) -> PeerError | None:
        """The error for a wait in `call` on these ranks, if one of them is gone."""
        gone = self.liveness.gone(ranks)
        return self.liveness.blame(gone, call) if gone else None

    def leave(self, reason: ExitReason | None, error: BaseException) -> None:
        """Leave the group. See `Transport.leave`."""
        self.liveness.leave(reason, error)

    def close(self) -> None:
        """Stop the background thread of send and recv, and close the sockets."""
        self.p2p.close()
        self._local_peers.close()

    def _bind(self, key: tuple, fields: CallFields, buffers: Sequence[Tensor]) -> BoundPlan:
        """Make and cache the bound plan of a call that has none."""
        self.liveness.check_usable()
        call = CollectiveCall(*fields)
        addresses = key[len(fields) :]
        placement = _STAGED
        if buffers and buffers[0].nbytes >= _MIN_DIRECT_BYTES and self._allocations:
            placement = self._find_placement(call, addresses[0])
        bound = self._make_bound_plan(call, np.array([0, *addresses], np.int64), placement)
        if len(self.bound_plans) >= MAX_PLANS:
            self.bound_plans.clear()
        self.bound_plans[key] = bound
        return bound

    def _make_bound_plan(
        self, call: CollectiveCall, addresses: np.ndarray, placement: _Placement
    ) -> BoundPlan:
        plan = self._plan(call, placement.spacing)
        arguments = (self._state_address, plan.address, placement.location, addresses.ctypes.data)
        return BoundPlan(arguments, call, plan, addresses)

    def _find_placement(self, call: CollectiveCall, address: int) -> _Placement:
        """Where the call's first buffer lies in shared memory, if the peers could read it there."""
        # A rank finds a peer's part at the offset of its own, unless the peer publishes its whole buffer.
        is_even = len({*call.recv_sizes, *call.part_sizes(0)}) <= 1
        if call.name in ("all_gather", "gather") or (is_even and not call.is_list):
            for number, segment in self._allocations.items():
                spacing = len(segment) // self._size
                offset = address - segment.address - self._rank * spacing
                if 0 <= offset < spacing:
                    return _Placement(number << _OFFSET_BITS | offset, spacing)
        return _STAGED

    def _wait_out_stalls(self, status: int, bound: BoundPlan, timeout: float | None) -> int:
        """Go on with a plan while it stalls, and check on the peers each time. Each round has the timeout."""
        call = str(self.outer_call or bound.call)
        stalled_round = None
        while status == rounds.STALLED:
            if stalled_round != self._state[rounds.ROUND]:
                stalled_round = self._state[rounds.ROUND]
                deadline = self._rendezvous.deadline(call, timeout)
                reported: list[int] = []
            if stragglers := self._find_stragglers(call):
                if self.on_stall and stragglers != reported:
                    self.on_stall(stragglers)
                reported = stragglers
                deadline.check(stragglers)
            status = self._run_rounds(*bound.arguments)
        return status

    def _find_stragglers(self, call: str) -> list[int]:
        """The global ranks that hold this round up. Raises if it can never end."""
        self.liveness.check_usable()
        # A rank may stamp and leave at any moment, so ask whether it is missing after whether it is gone.
        gone = self.liveness.gone(self._missing_ranks())
        missing = self._missing_ranks()
        if lost := [rank for rank in gone if rank in missing]:
            raise self.liveness.blame(lost, call)
        return self.liveness.stragglers(missing)

    def _missing_ranks(self) -> list[int]:
        """Those that have not stamped the current round."""
        current = self._state[rounds.ROUND]
        return np.flatnonzero(self._stamps[:, current & 1] <= current).tolist()

    def _describe_mismatch(self, call: CollectiveCall) -> MismatchError:
        """Gather every rank's call as text, with a collective that is not counted."""
        texts = torch.empty(self._size, TEXT_BYTES, dtype=torch.uint8, device="cpu")
        self.run(CollectiveCall("all_gather", sizes=TEXT_BYTES), [pack_text(str(call)), texts])
        self.calls -= 1
        return mismatch_error(self.calls, self._rendezvous.global_ranks, unpack_texts(texts))

    def _share_segment(self, nbytes: int, barrier: CollectiveCall | None = None) -> Segment:
        """Rank 0 makes memory and sends it. Waiting in a `barrier` first, the others see if it dies."""
        if self._rank == 0:
            descriptor = segments.create(nbytes)
            self._local_peers.hand_out(descriptor)
            segment = Segment.take(descriptor)
        if barrier:
            self.run(barrier, ())
        if self._rank != 0:
            segment = Segment.take(self._local_peers.receive(self._rendezvous.global_ranks[0]))
        return segment


def _slot_capacity(size: int) -> int:
    """A slot stays in the core's own cache, unless that would leave many ranks very thin lanes."""
    return aligned(min(max(256 << 10, size * (16 << 10)), 2 << 20))
