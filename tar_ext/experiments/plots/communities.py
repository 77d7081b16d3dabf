"""A map of the graph in which each of the largest communities is one circle."""

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from torch import Tensor

from tar_ext.datasets import NodeTask, get_communities
from tar_ext.experiments.evaluation.groups import get_hub_id
from tar_ext.experiments.evaluation.text import SCORE_LABELS
from tar_ext.experiments.node_statistics import build_graph, compute_degree
from tar_ext.experiments.plots.common import format_label
from tar_ext.metrics import METRICS

_MAX_COMMUNITIES = 16
_LINKS_PER_COMMUNITY = 2
# Marker areas in square points. The smallest still has room for its number.
_MIN_MARKER_AREA = 430
_MAX_MARKER_AREA = 1300


def plot_communities(task: NodeTask, logits: Tensor, weights: Tensor | None) -> Figure:
    """Shows where the labels are, where the method puts its weight, and where the model fails.

    Args:
        task: the task.
        logits: [N, num_classes].
        weights: [N], the weights of the training nodes, if the method has any.
    """
    data = task.data
    graph = build_graph(data)
    community_id = get_communities(task)
    sizes = community_id.bincount()
    plotted_ids = sizes.argsort(descending=True, stable=True)[:_MAX_COMMUNITIES]
    link_counts = _count_links(graph.undirected_edges.edge_index, community_id, plotted_ids)
    order = _order_by_links(link_counts)
    link_counts = link_counts[order][:, order]
    members = [(community_id == index).nonzero().squeeze(1) for index in plotted_ids[order]]

    degree = compute_degree(graph)
    names = [get_hub_id(task, nodes, degree) for nodes in members]
    panels = _compute_panels(task, members, logits, weights)
    figure = Figure(figsize=(6 * len(panels), 6.2), layout="constrained")
    for axes, (title, values, colormap) in zip(
        figure.subplots(1, len(panels)), panels, strict=True
    ):
        positions = _draw_links(axes, link_counts)
        _draw_circles(axes, positions, [len(nodes) for nodes in members], values, colormap)
        _draw_names(axes, positions, names)
        axes.set(title=title, aspect="equal", xlim=(-1.6, 1.6), ylim=(-1.45, 1.45))
        axes.set_axis_off()

    node_fraction = sum(len(nodes) for nodes in members) / data.num_nodes
    figure.suptitle(
        f"The {len(members)} largest of {len(sizes):,} communities, with "
        f"{100 * node_fraction:.0f} % of the nodes\n"
    )
    figure.supxlabel(
        "A community is named by its node of highest degree. Larger circles have more nodes, and "
        "wider lines more edges; only the strongest links are drawn.",
        fontsize=10,
    )
    return figure


def _compute_panels(
    task: NodeTask, members: list[Tensor], logits: Tensor, weights: Tensor | None
) -> list[tuple[str, np.ndarray, str]]:
    """Returns each panel's title, value per community (NaN if undefined) and colormap."""
    data = task.data
    label_rates = [float(data.train_mask[nodes].float().mean()) for nodes in members]
    panels = [("Training nodes (%)", 100 * np.array(label_rates), "Blues")]
    if weights is not None:
        relative_weights = weights * data.train_mask.sum()
        means = [float(relative_weights[nodes[data.train_mask[nodes]]].mean()) for nodes in members]
        panels.append(("Mean weight, relative to uniform weights", np.array(means), "Purples"))
    test_nodes = [nodes[data.test_mask[nodes]] for nodes in members]
    scores = [METRICS[task.metric](logits[nodes], data.y[nodes]) for nodes in test_nodes]
    title = f"Test {SCORE_LABELS[task.metric]} (%)"
    return [*panels, (title, 100 * np.array(scores, dtype=float), "Reds_r")]


def _count_links(edge_index: Tensor, community_id: Tensor, plotted_ids: Tensor) -> np.ndarray:
    """Returns the symmetric [K, K] numbers of edges between different plotted communities."""
    count = len(plotted_ids)
    position = torch.full_like(community_id, count)
    position[plotted_ids] = torch.arange(count)
    src, dst = position[community_id][edge_index]
    counts = (src * (count + 1) + dst).bincount(minlength=(count + 1) ** 2).view(count + 1, -1)
    return (counts + counts.T)[:count, :count].fill_diagonal_(0).numpy()


def _order_by_links(link_counts: np.ndarray) -> list[int]:
    """Starts at community 0, and appends the one with the most edges to the previous one."""
    order = [0]
    remaining = list(range(1, len(link_counts)))
    while remaining:
        order.append(remaining.pop(int(link_counts[order[-1], remaining].argmax())))
    return order


def _draw_links(axes: Axes, link_counts: np.ndarray) -> np.ndarray:
    """Draws arcs between points on the unit circle, and returns the points [K, 2]."""
    angles = np.linspace(0, 2 * np.pi, len(link_counts), endpoint=False)
    positions = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    strongest = np.argsort(-link_counts, axis=1)[:, :_LINKS_PER_COMMUNITY]
    pairs = {(min(i, j), max(i, j)) for i, row in enumerate(strongest) for j in row}
    for i, j in sorted(pairs):
        if link_counts[i, j] > 0:
            control_point = 0.25 * (positions[i] + positions[j])
            vertices = np.stack([positions[i], control_point, positions[j]])
            arc = Path(vertices, [Path.MOVETO, Path.CURVE3, Path.CURVE3])
            width = 0.5 + 5 * link_counts[i, j] / link_counts.max()
            axes.add_patch(PathPatch(arc, fill=False, color="0.78", linewidth=width, zorder=0))
    return positions


def _draw_circles(
    axes: Axes, positions: np.ndarray, sizes: list[int], values: np.ndarray, colormap: str
) -> None:
    is_defined = ~np.isnan(values)
    # The range includes 0, so that small differences get similar colors.
    normalize = Normalize(0, values.max(where=is_defined, initial=1))
    colors = colormaps[colormap].with_extremes(bad="white")(normalize(values))
    areas = np.interp(sizes, [0, max(sizes)], [_MIN_MARKER_AREA, _MAX_MARKER_AREA])
    axes.scatter(positions[:, 0], positions[:, 1], s=areas, c=colors, edgecolors="0.5")
    for (x, y), value, color in zip(positions, values, colors, strict=True):
        text = "n/a" if np.isnan(value) else f"{value:.{1 if value < 9.95 else 0}f}"
        text_color = "white" if color[:3].mean() < 0.5 else "black"
        axes.text(x, y, text, ha="center", va="center", color=text_color, fontsize=9)


def _draw_names(axes: Axes, positions: np.ndarray, names: list[str]) -> None:
    for (x, y), name in zip(positions, names, strict=True):
        alignment = "center" if abs(x) < 0.1 else ("left" if x > 0 else "right")
        label = format_label(name, max_length=14)
        axes.text(1.2 * x, 1.23 * y, label, ha=alignment, va="center", fontsize=8, color="0.3")
