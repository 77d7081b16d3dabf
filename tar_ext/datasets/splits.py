"""Out-of-distribution splits of any PyG `Data`."""

import copy
from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets.choices import check_shift
from tar_ext.datasets.domain_order import AmbiguousOrderError, has_split_names, infer_text_order
from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.datasets.partition import (
    CONCEPT_BIAS,
    GOOD_SEED,
    Partition,
    make_concept_partition,
    make_covariate_partition,
    make_random_partition,
)
from tar_ext.datasets.structural import STRUCTURAL_SHIFTS, make_structural_partition
from tar_ext.datasets.task import MASKS
from tar_ext.errors import ConfigError, InputError, Parameter

SHIFTS = ("covariate", "concept", *STRUCTURAL_SHIFTS, "none")


def split_graph(
    data: Data,
    by: str | Tensor | np.ndarray | Sequence = "degree",
    shift: str = "covariate",
    *,
    descending: bool | None = None,
    train_share: float = 0.6,
    bias: tuple[float, ...] = CONCEPT_BIAS,
    seed: int = GOOD_SEED,
) -> Data:
    """Splits the labeled nodes of a graph into training, validation and test sets.

    Args:
        data: A graph whose `y`, of shape [num_nodes] or [num_nodes, 1], has class indices. A
            negative value or NaN means unlabeled.
        by: The domain of each node: "degree", the name of a node attribute, or [num_nodes]
            numbers, strings or dates. The structural shifts define their own domains.
        shift: As in the GOOD benchmark, "covariate" holds out entire domains, and "concept"
            reverses the correlation between domain and class in the test set. The structural
            shifts "locality", "popularity" and "density" test on the nodes of the lowest
            personalized PageRank, PageRank and clustering coefficient, and "community" samples
            training nodes at a random rate per Louvain community. "none" splits at random.
        descending: If True, a covariate split trains on the highest domains instead of the
            lowest. Defaults to True only if `by` is "degree".
        train_share: The minimum fraction of labeled nodes in a covariate split's training domains.
        bias: The strength of a concept split's correlation in environment 0, the test set,
            environment 1 and environment 2, each from 0.5 (none) to 1.
        seed: The random seed. The global generators are not used.

    Returns:
        A shallow copy of `data` with the five masks, `env_id` and `domain_id` that `NodeTask`
        documents, each of shape [num_nodes].

    Raises:
        InputError: An argument is invalid, or there are too few labeled nodes or domains.
    """
    check_shift(shift, SHIFTS)
    if not 0 < train_share < 0.8:
        raise InputError(f"train_share must be above 0 and below 0.8, but got {train_share}")
    if len(bias) != len(CONCEPT_BIAS) or not all(0.5 <= value <= 1 for value in bias):
        raise InputError(f"bias must be four numbers from 0.5 to 1, but got {bias}")
    y = get_class_indices(data)
    labeled_index = np.flatnonzero(y >= 0)
    rng = Random(seed)
    if shift in STRUCTURAL_SHIFTS:
        if not isinstance(by, str) or by != "degree":
            raise InputError(f"shift {shift!r} derives its domains from the edges; omit by")
        partition, domain_id = make_structural_partition(data, shift, labeled_index, rng)
        return apply_partition(data, partition, domain_id, labeled_index)

    domain_id = _rank_domains(_get_domain_values(data, by), needs_order=shift != "none")
    labeled_domain_id = domain_id[labeled_index]
    if shift == "none":
        partition = make_random_partition(len(labeled_index), rng)
    elif labeled_domain_id.min() == labeled_domain_id.max():
        attribute = by if isinstance(by, str) else "domain"
        raise ConfigError(
            f"a {shift} shift requires at least two domains, but all labeled nodes have the same "
            f"{attribute}; choose other domains, or set ",
            Parameter("shift"),
            " to 'none'",
        )
    else:
        if descending is None:
            descending = isinstance(by, str) and by == "degree"
        # Also computed for a concept shift: GOOD draws both splits from one generator, in order.
        partition = make_covariate_partition(labeled_domain_id, rng, descending, train_share)
        if shift == "concept":
            partition = make_concept_partition(labeled_domain_id, y[labeled_index], rng, bias)
    return apply_partition(data, partition, domain_id, labeled_index)


