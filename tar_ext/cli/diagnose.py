"""`tar-ext diagnose`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tar_ext.cli.flatten import flatten_options
from tar_ext.cli.options import DataOptions
from tar_ext.cli.shared import DetailsOption, JsonOption, print_json, print_splits, print_status
from tar_ext.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DiagnosisOptions:
    """The options of `diagnose` alone."""

    target: Annotated[
        Literal["test", "val", "unlabeled"],
        Option(help="The nodes that are compared with the training nodes."),
    ] = "test"
    plot: Annotated[bool, Option("--plot", help="Save diagnosis.png in the output directory.")] = (
        False
    )
    output_directory: Annotated[
        Path | None,
        Option(
            "--out",
            help="The output directory, which implies --plot. Default: one in runs/.",
        ),
    ] = None
    details: DetailsOption = False
    as_json: JsonOption = False


@flatten_options
def diagnose(data: DataOptions, options: DiagnosisOptions) -> None:
    """Report how the target nodes differ from the training nodes, and which method to try.

    Nothing is trained. The recommendation uses no labels but those of the training nodes.
    """
    from tar_ext.cli.data import load_task
    from tar_ext.datasets import NodeTask
    from tar_ext.experiments import diagnosis
    from tar_ext.experiments.split_summary import describe_splits

    task = load_task(data)
    if not isinstance(task, NodeTask):
        raise InputError(f"diagnose requires node classification, but {task.name} has interactions")
    report = diagnosis.diagnose(task, target=options.target)
    splits = describe_splits(task)

    if options.plot or options.output_directory is not None:
        directory = options.output_directory or Path("runs", f"diagnose-{task.name}-{task.shift}")
        print_status(f"saved {report.save_plot(directory / 'diagnosis.png')}")
    if options.as_json:
        print_json({"splits": splits} | report.to_json())
    else:
        print_splits(splits, as_json=False)
        print(report.format(options.details))
