from statistics import fmean

import pytest

from experiment_cases import SMALL_GCN
from tar_ext.datasets import get_communities, load_benchmark
from tar_ext.experiments import Settings, load_model, run
from tar_ext.methods import ERM
from tar_ext.metrics import compute_worst_communities


def test_run_scores_test_nodes_by_class_and_community(tmp_path):
    task = load_benchmark("cbas", "community")
    (result,) = run(task, Settings(ERM(), SMALL_GCN, epochs=20), folder=tmp_path)["seeds"]
    data = task.data
    logits = load_model(tmp_path)(data.x, data.edge_index)[data.test_mask]
    y = data.y[data.test_mask]
    recalls = [(logits[y == label].argmax(dim=1) == label).float().mean() for label in range(4)]
    assert result["scores"]["balanced_accuracy"] == pytest.approx(fmean(recalls))
    community_id = get_communities(task)[data.test_mask]
    expected = compute_worst_communities(logits, y, community_id)
    assert result["scores"]["worst_communities"] == expected
