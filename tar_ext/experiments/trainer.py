"""The training loop of one seed, in one process or in a distributed job."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tar_ext import distributed
from tar_ext.errors import InputError
from tar_ext.experiments.ownership import claim_weights
from tar_ext.experiments.results import ScoreGroups, SeedResult
from tar_ext.experiments.settings import CommonSettings
from tar_ext.metrics import compute_mean_std
from tar_ext.seeding import derive_seed


class DivergenceError(InputError):
    """The model's outputs are not finite."""


@dataclass(frozen=True)
class Evaluation:
    """The model's evaluation after one epoch.

    Attributes:
        scores: by split. None means that the metric is undefined on that split.
        checkpoint: the tensors to store if this epoch is the best, with the `model` state dict.
    """

    scores: dict[str, float | None]
    checkpoint: dict[str, Any]


@dataclass(frozen=True)
class SeedArtifacts:
    """The files of a finished seed.

    Attributes:
        checkpoint: the content of `best.pt`.
        tables: the columns of each CSV file, by the file's stem.
    """

    checkpoint: dict[str, Any]
    tables: dict[str, dict[str, Any]]


class Trainer[BatchType](ABC):
    """Holds one seed's model, optimizer and history. A subclass calls `_setup_model` once.

    It reseeds torch's global generators before each step, so that a resumed run and every rank of
    a distributed job get the same random numbers. Only rank 0 evaluates and selects the epoch.

    Attributes:
        history: for each finished epoch, its `loss`, its scores by split and its `seconds`.
        best_checkpoint: a CPU copy of `Evaluation.checkpoint` from the earliest epoch with the best
            validation score, with that `epoch` (counted from 1). Empty before the first epoch.
    """

    def __init__(self, settings: CommonSettings, seed: int, device: torch.device) -> None:
        self.settings = settings
        self.epoch_limits = settings.epoch_limits
        self.seed = seed
        self.device = device
        self.method = copy.deepcopy(settings.method)
        self.history: list[dict[str, Any]] = []
        self.best_checkpoint: dict[str, Any] = {}
        torch.manual_seed(seed)

    def _setup_model(self, module: nn.Module, training_model: nn.Module) -> None:
        """Creates the optimizer.

        Args:
            module: the module whose state is stored.
            training_model: the module that computes the losses: `module`, or a wrapper of it.
        """
        claim_weights(module)
        self.module = module
        if distributed.get_world_size() > 1:
            training_model = DistributedDataParallel(training_model, find_unused_parameters=True)
        self.training_model = training_model
        parameter_groups = [{"params": module.parameters()}, *self.method.parameter_groups()]
        self.optimizer = torch.optim.Adam(
            parameter_groups,
            lr=self.settings.lr,
            weight_decay=self.settings.weight_decay,
            fused=True,
        )

    @abstractmethod
    def generate_batches(self, epoch: int) -> Iterator[BatchType]:
        """Yields the batches of `epoch`, which is counted from 1."""

    @abstractmethod
    def compute_losses(self, batch: BatchType, epoch: int, progress: float) -> Iterator[Tensor]:
        """Yields one batch's losses. The optimizer steps on each before the next is computed."""

    @abstractmethod
    def evaluate(self) -> Evaluation:
        """Evaluates the current model, which is in evaluation mode."""

    @abstractmethod
    def compute_final_scores(self) -> ScoreGroups:
        """Scores the model of the selected epoch."""

    @abstractmethod
    def create_artifacts(self) -> SeedArtifacts:
        """Returns the files to store for the selected epoch."""

    @abstractmethod
    def check_test_split(self, allow_empty: bool) -> None:
        """Raises `InputError` if the metric is undefined on the test split."""

    def find_undefined_scores(self, score_groups: ScoreGroups) -> dict[str, list[str]]:
        """Returns `SeedResult.undefined_scores` for the result of `compute_final_scores`."""
        undefined_scores = {
            group: [name for name in names if name not in score_groups[group]]
            for group, names in self.get_score_names().items()
        }
        return {group: names for group, names in undefined_scores.items() if names}

    @abstractmethod
    def get_score_names(self) -> dict[str, list[str]]:
        """Returns by group the splits and environments that should have a score."""

    def get_best_score(self) -> float:
        """Returns the validation score of the selected epoch."""
        return self.history[self.best_checkpoint["epoch"] - 1][self.settings.selection_split]

    def is_finished(self) -> bool:
        num_finished_epochs = len(self.history)
        limits = self.epoch_limits
        if num_finished_epochs >= limits.epochs:
            return True
        if limits.patience == 0 or num_finished_epochs < max(1, limits.min_epochs):
            return False
        return distributed.broadcast_from_rank_zero(
            lambda: num_finished_epochs - self.best_checkpoint["epoch"] >= limits.patience
        )

    def train_epoch(self, epoch: int) -> float:
        """Trains one epoch, and returns the sum of its losses divided by the number of batches."""
        progress = self.epoch_limits.get_progress(epoch)
        set_progress = getattr(self.module, "set_progress", None)
        if set_progress is not None:
            set_progress(progress)
        self.training_model.train()
        total_loss = torch.zeros((), device=self.device)
        batch_count = 0
        self._seed_step(epoch, batch_count)
        for batch in self.generate_batches(epoch):
            for loss in self.compute_losses(batch, epoch, progress):
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                total_loss += loss.detach()
            batch_count += 1
            self._seed_step(epoch, batch_count)
        return float(total_loss) / max(1, batch_count)

    def run_epoch(self) -> dict[str, Any]:
        """Trains and evaluates the next epoch, and returns its record in `history`."""
        start_time = time.perf_counter()
        epoch = len(self.history) + 1
        record: dict[str, Any] = {"loss": self.train_epoch(epoch)}
        if distributed.get_rank() == 0:
            self.module.eval()
            evaluation = self.evaluate()
            record |= evaluation.scores
            score = record[self.settings.selection_split]
            if not self.best_checkpoint or score > self.get_best_score():
                self.best_checkpoint = {"epoch": epoch} | _copy_to_cpu(evaluation.checkpoint)
        record["seconds"] = time.perf_counter() - start_time
        self.history.append(record)
        return record

    def compute_result(self) -> SeedResult:
        score_groups = self.compute_final_scores()
        return SeedResult(
            seed=self.seed,
            device=str(self.device),
            world_size=distributed.get_world_size(),
            best_epoch=self.best_checkpoint["epoch"],
            num_epochs=len(self.history),
            seconds=sum(record["seconds"] for record in self.history),
            score_groups=score_groups,
            undefined_scores=self.find_undefined_scores(score_groups),
            history={key: [record[key] for record in self.history] for key in self.history[0]},
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.module.state_dict(),
            "method": self.method.state.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": self.history,
            "best": self.best_checkpoint,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["model"])
        self.method.state.load_state_dict(state["method"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.history = state["history"]
        self.best_checkpoint = state["best"]

    def _seed_step(self, epoch: int, batch_index: int) -> None:
        seed = derive_seed(self.seed, epoch, batch_index)
        if self.device.type == "cpu":
            # torch.manual_seed formats a stack trace for each uninitialized accelerator.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _check_finite(self, output: Tensor) -> None:
        if not output.isfinite().all():
            raise DivergenceError(
                f"the model's outputs are not finite after epoch {len(self.history) + 1}; reduce "
                f"lr (currently {self.settings.lr}), or check the features for very large or "
                "missing values"
            )


def compute_stability_scores(environment_scores: dict[str, float]) -> dict[str, float]:
    """Returns the average score and the stability error, or nothing for under 2 environments."""
    if not environment_scores:
        return {}
    mean, deviation = compute_mean_std(list(environment_scores.values()))
    if deviation is None:
        return {}
    return {"average_score": mean, "stability_error": deviation}


def _copy_to_cpu(tensors: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _copy_to_cpu(value) if isinstance(value, dict) else value.to("cpu", copy=True)
        for name, value in tensors.items()
    }
