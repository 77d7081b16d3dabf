"""Splits interactions into a training set, a validation set and test environments."""

import warnings
from dataclasses import replace

import polars as pl
import torch
from torch import Tensor

from tar_ext.datasets.interactions.user_groups import is_above_median
from tar_ext.datasets.task import TEST, TRAIN, VALIDATION, InteractionTask
from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.selection import TEST_BIASES, biased_selection

# Fractions of each user's items, in a random split.
TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.1
# The quantiles of time at which the validation set and each test window begin.
TIME_QUANTILES = (0.6, 0.68, 0.76, 0.84, 0.92)


def split_interactions(
    name: str,
    frame: pl.DataFrame,
    group_members: pl.Series | None,
    train_bias: float | None,
    generator: torch.Generator,
) -> InteractionTask:
    """Builds a task from interactions. The result does not depend on the order of the rows.

    Args:
        name: The name of the task.
        frame: The text columns `user` and `item`. A column `time` of dense ranks selects a split
            by time instead of a random split of each user's items.
        group_members: The ids of the users in the group. None means the users with more training
            interactions than the median.
        train_bias: The bias with which training users are selected. None selects all.
        generator: The source of randomness.
    """
    by_time = "time" in frame
    user_ids, user_index = _factorize(frame["user"])
    item_ids, item_index = _factorize(frame["item"])
    # One row per (user, item) pair, with its earliest time, sorted by user and then by item.
    pairs = frame.drop("user", "item").hstack(
        [(user_index * len(item_ids) + item_index).alias("key")]
    )
    pairs = pairs.sort("key").group_by("key", maintain_order=True).min()
    keys = pairs["key"].to_torch()
    users = keys // len(item_ids)
    items = keys % len(item_ids)

    if by_time:
        split = _split_by_time(pairs["time"].to_torch())
    else:
        split = _split_per_user(users, generator)
    train_mask = split == TRAIN
    user_ids, users, num_users = _reindex_training_first(user_ids, users, train_mask)
    item_ids, items, num_items = _reindex_training_first(item_ids, items, train_mask)
    _check_evaluation_splits(name, split[users < num_users], by_time)

    if group_members is None:
        group = is_above_median(pl.Series(torch.bincount(users[train_mask]))).to_torch()
    else:
        group = user_ids[:num_users].is_in(group_members.implode()).to_torch()
        if not _has_both_values(group):
            raise ConfigError(
                f"the group contains {'all' if group.all() else 'none'} of the training users; "
                "change ",
                Parameter("group_value"),
            )
    test_environments = _make_test_environments(split, group, by_time, generator)
    train_user_mask = torch.ones_like(group)
    if train_bias is not None:
        train_user_mask = biased_selection(group, [train_bias], train_user_mask, generator)[0]
    return InteractionTask(
        name=name,
        shift="time" if by_time else "group",
        num_users=num_users,
        num_items=num_items,
        user_ids=user_ids.to_list(),
        item_ids=item_ids.to_list(),
        interactions=torch.stack([users, items]),
        split=split,
        group=group,
        train_user_mask=train_user_mask,
        test_environments=test_environments,
        negative_interactions=users.new_empty(2, 0),
    )


def add_negative_interactions(task: InteractionTask, frame: pl.DataFrame) -> InteractionTask:
    """Returns `task` with the `user` and `item` columns of `frame` as `negative_interactions`.

    Unknown users are appended to `user_ids`. Rows with an unknown item are dropped.
    """
    negative_user_ids = frame["user"].unique().sort().to_list()
    user_ids = list(dict.fromkeys([*task.user_ids, *negative_user_ids]))
    pairs = frame.select(
        pl.col("user").cast(pl.Enum(user_ids)).to_physical().cast(pl.Int64),
        pl.col("item").cast(pl.Enum(task.item_ids), strict=False).to_physical().cast(pl.Int64),
    )
    pairs = pairs.drop_nulls().unique().sort("user", "item")
    return replace(task, user_ids=user_ids, negative_interactions=torch.tensor(pairs.to_numpy().T))


