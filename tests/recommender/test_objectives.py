import pytest
import torch
from torch.testing import assert_close

from tar_ext.errors import InputError
from tar_ext.methods import ERM, TAR, Method, Stable, StableLearning
from tar_ext.models import StableRecommender
from tar_ext.recommender import TripleBatch, create_objective, sample_epoch_batches
from tar_ext.testing import generate_interactions

INTERACTIONS = generate_interactions(12, 17, 60)
TRIPLES = torch.stack([INTERACTIONS[0, :20], INTERACTIONS[1, :20], INTERACTIONS[1, 20:40]])
USER_GROUP = torch.arange(12) % 2 == 0
ALL_USERS = torch.ones(12, dtype=torch.bool)


class CustomNodeMethod(Method):
    def losses(self, model, batch):
        yield batch.node_losses(model).max()


class CustomERM(ERM):
    def losses(self, model, batch):
        yield batch.node_losses(model).max()


def create_model(num_envs):
    torch.manual_seed(0)
    return StableRecommender(INTERACTIONS, 12, 17, hidden=6, num_envs=num_envs).eval()


def test_erm_objective_is_mean_loss():
    objective = create_objective(ERM(), USER_GROUP, ALL_USERS)
    model = create_model(objective.num_envs)
    actual = list(objective.compute_losses(model, TripleBatch(TRIPLES)))
    assert_close(actual, [model(TRIPLES).mean()])


@pytest.mark.parametrize(
    "options",
    [
        {"by": "given"},
        {"biases": (0.0, 1.0)},
        {"biases": (0.0, 1.0), "by": "domain"},
        {"biases": (0.0, 1.0), "redraw": True},
    ],
    ids=str,
)
def test_stable_objective_selects_triples_by_user_group(options):
    method = Stable(local_weight=2.0, global_weight=3.0, **options)
    objective = create_objective(method, USER_GROUP, ALL_USERS)
    model = create_model(objective.num_envs)
    in_group = USER_GROUP[TRIPLES[0]]
    expected = StableLearning(model, local_weight=2.0, global_weight=3.0).updates(
        lambda env: model(TRIPLES, env=env),
        torch.ones_like(in_group),
        torch.stack([~in_group, in_group]),
    )
    assert_close(list(objective.compute_losses(model, TripleBatch(TRIPLES))), list(expected))


@pytest.mark.parametrize("by", ["label", "given"])
def test_stable_objective_excludes_users_outside_train_mask(by):
    train_mask = torch.arange(12) < 7
    objective = create_objective(Stable(by=by, biases=(0.0, 1.0)), USER_GROUP, train_mask)
    assert torch.equal(objective.environments.any(dim=0), train_mask)


@pytest.mark.parametrize("method", [Stable(by="given"), Stable(biases=(0.5,))], ids=str)
def test_stable_objective_with_one_environment_raises(method):
    with pytest.raises(InputError, match="at least 2 environments"):
        create_objective(method, ~ALL_USERS, ALL_USERS)


@pytest.mark.parametrize("method_class", [TAR, CustomNodeMethod, CustomERM])
def test_create_objective_with_node_method_raises(method_class):
    with pytest.raises(InputError, match="choose erm or stable"):
        create_objective(method_class(), USER_GROUP, ALL_USERS)


def test_sample_epoch_batches_splits_evenly():
    batches = list(sample_epoch_batches(lambda count: TRIPLES[:, :count], 20, batch_size=9))
    assert [len(batch.users) for batch in batches] == [7, 7, 6]
    assert torch.equal(torch.cat([batch.triples for batch in batches], dim=1), TRIPLES)
