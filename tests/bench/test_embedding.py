"""`paceline bench embedding` runs and reports, and its oracle refuses a candidate that is wrong."""

import pytest

from paceline.bench.cases import embedding
from paceline.bench.workers.embedding import peers
from paceline.bench.workers.embedding.workloads import DlrmWorkload, LookupWorkload

SMALL = LookupWorkload(rows=500, batch=64, dim=4)


def test_every_part_runs(report, tmp_path, monkeypatch):
    settings = {
        "_LOOKUPS": {"rowwise": SMALL._replace(optimizer="rowwise_adagrad", is_zipf=True)},
        "_VARIANTS": {"bags": SMALL._replace(bag=4), "churn": SMALL._replace(max_rows=300)},
        "_DLRMS": {"clicks": DlrmWorkload(rows=50, batch=16, dim=4)},
        "_SMALL": SMALL,
        "_LARGE": SMALL._replace(rows=100_000),
        "_LOOKUP_SECONDS": 0.001,
        "_DLRM_SECONDS": 0.001,
    }
    for name, value in settings.items():
        monkeypatch.setattr(embedding, name, value)
    output, rows = report("embedding", "-n", "1", "--dir", tmp_path, skip=["modules"])
    assert [row["case"] for row in rows] == ["rowwise", "bags", "churn", "clicks", "scale"]
    assert rows[-1]["memory"] > 0 and "100,000 rows" in output
    assert [[each["peer"] for each in row["comparisons"]] for row in rows] == [
        [],
        ["torch.nn"],
        [],
        ["DDP"],
        [],
    ]


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_a_wrong_learning_rate_is_refused(optimizer, monkeypatch):
    monkeypatch.setattr(peers.torch, "set_num_threads", lambda _: None)
    worker = peers.TorchEmbeddingWorker(threads=1)
    workload = SMALL._replace(optimizer=optimizer, bag=4)
    worker.prepare("right", workload)
    monkeypatch.setattr(peers, "LR", 1.01 * peers.LR)
    with pytest.raises(ValueError, match=f"not those of {optimizer}"):
        worker.prepare("wrong", workload)
