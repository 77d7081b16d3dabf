"""Top-K lists from a trained recommender, addressed by the ids of the input tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.models.recommenders import Recommender
from tar_ext.ranking import top_items

MAX_TOP_K = 10_000


@dataclass(frozen=True)
class Recommendations:
    """A trained recommender with its user and item ids.

    Attributes:
        model: the trained model.
        user_ids: the id of each user index. Users that were absent from training come last.
        item_ids: the id of each item index.
        known: [2, T] user and item indices of all interactions, of any split and rating.
    """

    model: Recommender
    user_ids: list[str]
    item_ids: list[str]
    known: Tensor

    @torch.no_grad()
    def top(self, k: int = 20, users: Sequence[str] | None = None) -> dict[str, Any]:
        """Ranks the items for each user.

        A list excludes the user's `known` items and the items that were absent from training.

        Args:
            k: the maximum length of each list.
            users: the ids of the users, by default all of `user_ids`.

        Returns:
            The columns `user`, `rank`, `item`, `score` and `basis`, as lists of equal length.
            `basis` is "model", or "popularity" for a user who was absent from training. The score
            of a popular item is its number of training users.
        """
        checks.check_int("k", k, MAX_TOP_K, min_value=1)
        user_ids = self.user_ids if users is None else users
        if isinstance(user_ids, str) or not all(isinstance(user, str) for user in user_ids):
            raise TypeError(f"expected users to be a list of ids as text, but got {users!r:.60}")
        model = self.model.eval()
        device = model.embedding.device
        known = self.known.to(device)
        user_index = self._get_user_index(user_ids).to(device)
        is_cold_start = user_index >= model.num_users

        user_vectors, item_vectors = model.vectors()
        trained_users = user_index[~is_cold_start]
        model_items, model_scores = top_items(
            user_vectors[trained_users], item_vectors, trained_users, known, k
        )
        popular_items, popular_scores = self._rank_by_popularity(
            user_index[is_cold_start], known, k
        )
        inverse_perm = is_cold_start.argsort(stable=True).argsort()
        items = torch.cat([model_items, popular_items])[inverse_perm]
        scores = torch.cat([model_scores, popular_scores])[inverse_perm]

        row, column = (items >= 0).nonzero(as_tuple=True)
        return {
            "user": [user_ids[index] for index in row.tolist()],
            "rank": (column + 1).tolist(),
            "item": [self.item_ids[index] for index in items[row, column].tolist()],
            "score": scores[row, column].tolist(),
            "basis": ["popularity" if flag else "model" for flag in is_cold_start[row].tolist()],
        }

    def _get_user_index(self, user_ids: Sequence[str]) -> Tensor:
        """Returns the index of each id. Unknown ids get the first unused index."""
        index_by_id = {user_id: index for index, user_id in enumerate(self.user_ids)}
        unknown_index = len(index_by_id)
        indices = [index_by_id.get(user_id, unknown_index) for user_id in user_ids]
        return torch.tensor(indices, dtype=torch.long)

    def _rank_by_popularity(self, users: Tensor, known: Tensor, k: int) -> tuple[Tensor, Tensor]:
        user_counts = torch.bincount(self.model.interactions[1], minlength=self.model.num_items)
        # Ranks break ties by item index. `topk` on the counts would break them per device.
        ranks = user_counts.argsort(descending=True, stable=True).argsort().double()
        items, _ = top_items(ranks.new_ones(len(users), 1), -ranks.unsqueeze(1), users, known, k)
        return items, user_counts[items].to(self.model.embedding.dtype)
