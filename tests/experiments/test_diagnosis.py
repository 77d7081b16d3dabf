import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text
from scipy import stats
from torch_geometric.data import Data

from tar_ext import datasets
from tar_ext.errors import InputError
from tar_ext.experiments import describe_splits, diagnose, evaluate, hide_test_nodes, plots
from tar_ext.experiments.diagnosis.distances import compute_ks_distance, compute_total_variation
from tar_ext.experiments.plots.communities import plot_communities
from tar_ext.experiments.split_summary import format_splits

NUM_NODES = 3000
SAMPLES = st.lists(st.integers(0, 6), min_size=1, max_size=30).map(np.array)


def create_data(num_features=4, seed=0):
    """Returns a graph without a shift, in which 80 % of the edges connect nodes of one class."""
    generator = torch.Generator().manual_seed(seed)
    src = torch.arange(NUM_NODES).repeat(3)
    changes_class = torch.rand(len(src), generator=generator) < 0.2
    dst = 2 * torch.randint(NUM_NODES // 2, src.shape, generator=generator)
    split = torch.randint(5, (NUM_NODES,), generator=generator)
    return Data(
        x=torch.randn(NUM_NODES, num_features, generator=generator),
        edge_index=torch.stack([src, dst + (src + changes_class) % 2]),
        y=torch.arange(NUM_NODES) % 2,
        train_mask=split < 2,
        val_mask=split == 2,
        test_mask=split > 2,
    )


def list_detected_shifts(report):
    return [name for name, shift in report.shifts.items() if shift and shift.is_detected]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy's p-value for a single value
@given(SAMPLES, SAMPLES)
def test_ks_distance_matches_scipy(training, target):
    expected = stats.ks_2samp(training, target, method="asymp").statistic
    assert compute_ks_distance(training, target).value == pytest.approx(expected)


def test_total_variation_matches_fisher_test():
    distance = compute_total_variation(np.repeat([0, 2], [30, 20]), np.repeat([0, 2], [21, 29]))
    assert distance.value == pytest.approx(0.18)
    expected = stats.fisher_exact([[30, 20], [21, 29]]).pvalue
    assert distance.p_value == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("num_features", "seed"), [(1, 0), (4, 1), (1500, 2)])
def test_diagnose_detects_nothing_in_random_split(num_features, seed):
    report = diagnose(create_data(num_features, seed))
    assert list_detected_shifts(report) == []
    assert not any(shift.is_detected for shift in report.features.values())
    assert report.shifts["homophily"].training == pytest.approx(0.8, abs=0.02)
    assert report.shifts["coverage"].training == pytest.approx(0.4, abs=0.05)


def test_diagnose_names_shifted_feature():
    data = create_data()
    data.x[data.test_mask, 2] += 1
    data.x[:, 2] *= 1e6
    data.x[:, 3] = 0.1
    report = diagnose(data)
    assert list_detected_shifts(report) == ["features"]
    assert [name for name, shift in report.features.items() if shift.is_detected] == ["x[2]"]
    expected = 2 * stats.norm.cdf(0.5) - 1
    assert report.features["x[2]"].distance == pytest.approx(expected, abs=0.05)
    assert report.shifts["features"].distance == pytest.approx(expected, abs=0.07)
    assert report.features["x[2]"].size == "large"
    assert list_detected_shifts(diagnose(data, target="val")) == []


def test_diagnose_detects_shift_spread_over_features():
    data = create_data(num_features=200)
    data.x[data.test_mask] += 0.08
    report = diagnose(data)
    assert report.shifts["features"].size in ("medium", "large")
    assert sum(shift.is_detected for shift in report.features.values()) < 20


def test_diagnose_detects_isolated_target_nodes():
    data = create_data()
    data.edge_index = data.edge_index[:, ~data.test_mask[data.edge_index].any(dim=0)]
    report = diagnose(data)
    assert list_detected_shifts(report) == ["degree", "coverage"]
    assert (report.shifts["degree"].target, report.shifts["coverage"].target) == (0, 0)
    assert report.shifts["homophily"] is None


def test_recommendation_ignores_labels_outside_training_nodes():
    data = create_data()
    expected = diagnose(data).recommendation
    data.y[~data.train_mask] = 2

    report = diagnose(data)

    assert report.recommendation == expected
    assert list_detected_shifts(report) == ["classes", "homophily"]
    assert report.shifts["classes"].distance == 1
    assert "100.0 % of the test nodes have a class without training nodes" in str(report)


def test_diagnose_measures_inductive_task_on_training_graph():
    task = datasets.convert_data(create_data())
    report = diagnose(hide_test_nodes(task))
    profile = report.recommendation.profile
    assert profile.inductive
    assert profile.unlabeled_fraction == pytest.approx(1 / 3, abs=0.03)
    degree = report.shifts["degree"]
    assert degree.training / degree.target == pytest.approx(0.6, abs=0.03)
    assert not diagnose(task).recommendation.profile.inductive


def test_diagnose_compares_unlabeled_nodes(tmp_path):
    data = create_data()
    with pytest.raises(InputError, match="every node has a label"):
        diagnose(data, target="unlabeled")
    with pytest.raises(InputError, match="unknown target"):
        diagnose(data, target="train")
    data.y[0] = -1

    report = diagnose(data, target="unlabeled")

    content = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert content["target_nodes"] == 1
    unknown = [name for name, shift in content["shifts"].items() if shift is None]
    assert unknown == ["features", "classes", "homophily"]
    assert list_detected_shifts(report) == []
    assert report.save_plot(tmp_path / "plot.png").stat().st_size > 0


def test_user_text_stays_text_in_tables_and_plots(tmp_path):
    names = ["$a^$ | \\$", "_\x1b[2J\n" + "x" * 500]
    task = replace(
        datasets.convert_data(create_data()),
        class_names=names,
        domain_names=names,
        node_ids=[f"$^{index}^$" for index in range(NUM_NODES)],
    )
    logits = torch.zeros(NUM_NODES, 2)
    diagnosis = diagnose(task)
    evaluation = evaluate(task, logits)

    splits = format_splits(describe_splits(task))
    for text in (splits, diagnosis.format(details=True), evaluation.format(details=True)):
        assert "\x1b" not in text
        assert max(map(len, text.splitlines())) < 160
        for table in (part for part in text.split("\n\n") if part.startswith("|")):
            assert len({line.count("|") - line.count("\\|") for line in table.splitlines()}) == 1

    # Parsing any of these names as math raises an exception.
    figures = [
        plots.plot_diagnosis(diagnosis),
        plots.plot_evaluation(evaluation),
        plot_communities(task, logits, weights=None),
    ]
    for figure in figures:
        plots.save_figure(figure, tmp_path / "plot.png")
        assert any("^" in text.get_text() for text in figure.findobj(Text))
