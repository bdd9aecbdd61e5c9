"""The compiled loop that runs every collective on shared memory.

A collective is a number of rounds. In each, a rank fills its own slot, stamps it, waits for the stamps of
all others, and reads their slots. Two slots a rank alternate: a rank that has seen everyone's stamp of one
round knows that all have finished reading the round before. Each line of a slot has one writer at a
time, and a header only its owner.

What moves where is a plan (see `plans`), so this loop knows no algorithm.
"""

import numpy as np

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import address_of, at, call, copy, scratch
from paceline.shm.atomics import swap
from paceline.shm.wait import ring, wait

# The words of a slot's header, which share one cache line. A bell takes two.
STAMP, BELL, SIGNATURE, PLACE, ROUNDS, BALANCE, SPARE = 0, 1, 3, 4, 5, 6, 7

# The words of a rank's private state. Round numbers count from the group's start, steps from the call's.
RANK, SIZE, SLOTS, SLOT_STRIDE, TABLE, ROUND, STEP, STEPS, STATE_WORDS = range(9)

# The words of a plan, after which come its moves; of a move, after which come its sources and then its
# targets; and of such an operand.
PLAN_SIGNATURE, PLAN_ROUNDS, PLAN_BALANCE, PLAN_FOLD, MOVES_BEFORE, MOVES_AFTER, PLAN_WORDS = range(7)
NBYTES, WIDTH, DELAY, SOURCES, TARGETS, MOVE_WORDS = range(6)
BUFFER, EVEN_OFFSET, ODD_OFFSET, ADVANCES, OPERAND_WORDS = range(5)

FINISHED, STALLED, MISMATCHED, MISPLACED = range(4)


@helper
def _run_moves(state: int, plan: int, first: int, count: int, buffers: int, step: int) -> None:
    """Do one step of the `count` moves that begin at word `first`."""
    words, own = at(plan, np.int64), at(state, np.int64)
    table, odd = at(own[TABLE], np.int64), own[ROUND] & 1
    move = first
    for _ in range(count):
        sources, targets = words[move + SOURCES], words[move + TARGETS]
        done = (step - words[move + DELAY]) * words[move + WIDTH]
        nbytes = min(words[move + WIDTH], words[move + NBYTES] - done)
        move += MOVE_WORDS
        if done >= 0 and nbytes > 0:
            for index in range(sources + targets):
                operand = move + index * OPERAND_WORDS
                start = at(buffers, np.int64)[words[operand + BUFFER]] + words[operand + EVEN_OFFSET + odd]
                table[index] = start + done * words[operand + ADVANCES]
            if sources > 1:
                call(words[PLAN_FOLD], (own[TABLE] + 8 * sources, targets, own[TABLE], sources, nbytes))
            elif table[0] != table[1]:
                copy(table[1], table[0], nbytes)
        move += (sources + targets) * OPERAND_WORDS


@helper
def _after(plan: int) -> int:
    """The word at which the moves that follow the wait begin."""
    words, move = at(plan, np.int64), PLAN_WORDS
    for _ in range(words[MOVES_BEFORE]):
        move += MOVE_WORDS + (words[move + SOURCES] + words[move + TARGETS]) * OPERAND_WORDS
    return move


@helper
def _header(state: int, rank: int) -> int:
    own = at(state, np.int64)
    return own[SLOTS] + (2 * rank + (own[ROUND] & 1)) * own[SLOT_STRIDE]


@helper
def _compare(state: int) -> int:
    """Every rank reads the same headers, and so comes to the same verdict and the same number of steps."""
    own = at(state, np.int64)
    mine = at(_header(state, own[RANK]), np.int64)
    same_call, same_place, balance, steps = True, True, 0, 0
    for rank in range(own[SIZE]):
        theirs = at(_header(state, rank), np.int64)
        same_call &= theirs[SIGNATURE] == mine[SIGNATURE]
        same_place &= theirs[PLACE] == mine[PLACE]
        balance ^= theirs[BALANCE]
        steps = max(steps, theirs[ROUNDS])
    own[STEPS] = steps
    if balance or not same_call:
        return MISMATCHED
    return FINISHED if same_place else MISPLACED


@kernel
def run(state: int, plan: int, place: int, buffers: int) -> int:
    """Run a plan, or after STALLED go on with it.

    `buffers` is a table of addresses that begins with 0. `place` tells where in shared memory the first real
    buffer lies, if the plan reads the peers' buffers directly.
    """
    own, words, after, watched = at(state, np.int64), at(plan, np.int64), _after(plan), scratch(2, np.int64)
    while True:
        header, step = _header(state, own[RANK]), own[STEP]
        mine = at(header, np.int64)
        if mine[STAMP] <= own[ROUND]:
            _run_moves(state, plan, PLAN_WORDS, words[MOVES_BEFORE], buffers, step)
            mine[SIGNATURE], mine[PLACE] = words[PLAN_SIGNATURE], place
            mine[ROUNDS], mine[BALANCE] = words[PLAN_ROUNDS], words[PLAN_BALANCE]
            swap(header + 8 * STAMP, own[ROUND] + 1)
            ring(header + 8 * BELL)
        for rank in range(own[SIZE]):
            theirs = _header(state, rank)
            watched[0], watched[1] = theirs + 8 * STAMP, own[ROUND] + 1
            if not wait(address_of(watched), 1, theirs + 8 * BELL):
                return STALLED
        verdict = _compare(state) if step == 0 else FINISHED
        if verdict == FINISHED:
            _run_moves(state, plan, after, words[MOVES_AFTER], buffers, step)
        own[ROUND] += 1
        if verdict != FINISHED or step + 1 >= own[STEPS]:
            own[STEP] = 0
            return verdict
        own[STEP] = step + 1
