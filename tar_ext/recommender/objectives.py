"""The training objectives of a recommender: ERM and stable learning."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from tar_ext.errors import InputError
from tar_ext.methods import ERM, Method, Stable, StableLearning
from tar_ext.recommender.batch import TripleBatch
from tar_ext.selection import biased_selection


class Objective(Protocol):
    """Computes the training losses of a recommender.

    Attributes:
        num_envs: the number of attention vectors that the model needs.
    """

    num_envs: int

    def compute_losses(self, model: nn.Module, batch: TripleBatch) -> Iterator[Tensor]:
        """Yields scalar losses. Step the optimizer on each one before requesting the next."""


class ERMObjective:
    """The mean BPR loss."""

    num_envs = 1

    def compute_losses(self, model: nn.Module, batch: TripleBatch) -> Iterator[Tensor]:
        yield (batch.create_uniform_weights() * model(batch.triples)).sum()


class StableObjective:
    """Stable learning, with environments that are subsets of the users.

    The constructor samples the environments from torch's global generator.

    Args:
        options: the method's options. A user's group is both its label and its domain.
        user_group: [num_users] booleans, the attribute that the selection is biased by.
        train_mask: [num_users] booleans, the users that triples are sampled for.

    Attributes:
        environments: [num_envs - 1, num_users] booleans, the users of each constructed environment.
    """

    def __init__(self, options: Stable, user_group: Tensor, train_mask: Tensor) -> None:
        self._options = options
        threshold = 1 if options.threshold is None else options.threshold
        self._user_group = train_mask & (user_group.long() >= threshold)
        if options.by == "given":
            environments = torch.stack([~user_group, user_group]) & train_mask
            self.environments = environments if environments[1].any() else environments[:1]
        else:
            if options.by == "domain" and options.threshold is None:
                # The default group is the domains above the mean, and a constant has none.
                self._user_group &= (train_mask & ~user_group).any()
            self.environments = biased_selection(self._user_group, options.biases, train_mask)
        if len(self.environments) < 2:
            raise InputError(
                "stable learning requires at least 2 environments, but "
                f"by={options.by!r} gives {len(self.environments)}"
            )
        self.num_envs = len(self.environments) + 1

    def compute_losses(self, model: nn.Module, batch: TripleBatch) -> Iterator[Tensor]:
        options = self._options
        all_triples = torch.ones_like(batch.users, dtype=torch.bool)
        if options.redraw and options.by != "given":
            triple_group = self._user_group[batch.users]
            environments = biased_selection(triple_group, options.biases, all_triples)
        else:
            environments = self.environments[:, batch.users]
        uniform_weights = batch.create_uniform_weights()

        def compute_triple_losses(env: int) -> Tensor:
            return model(batch.triples, env=env)

        def compute_weights(losses: Tensor, mask: Tensor) -> Tensor:
            weights = uniform_weights * mask
            return weights / weights.sum()

        learner = StableLearning(model, options.local_weight, options.global_weight)
        return learner.updates(compute_triple_losses, all_triples, environments, compute_weights)


def check_method(method: Method) -> None:
    """Raises `InputError` unless `method` is exactly `ERM` or `Stable`.

    A subclass is rejected, because an objective would ignore its overrides.
    """
    if type(method) not in (ERM, Stable):
        raise InputError(
            f"method {method.name!r} is a method for nodes and cannot train a recommender; "
            "choose erm or stable"
        )


def create_objective(method: Method, user_group: Tensor, train_mask: Tensor) -> Objective:
    """Returns the recommender objective of `method`.

    Args:
        method: an `ERM` or a `Stable`, of which only the options are read.
        user_group: [num_users] booleans, the attribute that environments are selected by.
        train_mask: [num_users] booleans, the users that triples are sampled for.
    """
    check_method(method)
    if isinstance(method, Stable):
        return StableObjective(method, user_group, train_mask)
    return ERMObjective()
