"""Classification metrics, and their summary across environments or seeds."""

import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MIN_COMMUNITY_SIZE = 10


def compute_accuracy(logits: Tensor, y: Tensor) -> float | None:
    """Returns the accuracy of `logits` [n, num_classes] on labels `y` [n], or None if n is 0."""
    if len(y) == 0:
        return None
    return int((logits.argmax(dim=1) == y).sum()) / len(y)


def compute_balanced_accuracy(logits: Tensor, y: Tensor) -> float | None:
    """Returns the mean recall of the classes in `y` [n], or None if n is 0."""
    if len(y) == 0:
        return None
    return float(_compute_group_accuracies(logits, y, y, min_size=1).mean())


def compute_macro_f1(logits: Tensor, y: Tensor) -> float | None:
    """Returns the mean F1 score of the classes that are in `y` or predicted, or None if n is 0."""
    if len(y) == 0:
        return None
    predictions = logits.argmax(dim=1)
    occurrence_count = torch.cat([y, predictions]).bincount()
    correct_count = y[predictions == y].bincount(minlength=len(occurrence_count))
    return float((2 * correct_count.double() / occurrence_count)[occurrence_count > 0].mean())


def compute_worst_communities(logits: Tensor, y: Tensor, community_id: Tensor) -> float | None:
    """Computes the mean accuracy of the worst quarter of communities, rounded up.

    Args:
        logits: [n, num_classes] for the scored nodes.
        y: [n] labels.
        community_id: [n] non-negative community indices. A community with fewer than
            `MIN_COMMUNITY_SIZE` scored nodes is ignored.

    Returns:
        The unweighted mean, or None if every community is ignored.
    """
    accuracies = _compute_group_accuracies(logits, y, community_id, MIN_COMMUNITY_SIZE)
    if len(accuracies) == 0:
        return None
    return float(accuracies.topk(math.ceil(len(accuracies) / 4), largest=False).values.mean())


def _compute_group_accuracies(logits: Tensor, y: Tensor, group_id: Tensor, min_size: int) -> Tensor:
    """Returns the float64 accuracy of each group that has at least `min_size` nodes."""
    node_count = group_id.bincount()
    correct_count = group_id[logits.argmax(dim=1) == y].bincount(minlength=len(node_count))
    return (correct_count.double() / node_count)[node_count >= min_size]


def roc_auc(logits: Tensor, y: Tensor) -> float | None:
    """Computes the area under the ROC curve. A tied positive-negative pair counts as 0.5.

    Args:
        logits: [n, 2].
        y: [n] labels, 0 or 1.

    Returns:
        The area, or None unless `y` contains both classes.
    """
    scores = logits[:, 1] - logits[:, 0]
    positive_scores = scores[y == 1]
    negative_scores = scores[y == 0].sort().values
    num_pairs = len(positive_scores) * len(negative_scores)
    if num_pairs == 0:
        return None
    num_less = int(torch.searchsorted(negative_scores, positive_scores).sum())
    num_less_or_equal = int(torch.searchsorted(negative_scores, positive_scores, right=True).sum())
    return (num_less + num_less_or_equal) / (2 * num_pairs)


def compute_mean_std(scores: Sequence[float]) -> tuple[float, float | None]:
    """Returns the mean and the standard deviation (divisor n - 1), which is None for one score."""
    std = statistics.stdev(scores) if len(scores) > 1 else None
    return statistics.fmean(scores), std


def compute_mean_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """Returns the mean and the half-width of its 95 % t interval, which is None for one value."""
    from scipy import special  # importing a method must not load SciPy

    mean, std = compute_mean_std(values)
    if std is None:
        return mean, None
    t_quantile = float(special.stdtrit(len(values) - 1, 0.975))
    return mean, t_quantile * std / math.sqrt(len(values))


METRICS: dict[str, Callable[[Tensor, Tensor], float | None]] = {
    "accuracy": compute_accuracy,
    "roc_auc": roc_auc,
}
