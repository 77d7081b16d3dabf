"""The `tar-ext` command. Subcommands import torch only when they run, so `--help` is fast."""

import sys
import warnings

import typer

from tar_ext.cli.bench import bench
from tar_ext.cli.compare import compare
from tar_ext.cli.demo import demo
from tar_ext.cli.diagnose import diagnose
from tar_ext.cli.doctor import doctor
from tar_ext.cli.predict import predict
from tar_ext.cli.train import train
from tar_ext.errors import ConfigError, InputError

app = typer.Typer(
    help="Keep graph neural networks accurate under distribution shift.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, diagnose, train, compare, predict, bench, doctor):
    app.command()(command)


def main() -> None:
    """Runs the command. Any exception but invalid input or an OS error keeps its traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    warnings.filterwarnings("ignore", "`torch.jit.script`")  # PyG calls it on import
    try:
        app(prog_name="tar-ext")
    except ConfigError as error:
        sys.exit(f"error: {error.format_message(_format_flag)}")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


def _format_flag(parameter_name: str) -> str:
    return "--" + parameter_name.replace("_", "-")
