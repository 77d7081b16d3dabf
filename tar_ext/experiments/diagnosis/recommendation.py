"""Selects the method that the recorded results support for tasks like a given one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from tar_ext.experiments.diagnosis.evidence import RecordedGain, TaskProfile
from tar_ext.methods.diffusion.targets import FULL_HOMOPHILY

MIN_UNLABELED_FRACTION = 0.35
MIN_SETTINGS = 3
# The smallest difference of test scores that matters: one percentage point.
MIN_EFFECT = 0.01


@dataclass(frozen=True)
class MethodEvidence:
    """A method's recorded gains over ERM in the settings that are similar to a task.

    Attributes:
        mean_gain: the mean over `settings`.
        wins: the number of settings whose 95 % interval is above 0, with a gain of `MIN_EFFECT`.
        losses: the number whose interval is below 0, with a loss of `MIN_EFFECT`.
        supported: True if there are `MIN_SETTINGS` settings, at least half are wins, none is a
            loss, and `mean_gain` reaches `MIN_EFFECT`.
    """

    method: str
    mean_gain: float
    wins: int
    losses: int
    supported: bool
    settings: list[RecordedGain]


@dataclass(frozen=True)
class Recommendation:
    """The method to try first.

    Attributes:
        method: a value of `--method`, or None if the recorded results support none over ERM.
        case: the description of `profile` that the settings of `evidence` share.
        evidence: for each method that was recorded in such settings, from the largest mean gain.
    """

    method: str | None
    case: str
    profile: TaskProfile
    evidence: list[MethodEvidence]


def describe_case(profile: TaskProfile) -> str:
    """Returns one of eight descriptions. Two profiles are similar if theirs are equal."""
    homophily = "high" if profile.homophily >= FULL_HOMOPHILY else "low"
    quantity = "many" if profile.unlabeled_fraction >= MIN_UNLABELED_FRACTION else "few"
    presence = "absent from" if profile.inductive else "in"
    return (
        f"{homophily} homophily, {quantity} nodes without a training label, "
        f"target nodes {presence} the training graph"
    )


def recommend_method(profile: TaskProfile, gains: Sequence[RecordedGain]) -> Recommendation:
    case = describe_case(profile)
    gains_by_method = defaultdict(list)
    for gain in gains:
        if describe_case(gain.profile) == case:
            gains_by_method[gain.method].append(gain)
    evidence = [_summarize_gains(method, gains) for method, gains in gains_by_method.items()]
    evidence.sort(key=lambda summary: summary.mean_gain, reverse=True)
    method = _select_method([summary for summary in evidence if summary.supported])
    return Recommendation(method, case, profile, evidence)


def _summarize_gains(method: str, gains: list[RecordedGain]) -> MethodEvidence:
    mean_gain = fmean(gain.mean for gain in gains)
    wins = sum(gain.mean > max(gain.margin, MIN_EFFECT) for gain in gains)
    losses = sum(-gain.mean > max(gain.margin, MIN_EFFECT) for gain in gains)
    supported = (
        len(gains) >= MIN_SETTINGS
        and 2 * wins >= len(gains)
        and losses == 0
        and mean_gain >= MIN_EFFECT
    )
    return MethodEvidence(method, mean_gain, wins, losses, supported, gains)


def _select_method(candidates: list[MethodEvidence]) -> str | None:
    """Compares the candidates on the settings that all have, since gains vary most by setting."""
    if not candidates:
        return None
    shared_settings = set.intersection(
        *({gain.setting for gain in summary.settings} for summary in candidates)
    )

    def compute_shared_gain(summary: MethodEvidence) -> float:
        return sum(gain.mean for gain in summary.settings if gain.setting in shared_settings)

    return max(candidates, key=compute_shared_gain).method
