"""The default settings of each benchmark protocol, which the command's options override."""

from dataclasses import fields, replace
from typing import Any

from tar_ext.datasets import InteractionTask, NodeTask
from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.experiments.settings import RankingSettings, Settings
from tar_ext.graph.sampling import SAMPLERS, RandomWalks
from tar_ext.methods import Method, Stable
from tar_ext.models import Backbone, RecommenderBackbone

_TWO_LAYER_BACKBONE = Backbone(layers=2, input_dropout=0.1, classifier=False)

# From "Stable Prediction on Graphs", by data set. Other data sets use the TAR paper's defaults.
_BIASED_SELECTION_PRESETS = {
    "citeseer": Settings(
        model=replace(_TWO_LAYER_BACKBONE, hidden=64, heads=8, dropout=0.6),
        lr=0.005,
        weight_decay=5e-4,
    ),
    "arxiv-label": Settings(
        model=replace(_TWO_LAYER_BACKBONE, hidden=250, dropout=0.75), lr=0.002, epochs=1000
    ),
}

# GOOD's mini-batch protocol, by the first word of the data set's name. Others use Twitch's.
_RANDOM_WALK_PRESETS = {
    "cbas": Settings(sampler=RandomWalks(1000), epochs=200, lr=0.003),
    "webkb": Settings(sampler=RandomWalks(4096), epochs=100, lr=0.001),
    "twitch": Settings(sampler=RandomWalks(2048), epochs=100, lr=0.001),
    "cora": Settings(sampler=RandomWalks(4096), epochs=100, lr=0.001),
    "arxiv": Settings(sampler=RandomWalks(4096, batches=100), epochs=100, lr=0.001),
}

# Selected on the validation interactions of MovieLens-100K; see docs/results.md.
_RECOMMENDER_LEARNING_RATES = {"lightgcn": 0.01, "ngcf": 0.001, "stable": 0.003}


def get_node_preset(task: NodeTask, method: Method, overrides: dict[str, Any]) -> Settings:
    """Implements `task_types.get_preset_settings` for node classification."""
    field_overrides = dict(overrides)
    model_name = field_overrides.pop("model", method.default_model)
    preset = _get_protocol_settings(task, field_overrides.pop("sampler", None))
    if model_name == "polynormer":
        preset = replace(preset, model=Backbone(hidden=512, layers=5), lr=0.001)

    model = _apply_overrides(preset.model, field_overrides | {"name": model_name})
    sampler = None if preset.sampler is None else _apply_overrides(preset.sampler, field_overrides)
    settings = replace(preset, method=method, model=model, sampler=sampler)
    settings = _apply_overrides(settings, field_overrides)
    _check_overrides_apply(field_overrides, [settings, model, sampler])
    return settings


def get_ranking_preset(
    task: InteractionTask, method: Method, overrides: dict[str, Any]
) -> RankingSettings:
    """Implements `task_types.get_preset_settings` for recommendation."""
    field_overrides = dict(overrides)
    default_model_name = "stable" if isinstance(method, Stable) else "lightgcn"
    model_name = field_overrides.pop("model", default_model_name)

    model = _apply_overrides(RecommenderBackbone(model_name), field_overrides)
    settings = RankingSettings(method, model, lr=_RECOMMENDER_LEARNING_RATES[model_name])
    settings = _apply_overrides(settings, field_overrides)
    _check_overrides_apply(field_overrides, [settings, model])
    return settings


def _get_protocol_settings(task: NodeTask, sampler_name: str | None) -> Settings:
    if sampler_name is not None and sampler_name not in SAMPLERS:
        raise InputError(f"unknown sampler {sampler_name!r}; choose {' or '.join(SAMPLERS)}")
    if task.test_environments and task.name in _BIASED_SELECTION_PRESETS:
        settings = _BIASED_SELECTION_PRESETS[task.name]
    elif sampler_name == RandomWalks.name:
        family = task.name.partition("-")[0]
        return _RANDOM_WALK_PRESETS.get(family, _RANDOM_WALK_PRESETS["twitch"])
    else:
        settings = Settings()
    if sampler_name is None:
        return settings
    return replace(settings, sampler=SAMPLERS[sampler_name]())


def _apply_overrides(instance: Any, overrides: dict[str, Any]) -> Any:
    """Returns a copy of the dataclass `instance` with those `overrides` that are its fields."""
    names = [field.name for field in fields(instance) if field.name in overrides]
    return replace(instance, **{name: overrides[name] for name in names})


def _check_overrides_apply(overrides: dict[str, Any], instances: list[Any]) -> None:
    unused_names = set(overrides)
    for instance in instances:
        if instance is not None:
            unused_names -= {field.name for field in fields(instance)}
    if unused_names:
        raise ConfigError(
            Parameter(min(unused_names)), " does not apply to this data, model and sampler; omit it"
        )
