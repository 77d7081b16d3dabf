"""Lets a Typer command receive its options as dataclasses, which Typer does not support."""

import dataclasses
import functools
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, get_type_hints


def flatten_options(command: Callable[..., None]) -> Callable[..., None]:
    """Returns a function with one keyword parameter per field of the command's arguments.

    Args:
        command: a function whose parameters are all dataclasses. Each field needs a default, a name
            that is unique among them, and an annotation that Typer accepts.
    """
    option_classes = get_type_hints(command)
    del option_classes["return"]

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        arguments = {}
        for name, option_class in option_classes.items():
            fields = dataclasses.fields(option_class)
            arguments[name] = option_class(**{field.name: values[field.name] for field in fields})
        command(**arguments)

    parameters = [
        Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for option_class in option_classes.values()
        for field in dataclasses.fields(option_class)
    ]
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
