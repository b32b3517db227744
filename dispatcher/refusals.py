"""Why the service, or the database behind a local command, did not do what was asked."""

from typing import ClassVar

from ..kernels.errors import TilepickError


class Refused(TilepickError):
    """Asking again would get the same answer. `status` is the HTTP status that carries it."""

    status: ClassVar[int] = 400

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Unauthorized(Refused):
    status = 401


class Forbidden(Refused):
    status = 403


class NotFound(Refused):
    status = 404


class Conflict(Refused):
    status = 409


class LeaseLost(Refused):
    """The job has passed to another worker, or is over. Drop it and its unsent results."""

    status = 410


class TooLarge(Refused):
    status = 413


class Unavailable(TilepickError):
    """The service or its database is away or busy. Try again."""

    status: ClassVar[int] = 503
