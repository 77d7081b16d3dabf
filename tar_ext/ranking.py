"""Triple sampling, top-K ranking and ranking metrics for recommenders.

Interactions are [2, T] tensors of user and item indices. Internally, an interaction is the key
`user * num_items + item`, so that the sorted keys list each user's items contiguously.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tar_ext.errors import InputError
from tar_ext.graph.csr import expand_ranges

# Users are ranked in chunks, each with at most this many user-item scores.
_MAX_SCORES_PER_CHUNK = 2**22


def triple_sampler(interactions: Tensor, num_items: int, users: Tensor) -> Callable[[int], Tensor]:
    """Creates a sampler of triples for Bayesian personalized ranking (BPR).

    A triple is a user, one of that user's items (the positive) and one of the remaining items (the
    negative), each sampled uniformly from torch's global generator.

    Args:
        interactions: [2, T] user and item indices.
        num_items: the number of items.
        users: [n], the users to sample from. Those with no item or with all items are skipped.

    Returns:
        A function from `num_triples` to the [3, num_triples] users, positives and negatives.

    Raises:
        InputError: if all users are skipped.
    """
    keys = _get_sorted_keys(interactions, num_items)
    starts, ends = _get_key_ranges(keys, users, num_items)
    degrees = ends - starts
    is_eligible = (degrees > 0) & (degrees < num_items)
    users = users[is_eligible]
    starts = starts[is_eligible]
    degrees = degrees[is_eligible]
    if len(users) == 0:
        raise InputError(
            f"no training user has interacted with at least 1 and fewer than all {num_items} items"
        )
    # An item minus its index in the user's sorted list is the number of negatives below it.
    key_users = keys // num_items
    index_in_list = torch.arange(len(keys)).to(keys) - torch.searchsorted(key_users, key_users)
    negative_count_keys = keys - index_in_list

    def sample_triples(num_triples: int) -> Tensor:
        random_values = torch.randint(2**62, (3, num_triples), device=keys.device)
        user_index = random_values[0] % len(users)
        user = users[user_index]
        start = starts[user_index]
        degree = degrees[user_index]
        positive = keys[start + random_values[1] % degree] % num_items
        # The negative of rank r is item r plus the number of positives that precede it.
        negative_rank = random_values[2] % (num_items - degree)
        end = torch.searchsorted(negative_count_keys, user * num_items + negative_rank, right=True)
        return torch.stack([user, positive, negative_rank + end - start])

    return sample_triples


@torch.no_grad()
def top_items(
    vectors: Tensor, item_vectors: Tensor, users: Tensor, seen: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Ranks items by their inner product with each user's vector.

    Args:
        vectors: [n, D], the vectors of `users`.
        item_vectors: [num_items, D].
        users: [n] user indices.
        seen: [2, T], the interactions to exclude.
        k: the number of items per user.

    Returns:
        items: [n, min(k, num_items)], best first, padded with -1 if too few items remain.
        scores: their scores, with the same shape, padded with -inf.
    """
    num_items = len(item_vectors)
    k = min(k, num_items)
    keys = _get_sorted_keys(seen[:, seen[1] < num_items], num_items)
    items = users.new_empty(len(users), k)
    scores = vectors.new_empty(len(users), k)
    chunk_size = max(1, _MAX_SCORES_PER_CHUNK // num_items)
    for offset in range(0, len(users), chunk_size):
        chunk = slice(offset, offset + chunk_size)
        chunk_scores = vectors[chunk] @ item_vectors.t()
        starts, ends = _get_key_ranges(keys, users[chunk], num_items)
        row, key_index = expand_ranges(starts, ends)
        chunk_scores[row, keys[key_index] % num_items] = -torch.inf
        scores[chunk], items[chunk] = chunk_scores.topk(k)
    return items.masked_fill_(scores == -torch.inf, -1), scores


def recall_and_ndcg(items: Tensor, users: Tensor, relevant: Tensor, k: int) -> Tensor:
    """Computes each user's Recall@k and NDCG@k.

    Args:
        items: [n, K], each user's ranked items, padded with -1. The first `k` columns count.
        users: [n] user indices.
        relevant: [2, T], the interactions that are hits.
        k: the cutoff rank.

    Returns:
        [2, n] in float64: Recall@k, then NDCG@k. Both are NaN for a user with no relevant item.
    """
    num_items = int(torch.cat([items.flatten(), relevant[1], items.new_zeros(1)]).max()) + 1
    keys = _get_sorted_keys(relevant, num_items)
    starts, ends = _get_key_ranges(keys, users, num_items)
    num_relevant = ends - starts
    is_hit = torch.isin(users.unsqueeze(1) * num_items + items, keys) & (items >= 0)
    hits = is_hit[:, :k].double()
    discount = 1 / torch.arange(2, k + 2, dtype=hits.dtype, device=hits.device).log2()
    dcg = hits @ discount[: hits.shape[1]]
    ideal_dcg = torch.cat([discount.new_zeros(1), discount.cumsum(0)])[num_relevant.clamp(max=k)]
    return torch.stack([hits.sum(dim=1) / num_relevant, dcg / ideal_dcg])


def _get_sorted_keys(interactions: Tensor, num_items: int) -> Tensor:
    return (interactions[0].long() * num_items + interactions[1]).unique()


def _get_key_ranges(keys: Tensor, users: Tensor, num_items: int) -> tuple[Tensor, Tensor]:
    """Returns the start and the end index of each user's keys."""
    first_key = users * num_items
    return torch.searchsorted(keys, first_key), torch.searchsorted(keys, first_key + num_items)
