"""The errors that the command line reports as one message, without a traceback."""


class InputError(ValueError):
    """A setting, name or file that the user can correct."""


class DivergedError(RuntimeError):
    """Training reached a loss that is not finite."""
