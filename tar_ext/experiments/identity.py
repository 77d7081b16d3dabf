"""Decides whether a stored run is the one that was requested, and names run directories."""

import glob
import json
import math
from pathlib import Path

import torch

from tar_ext import distributed
from tar_ext.datasets import NodeTask
from tar_ext.errors import InputError
from tar_ext.experiments.fingerprint import compute_method_fingerprint, compute_model_fingerprint
from tar_ext.experiments.migrations import restore_stored_behavior
from tar_ext.experiments.results import FORMAT, RunConfig, compute_digest
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.experiments.settings import CommonSettings
from tar_ext.experiments.task_types import Task, create_trainer, get_task_type

# Allows for the rounding of other CPUs.
_FIRST_LOSS_TOLERANCE = 1e-3


def get_run_config(
    task: Task, settings: CommonSettings, stored_config: RunConfig | None = None
) -> RunConfig:
    """Returns the config of a new run, or one in the format of `stored_config`."""
    world_size = distributed.get_world_size()
    # Under data parallelism the effective batch size is proportional to the world size.
    depends_on_world_size = world_size > 1 and settings.is_data_parallel
    fingerprints = {}
    method_fingerprint = compute_method_fingerprint(settings.method)
    if method_fingerprint is not None:
        fingerprints["method"] = method_fingerprint
    if callable(settings.model):
        fingerprints["model"] = compute_model_fingerprint(settings.model)
    run_format = FORMAT if stored_config is None else stored_config.format
    data = task.describe()
    if isinstance(task, NodeTask) and task.schema is not None and run_format > 1:
        data["schema_digest"] = compute_digest(task.schema.to_json())
    # The JSON round trip converts tuples to lists, so that the config equals a stored one.
    return RunConfig(
        task_type=get_task_type(task).name,
        data=json.loads(json.dumps(data)),
        settings=json.loads(json.dumps(settings.describe())),
        world_size=world_size if depends_on_world_size else None,
        fingerprints=fingerprints,
        format=run_format,
    )


def get_directory_name(task: Task, settings: CommonSettings) -> str:
    """Returns a name that ends with a digest of the run's config."""
    config = get_run_config(task, settings)
    digest = compute_digest(config.to_json())
    return f"{task.name}-{task.shift}-{config.method_name}-{config.model_name}-{digest}"


def get_default_directory(task: Task, settings: CommonSettings) -> Path:
    """Returns the run's path under `runs/`, which may have been started in an earlier format."""
    path = Path("runs", get_directory_name(task, settings))
    if path.exists():
        return path
    name_prefix = path.name.rpartition("-")[0]
    for other_path in sorted(path.parent.glob(f"{glob.escape(name_prefix)}-*")):
        try:
            stored_config = RunDirectory(other_path).read_config()
        except (InputError, OSError):
            continue
        if stored_config.format < FORMAT:
            stored_task, stored_settings = restore_stored_behavior(task, settings, stored_config)
            config = get_run_config(stored_task, stored_settings, stored_config)
            if not stored_config.find_differences(config):
                return other_path
    return path


def verify_format_1_code(
    task: Task,
    settings: CommonSettings,
    config: RunConfig,
    directory: RunDirectory | None,
) -> None:
    """Checks the custom code of the run in `directory`, which is None except on rank 0.

    Format 1 has no fingerprints. Custom code is accepted if it reproduces the loss of the first
    epoch, and its fingerprints are then stored. The loss is compared for a single process on a
    CPU only, because the random numbers depend on the device.

    Raises:
        FileExistsError: the loss differs.
    """
    if directory is None or not config.fingerprints or directory.read_config().fingerprints:
        return
    first_loss = directory.find_first_cpu_loss()
    if first_loss is not None and distributed.get_world_size() == 1:
        seed, stored_loss = first_loss
        loss = create_trainer(task, settings, seed, torch.device("cpu")).train_epoch(1)
        if not math.isclose(loss, stored_loss, rel_tol=_FIRST_LOSS_TOLERANCE):
            raise FileExistsError(
                f"{directory.path} holds another run (the first loss of seed {seed} was "
                f"{stored_loss:.6g}, but the custom code now gives {loss:.6g}); choose "
                "another directory"
            )
    directory.write_config(config)
