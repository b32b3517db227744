"""Errors that are the user's to fix. Commands and routes show their text, never a traceback."""


class TilepickError(Exception):
    """Something is wrong with the input or the machine, and the message says what to do."""


class FieldError(TilepickError, ValueError):
    """A named field of a request has a bad value."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field = field
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


class MissingDevice(TilepickError):
    """No bindings, driver or GPU. The message says what to install."""
