"""MovieLens (Harper and Konstan 2015) under the shifts of "Stable Prediction on Graphs"."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tar_ext.datasets.choices import check_dataset_name, check_shift
from tar_ext.datasets.interactions.reader import load_interactions
from tar_ext.datasets.storage import resolve_root
from tar_ext.datasets.task import InteractionTask
from tar_ext.io.files import StrPath


class _MovieLensDataset(NamedTuple):
    interaction_file: str
    user_file: str
    age_threshold: int  # users above it are in the older group


_DATASETS = {
    "ml-100k": _MovieLensDataset("u.data", "u.user", age_threshold=25),
    # An age here is the lower bound of a range, and the range that starts at 18 ends at 24.
    "ml-1m": _MovieLensDataset("ratings.dat", "users.dat", age_threshold=18),
}
MOVIELENS_SETS = tuple(_DATASETS)
DEFAULT_TRAIN_BIAS = 0.6


def load_movielens(
    name: str = "ml-100k",
    shift: str = "gender",
    train_bias: float | None = None,
    *,
    root: StrPath | None = None,
) -> InteractionTask:
    """Loads MovieLens from GroupLens's or RecBole's files. Every rating is an interaction.

    Args:
        name: One of `MOVIELENS_SETS`, and the subdirectory of `root` that has the files.
        shift: "gender" and "age" test on biased selections of users. "time" tests on later time
            windows, with gender as the group attribute.
        train_bias: The bias with which training users are selected. Defaults to 0.6, or to all
            users if `shift` is "time".
        root: The data directory. Defaults to `TAR_EXT_DATA`.

    Returns:
        The task.

    Raises:
        FileNotFoundError: The files are missing. They are never downloaded.
        InputError: An argument is invalid, or a file is malformed.
    """
    check_dataset_name(name, MOVIELENS_SETS)
    check_shift(shift, ("gender", "age", "time"))
    interactions_path, users_path = _find_files(resolve_root(root) / name, name)
    if train_bias is None and shift != "time":
        train_bias = DEFAULT_TRAIN_BIAS
    task = load_interactions(
        interactions_path,
        users_path,
        shift="time" if shift == "time" else "group",
        group_column="age" if shift == "age" else "gender",
        group_value=_DATASETS[name].age_threshold if shift == "age" else "M",
        train_bias=train_bias,
    )
    return replace(task, name=name, shift=shift)


def _find_files(directory: Path, name: str) -> tuple[Path, Path]:
    """Returns the paths of the interaction table and the user table, preferring RecBole's."""
    dataset = _DATASETS[name]
    recbole_paths = (directory / f"{name}.inter", directory / f"{name}.user")
    grouplens_paths = (directory / dataset.interaction_file, directory / dataset.user_file)
    for paths in (recbole_paths, grouplens_paths):
        if all(path.is_file() for path in paths):
            return paths
    raise FileNotFoundError(
        f"{directory} must contain {dataset.interaction_file} and {dataset.user_file}, or "
        f"RecBole's {name}.inter and {name}.user. MovieLens may not be redistributed: extract "
        f"{name}.zip from https://grouplens.org/datasets/movielens/ into TAR_EXT_DATA"
    )