def _factorize(ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Returns the sorted distinct ids, and the index of each element of `ids` among them."""
    unique_ids = ids.unique().sort()
    return unique_ids, ids.cast(pl.Enum(unique_ids)).to_physical().cast(pl.Int64)


def _split_by_time(time: Tensor) -> Tensor:
    """Returns each interaction's split. Ties stay in one split, and empty splits are removed."""
    counts = torch.bincount(time)
    num_earlier = (counts.cumsum(0) - counts)[time]
    boundaries = torch.tensor([round(quantile * len(time)) for quantile in TIME_QUANTILES])
    buckets = torch.bucketize(num_earlier, boundaries, right=True)
    _, split, split_sizes = buckets.unique(return_inverse=True, return_counts=True)
    has_test_window = len(split_sizes) > TEST
    if has_test_window and len(split_sizes) < len(TIME_QUANTILES) + 1:
        fractions = ", ".join(f"{size / len(time):.0%}" for size in split_sizes.tolist())
        warnings.warn(
            "many times are equal, so the training set, the validation set and the test windows "
            f"contain {fractions} of the interactions",
            stacklevel=4,
        )
    return split


def _split_per_user(users: Tensor, generator: torch.Generator) -> Tensor:
    """Returns a random split of each user's interactions. `users` must be sorted.

    Split sizes are rounded to the nearest integer, so every user has a training interaction.
    """
    permutation = torch.randperm(len(users), generator=generator)
    shuffled_within_user = permutation[users[permutation].argsort(stable=True)]
    position = torch.empty_like(users)
    position[shuffled_within_user] = torch.arange(len(users))
    rank_within_user = position - torch.searchsorted(users, users)

    num_user_items = torch.bincount(users)[users].double()
    num_test = (TEST_FRACTION * num_user_items + 0.5).floor()
    num_validation = (VALIDATION_FRACTION * num_user_items + 0.5).floor()
    held_out_split = torch.where(rank_within_user < num_test, TEST, VALIDATION)
    return torch.where(rank_within_user < num_test + num_validation, held_out_split, TRAIN)


def _reindex_training_first(
    ids: pl.Series, index: Tensor, train_mask: Tensor
) -> tuple[pl.Series, Tensor, int]:
    """Moves the ids that occur in `index[train_mask]` to the front, preserving their order.

    Returns:
        The reordered ids, `index` in the new order, and the number of training ids.
    """
    unseen_mask = torch.ones(len(ids), dtype=torch.bool)
    unseen_mask[index[train_mask]] = False
    permutation = unseen_mask.argsort(stable=True)
    inverse_permutation = permutation.argsort()
    return ids.gather(permutation.numpy()), inverse_permutation[index], int((~unseen_mask).sum())


def _check_evaluation_splits(name: str, split: Tensor, by_time: bool) -> None:
    """Checks that `split`, restricted to training users, has validation and test interactions."""
    for split_name, mask in (("validation", split == VALIDATION), ("test", split >= TEST)):
        if mask.any():
            continue
        message = (
            f"{name} is too small to split: no user has both a training and a {split_name} "
            "interaction; "
        )
        if by_time:
            raise ConfigError(message, "set ", Parameter("shift"), " to 'group'")
        raise InputError(
            message + "it must have one row per interaction, and a user with 5 or more items"
        )


def _has_both_values(mask: Tensor) -> bool:
    return bool(mask.any()) and not bool(mask.all())


def _make_test_environments(
    split: Tensor, group: Tensor, by_time: bool, generator: torch.Generator
) -> dict[str, tuple[int, Tensor]]:
    all_users_mask = torch.ones_like(group)
    if by_time:
        windows = range(TEST, int(split.max()) + 1)
        return {
            f"window {number}": (window, all_users_mask)
            for number, window in enumerate(windows, start=1)
        }
    if not _has_both_values(group):
        return {"all users": (TEST, all_users_mask)}
    user_masks = biased_selection(group, TEST_BIASES, all_users_mask, generator)
    return {str(bias): (TEST, mask) for bias, mask in zip(TEST_BIASES, user_masks, strict=True)}
