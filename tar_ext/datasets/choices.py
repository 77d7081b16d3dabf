"""Validation of the `name` and `shift` arguments of the loaders."""

from collections.abc import Collection

from tar_ext.errors import ConfigError, InputError, Parameter


def check_dataset_name(name: str, names: Collection[str]) -> None:
    """Raises an error that lists `names` if `name` is not one of them."""
    if name not in names:
        raise InputError(f"unknown data set {name!r}; choose from {', '.join(names)}")


def check_shift(shift: str, shifts: Collection[str]) -> None:
    """Raises an error that lists `shifts` if `shift` is not one of them."""
    if shift not in shifts:
        raise ConfigError(
            Parameter("shift"), f" must be {' or '.join(map(repr, shifts))}, but got {shift!r}"
        )
