import gc
import os

from support import ranks

from paceline import job


def _collect_in_a_child():
    gc.disable()
    job.another_group().close()
    if not (child := os.fork()):
        gc.collect()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_survives_collecting_its_parents_garbage_groups():
    assert ranks.run(_collect_in_a_child, env=ranks.NO_SHM) == [0, 0]
