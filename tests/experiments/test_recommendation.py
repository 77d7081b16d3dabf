"""The rule that recommends a method, on constructed results and on the recorded ones."""

import json
from dataclasses import asdict, replace
from statistics import fmean

import pytest
from scipy import stats

from shift_study import SETTINGS
from tar_ext.experiments import diagnose
from tar_ext.experiments.diagnosis.evidence import (
    PROFILES_FILE_NAME,
    RESULTS_DIRECTORY,
    STUDY_FILE_NAME,
    RecordedGain,
    TaskProfile,
    read_recorded_gains,
)
from tar_ext.experiments.diagnosis.recommendation import recommend_method
from tar_ext.methods import METHODS

PROFILE = TaskProfile(homophily=0.7, unlabeled_fraction=0.9, inductive=False)


def create_gains(method, points, margin=1):
    return [
        RecordedGain(f"graph-{index}/shift", PROFILE, method, mean / 100, margin / 100)
        for index, mean in enumerate(points)
    ]


@pytest.mark.parametrize(
    ("points", "margin", "expected"),
    [
        ([4, 3, -0.5], 1, "diffusion"),
        ([4, 3], 1, None),  # too few settings
        ([9, 9, -2], 1, None),  # a loss
        ([9, 0, 0], 1, None),  # too few wins
        ([4, 4, 4], 5, None),  # within the noise
        ([0.5, 0.5, 0.5], 0.1, None),  # significant, but too small
    ],
)
def test_recommend_method_requires_consistent_gains(points, margin, expected):
    assert recommend_method(PROFILE, create_gains("diffusion", points, margin)).method == expected


@pytest.mark.parametrize(
    "change", [{"homophily": 0.4}, {"unlabeled_fraction": 0.2}, {"inductive": True}]
)
def test_recommend_method_ignores_other_cases(change):
    recommendation = recommend_method(replace(PROFILE, **change), create_gains("tar", [4, 4, 4]))
    assert (recommendation.method, recommendation.evidence) == (None, [])


def test_recommend_method_compares_methods_on_shared_settings():
    gains = create_gains("propagation", [2, 2, 2, 20]) + create_gains("diffusion", [3, 3, 3])
    assert recommend_method(PROFILE, gains).method == "diffusion"


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([4, 3, 2], "Recommended method: diffusion."),
        ([4, 3, -2], "Recommended method: none. No method reliably beat ERM"),
        ([4], "Recommended method: none. Too few results"),
    ],
)
def test_report_states_recommendation(task, points, expected):
    recommendation = recommend_method(PROFILE, create_gains("diffusion", points))
    text = replace(diagnose(task), recommendation=recommendation).format(details=True)
    assert expected in text
    assert "| graph-0/shift | +4.0 ± 1.0" in text


def test_read_recorded_gains_pairs_finished_seeds(tmp_path):
    erm_scores = [0.5, 0.6, 0.7, 0.6, 0.5]
    diffusion_scores = [0.55, 0.62, 0.71, 0.66, 0.5]
    variants = [
        ("erm", "erm", erm_scores),
        ("diffusion", "diffusion", diffusion_scores),
        ("no targets", "diffusion", [0.0] * 5),
        ("propagation", "propagation", [1.0] * 4),
        ("inductive diffusion", "diffusion", [1.0] * 5),
    ]
    records = [
        {"setting": "a/b", "variant": variant, "method": method, "seed": seed, "test": score}
        for variant, method, scores in variants
        for seed, score in enumerate(scores)
    ]
    records.append({"setting": "a/b", "variant": "tuning", "method": "erm", "seed": 100})
    (tmp_path / STUDY_FILE_NAME).write_text("\n".join(map(json.dumps, records)))
    (tmp_path / PROFILES_FILE_NAME).write_text(json.dumps([{"setting": "a/b"} | asdict(PROFILE)]))

    (gain,) = read_recorded_gains(tmp_path)

    expected = stats.ttest_rel(diffusion_scores, erm_scores).confidence_interval()
    assert (gain.setting, gain.profile, gain.method) == ("a/b", PROFILE, "diffusion")
    assert (gain.mean - gain.margin, gain.mean + gain.margin) == pytest.approx(tuple(expected))


def test_every_real_setting_has_profiles():
    """If this fails, run benchmarks/shift_profiles.py."""
    profiles = json.loads((RESULTS_DIRECTORY / PROFILES_FILE_NAME).read_text())
    names = [name for name, setting in SETTINGS.items() if setting.group != "controlled"]
    expected = {(name, inductive) for name in names for inductive in (False, True)}
    assert {(profile["setting"], profile["inductive"]) for profile in profiles} == expected


@pytest.fixture(scope="module")
def recorded_gains():
    gains = read_recorded_gains()
    if all(recommend_method(gain.profile, gains).method is None for gain in gains):
        pytest.skip(f"{STUDY_FILE_NAME} supports no method in any case")
    return gains


def test_recommended_method_loses_in_no_recorded_setting(recorded_gains):
    recommended_gains = [
        gain
        for gain in recorded_gains
        if recommend_method(gain.profile, recorded_gains).method == gain.method
    ]
    assert recommended_gains
    for gain in recommended_gains:
        assert gain.method in METHODS
        assert gain.mean > -0.01 or gain.mean + gain.margin > 0, gain


def test_recommendation_gains_on_held_out_graphs(recorded_gains):
    """Each graph gets the recommendation that the results of the other graphs give."""

    def get_graph_name(gain):
        return gain.setting.partition("/")[0]

    realized_gains = []
    for gain in recorded_gains:
        other_gains = [x for x in recorded_gains if get_graph_name(x) != get_graph_name(gain)]
        if recommend_method(gain.profile, other_gains).method == gain.method:
            realized_gains.append(gain.mean)
    assert realized_gains, "every recommendation depends on the results of its own graph"
    assert fmean(realized_gains) > 0.01
