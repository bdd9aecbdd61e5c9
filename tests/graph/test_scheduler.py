"""The SSA graph, under any schedule, against running its operations in their order."""

import json
import random
import shutil
import threading
import time
from functools import partial
from xml.etree import ElementTree

import pytest

from paceline.graph.scheduler import Scheduler
from paceline.graph.ssa import Graph, Operation
from paceline.graph.trace import SPANS_KEPT, Timeline


def nothing():
    pass


@pytest.mark.parametrize("seed", range(30))
def test_any_schedule_gives_the_serial_result(seed):
    generator, memory = random.Random(seed), {}

    def run(number, reads, writes):
        seen = [memory.get(name) for name in reads]
        time.sleep(random.random() * 0.0003)
        memory.update({name: hash((number, name, *seen, *map(memory.get, reads))) for name in writes})

    operations = []
    for number in range(30):
        reads, writes = (tuple(generator.sample("abcdefgh", generator.randrange(3))) for _ in range(2))
        options = {"priority": generator.randrange(3), "inline": generator.random() < 0.3}
        operations.append(
            Operation(str(number), partial(run, number, reads, writes), reads, writes, **options)
        )
    for operation in operations:
        operation.run()
    expected, scheduler = dict(memory), Scheduler(Graph(operations), threads=3)
    for _ in range(2):
        memory.clear()
        scheduler.run({})
        assert memory == expected


def test_writes_make_versions_and_the_three_kinds_of_edges():
    graph = Graph(
        [
            Operation("f", nothing, ("x",), ("y",)),
            Operation("g", nothing, ("y",), ("z",)),
            Operation("h", nothing, (), ("y",)),
        ]
    )
    assert str(graph) == "y@1 = f(x@0)\nz@1 = g(y@1)\ny@2 = h()"
    assert graph.nodes[2].readers == [graph.nodes[1]] and graph.nodes[2].replaced == [("y", 1)]


def test_independent_operations_run_side_by_side_and_inline_ones_in_the_caller():
    meeting, threads = threading.Barrier(3, timeout=20), {}

    def meet(name):
        meeting.wait()
        threads[name] = threading.current_thread()

    Scheduler(
        Graph(Operation(name, partial(meet, name), inline=name == "c") for name in "abc"), threads=2
    ).run({})
    assert threads["c"] is threading.current_thread() and len(set(threads.values())) == 3


@pytest.mark.parametrize("inline", [False, True])
def test_the_highest_priority_starts_first(inline):
    order = []
    Scheduler(
        Graph(Operation("", partial(order.append, p), priority=p, inline=inline) for p in (1, 5, -2, 3))
    ).run({})
    assert order == [5, 3, 1, -2]


@pytest.mark.parametrize("seed", range(30))
def test_values_flow_along_the_edges_under_any_schedule(seed):
    generator = random.Random(seed)

    def run(number, count, *arguments):
        time.sleep(random.random() * 0.0003)
        results = tuple(hash((number, index, *arguments)) for index in range(count))
        return results[0] if count == 1 else results

    operations, expected = [], dict.fromkeys("abcdef", 0)
    for number in range(30):
        arguments, results = (tuple(generator.sample("abcdef", generator.randrange(3))) for _ in range(2))
        inline = seed % 3 == 0 or generator.random() < 0.3
        function = partial(run, number, len(results))
        operations.append(Operation("", function, inline=inline, arguments=arguments, results=results))
        given = [expected[name] for name in arguments]
        expected |= {name: hash((number, index, *given)) for index, name in enumerate(results)}
    values = dict.fromkeys("abcdef", 0)
    Scheduler(Graph(operations), threads=3).run(values)
    assert values == expected


@pytest.mark.parametrize("start", [None, lambda work: work()], ids=["on a pool", "at once"])
def test_a_released_result_is_used_while_its_writer_still_runs(start):
    doubled = threading.Event()

    def write():
        # Autograd runs a GPU's hooks on a thread of its own.
        releaser = threading.Thread(target=scheduler.release, args=("early", 4))
        releaser.start()
        releaser.join()
        assert doubled.wait(20)
        return 4, 5

    operations = [
        Operation("write", write, inline=True, results=("early", "late")),
        Operation("double", lambda early: 2 * early, arguments=("early",), results=("doubled",)),
        Operation("tell", doubled.set, reads=("doubled",)),
    ]
    scheduler, values = Scheduler(Graph(operations), start=start), {}
    scheduler.run(values)
    assert values == {"early": 4, "late": 5, "doubled": 8}


@pytest.mark.parametrize("inline", [False, True])
def test_a_failure_is_raised_and_what_depends_on_it_does_not_run(inline):
    ran = []
    failing = Operation("fail", lambda: 1 / len(ran), writes=("x",), inline=inline)
    scheduler = Scheduler(Graph([failing, Operation("next", partial(ran.append, "next"), ("x",))]))
    with pytest.raises(ZeroDivisionError):
        scheduler.run({})
    assert ran == []
    ran.append("mended")
    scheduler.run({})
    assert ran == ["mended", "next"]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_all_that_was_released_before_a_failure_is_used():
    used = []

    def write():
        scheduler.release("a", "a")
        scheduler.release("b", "b")
        raise ZeroDivisionError

    def use(value):
        time.sleep(0.05)
        used.append(value)

    operations = [Operation(name, use, arguments=(name,), writes=("order",)) for name in "abc"]
    scheduler = Scheduler(Graph([Operation("write", write, inline=True, results=tuple("abc")), *operations]))
    with pytest.raises(ZeroDivisionError):
        scheduler.run({})
    assert used == ["a", "b"]


def test_names_stay_text_in_a_picture():
    names = ['<b>"bold"</b>', "a:b\\n -> c;"]
    picture = Graph([Operation(names[0], nothing, writes=(names[1],))])._repr_svg_()
    texts = [node.text for node in ElementTree.fromstring(picture).iter("{http://www.w3.org/2000/svg}text")]
    assert texts == [names[0], f"{names[1]}@1"]


def test_a_timeline_keeps_all_totals_and_the_latest_spans():
    timeline = Timeline()
    for start in range(SPANS_KEPT + 5):
        timeline.record("work", start, start + 0.5)
    events = json.loads(json.dumps(timeline.events(3, "rank 3")))
    assert timeline.seconds == {"work": (SPANS_KEPT + 5) / 2} and len(events) == SPANS_KEPT + 1
    assert (events[1]["pid"], events[1]["dur"]) == (3, 500_000)
