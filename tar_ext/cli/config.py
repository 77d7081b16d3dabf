"""Converts the command's options into methods and settings."""

import dataclasses
import json
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tar_ext.cli.options import ModelOptions, TrainingOptions
from tar_ext.errors import InputError
from tar_ext.experiments.identity import get_default_directory
from tar_ext.experiments.migrations import FORMAT_1_DEFAULT_METHOD
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.experiments.settings import CommonSettings
from tar_ext.experiments.task_types import Task, get_preset_settings, get_task_type
from tar_ext.methods import METHODS, Method


def create_settings(
    task: Task, method_names: Sequence[str], model: ModelOptions, training: TrainingOptions
) -> list[CommonSettings]:
    """Returns the settings for each method. An `--option` applies to every method that has it."""
    method_classes = [_resolve_method(name) for name in method_names]
    raw_values = _split_method_options(training)
    known_names = [
        field.name for method_class in method_classes for field in dataclasses.fields(method_class)
    ]
    unknown_names = raw_values.keys() - known_names
    if unknown_names:
        option_name = min(unknown_names)
        other_methods = [
            name
            for name, method_class in METHODS.items()
            if option_name in method_class.__dataclass_fields__
        ]
        hint = f". It applies to --method {' or '.join(other_methods)}" if other_methods else ""
        raise InputError(
            f"unknown option {option_name!r} for method {' or '.join(method_names)}; "
            f"available options: {', '.join(dict.fromkeys(known_names)) or 'none'}{hint}"
        )
    overrides = _get_overrides(model, training)
    return [
        get_preset_settings(task, _create_method(method_class, raw_values), **overrides)
        for method_class in method_classes
    ]


def get_default_method(
    task: Task, model: ModelOptions, training: TrainingOptions, output_directory: Path | None
) -> str:
    """Returns the default method, or that of format 1 if the same command started such a run."""
    default_method = get_task_type(task).default_method
    if output_directory is None:
        try:
            (settings,) = create_settings(task, [FORMAT_1_DEFAULT_METHOD], model, training)
        except InputError:  # the task or an option does not apply to that method
            return default_method
        output_directory = get_default_directory(task, settings)
    directory = RunDirectory(output_directory)
    if directory.has_config():
        config = directory.read_config()
        if config.format == 1 and config.method_name == FORMAT_1_DEFAULT_METHOD:
            return FORMAT_1_DEFAULT_METHOD
    return default_method


def get_fixed_names(model: ModelOptions, training: TrainingOptions) -> set[str]:
    """Returns the names of the options that the user passed, which are excluded from tuning."""
    return {*_split_method_options(training), *_get_overrides(model, training)}


def _get_overrides(model: ModelOptions, training: TrainingOptions) -> dict[str, Any]:
    values = dataclasses.asdict(model) | dataclasses.asdict(training)
    del values["option"]
    values["fanout"] = tuple(training.fanout) if training.fanout else None
    return {name: value for name, value in values.items() if value is not None}


def _split_method_options(training: TrainingOptions) -> dict[str, str]:
    """Returns the unparsed VALUE of each `--option NAME=VALUE`, by field name."""
    raw_values = {}
    for option in training.option or ():
        name, _, raw_value = option.partition("=")
        raw_values[name.replace("-", "_")] = raw_value
    return raw_values


def _resolve_method(name: str) -> type[Method]:
    """Returns a built-in method's class, or imports one that is named as `module:Class`."""
    if ":" not in name:
        if name not in METHODS:
            raise InputError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
        return METHODS[name]
    sys.path.append(os.getcwd())
    try:
        method_class = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"method {name} cannot be imported: {error}") from None
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(f"method {name} is not a subclass of tar_ext.methods.Method")
    return method_class


def _create_method(method_class: type[Method], raw_values: dict[str, str]) -> Method:
    values = {}
    for name, default in dataclasses.asdict(method_class()).items():
        if name not in raw_values:
            continue
        try:
            values[name] = _parse_option_value(raw_values[name], default)
        except (ValueError, KeyError):
            example = json.dumps(1 if default is None else default).strip("[]")
            raise InputError(
                f"--option {name}={raw_values[name]} cannot be parsed; expected a value such as "
                f"{name}={example}"
            ) from None
    return method_class(**values)


def _parse_option_value(raw_value: str, default: Any) -> Any:
    """Parses `raw_value` as the type of `default`. An option that defaults to None is an int."""
    if default is None:
        return int(raw_value)
    if isinstance(default, bool):
        return {"true": True, "false": False}[raw_value.lower()]
    if isinstance(default, tuple):
        return tuple(float(element) for element in raw_value.split(","))
    return type(default)(raw_value)
