"""The hyperparameter values that a comparison tries. They are the same on every call."""

import itertools
import math
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import Field, fields, replace
from typing import Any

from tar_ext.experiments.settings import CommonSettings
from tar_ext.methods import Method

Hyperparameters = dict[str, Any]


def list_optimizer_values(
    candidates: Sequence[CommonSettings], trials: int, fixed: Collection[str] = ()
) -> list[Hyperparameters]:
    """Returns the optimizer's hyperparameters, which every one of `candidates` searches.

    The list starts with the candidates' own values, followed by the grid of the settings' `tunable`
    fields that are not in `fixed`. If `trials` is less than the size of that grid, a sample of the
    grid fills the list up to `trials` entries.
    """
    choices = {
        field.name: field.metadata["choices"] for field in _get_tunable_fields(candidates[0], fixed)
    }
    grid = [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]
    random.Random(0).shuffle(grid)
    own_values = _remove_duplicates(get_tunable_values(settings, fixed) for settings in candidates)
    optimizer_values = _remove_duplicates([*own_values, *grid])
    if trials >= len(grid):
        return optimizer_values
    return optimizer_values[: max(trials, len(own_values))]


def list_method_options(
    method: Method, trials: int, fixed: Collection[str] = ()
) -> list[Hyperparameters]:
    """Returns distinct values for those `tunable` fields of `method` that are not in `fixed`.

    A component is a field with an `off` value. Whatever `trials` is, the list has the method's own
    values, all components off, each component off, and each component as the only one that is not
    off. Random samples of the choices fill it up to `trials` entries.
    """
    tunable_fields = _get_tunable_fields(method, fixed)
    own_values = get_tunable_values(method, fixed)
    off_values = {
        field.name: field.metadata["off"]
        for field in tunable_fields
        if field.metadata.get("off") is not None
    }
    all_off = own_values | off_values
    one_off = [own_values | {name: off_values[name]} for name in off_values]
    one_on = [all_off | {name: own_values[name]} for name in off_values]
    options = _remove_duplicates([own_values, all_off, *one_off, *one_on])

    choices = {field.name: field.metadata["choices"] for field in tunable_fields}
    grid_size = math.prod(len(set(values)) for values in choices.values())
    rng = random.Random(0)
    samples: list[Hyperparameters] = []
    while len(options) < trials and len(samples) < grid_size:
        sample = {name: rng.choice(values) for name, values in choices.items()}
        if sample not in samples:
            samples.append(sample)
        if sample not in options:
            options.append(sample)
    return options


def get_tunable_values(
    instance: CommonSettings | Method, fixed: Collection[str] = ()
) -> Hyperparameters:
    """Returns the current values of those `tunable` fields that are not in `fixed`."""
    return {
        field.name: getattr(instance, field.name) for field in _get_tunable_fields(instance, fixed)
    }


def apply_hyperparameters(
    settings: CommonSettings, hyperparameters: Hyperparameters
) -> CommonSettings:
    """Returns a copy of `settings` with new values for its own fields and its method's."""
    method_fields = {field.name for field in fields(settings.method)}
    method_values = {}
    settings_values = {}
    for name, value in hyperparameters.items():
        if name in method_fields:
            method_values[name] = value
        else:
            settings_values[name] = value
    return replace(settings, method=replace(settings.method, **method_values), **settings_values)


def _get_tunable_fields(instance: CommonSettings | Method, fixed: Collection[str]) -> list[Field]:
    return [
        field
        for field in fields(instance)
        if "choices" in field.metadata and field.name not in fixed
    ]


def _remove_duplicates(entries: Iterable[Hyperparameters]) -> list[Hyperparameters]:
    distinct_entries = []
    for entry in entries:
        if entry not in distinct_entries:
            distinct_entries.append(entry)
    return distinct_entries
