"""`tar-ext train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from tar_ext.cli.flatten import flatten_options
from tar_ext.cli.options import METHOD_NAMES, DataOptions, ModelOptions, TrainingOptions
from tar_ext.cli.shared import (
    DetailsOption,
    DeviceOption,
    JsonOption,
    choose_device,
    print_json,
    print_splits,
    print_status,
)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of `train` alone."""

    method: Annotated[
        str | None, Option(help=f"{METHOD_NAMES} Default: diffusion; for interactions erm.")
    ] = None
    seeds: Annotated[int, Option(help="The number of seeds to train.")] = 1
    device: DeviceOption = "auto"
    output_directory: Annotated[
        Path | None,
        Option("--out", help="The run directory. Default: one in runs/, named after the settings."),
    ] = None
    plot: Annotated[
        bool, Option("--plot", help="Save plots of the training and its scores in the directory.")
    ] = False
    details: DetailsOption = False
    as_json: JsonOption = False


@flatten_options
def train(
    data: DataOptions, model: ModelOptions, training: TrainingOptions, options: RunOptions
) -> None:
    """Train on a benchmark or on your own data. Repeating the command resumes its run.

    For graphs, omitted model and optimizer options default to those of the data set's paper.
    """
    from tar_ext import distributed
    from tar_ext.cli.config import create_settings, get_default_method
    from tar_ext.cli.data import load_task
    from tar_ext.datasets import NodeTask
    from tar_ext.experiments import describe_splits
    from tar_ext.experiments.evaluation import evaluate_runs
    from tar_ext.experiments.identity import get_default_directory
    from tar_ext.experiments.migrations import restore_stored_task
    from tar_ext.experiments.run_directory import RunDirectory
    from tar_ext.experiments.runs import train_seeds, warn_if_unconverged
    from tar_ext.experiments.task_types import get_task_type

    device = choose_device(options.device)
    task = load_task(data)
    method_name = options.method or get_default_method(
        task, model, training, options.output_directory
    )
    (settings,) = create_settings(task, [method_name], model, training)

    with distributed.init_distributed(device) as local_device:
        directory = RunDirectory(options.output_directory or get_default_directory(task, settings))
        is_rank_zero = distributed.get_rank() == 0
        if is_rank_zero:
            trained_task = task
            if directory.has_config():
                trained_task = restore_stored_task(task, directory.read_config())
            splits = describe_splits(trained_task)
            print_splits(splits, options.as_json)
            print_status(f"{'resuming' if directory.has_config() else 'starting'} {directory.path}")
        result = train_seeds(
            task,
            settings,
            seeds=options.seeds,
            device=local_device,
            output_directory=directory.path,
        )
    if not is_rank_zero:
        return

    warn_if_unconverged(method_name, result)
    evaluation = None
    if isinstance(trained_task, NodeTask) and trained_task.data.test_mask.any():
        evaluation = evaluate_runs(trained_task, {method_name: result})[method_name]
    if options.plot:
        from tar_ext.experiments.plots import save_run_plots

        paths = save_run_plots(trained_task, result, directory)
        if evaluation is not None:
            paths.append(evaluation.save_plot(directory.path / "evaluation.png"))
        for path in paths:
            print_status(f"saved {path}")
    if options.as_json:
        content = result.to_json() | {"folder": str(directory.path), "splits": splits}
        if evaluation is not None:
            content["evaluation"] = evaluation.to_json()
        print_json(content)
    else:
        print(get_task_type(task).format_report(result))
        if evaluation is not None:
            print(f"\n{evaluation.format(options.details)}")
