"""The errors that the command line reports as one message, without a traceback."""


class InputError(ValueError):
    """A setting, name or file that the user can correct."""


class DivergedError(RuntimeError):
    """Training reached a loss that is not finite."""


def require_at_least(minimum: float, **settings: float | None) -> None:
    """Refuse, by name, a setting that is below `minimum`. None stands for not set."""
    for name, value in settings.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, not {value}")


def require_fraction(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise InputError(f"{name} must lie between 0 and 1, not {value}")


def require_readable_format(file: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{file} has format {version}; this rankpool reads up to {newest}")