def apply_partition(
    data: Data, partition: Partition, domain_id: np.ndarray, node_index: np.ndarray | None = None
) -> Data:
    """Returns a shallow copy of `data` with `domain_id`, and `partition` as masks and `env_id`.

    The indices in `partition` refer to `node_index`, which defaults to all nodes.
    """
    num_nodes = len(domain_id)
    if node_index is None:
        node_index = np.arange(num_nodes)
    env_id = np.full(num_nodes, -1, dtype=np.int64)
    env_id[node_index[partition.train]] = np.unique_inverse(partition.train_env_id).inverse_indices
    attributes = {"domain_id": domain_id, "env_id": env_id}
    for mask_name in MASKS:
        split = mask_name.removesuffix("_mask")
        mask = np.zeros(num_nodes, dtype=bool)
        mask[node_index[getattr(partition, split)]] = True
        if split in ("train", "val", "test") and not mask.any():
            raise InputError(
                f"{len(node_index)} labeled nodes are too few to split: {mask_name} is empty"
            )
        attributes[mask_name] = mask
    data = copy.copy(data)
    for name, values in attributes.items():
        data[name] = torch.from_numpy(values).to(data.y.device)
    return data


def count_neighbors(data: Data) -> Tensor:
    """Returns [num_nodes] counts of distinct neighbors in either direction, without self loops."""
    source, _ = symmetrize_edges(data.edge_index, data.num_nodes)
    return source.bincount(minlength=data.num_nodes)


def compute_degree_features(data: Data) -> Tensor:
    """Returns [num_nodes, 2]: 1 and log(1 + degree), the features of a table that has none."""
    log_degree = count_neighbors(data).float().log1p()
    return torch.stack([torch.ones_like(log_degree), log_degree], dim=1)


def get_class_indices(data: Data) -> np.ndarray:
    """Returns `data.y` as float64 [num_nodes], negative for unlabeled nodes."""
    if data.y is None:
        raise InputError("data.y is None; a split requires one class index per node")
    y = _to_node_array("data.y", data.y, data.num_nodes).astype(np.float64)
    y = np.nan_to_num(y, nan=-1)
    non_integers = y[y % 1 != 0]
    if len(non_integers) > 0:
        raise InputError(f"data.y must contain integer class indices, but got {non_integers[0]}")
    if not (y >= 0).any():
        raise InputError("data.y has no labeled node: every value is negative or NaN")
    return y


def _get_domain_values(data: Data, by: str | Tensor | np.ndarray | Sequence) -> np.ndarray:
    if isinstance(by, str):
        if by != "degree" and by not in data:
            raise InputError(f"by must be 'degree' or one of {sorted(data.keys())}, but got {by!r}")
        by = count_neighbors(data) if by == "degree" else data[by]
    values = _to_node_array("by", by, data.num_nodes)
    is_nan = values != values  # also true for NaT, and defined for strings
    missing_index = np.flatnonzero(is_nan | (values == np.array(None)))
    if len(missing_index) > 0:
        raise InputError(f"by has no value for node {missing_index[0]}; every node needs a domain")
    return values


def _rank_domains(values: np.ndarray, needs_order: bool) -> np.ndarray:
    """Returns the dense rank of each value. Text is ordered by `infer_text_order`."""
    unique_values, domain_id = np.unique_inverse(values)
    if not needs_order or not isinstance(unique_values[0], str):
        return domain_id
    names = unique_values.tolist()
    if has_split_names(names):
        raise InputError(f"by has the split names {names[:4]}; set the masks of data instead")
    try:
        return np.array(infer_text_order(names).ranks)[domain_id]
    except AmbiguousOrderError:
        raise InputError(
            f"the order of the values of by, such as {names[:4]}, is ambiguous; pass numbers or "
            "dates instead"
        ) from None


def _to_node_array(name: str, values: object, num_nodes: int) -> np.ndarray:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.shape not in ((num_nodes,), (num_nodes, 1)):
        raise InputError(
            f"{name} must have shape [{num_nodes}], one value per node, but got {list(array.shape)}"
        )
    return array.reshape(-1)
