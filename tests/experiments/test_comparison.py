from dataclasses import replace
from types import SimpleNamespace

import pytest
from scipy import stats

from tar_ext.errors import ConvergenceWarning, InputError
from tar_ext.experiments import Settings, compare, run, tuning
from tar_ext.experiments.search_space import apply_hyperparameters
from tar_ext.experiments.tuning import FIRST_TUNING_SEED
from tar_ext.methods import EERM, ERM, TAR, VREx
from tar_ext.models import Backbone

BASELINE = Settings(ERM(), Backbone(hidden=8, layers=2), epochs=3)
CANDIDATES = [BASELINE, replace(BASELINE, method=TAR()), replace(BASELINE, method=VREx())]


def get_test_scores(candidate):
    return [result["scores"]["test"] for result in candidate["seeds"]]


def test_compare_runs_best_trial_on_new_seeds_and_pairs_it_with_baseline(task):
    results = compare(task, CANDIDATES, trials=3, seeds=3)["methods"]

    assert list(results) == ["erm", "tar", "vrex"]
    for settings, candidate in zip(CANDIDATES, results.values(), strict=True):
        best_trial = dict(max(candidate["trials"], key=lambda trial: trial["score"]))
        best_score = best_trial.pop("score")
        best_settings = apply_hyperparameters(settings, best_trial)
        tuning_run = run(task, best_settings, first_seed=FIRST_TUNING_SEED, seeds=3)
        assert tuning_run["summary"]["scores"]["val"]["mean"] == pytest.approx(best_score)
        assert run(task, best_settings, seeds=3)["summary"] == candidate["summary"]

    assert "difference" not in results["erm"]
    for name in ("tar", "vrex"):
        paired_test = stats.ttest_rel(
            get_test_scores(results[name]), get_test_scores(results["erm"])
        )
        expected = paired_test.confidence_interval()
        difference = results[name]["difference"]
        assert difference["mean"] - difference["margin"] == pytest.approx(expected.low)
        assert difference["mean"] + difference["margin"] == pytest.approx(expected.high)


def test_compare_gives_every_method_the_same_optimizer_values(task):
    candidates = [replace(BASELINE, epochs=1), replace(BASELINE, method=TAR(), epochs=1, lr=0.5)]
    erm, tar = compare(task, candidates, trials=3, seeds=1)["methods"].values()

    def get_optimizer_values(candidate):
        return {(trial["lr"], trial["weight_decay"]) for trial in candidate["trials"]}

    assert get_optimizer_values(erm) == get_optimizer_values(tar) > {(0.01, 0), (0.5, 0)}
    options = {(trial["feature_swap"], trial["steps"]) for trial in tar["trials"]}
    assert options == {(0.7, 10), (0, 10), (0.7, 0), (0, 0)}


@pytest.mark.parametrize(("small_validation_size", "expected_count"), [(2000, 3), (10, 1)])
def test_compare_selects_on_several_seeds_if_validation_is_small(
    task, tmp_path, monkeypatch, small_validation_size, expected_count
):
    monkeypatch.setattr(tuning, "SMALL_VALIDATION_SIZE", small_validation_size)
    compare(task, [replace(BASELINE, epochs=1)], trials=2, seeds=1, folder=tmp_path)
    (final_run,) = (tmp_path / "final").iterdir()
    assert len(list((tmp_path / "tuning" / final_run.name).glob("seed-*"))) == expected_count


def test_compare_warns_about_unconverged_final_runs_only(task):
    with pytest.warns(ConvergenceWarning, match="erm: .* still rising .* 2 of 2 seeds") as caught:
        report = compare(task, [replace(BASELINE, epochs=1)], trials=2, seeds=2)
    assert [warning.category for warning in caught].count(ConvergenceWarning) == 1
    assert report["methods"]["erm"]["unconverged_seeds"] == [0, 1]


def test_compare_scores_trial_without_enough_memory_as_zero(task, monkeypatch):
    memory = SimpleNamespace(available=4 * 8 * 4 * 700**2)  # enough for 3 editors, but not for 5
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    report = compare(task, [replace(BASELINE, method=EERM(), epochs=1)], trials=6, seeds=1)
    trials = report["methods"]["eerm"]["trials"]
    assert {(trial["editors"], trial["score"] > 0) for trial in trials} == {(3, True), (5, False)}


def test_compare_tunes_without_test_labels(task):
    data = task.data.clone()
    data.y[data.test_mask | data.id_test_mask] = 0
    candidates = [replace(BASELINE, method=TAR())]
    expected = compare(task, candidates, trials=4, seeds=1)["methods"]["tar"]
    actual = compare(replace(task, data=data), candidates, trials=4, seeds=1)["methods"]["tar"]
    assert actual["trials"] == expected["trials"]
    assert actual["settings"] == expected["settings"]


def test_compare_resumes_after_timeouts_to_same_result(task, tmp_path):
    candidates = [replace(BASELINE, epochs=2)]
    expected = compare(task, candidates, trials=2, seeds=2)["methods"]

    # Each call times out after one epoch.
    for timeout_count in range(100):  # noqa: B007
        report = compare(task, candidates, trials=2, seeds=2, folder=tmp_path, seconds=0)
        if not report["unfinished"]:
            break

    assert timeout_count == 2 * len(list(tmp_path.rglob("result.json")))
    for name, candidate in expected.items():
        assert report["methods"][name]["trials"] == candidate["trials"]
        assert report["methods"][name]["summary"] == candidate["summary"]


def test_compare_names_candidates_with_same_method_by_model(task):
    candidates = [BASELINE, replace(BASELINE, model=replace(BASELINE.model, name="sgc"))]
    report = compare(task, candidates, trials=1, seeds=1)
    assert list(report["methods"]) == ["erm on gcn", "erm on sgc"]


@pytest.mark.parametrize("candidates", [[], [BASELINE, replace(BASELINE, lr=0.5)]])
def test_compare_without_distinct_candidates_raises(task, candidates):
    with pytest.raises(InputError, match="differ in their method or model"):
        compare(task, candidates)
