"""`tar-ext doctor`."""

from typing import Annotated, Any

import typer

from tar_ext.cli.shared import JsonOption, print_json


def doctor(
    build: Annotated[bool, typer.Option("--build", help="Compile the kernels now.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Report the toolchain, the cache and the kernels. Exits with 1 if kernels failed."""
    from tar_ext.system_info import describe_installation

    report = describe_installation(build)
    if as_json:
        print_json(report)
    else:
        _print_tree(report)
    if any(kernels["status"] == "failed" for kernels in report["kernels"].values()):
        raise typer.Exit(1)


def _print_tree(tree: dict[str, Any], indent: str = "") -> None:
    for key, value in tree.items():
        if isinstance(value, dict):
            print(f"{indent}{key}")
            _print_tree(value, indent + "  ")
        else:
            text = ", ".join(value) if isinstance(value, list) else value
            print(f"{indent}{key:<16} {text or 'none'}")
