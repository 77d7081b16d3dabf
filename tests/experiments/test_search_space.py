import itertools
from dataclasses import dataclass

import pytest

from tar_ext.experiments import Settings, run
from tar_ext.experiments.search_space import (
    apply_hyperparameters,
    list_method_options,
    list_optimizer_values,
)
from tar_ext.methods import ERM, METHODS, PaperTAR, tunable
from tar_ext.models import Backbone

OPTIMIZER_GRID = set(itertools.product((0.001, 0.003, 0.01, 0.03), (0.0, 5e-5, 5e-4)))


def get_value_tuples(trials, *names):
    return {tuple(trial[name] for name in names) for trial in trials}


def test_list_optimizer_values_adds_own_values_to_full_grid():
    values = list_optimizer_values([Settings(), Settings(lr=0.005)], trials=12)
    assert len(values) == 13
    assert get_value_tuples(values, "lr", "weight_decay") == OPTIMIZER_GRID | {(0.005, 0.0)}


def test_list_optimizer_values_omits_fixed_fields():
    values = list_optimizer_values([Settings(lr=0.5)], trials=2, fixed=["lr"])
    assert [list(value) for value in values] == [["weight_decay"]] * 2


@pytest.mark.parametrize("method_class", METHODS.values(), ids=METHODS)
def test_list_method_options_returns_distinct_valid_options(method_class):
    settings = Settings(method_class())
    options = list_method_options(settings.method, trials=12)
    trials = [apply_hyperparameters(settings, values) for values in options]
    assert trials[0] == settings
    assert len({repr(trial) for trial in trials}) == len(trials)


def test_list_method_options_turns_off_every_subset_of_three_components():
    options = list_method_options(PaperTAR(), trials=2)
    expected = set(itertools.product((0, 0.2), (0, 0.2), (0, 10)))
    assert get_value_tuples(options, "edge_drop", "feature_mask", "steps") == expected


def test_list_method_options_uses_declared_off_value_and_stops_at_grid_size():
    @dataclass
    class Power(ERM):
        exponent: float = tunable(4.0, (2.0, 3.0), off=1.0)

    exponents = [options["exponent"] for options in list_method_options(Power(), trials=100)]
    assert exponents[:2] == [4.0, 1.0]
    assert sorted(exponents) == [1.0, 2.0, 3.0, 4.0]


@pytest.mark.parametrize(
    "name", ["tar", "tar-paper", "irm", "vrex", "kl-dro", "coral", "dann", "flood", "gnm"]
)
def test_method_with_all_components_off_has_loss_of_erm(task, name):
    def get_losses(settings):
        return run(task, settings)["seeds"][0]["history"]["loss"]

    model = Backbone(hidden=8, layers=2, dropout=0.0)
    settings = Settings(METHODS[name](), model, epochs=1)
    all_off = list_method_options(settings.method, trials=2)[1]
    actual = get_losses(apply_hyperparameters(settings, all_off))
    expected = get_losses(Settings(ERM(), model, epochs=1))
    assert actual == pytest.approx(expected, rel=1e-4)
