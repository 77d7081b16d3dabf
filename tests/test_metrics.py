import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tar_ext.metrics import (
    compute_balanced_accuracy,
    compute_macro_f1,
    compute_mean_std,
    compute_worst_communities,
    roc_auc,
)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=30))
def test_roc_auc_equals_fraction_of_concordant_pairs(rows):
    scores, y = torch.tensor(rows).t()
    positive_scores = [score for score, is_positive in rows if is_positive]
    negative_scores = [score for score, is_positive in rows if not is_positive]
    concordance = [
        (positive > negative) + (positive == negative) / 2
        for positive in positive_scores
        for negative in negative_scores
    ]
    expected = pytest.approx(sum(concordance) / len(concordance)) if concordance else None
    logits = torch.stack([torch.zeros(len(rows)), scores], dim=1)
    assert roc_auc(logits, y) == expected


def test_compute_mean_std_uses_bessel_correction():
    assert compute_mean_std([0.5, 0.7, 0.9]) == pytest.approx((0.7, 0.2))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_class_averaged_metrics_match_precision_and_recall(rows):
    predictions, y = torch.tensor(rows).t()
    logits = torch.eye(5)[predictions]
    recalls = []
    f1_scores = []
    for label in {value for row in rows for value in row}:
        correct_count = rows.count((label, label))
        precision = correct_count / max(1, predictions.tolist().count(label))
        recall = correct_count / max(1, y.tolist().count(label))
        f1_scores.append(statistics.harmonic_mean([precision, recall]))
        if label in y:
            recalls.append(recall)
    assert compute_balanced_accuracy(logits, y) == pytest.approx(statistics.fmean(recalls))
    assert compute_macro_f1(logits, y) == pytest.approx(statistics.fmean(f1_scores))


def test_worst_communities_averages_worst_quarter_of_large_communities():
    # The first community is too small. A quarter of the other five is rounded up to two.
    sizes_and_correct_counts = [(9, 0), (10, 9), (20, 4), (10, 10), (10, 5), (30, 18)]
    sizes = torch.tensor([size for size, _ in sizes_and_correct_counts])
    community_id = 2 * torch.repeat_interleave(sizes)
    y = torch.cat([torch.arange(size) >= count for size, count in sizes_and_correct_counts]).long()
    logits = torch.tensor([1.0, 0.0]).expand(len(y), 2)
    assert compute_worst_communities(logits, y, community_id) == pytest.approx(0.35)
    assert compute_worst_communities(logits[:9], y[:9], community_id[:9]) is None


def test_subgroup_metrics_are_none_without_nodes():
    logits = torch.zeros(0, 2)
    y = torch.zeros(0, dtype=torch.int64)
    assert compute_balanced_accuracy(logits, y) is None
    assert compute_macro_f1(logits, y) is None
    assert compute_worst_communities(logits, y, y) is None
