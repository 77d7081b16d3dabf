"""Options and output functions that several subcommands use."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tar_ext.errors import InputError

if TYPE_CHECKING:
    import torch

JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
DetailsOption = Annotated[
    bool, typer.Option("--details", help="Print every row of the tables, not only the main ones.")
]
DeviceOption = Annotated[
    str, typer.Option(help="auto (a GPU if one is available), cpu, cuda, cuda:1, ...")
]


def choose_device(name: str) -> "torch.device":
    """Resolves the value of `--device`, and verifies that a tensor can be allocated there."""
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"--device {name} is not available ({cause}); try --device cpu") from None


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_splits(splits: dict[str, Any], as_json: bool) -> None:
    """Prints the result of `describe_splits` at once, on standard error if `as_json` is True."""
    from tar_ext.experiments.split_summary import format_splits

    print(f"{format_splits(splits)}\n", file=sys.stderr if as_json else sys.stdout, flush=True)


def print_status(message: str) -> None:
    """Prints to standard error, so that standard output has only the result."""
    print(message, file=sys.stderr)
