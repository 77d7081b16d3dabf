"""`tar-ext bench`."""

import importlib
import json
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

import typer

from tar_ext import settings
from tar_ext.cli.shared import DeviceOption, JsonOption, choose_device, print_json
from tar_ext.formatting import format_table

_SUITES_PACKAGE = "tar_ext_benchmark_suites"
_TABLE_HEADER = [
    "workload",
    "case",
    "implementation",
    "median ms",
    "20 to 80 %",
    "peak MB",
    "vs best baseline",
]


def bench(
    suite: Annotated[
        Literal[
            "flow", "step", "spmm", "attention", "convert", "diffusion", "recommender", "scale"
        ],
        typer.Argument(help="The benchmark suite to run."),
    ] = "flow",
    workload: Annotated[
        list[str] | None, typer.Option(help="A graph to run on; repeatable. Default: all.")
    ] = None,
    case: Annotated[
        list[str] | None, typer.Option(help="Part of a case's name; repeatable. Default: all.")
    ] = None,
    device: DeviceOption = "auto",
    seconds: Annotated[
        float, typer.Option(min=0, help="Measurement time per implementation.")
    ] = 1.0,
    compiled: Annotated[bool, typer.Option(help="Include the torch.compile baselines.")] = True,
    out: Annotated[
        Path | None, typer.Option(help="A directory for SUITE.json and SUITE.png.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Time tar_ext against the fastest other implementations."""
    runner = _import_suite_runner()
    output_directory = None if out is None else out.expanduser()
    if output_directory is not None:
        output_directory.mkdir(parents=True, exist_ok=True)
    report = runner.run_suite(
        suite_name=suite,
        workload_names=workload or [],
        device=choose_device(device),
        seconds=seconds,
        include_compiled=compiled,
        on_workload_start=lambda name: print(f"timing {name}", file=sys.stderr),
        case_filters=case or [],
    )
    if output_directory is not None:
        (output_directory / f"{suite}.json").write_text(json.dumps(report, indent=1) + "\n")
        runner.save_chart(report, output_directory / f"{suite}.png")
    if as_json:
        print_json(report)
    else:
        print(format_table(_TABLE_HEADER, [_format_row(row) for row in report["rows"]]))


def _import_suite_runner() -> ModuleType:
    """Imports benchmarks/kernels/report.py by its path.

    That directory is next to the package in a checkout and inside it in a wheel, so no module name
    is valid for both. A user's own `benchmarks` package cannot shadow it either.
    """
    if _SUITES_PACKAGE not in sys.modules:
        path = settings.get_resource_directory("benchmarks") / "kernels" / "__init__.py"
        spec = spec_from_file_location(_SUITES_PACKAGE, path)
        assert spec is not None and spec.loader is not None
        sys.modules[_SUITES_PACKAGE] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_SUITES_PACKAGE])
    return importlib.import_module(f"{_SUITES_PACKAGE}.report")


def _format_row(row: dict[str, Any]) -> list[str]:
    has_speedup = row["category"] == "tar_ext" and row["speedup"] is not None
    return [
        row["workload"],
        row["case"],
        row["implementation"],
        f"{row['median_ms']:.4g}",
        f"{row['p20_ms']:.4g} to {row['p80_ms']:.4g}",
        f"{row['peak_mb']:.1f}",
        f"{row['speedup']:.1f}x" if has_speedup else "",
    ]
