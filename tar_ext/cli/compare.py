"""`tar-ext compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from tar_ext.cli.flatten import flatten_options
from tar_ext.cli.options import METHOD_NAMES, DataOptions, ModelOptions, TrainingOptions
from tar_ext.cli.shared import (
    DeviceOption,
    JsonOption,
    choose_device,
    print_json,
    print_splits,
    print_status,
)


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions:
    """The options of `compare` alone."""

    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            help=f"Repeatable: {METHOD_NAMES} Default: diffusion, propagation, self-training "
            "and tar; for "
            "interactions stable.",
        ),
    ] = None
    trials: Annotated[
        int,
        Option(
            help="The number of optimizer settings, and of option values per method; 1 disables "
            "tuning. Each component of a method is also tried turned off."
        ),
    ] = 12
    seeds: Annotated[int, Option(help="The number of seeds for each method's best trial.")] = 5
    minutes: Annotated[
        float | None, Option(min=0, help="A timeout, which is checked after each epoch.")
    ] = None
    device: DeviceOption = "auto"
    output_directory: Annotated[
        Path | None,
        Option("--out", help="The output directory. Default: one in runs/, named after the data."),
    ] = None
    as_json: JsonOption = False


@flatten_options
def compare(
    data: DataOptions, model: ModelOptions, training: TrainingOptions, options: ComparisonOptions
) -> None:
    """Tune methods over the same optimizer settings, and compare them with ERM on new seeds.

    Options that you pass are not tuned. Repeating the command resumes the comparison.
    """
    from tar_ext.cli.config import create_settings, get_fixed_names
    from tar_ext.cli.data import load_task
    from tar_ext.datasets import NodeTask
    from tar_ext.experiments import describe_splits
    from tar_ext.experiments.comparison import compare_candidates
    from tar_ext.experiments.evaluation import evaluate_runs
    from tar_ext.experiments.evaluation.text import format_method_evaluations
    from tar_ext.experiments.plots import plot_comparison, save_figure
    from tar_ext.experiments.reports import format_comparison_report
    from tar_ext.experiments.task_types import get_task_type

    device = choose_device(options.device)
    task = load_task(data)
    compared_methods = options.methods or get_task_type(task).default_compared_methods
    method_names = list(dict.fromkeys(["erm", *compared_methods]))
    default_directory = Path("runs", f"compare-{task.name}-{task.shift}")
    output_directory = (options.output_directory or default_directory).expanduser()
    candidates = create_settings(task, method_names, model, training)
    splits = describe_splits(task)
    print_splits(splits, options.as_json)

    comparison = compare_candidates(
        task,
        candidates,
        trials=options.trials,
        seeds=options.seeds,
        fixed=get_fixed_names(model, training),
        device=device,
        output_directory=output_directory,
        timeout_seconds=None if options.minutes is None else 60 * options.minutes,
        log=print_status,
    )

    if comparison.candidates:
        path = save_figure(plot_comparison(comparison), output_directory / f"{comparison.name}.png")
        print_status(f"saved {path}")
    runs = {name: candidate.run for name, candidate in comparison.candidates.items()}
    evaluations = evaluate_runs(task, runs) if isinstance(task, NodeTask) else {}
    if options.as_json:
        content = comparison.to_json()
        for name, evaluation in evaluations.items():
            content["methods"][name]["evaluation"] = evaluation.to_json()
        print_json(content | {"folder": str(output_directory), "splits": splits})
    else:
        print(format_comparison_report(comparison))
        if evaluations:
            print(f"\n{format_method_evaluations(evaluations)}")
