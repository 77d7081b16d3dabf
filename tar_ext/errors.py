"""Exceptions for invalid user input. The command prints these without a traceback."""

from collections.abc import Callable


class InputError(ValueError):
    """A file or a value that the user supplied is invalid."""


class InsufficientMemoryError(InputError):
    """A method needs more memory for this graph than the device has available."""


class Parameter(str):
    """The name of a keyword argument that the command offers as a flag."""


class ConfigError(InputError):
    """An `InputError` whose message names parameters.

    Python shows a parameter as `label_column=`, and the command as `--label-column`.

    Args:
        parts: the consecutive parts of the message, each a plain string or a `Parameter`.

    Example:
        >>> str(ConfigError("no label column found; set ", Parameter("label_column")))
        'no label column found; set label_column='
    """

    def __init__(self, *parts: str) -> None:
        super().__init__(*parts)

    def format_message(self, format_parameter: Callable[[str], str]) -> str:
        """Returns the message, with `format_parameter` applied to each parameter's name."""
        return "".join(
            format_parameter(part) if isinstance(part, Parameter) else part for part in self.args
        )

    def __str__(self) -> str:
        return self.format_message(lambda name: f"{name}=")


class ConvergenceWarning(UserWarning):
    """Training reached its epoch limit while the validation score was still rising."""
