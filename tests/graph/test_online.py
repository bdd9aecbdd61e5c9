"""The scheduler of operations that arrive while others run."""

import gc
import weakref

from paceline.graph.online import OnlineScheduler


def names(nodes):
    return [node.operation.name for node in nodes]


def test_ready_operations_come_by_priority_and_then_by_age():
    scheduler = OnlineScheduler()
    for name, priority in {"first": 0, "urgent": 5, "second": 0}.items():
        scheduler.add(name, writes=(name,), priority=priority)
    assert names(scheduler.take_ready()) == ["urgent", "first", "second"]
    assert scheduler.take_ready() == []


def test_an_operation_waits_until_those_that_it_depends_on_are_finished():
    scheduler = OnlineScheduler()
    write = scheduler.add("write", writes=("w",))
    reads = [scheduler.add("read", reads=("w",)) for _ in range(2)]
    scheduler.add("overwrite", writes=("w",), priority=9)
    assert scheduler.take_ready() == [write]
    scheduler.finish(write)
    assert scheduler.take_ready() == reads
    scheduler.finish(reads[1])
    assert scheduler.take_ready() == []
    scheduler.finish(reads[0])
    assert names(scheduler.take_ready()) == ["overwrite"]


def test_starting_goes_on_with_what_a_started_operation_makes_ready():
    scheduler = OnlineScheduler()
    started = []
    first = scheduler.add("first", writes=("w",), start=lambda: scheduler.finish(first))
    scheduler.add("second", reads=("w",), start=lambda: started.append("second"))
    scheduler.start_ready()
    assert started == ["second"]


def test_finished_operations_are_not_kept_alive():
    scheduler = OnlineScheduler()
    read = scheduler.add("read", reads=("w", "never written"))
    write = scheduler.add("write", writes=("w",))
    for node in (read, write):
        assert scheduler.take_ready() == [node]
        scheduler.finish(node)
    reference = weakref.ref(read)
    del read
    gc.collect()
    assert reference() is None
