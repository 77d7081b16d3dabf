"""Reports, before any training, how the target nodes differ from the training nodes."""

import numpy as np
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets import NodeTask
from tar_ext.errors import InputError
from tar_ext.experiments.diagnosis import samples as sampling
from tar_ext.experiments.diagnosis.distances import (
    Distance,
    compute_ks_distance,
    compute_mean_distance,
    compute_total_variation,
)
from tar_ext.experiments.diagnosis.evidence import TaskProfile, read_recorded_gains
from tar_ext.experiments.diagnosis.recommendation import recommend_method
from tar_ext.experiments.diagnosis.report import (
    ClassFractions,
    DiagnosisReport,
    Shift,
    create_shift,
)
from tar_ext.experiments.inductive import get_time_slices
from tar_ext.experiments.node_statistics import (
    build_graph,
    compute_degree,
    convert_to_node_task,
    get_class_names,
    get_split_mask,
)
from tar_ext.graph import Graph
from tar_ext.methods.diffusion.homophily import estimate_homophily

__all__ = ["DiagnosisReport", "compute_profile", "diagnose"]

TARGETS = ("test", "val", "unlabeled")


def diagnose(task: NodeTask | Data, *, target: str = "test") -> DiagnosisReport:
    """Compares the training and target nodes in features, degree, coverage, classes and homophily.

    The recommendation depends only on the edges, the split and the training labels.

    Args:
        task: a `NodeTask`, or a PyG `Data` with its masks.
        target: the nodes to compare with: "test", "val", or "unlabeled" for those without a label.

    Returns:
        The report, which has `recommendation.method`, `format()`, `to_json()` and
        `save_plot(path)`.

    Raises:
        InputError: `target` is unknown, or selects no node.
    """
    task = convert_to_node_task(task)
    data = task.data
    train_mask = data.train_mask
    target_mask = _get_target_mask(task, target)
    graph = build_graph(data)
    training_graph, training_node_mask = _get_training_graph(data, graph)

    feature_samples = sampling.sample_features(data.x, train_mask, target_mask)
    domain_scores = sampling.compute_domain_scores(*feature_samples)
    degree = (
        compute_degree(training_graph)[train_mask[training_node_mask]].numpy(),
        compute_degree(graph)[target_mask].numpy(),
    )
    coverage = sampling.compute_coverage(graph, train_mask, target_mask)
    homophily = sampling.compute_homophily(graph, data.y, train_mask, target_mask)
    labels = (data.y[train_mask].numpy(), data.y[target_mask & (data.y >= 0)].numpy())

    shifts: dict[str, Shift | None] = {
        "features": None,
        "degree": create_shift(compute_ks_distance(*degree), degree),
        "coverage": create_shift(compute_ks_distance(*coverage), coverage),
        "classes": None,
        "homophily": None,
    }
    samples = {"degree": degree, "coverage": coverage}
    classes = {}
    if domain_scores is not None:
        shifts["features"] = create_shift(compute_ks_distance(*domain_scores))
    if len(labels[1]) > 0:
        shifts["classes"] = create_shift(compute_total_variation(*labels))
        classes = _compute_class_fractions(task, *labels)
    if homophily is not None:
        shifts["homophily"] = create_shift(compute_mean_distance(*homophily), homophily)
        samples["homophily"] = homophily

    profile = _compute_profile(data, target_mask, training_graph, training_node_mask)
    return DiagnosisReport(
        target=target,
        training_nodes=int(train_mask.sum()),
        target_nodes=int(target_mask.sum()),
        shifts=shifts,
        features=_compare_features(task, *feature_samples),
        classes=classes,
        recommendation=recommend_method(profile, read_recorded_gains()),
        samples=samples,
    )


def compute_profile(task: NodeTask) -> TaskProfile:
    """Returns the profile that `diagnose` computes for the test nodes of `task`."""
    data = task.data
    training_graph, training_node_mask = _get_training_graph(data, build_graph(data))
    return _compute_profile(data, data.test_mask, training_graph, training_node_mask)


def _get_target_mask(task: NodeTask, target: str) -> Tensor:
    if target not in TARGETS:
        raise InputError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
    if target != "unlabeled":
        return get_split_mask(task, target)
    mask = task.data.y < 0
    if not mask.any():
        raise InputError("the target is 'unlabeled', but every node has a label")
    return mask


def _get_training_graph(data: Data, graph: Graph) -> tuple[Graph, Tensor]:
    """Returns the graph that the trainer uses, and the [N] booleans that select its nodes."""
    node_mask = get_time_slices(data)[0].node_mask
    if node_mask is None:
        return graph, data.train_mask.new_ones(data.num_nodes)
    structure = Data(
        edge_index=data.edge_index, edge_weight=data.get("edge_weight"), num_nodes=data.num_nodes
    )
    return build_graph(structure.subgraph(node_mask)), node_mask


def _compute_profile(
    data: Data, target_mask: Tensor, training_graph: Graph, training_node_mask: Tensor
) -> TaskProfile:
    train_index = data.train_mask[training_node_mask].nonzero().squeeze(1)
    return TaskProfile(
        homophily=estimate_homophily(training_graph, train_index, data.y[data.train_mask]),
        unlabeled_fraction=1 - len(train_index) / training_graph.num_nodes,
        inductive=bool(training_node_mask[target_mask].float().mean() < 0.5),
    )


def _compare_features(task: NodeTask, training: np.ndarray, target: np.ndarray) -> dict[str, Shift]:
    """Compares the columns of [n, F] and [m, F], with Bonferroni's correction for F tests."""
    names = task.feature_names or [f"x[{index}]" for index in range(training.shape[1])]
    shifts = {}
    for name, training_values, target_values in zip(names, training.T, target.T, strict=True):
        values = (training_values.copy(), target_values.copy())  # contiguous
        distance, p_value = compute_ks_distance(*values)
        shifts[name] = create_shift(Distance(distance, min(p_value * len(names), 1.0)), values)
    return dict(sorted(shifts.items(), key=lambda item: item[1].distance, reverse=True))


def _compute_class_fractions(
    task: NodeTask, training: np.ndarray, target: np.ndarray
) -> dict[str, ClassFractions]:
    training_fractions = np.bincount(training, minlength=task.num_classes) / len(training)
    target_fractions = np.bincount(target, minlength=task.num_classes) / len(target)
    return {
        name: ClassFractions(float(training_fractions[label]), float(target_fractions[label]))
        for label, name in enumerate(get_class_names(task))
    }
