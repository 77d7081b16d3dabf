"""The settings that determine a run's result, in addition to the data and the seed.

The names and the order of the fields are stored in `run.json` and in directory digests.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph.sampling import Sampler
from tar_ext.methods import ERM, Method, tunable
from tar_ext.models import Backbone, RecommenderBackbone
from tar_ext.recommender import MAX_TOP_K, check_method

# The model name that a run stores for a user's module.
CUSTOM_MODEL_NAME = "own"

DEFAULT_MAX_EPOCHS = 1000
DEFAULT_PATIENCE = 100
DEFAULT_SCHEDULE_EPOCHS = 200

_MAX_EPOCHS = 10_000_000
_MAX_OPTIMIZER_VALUE = 1e6


@dataclass(frozen=True)
class EpochLimits:
    """When training stops, and how fast `progress` rises.

    Attributes:
        epochs: the maximum number of epochs.
        patience: training stops after this many epochs without a better validation score. 0
            disables early stopping.
        min_epochs: early stopping does not apply before this many epochs have finished.
        schedule_epochs: the number of epochs over which `progress` rises. It is constant afterward.
    """

    epochs: int
    patience: int
    min_epochs: int
    schedule_epochs: int

    def get_progress(self, epoch: int) -> float:
        """Returns the `progress` of `epoch`, which is counted from 1. It is in [0, 1)."""
        return (min(epoch, self.schedule_epochs) - 1) / self.schedule_epochs


@dataclass(frozen=True)
class CommonSettings:
    """The settings of every task type.

    Attributes:
        method: the training method. Each seed trains a copy.
        model: the model's configuration, whose type a subclass defines.
        epochs: the maximum number of epochs, over which `progress` rises. By default `progress`
            rises over 200 epochs, and training continues until the validation score stops rising,
            for at most 1,000 epochs.
        lr: Adam's learning rate.
        weight_decay: Adam's L2 penalty.
        patience: training stops after this many epochs without a better validation score. 0
            disables early stopping, which is the default if `epochs` is set. Otherwise the default
            is 100, and applies once `progress` has stopped rising.
    """

    method: Method = field(default_factory=ERM)
    model: Any = None
    epochs: int | None = None
    lr: float = tunable(0.01, (0.001, 0.003, 0.01, 0.03))
    weight_decay: float = tunable(0.0, (0.0, 5e-5, 5e-4))
    patience: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            checks.check_int("epochs", self.epochs, _MAX_EPOCHS, min_value=1)
        if self.patience is not None:
            checks.check_int("patience", self.patience, _MAX_EPOCHS)
        checks.check_float("lr", self.lr, _MAX_OPTIMIZER_VALUE)
        checks.check_float("weight_decay", self.weight_decay, _MAX_OPTIMIZER_VALUE)

    @property
    def epoch_limits(self) -> EpochLimits:
        """`epochs` and `patience`, with the defaults for those that are None."""
        if self.epochs is not None:
            return EpochLimits(
                self.epochs, self.patience or 0, min_epochs=0, schedule_epochs=self.epochs
            )
        return EpochLimits(
            DEFAULT_MAX_EPOCHS,
            DEFAULT_PATIENCE if self.patience is None else self.patience,
            min_epochs=DEFAULT_SCHEDULE_EPOCHS if self.patience is None else 0,
            schedule_epochs=DEFAULT_SCHEDULE_EPOCHS,
        )

    @property
    def selection_split(self) -> str:
        """The split whose score selects the epoch and the tuning trial."""
        return "val"

    @property
    def is_data_parallel(self) -> bool:
        """Whether the processes of a distributed job train on different batches."""
        return False

    def describe(self) -> dict[str, Any]:
        """Returns the JSON-serializable description that a run stores."""
        description = {name: _describe_value(value) for name, value in vars(self).items()}
        limits = self.epoch_limits
        if self.epochs is None:
            return description | asdict(limits)
        return description | {"patience": limits.patience}


@dataclass(frozen=True)
class Settings(CommonSettings):
    """The settings for a `NodeTask`. `CommonSettings` describes the inherited fields.

    Attributes:
        model: a `Backbone`, or a function without arguments that returns a new module. That module
            is called as `model(x, edge_index)` and returns logits [N, num_classes].
        select: the split that selects the epoch: "val" (out of distribution) or "id_val".
        sampler: `Neighbours` or `RandomWalks`. By default training is full-batch.
    """

    model: Backbone | Callable[[], nn.Module] = field(default_factory=Backbone)
    select: str = "val"
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.model, nn.Module):
            raise InputError(
                f"model is an instance of {type(self.model).__name__}, but each seed needs a new "
                "module; pass a function that constructs one"
            )
        if self.select not in ("val", "id_val"):
            raise InputError(f"select must be 'val' or 'id_val', but got {self.select!r}")

    @property
    def selection_split(self) -> str:
        return self.select

    @property
    def is_data_parallel(self) -> bool:
        return self.sampler is not None


@dataclass(frozen=True)
class RankingSettings(CommonSettings):
    """The settings for an `InteractionTask`. `CommonSettings` describes the inherited fields.

    Attributes:
        method: `ERM` or `Stable`.
        batch_size: the number of triples in a step. An epoch has one per training interaction.
        top_k: the K of Recall@K and NDCG@K, and the length of each user's list.
    """

    model: RecommenderBackbone = field(default_factory=RecommenderBackbone)
    epochs: int | None = 500
    patience: int | None = 15
    batch_size: int = 4096
    top_k: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_int("batch_size", self.batch_size, checks.MAX_SIZE, min_value=1)
        checks.check_int("top_k", self.top_k, MAX_TOP_K, min_value=1)
        check_method(self.method)


def _describe_value(value: Any) -> Any:
    if hasattr(value, "name") and hasattr(value, "__dataclass_fields__"):
        return {"name": value.name} | asdict(value)
    if callable(value):
        # Building the module must not advance the global random generator.
        with torch.random.fork_rng(devices=[]):
            return {"name": CUSTOM_MODEL_NAME, "module": repr(value())}
    return value
