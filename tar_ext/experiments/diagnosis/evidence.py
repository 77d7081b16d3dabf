"""Reads the recorded results of benchmarks/shift_study.py, which the wheel contains."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tar_ext.metrics import compute_mean_margin
from tar_ext.settings import get_resource_directory

RESULTS_DIRECTORY = get_resource_directory("benchmarks") / "results"
STUDY_FILE_NAME = "shift_study.jsonl"
PROFILES_FILE_NAME = "shift_profiles.json"
INDUCTIVE_PREFIX = "inductive "
# An unfinished setting with fewer paired seeds is ignored.
MIN_SEEDS = 5


@dataclass(frozen=True)
class TaskProfile:
    """The properties of a task that select its evidence. Only training labels enter them.

    Attributes:
        homophily: `estimate_homophily` of the training labels on the training graph.
        unlabeled_fraction: the fraction of the training graph's nodes that are no training nodes.
        inductive: True if most target nodes are absent from the training graph.
    """

    homophily: float
    unlabeled_fraction: float
    inductive: bool


@dataclass(frozen=True)
class RecordedGain:
    """A method's test score minus ERM's, in one setting of the study.

    Attributes:
        setting: the data set and the shift, such as "photo/locality".
        mean: the mean over paired seeds.
        margin: the half-width of its 95 % confidence interval.
    """

    setting: str
    profile: TaskProfile
    method: str
    mean: float
    margin: float


def read_recorded_gains(directory: Path = RESULTS_DIRECTORY) -> list[RecordedGain]:
    """Returns the gains in the settings that have a profile, which are those on real graphs."""
    scores: defaultdict[tuple[str, bool, str], dict[int, float]] = defaultdict(dict)
    for line in (directory / STUDY_FILE_NAME).read_text().splitlines():
        record = json.loads(line)
        # The other variants are tuning runs and ablations.
        if record["variant"].removeprefix(INDUCTIVE_PREFIX) == record["method"]:
            is_inductive = record["variant"].startswith(INDUCTIVE_PREFIX)
            scores[record["setting"], is_inductive, record["method"]][record["seed"]] = record[
                "test"
            ]

    profiles = {}
    for content in json.loads((directory / PROFILES_FILE_NAME).read_text()):
        setting = content.pop("setting")
        profiles[setting, content["inductive"]] = TaskProfile(**content)

    gains = []
    for (setting, is_inductive, method), seed_scores in scores.items():
        profile = profiles.get((setting, is_inductive))
        erm_scores = scores.get((setting, is_inductive, "erm"), {})
        seeds = sorted(seed_scores.keys() & erm_scores.keys())
        if method == "erm" or profile is None or len(seeds) < MIN_SEEDS:
            continue
        mean, margin = compute_mean_margin([seed_scores[seed] - erm_scores[seed] for seed in seeds])
        assert margin is not None
        gains.append(RecordedGain(setting, profile, method, mean, margin))
    return gains
