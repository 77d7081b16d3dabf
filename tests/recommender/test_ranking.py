import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric.metrics import LinkPredNDCG, LinkPredRecall

from tar_ext import ranking
from tar_ext.errors import InputError
from tar_ext.ranking import recall_and_ndcg, top_items, triple_sampler
from tar_ext.testing import generate_interactions, measure_peak_bytes

NUM_USERS = 12
NUM_ITEMS = 17
INTERACTIONS = generate_interactions(NUM_USERS, NUM_ITEMS, 60)
IS_SEEN = torch.zeros(NUM_USERS, NUM_ITEMS, dtype=torch.bool)
IS_SEEN[INTERACTIONS[0], INTERACTIONS[1]] = True

# User 0 has every item and user 2 has none.
SMALL_MATRIX = torch.tensor(
    [[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 1, 0, 0]]
)


def test_triple_sampler_is_uniform_over_users_then_items():
    torch.manual_seed(0)
    sample_triples = triple_sampler(SMALL_MATRIX.nonzero().t(), 5, users=torch.arange(4))
    users, positives, negatives = sample_triples(200_000)
    user_probability = torch.tensor([0, 0.5, 0, 0.5, 0]).unsqueeze(1)
    for items, is_allowed in ((positives, SMALL_MATRIX), (negatives, 1 - SMALL_MATRIX)):
        expected = functional.normalize(is_allowed.float(), p=1) * user_probability
        actual = torch.bincount(users * 5 + items, minlength=25).view(5, 5) / len(users)
        assert_close(actual, expected, atol=0.004, rtol=0)
        assert not actual[expected == 0].any()


def test_triple_sampler_without_eligible_user_raises():
    with pytest.raises(InputError, match="no training user"):
        triple_sampler(SMALL_MATRIX.nonzero().t(), 5, users=torch.tensor([0, 2]))


@given(seed=st.integers(0, 999), k=st.integers(1, 25))
def test_top_items_matches_sort_of_unseen_items(seed, k):
    torch.manual_seed(seed)
    vectors = torch.randn(NUM_USERS, 4)
    item_vectors = torch.randn(NUM_ITEMS, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_MAX_SCORES_PER_CHUNK", 5 * NUM_ITEMS)
        items, _ = top_items(vectors, item_vectors, torch.arange(NUM_USERS), INTERACTIONS, k)
    for user, actual in enumerate(items.tolist()):
        order = (item_vectors @ vectors[user]).argsort(descending=True).tolist()
        expected = [item for item in order if not IS_SEEN[user, item]][:k]
        assert actual == expected + [-1] * (min(k, NUM_ITEMS) - len(expected))


def test_top_items_does_not_allocate_full_score_matrix():
    vectors = torch.randn(6000, 4)
    users = torch.arange(6000)
    peak_bytes = measure_peak_bytes(
        lambda: top_items(vectors, vectors, users, INTERACTIONS, 5), users.device
    )
    assert peak_bytes < 6000 * 6000 * 4 / 3


@given(seed=st.integers(0, 999), k=st.integers(1, 25))
def test_recall_and_ndcg_match_pyg(seed, k):
    torch.manual_seed(seed)
    users = torch.arange(NUM_USERS)
    items, _ = top_items(
        torch.randn(NUM_USERS, 4), torch.randn(NUM_ITEMS, 4), users, INTERACTIONS, k
    )
    relevant = ((torch.rand(NUM_USERS, NUM_ITEMS) < 0.2) & ~IS_SEEN).nonzero().t()
    scores = recall_and_ndcg(items, users, relevant, k).nanmean(dim=1).tolist()

    # PyG requires k valid columns, so pad with an item that is never relevant.
    padded = functional.pad(items, (0, k - items.shape[1]), value=-1)
    for actual, metric in zip(scores, (LinkPredRecall(k), LinkPredNDCG(k)), strict=True):
        metric.update(padded.where(padded >= 0, NUM_ITEMS), relevant)
        assert actual == pytest.approx(float(metric.compute()), abs=1e-6)
