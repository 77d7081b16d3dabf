"""The results of runs and comparisons, and their JSON formats.

The keys that `to_json` writes are a file format, and their order enters the digests in default
directory names. Changing either requires a new `FORMAT` and a step in `migrations`.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from tar_ext.formatting import format_percent, format_signed_percent
from tar_ext.metrics import compute_mean_margin, compute_mean_std

FORMAT = 2
# A seed is unconverged if it reached the epoch limit, and its best epoch is in this last fraction.
UNCONVERGED_FRACTION = 0.2

JsonObject = dict[str, Any]
TaskTypeName = Literal["node_classification", "recommendation"]
# Maps a group, such as "scores" or "test_environments", to its scores by name.
ScoreGroups = dict[str, dict[str, float]]


@dataclass(frozen=True)
class ScoreStatistics:
    """A score's mean over seeds, and its sample standard deviation (None for one seed)."""

    mean: float
    deviation: float | None

    def format_percent(self) -> str:
        return format_percent(self.mean, self.deviation)

    def to_json(self) -> JsonObject:
        return {"mean": self.mean, "deviation": self.deviation}


Summary = dict[str, dict[str, ScoreStatistics]]


@dataclass(frozen=True)
class PairedDifference:
    """A mean difference, and the half-width of its 95 % confidence interval (None for one seed)."""

    mean: float
    margin: float | None

    def format_percent(self) -> str:
        return format_signed_percent(self.mean, self.margin)

    def to_json(self) -> JsonObject:
        return {"mean": self.mean, "margin": self.margin}


@dataclass(frozen=True)
class RunConfig:
    """Everything that determines a run's results, except the seed. Equal configs are one run.

    Attributes:
        task_type: the key in `task_types.TASK_TYPES`.
        data: the result of the task's `describe`, with JSON types only.
        settings: the result of the settings' `describe`, with JSON types only.
        world_size: the number of processes if it affects the results, else None.
        fingerprints: the digests of a custom "method" and a custom "model".
        format: the format in which the run was started, whose behavior it keeps.
    """

    task_type: TaskTypeName
    data: JsonObject
    settings: JsonObject
    world_size: int | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    @property
    def method_name(self) -> str:
        return self.settings["method"]["name"]

    @property
    def model_name(self) -> str:
        return self.settings["model"]["name"]

    def find_differences(self, requested: "RunConfig") -> list[str]:
        """Describes each value in which `requested` differs from this stored config."""
        if self.format == 1 and not self.fingerprints:  # `runs` verifies such code by training it
            requested = replace(requested, fingerprints={})
        differences = list(_find_differences(self.to_json(), requested.to_json()))
        # A changed option explains a changed fingerprint, so it comes first.
        return sorted(differences, key=lambda text: text.startswith("fingerprints"))

    def to_json(self) -> JsonObject:
        content: JsonObject = {
            "format": self.format,
            "task_type": self.task_type,
            "data": self.data,
            "settings": self.settings,
        }
        if self.fingerprints:
            content["fingerprints"] = self.fingerprints
        if self.world_size is not None:
            content["processes"] = self.world_size
        return content

    @classmethod
    def from_json(cls, content: JsonObject) -> Self:
        return cls(
            task_type=content["task_type"],
            data=content["data"],
            settings=content["settings"],
            world_size=content.get("processes"),
            fingerprints=content.get("fingerprints", {}),
            format=content["format"],
        )


@dataclass(frozen=True)
class SeedResult:
    """The result of one seed, which `result.json` stores.

    Attributes:
        best_epoch: the selected epoch, counted from 1.
        num_epochs: the number of epochs that were trained.
        seconds: the total duration of those epochs.
        score_groups: the scores at `best_epoch`.
        history: for the loss, the duration and each score, its value in every epoch. It is None in
            a comparison, which stores `num_epochs` instead.
        undefined_scores: by group, the names of the scores that the metric does not define, such
            as the ROC-AUC of one class. `score_groups` lacks them.
        format: the format in which the seed was finished.
    """

    seed: int
    device: str
    world_size: int
    best_epoch: int
    num_epochs: int
    seconds: float
    score_groups: ScoreGroups
    history: dict[str, list[float | None]] | None
    undefined_scores: dict[str, list[str]] = field(default_factory=dict)
    format: int = FORMAT

    @property
    def scores(self) -> dict[str, float]:
        """The main group of scores, which has one per split."""
        return self.score_groups["scores"]

    def to_json(self) -> JsonObject:
        content: JsonObject = {
            "format": self.format,
            "seed": self.seed,
            "device": self.device,
            "processes": self.world_size,
            "epoch": self.best_epoch,
            "seconds": self.seconds,
            **self.score_groups,
        }
        if self.undefined_scores:
            content["undefined_scores"] = self.undefined_scores
        if self.history is None:
            content["epochs"] = self.num_epochs
        else:
            content["history"] = self.history
        return content

    @classmethod
    def from_json(cls, content: JsonObject) -> Self:
        history = content.get("history")
        return cls(
            seed=content["seed"],
            device=content["device"],
            world_size=content["processes"],
            best_epoch=content["epoch"],
            num_epochs=content["epochs"] if history is None else len(history["loss"]),
            seconds=content["seconds"],
            score_groups={
                key: scores
                for key, scores in content.items()
                if key == "scores" or key.endswith("_environments")
            },
            history=history,
            undefined_scores=content.get("undefined_scores", {}),
            format=content["format"],
        )


