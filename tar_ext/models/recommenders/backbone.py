"""The configuration from which the trainer builds a recommender."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.models.recommenders.base import Recommender
from tar_ext.models.recommenders.lightgcn import LightGCN
from tar_ext.models.recommenders.ngcf import NGCF
from tar_ext.models.recommenders.stable import StableRecommender

RECOMMENDERS: dict[str, type[Recommender]] = {
    "lightgcn": LightGCN,
    "ngcf": NGCF,
    "stable": StableRecommender,
}


@dataclass(frozen=True)
class RecommenderBackbone:
    """The name and the hyperparameters of a recommender.

    Attributes:
        name: "lightgcn", "ngcf" or "stable".
        hidden: the number of channels of an embedding.
        layers: the number of propagation layers.
        dropout: the dropout probability. LightGCN ignores it.
        penalty: the coefficient of the L2 term, by default the value from the model's paper.
    """

    name: str = "lightgcn"
    hidden: int = 64
    layers: int = 3
    dropout: float = 0.1
    penalty: float | None = None

    def __post_init__(self) -> None:
        if self.name not in RECOMMENDERS:
            raise InputError(
                f"unknown recommender {self.name!r}; choose from {', '.join(RECOMMENDERS)}"
            )
        checks.check_int("hidden", self.hidden, 100_000, min_value=1)
        checks.check_int("layers", self.layers, 100_000, min_value=1)
        checks.check_float("dropout", self.dropout, 1)
        if self.penalty is not None:
            checks.check_float("penalty", self.penalty, 1e6)

    def build(
        self, interactions: Tensor, num_users: int, num_items: int, num_envs: int = 1
    ) -> Recommender:
        """Creates the model, with parameters initialized from torch's global generator.

        Args:
            interactions: [2, T] distinct pairs of a user index and an item index.
            num_users: the number of users.
            num_items: the number of items.
            num_envs: the number of attention vectors. Only "stable" supports more than 1.
        """
        options: dict[str, Any] = {}
        if self.name != "lightgcn":
            options["dropout"] = self.dropout
        if self.name == "stable":
            options["num_envs"] = num_envs
        elif num_envs > 1:
            raise InputError(
                f"the method requires attention for {num_envs} environments, but the model "
                f"{self.name!r} has none; choose the model stable"
            )
        return RECOMMENDERS[self.name](
            interactions,
            num_users,
            num_items,
            hidden=self.hidden,
            layers=self.layers,
            penalty=self.penalty,
            **options,
        )
