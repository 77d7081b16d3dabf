"""Label shift by biased selection: the protocol of Zhang et al., "Stable Prediction on Graphs"."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch_geometric.data import Data

from tar_ext.datasets.arxiv import read_arxiv
from tar_ext.datasets.choices import check_dataset_name
from tar_ext.datasets.planetoid import read_planetoid
from tar_ext.datasets.storage import resolve_root
from tar_ext.datasets.task import NodeTask
from tar_ext.io.files import StrPath
from tar_ext.selection import TEST_BIASES, biased_selection

SPLIT_SEED = 123


class _BiasedDataset(NamedTuple):
    # Returns the graph with unbiased `train_mask`, `val_mask` and `test_mask`.
    read: Callable[[Path, bool, torch.Generator], Data]
    # The lowest class index of the group that a bias above 0.5 favors.
    class_threshold: int


def _read_citeseer(root: Path, download: bool, generator: torch.Generator) -> Data:
    """Moves 400 of the public split's 500 validation nodes to the training set."""
    data = read_planetoid("CiteSeer", root, download)
    val_index = data.val_mask.nonzero().squeeze(1)
    moved_index = val_index[torch.randperm(len(val_index), generator=generator)[:400]]
    data.train_mask[moved_index] = True
    data.val_mask[moved_index] = False
    return data


def _read_arxiv_label(root: Path, download: bool, generator: torch.Generator) -> Data:
    """Halves OGB's training nodes by index into a training set and a test set."""
    data, years = read_arxiv(root, download)
    ogb_train_mask = years <= 2017
    data.train_mask = ogb_train_mask & (ogb_train_mask.cumsum(0) <= ogb_train_mask.sum() // 2)
    data.test_mask = ogb_train_mask & ~data.train_mask
    data.val_mask = years == 2018
    return data


_DATASETS = {
    "citeseer": _BiasedDataset(_read_citeseer, class_threshold=3),
    "arxiv-label": _BiasedDataset(_read_arxiv_label, class_threshold=24),
}
BIASED_SETS = tuple(_DATASETS)


def load_biased(
    name: str, train_bias: float = 0.8, *, root: StrPath | None = None, download: bool = True
) -> NodeTask:
    """Loads a graph whose training nodes are selected with a bias on their class.

    Args:
        name: One of `BIASED_SETS`.
        train_bias: The selection probability of a training node of the upper classes. Any other
            node is selected with probability `1 - train_bias`.
        root: The data directory. Defaults to `TAR_EXT_DATA`.
        download: If True, missing raw files are downloaded.

    Returns:
        The task. `val_mask` and `test_mask` are unbiased, and `id_val_mask` and `id_test_mask`
        are selected from them with `train_bias`. `test_environments` has one selection from
        `test_mask` for each bias in 0, 0.1, ..., 1.

    Raises:
        FileNotFoundError: Raw files are missing and were not downloaded.
        InputError: `name` is invalid, or a raw file is corrupt.
    """
    check_dataset_name(name, BIASED_SETS)
    dataset = _DATASETS[name]
    threshold = dataset.class_threshold
    generator = torch.Generator().manual_seed(SPLIT_SEED)
    data = dataset.read(resolve_root(root), download, generator)
    group = data.y >= threshold

    test_masks = biased_selection(group, TEST_BIASES, data.test_mask, generator)
    data.train_mask = biased_selection(group, [train_bias], data.train_mask, generator)[0]
    data.id_val_mask = biased_selection(group, [train_bias], data.val_mask, generator)[0]
    data.id_test_mask = biased_selection(group, [train_bias], data.test_mask, generator)[0]
    data.env_id = torch.where(data.train_mask, 0, -1)
    data.domain_id = group.long()
    return NodeTask(
        name=name,
        shift=f"bias-{train_bias}",
        data=data,
        num_classes=int(data.y.max()) + 1,
        domain_names=[f"classes below {threshold}", f"classes from {threshold}"],
        test_environments={
            str(bias): mask for bias, mask in zip(TEST_BIASES, test_masks, strict=True)
        },
    )