@dataclass(frozen=True)
class RunResult:
    """The results of all finished seeds of a run, which `results.json` stores."""

    config: RunConfig
    seeds: list[SeedResult]
    directory: Path | None = None  # where the run was stored; not part of the JSON

    @property
    def unconverged_seeds(self) -> list[int]:
        """The seeds that reached the epoch limit while their validation score was still rising."""
        max_epochs = self.config.settings["epochs"]
        return [
            result.seed
            for result in self.seeds
            if result.num_epochs == max_epochs
            and result.best_epoch > (1 - UNCONVERGED_FRACTION) * max_epochs
        ]

    @property
    def undefined_scores(self) -> dict[str, list[str]]:
        """`SeedResult.undefined_scores`, which depends on the labels and not on the seed."""
        return self.seeds[-1].undefined_scores

    def get_seed(self, seed: int) -> SeedResult:
        return next(result for result in self.seeds if result.seed == seed)

    def summarize(self) -> Summary:
        return summarize_seeds(self.seeds)

    def to_json(self) -> JsonObject:
        summary = {
            group: {name: statistics.to_json() for name, statistics in scores.items()}
            for group, scores in self.summarize().items()
        }
        seeds = [result.to_json() for result in self.seeds]
        return self.config.to_json() | {
            "summary": summary,
            "seeds": seeds,
            "unconverged_seeds": self.unconverged_seeds,
            "undefined_scores": self.undefined_scores,
        }

    @classmethod
    def from_json(cls, content: JsonObject) -> Self:
        seeds = [SeedResult.from_json(result) for result in content["seeds"]]
        return cls(RunConfig.from_json(content), seeds)


@dataclass(frozen=True)
class TrialResult:
    """The hyperparameters of one tuning trial, and its mean validation score over its seeds."""

    hyperparameters: dict[str, Any]
    score: float

    def to_json(self) -> JsonObject:
        return self.hyperparameters | {"score": self.score}


@dataclass(frozen=True)
class CandidateResult:
    """The result of one tuned candidate.

    Attributes:
        run: the final run, with the best trial's hyperparameters and without histories.
        trials: empty if the search space or the budget allowed only one trial.
        difference: the test score minus the baseline's, if the candidate was compared with one.
    """

    run: RunResult
    trials: list[TrialResult]
    difference: PairedDifference | None = None

    def to_json(self) -> JsonObject:
        content = self.run.to_json() | {"trials": [trial.to_json() for trial in self.trials]}
        if self.difference is not None:
            content["difference"] = self.difference.to_json()
        return content


@dataclass(frozen=True)
class ComparisonResult:
    """The result of a comparison, which `comparison-DIGEST.json` stores.

    Attributes:
        name: that file's stem.
        data: the result of the task's `describe`.
        baseline: the name of the candidate that differences refer to.
        candidates: the finished candidates, by name.
        errors: for each candidate that could not be trained, the error message.
        unfinished: the names of the candidates that did not finish before the timeout.
    """

    name: str
    data: JsonObject
    baseline: str
    candidates: dict[str, CandidateResult]
    errors: dict[str, str]
    unfinished: list[str]

    def to_json(self) -> JsonObject:
        return {
            "format": FORMAT,
            "data": self.data,
            "baseline": self.baseline,
            "name": self.name,
            "methods": {name: result.to_json() for name, result in self.candidates.items()},
            "refused": self.errors,
            "unfinished": self.unfinished,
        }


def compute_digest(content: Any) -> str:
    """Returns 8 hexadecimal digits that identify JSON-serializable `content`."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]


def summarize_seeds(results: Sequence[SeedResult]) -> Summary:
    """Returns the statistics of each score over `results`, by group and name."""
    summary: Summary = {}
    for group, scores in results[0].score_groups.items():
        summary[group] = {}
        for name in scores:
            # A seed of an earlier format lacks the scores that were added later.
            if any(name not in result.score_groups.get(group, {}) for result in results):
                continue
            values = [result.score_groups[group][name] for result in results]
            mean, deviation = compute_mean_std(values)
            summary[group][name] = ScoreStatistics(mean, deviation)
    return summary


def compute_paired_difference(
    results: Sequence[SeedResult], baseline_results: Sequence[SeedResult], score_name: str
) -> PairedDifference:
    """Subtracts the baseline's score for each seed that both have, and applies Student's t."""
    baseline_scores = {result.seed: result.scores[score_name] for result in baseline_results}
    differences = [
        result.scores[score_name] - baseline_scores[result.seed]
        for result in results
        if result.seed in baseline_scores
    ]
    mean, margin = compute_mean_margin(differences)
    return PairedDifference(mean, margin)


def _find_differences(stored: JsonObject, requested: JsonObject, prefix: str = "") -> Iterator[str]:
    for key in sorted(stored.keys() | requested.keys()):
        stored_value = stored.get(key)
        requested_value = requested.get(key)
        if isinstance(stored_value, dict) and isinstance(requested_value, dict):
            yield from _find_differences(stored_value, requested_value, f"{prefix}{key}.")
        elif stored_value == requested_value:
            continue
        elif prefix == "fingerprints.":
            yield f"{prefix}{key}: the code or the values of the custom {key} have changed"
        else:
            yield f"{prefix}{key}: stored {stored_value!r}, requested {requested_value!r}"
