"""The numbers that ranks on different hosts send each other. They must not change with a rename."""

import pytest
import torch

from paceline.collectives.call import CollectiveCall
from paceline.collectives.failures import ExitReason, RankExit
from paceline.collectives.multihost import connections


def test_exit_reasons_and_kinds_of_message():
    names = ["DIED", "LEFT", "ABORTED", "TIMED_OUT", "INTERRUPTED", "LOST_PEER", "CUT_OFF"]
    assert [ExitReason[name] for name in names] == list(range(7))
    assert list(RankExit(ExitReason.LEFT)) == [1, -1, 5]
    kinds = ["_HELLO", "_RECORDS", "_PIECE", "_AWAITING", "_EXIT"]
    assert [getattr(connections, kind) for kind in kinds] == list(range(5))


@pytest.mark.parametrize(
    ("call", "signature", "checksum"),
    [
        (CollectiveCall("barrier"), 5475818539509894594, 0),
        (CollectiveCall("reduce", torch.float32, 4, op="sum", root=1), 4530394268868661025, 0),
        (CollectiveCall("all_gather", torch.int64, (1, 2), purpose="sizes"), 1099868098148716528, 0),
        (
            CollectiveCall("all_to_all", torch.float32, (1, 2), recv_sizes=(3, 2)),
            3523514967737191247,
            -4703957469783419561,
        ),
    ],
    ids=str,
)
def test_signatures_and_checksums(call, signature, checksum):
    assert (call.signature(), call.checksum(rank=1)) == (signature, checksum)
