"""The compiled loop that runs every collective on shared memory.

A collective is a number of rounds. In each, a rank fills its own slot, stamps it with the round's number,
waits for the stamps of all others, and reads their slots. Each rank has two slots, which alternate: a rank
that has seen everyone's stamp of one round knows that all have finished reading the round before. Each cache
line of a slot has one writer at a time, and a header only its owner.

What moves where is in a plan (see `plans`), so this loop knows no algorithm. Its structures are arrays of
64-bit words, whose fields the constants below name.
"""

import numpy as np

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import address_of, at, call, copy, scratch
from paceline.shm.atomics import swap
from paceline.shm.wait import wait, wake

# A slot's header, which is one cache line. All but the first two fields are for the ranks to compare.
STAMP = 0  # One more than the last round whose data is in the slot.
FUTEX = 1  # Two words.
SIGNATURE = 3
LOCATION = 4  # Where in shared memory the rank's buffer lies, or 0 if it is staged.
ROUNDS = 5
CHECKSUM = 6
INLINE_DATA = 7  # Room for a lone scalar.

# A rank's private state. SLOTS is the address of the first slot, and OPERANDS that of room for a move's
# addresses. ROUND counts rounds from the group's start, and STEP from the call's, up to STEPS.
RANK, SIZE, SLOTS, SLOT_STRIDE, OPERANDS, ROUND, STEP, STEPS, STATE_WORDS = range(9)

# A plan, after which come its moves: those before each round's wait, and then those after it.
PLAN_SIGNATURE, PLAN_ROUNDS, PLAN_CHECKSUM, PLAN_REDUCER, MOVES_BEFORE, MOVES_AFTER, PLAN_WORDS = range(7)
# A move, after which come its sources and then its targets. It carries WIDTH bytes a step, from step DELAY.
NBYTES, WIDTH, DELAY, SOURCES, TARGETS, MOVE_WORDS = range(6)
# A source or a target: see `plans.Operand`.
BUFFER, EVEN_OFFSET, ODD_OFFSET, ADVANCES, OPERAND_WORDS = range(5)

# The results of `run`.
FINISHED = 0
STALLED = 1  # A peer has not come for a while. Call `run` again to go on.
MISMATCHED = 2  # The ranks' calls differ.
MISPLACED = 3  # The calls agree, but not all ranks' buffers lie at the same place in shared memory.


@helper
def _run_moves(state: int, plan: int, first: int, count: int, buffers: int, step: int) -> None:
    """Do one step of the `count` moves that begin at word `first` of the plan."""
    words = at(plan, np.int64)
    own = at(state, np.int64)
    addresses = at(own[OPERANDS], np.int64)
    parity = own[ROUND] & 1
    move = first
    for _ in range(count):
        sources = words[move + SOURCES]
        targets = words[move + TARGETS]
        done = (step - words[move + DELAY]) * words[move + WIDTH]
        nbytes = min(words[move + WIDTH], words[move + NBYTES] - done)
        move += MOVE_WORDS
        if done >= 0 and nbytes > 0:
            for index in range(sources + targets):
                operand = move + index * OPERAND_WORDS
                base = at(buffers, np.int64)[words[operand + BUFFER]]
                offset = words[operand + EVEN_OFFSET + parity] + done * words[operand + ADVANCES]
                addresses[index] = base + offset
            if sources > 1:
                target_addresses = own[OPERANDS] + 8 * sources
                call(words[PLAN_REDUCER], (target_addresses, targets, own[OPERANDS], sources, nbytes))
            elif addresses[0] != addresses[1]:
                copy(addresses[1], addresses[0], nbytes)
        move += (sources + targets) * OPERAND_WORDS


@helper
def _first_move_after_wait(plan: int) -> int:
    """The word of the plan at which the moves that follow the wait begin."""
    words = at(plan, np.int64)
    move = PLAN_WORDS
    for _ in range(words[MOVES_BEFORE]):
        move += MOVE_WORDS + (words[move + SOURCES] + words[move + TARGETS]) * OPERAND_WORDS
    return move


@helper
def _header_address(state: int, rank: int) -> int:
    """That of a rank's slot for the current round."""
    own = at(state, np.int64)
    return own[SLOTS] + (2 * rank + (own[ROUND] & 1)) * own[SLOT_STRIDE]


@helper
def _compare_calls(state: int) -> int:
    """Compare the ranks' headers. All read the same, so all get the same result and number of steps."""
    own = at(state, np.int64)
    mine = at(_header_address(state, own[RANK]), np.int64)
    same_call = True
    same_location = True
    checksum = 0
    steps = 0
    for rank in range(own[SIZE]):
        theirs = at(_header_address(state, rank), np.int64)
        same_call &= theirs[SIGNATURE] == mine[SIGNATURE]
        same_location &= theirs[LOCATION] == mine[LOCATION]
        checksum ^= theirs[CHECKSUM]
        steps = max(steps, theirs[ROUNDS])
    own[STEPS] = steps
    if checksum or not same_call:
        return MISMATCHED
    return FINISHED if same_location else MISPLACED


@kernel
def run(state: int, plan: int, location: int, buffers: int) -> int:
    """Run a plan, or after STALLED go on with it.

    Args:
        state: The address of this rank's state.
        plan: The address of the plan.
        location: Where in shared memory the first buffer lies, if the plan reads the peers' directly.
        buffers: The address of an array of addresses: 0, and then those of the call's buffers.
    """
    own = at(state, np.int64)
    words = at(plan, np.int64)
    after_wait = _first_move_after_wait(plan)
    condition = scratch(2, np.int64)
    while True:
        step = own[STEP]
        header = _header_address(state, own[RANK])
        mine = at(header, np.int64)
        if mine[STAMP] <= own[ROUND]:  # Otherwise this round was stamped before a stall.
            _run_moves(state, plan, PLAN_WORDS, words[MOVES_BEFORE], buffers, step)
            mine[SIGNATURE] = words[PLAN_SIGNATURE]
            mine[LOCATION] = location
            mine[ROUNDS] = words[PLAN_ROUNDS]
            mine[CHECKSUM] = words[PLAN_CHECKSUM]
            swap(header + 8 * STAMP, own[ROUND] + 1)
            wake(header + 8 * FUTEX)
        for rank in range(own[SIZE]):
            theirs = _header_address(state, rank)
            condition[0] = theirs + 8 * STAMP
            condition[1] = own[ROUND] + 1
            if not wait(address_of(condition), 1, theirs + 8 * FUTEX):
                return STALLED
        status = _compare_calls(state) if step == 0 else FINISHED
        if status == FINISHED:
            _run_moves(state, plan, after_wait, words[MOVES_AFTER], buffers, step)
        own[ROUND] += 1
        if status != FINISHED or step + 1 >= own[STEPS]:
            own[STEP] = 0
            return status
        own[STEP] = step + 1
