"""Opens the runs of earlier formats, and trains them as the version that started them did.

A new key or default needs an entry in `_migrate_format_1`, which gives a stored file the value that
was implied when it was written, and one in `_restore_format_1` if it changes how a run trains.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from tar_ext.datasets import InteractionTask, NodeTask
from tar_ext.errors import InputError
from tar_ext.experiments.results import FORMAT, JsonObject, RunConfig
from tar_ext.experiments.settings import CommonSettings
from tar_ext.methods import TAR

FORMAT_1_DEFAULT_METHOD = "tar"
_FORMAT_1_DEFAULT_EPOCHS = 200
_FORMAT_1_TAR_OPTIONS = {"edge_drop", "feature_mask", "feature_swap", "neighbours"}


class NewerFormatError(InputError):
    """A file is from a later version. Unlike a corrupt file, it is never replaced."""


def check_format(content: Any, path: Path) -> None:
    """Raises `InputError` unless the `content` of the file `path` has a known format number."""
    stored_format = content.get("format") if isinstance(content, dict) else None
    if stored_format is None:
        raise InputError(f"{path} has no 'format' key, so it was not written by a run")
    if stored_format not in range(1, FORMAT + 1):
        raise NewerFormatError(
            f"{path} has format {stored_format}, but this version reads formats 1 to {FORMAT}; "
            "upgrade tar_ext"
        )


def migrate_content(content: JsonObject) -> JsonObject:
    """Returns the content of any file of a run, with the keys of the current `FORMAT`.

    The value of "format" is unchanged, because it determines how the run continues.
    """
    return _migrate_format_1(content) if content["format"] == 1 else content


def restore_stored_behavior[Task: NodeTask | InteractionTask](
    task: Task, settings: CommonSettings, stored_config: RunConfig
) -> tuple[Task, CommonSettings]:
    """Returns what `task` and `settings` meant to the version that wrote `stored_config`."""
    if stored_config.format == 1:
        settings = _restore_format_1(settings)
    return restore_stored_task(task, stored_config), settings


def restore_stored_task[Task: NodeTask | InteractionTask](
    task: Task, stored_config: RunConfig
) -> Task:
    """Returns what `task` meant to the version that wrote `stored_config`."""
    if stored_config.format == 1 and isinstance(task, NodeTask) and task.to_format_1 is not None:
        return cast(Task, task.to_format_1(task))
    return task


def _migrate_format_1(content: JsonObject) -> JsonObject:
    """It is idempotent, because a resumed run writes migrated content back."""
    if "scores" in content and "test" not in content["scores"]:  # result.json
        return {"undefined_scores": {"scores": ["test"]}} | content
    if "settings" not in content:  # any file but run.json and results.json
        return content
    has_users = "num_users" in content["data"]
    settings = content["settings"]
    if settings["method"].keys() >= _FORMAT_1_TAR_OPTIONS:
        settings = settings | {"method": {"donors": "all"} | settings["method"]}
    return content | {
        "task_type": "recommendation" if has_users else "node_classification",
        "settings": settings,
    }


def _restore_format_1(settings: CommonSettings) -> CommonSettings:
    if settings.epochs is None:
        settings = replace(settings, epochs=_FORMAT_1_DEFAULT_EPOCHS)
    if isinstance(settings.method, TAR):
        settings = replace(settings, method=replace(settings.method, donors="all"))
    return settings
