"""Templates, the way they write numbers, and the router that makes a guarded route a page."""

import json
from base64 import b64decode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from math import floor, log10
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from ...dispatcher.ranking import MEANINGS
from .. import errors, guard

# With no script allowed, a name that slipped past escaping could still do nothing.
POLICY = "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'"

MAX_FORM_BYTES = 1 << 20

T = TypeVar("T")


def figure(value: float, digits: int = 3) -> str:
    """At least so many significant digits, and no exponent."""
    decimals = max(digits - 1 - floor(log10(abs(value))), 0) if value else 0
    return f"{value:,.{decimals}f}"


def duration(time_us: float) -> str:
    units = ((86400e6, "d"), (3600e6, "h"), (60e6, "min"), (1e6, "s"), (1e3, "ms"))
    size, unit = next((each for each in units if abs(time_us) >= each[0]), (1, "µs"))
    return f"{figure(time_us / size)} {unit}"


def ago(date: datetime) -> str:
    seconds = max((datetime.now(UTC) - date).total_seconds(), 0)
    size, unit = next((each for each in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= each[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"


def times(ratio: float) -> str:
    return f"{ratio:,.2f}\N{MULTIPLICATION SIGN}"


def size_name(field: str) -> str:
    return field.upper() if len(field) == 1 else field


def differences(instance: Any, others: Iterable[Any]) -> dict[str, object]:
    """The traits that tell it from others of its name. Other libraries leave the split of K out of theirs."""
    namesakes = [other.traits for other in others if other and other.name == instance.name]
    return {
        name: value for name, value in instance.traits.items() if any(each.get(name) != value for each in namesakes)
    }


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.globals |= {"meanings": MEANINGS, "differences": differences, "root": ""}
_templates.filters["size_name"] = size_name
_templates.filters |= {"figure": figure, "duration": duration, "ago": ago, "times": times, "commas": "{:,}".format}


class Links:
    """Relative addresses, so that a proxy may put the service under any path. They keep to the snapshot in view."""

    def __init__(self, request: Request) -> None:
        self._query = dict(request.query_params)

    def __call__(self, path: str, /, **query: object) -> str:
        query = {"snapshot": self._query.get("snapshot"), **query}
        given = urlencode({name: value for name, value in query.items() if value}, safe=":,=")
        return f"{path}?{given}" if given else path

    def here(self, **changes: object) -> str:
        return self("", **{**self._query, **changes}) or "?"


@dataclass(frozen=True)
class Part(Generic[T]):
    """One page of a long list."""

    rows: Sequence[T]
    number: int
    size: int
    total: int

    @property
    def last(self) -> int:
        return max(-(-self.total // self.size), 1)

    @classmethod
    def of(cls, everything: Sequence[T], number: int, size: int) -> "Part[T]":
        return cls(everything[(number - 1) * size : number * size], number, size, len(everything))


def render(request: Request, template: str, status: int = 200, policy: str = POLICY, **values: Any) -> Response:
    text = _templates.get_template(f"{template}.html").render(link=Links(request), **values)
    headers = {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-cache",
    }
    return HTMLResponse(text, status, headers)


async def not_found(request: Request, error: Exception) -> Response:
    """A browser gets a page, and a program the usual JSON."""
    response, path = errors.respond(error), request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if "text/html" not in request.headers.get("accept", "") or path.startswith("/v1/"):
        return response
    missing = {"status": 404, "title": "Not found", "detail": f"There is no page at {path[:200]}"}
    return render(request, "error", 404, error=missing, root="../" * (path.count("/") - 1))


def page_router() -> APIRouter:
    """Its routes are guarded like any other read, but a browser can give the token, and errors come as pages.

    The token is the password of HTTP's Basic scheme. A cookie would also go to every other port of the host.
    """
    router = guard.router("read", "dashboard", MAX_FORM_BYTES)

    class Page(router.route_class):  # type: ignore[name-defined,misc]
        def get_route_handler(self) -> guard.Handler:
            guarded = super().get_route_handler()

            async def handle(request: Request) -> Response:
                headers = [
                    (name, _as_bearer(value) if name == b"authorization" else value)
                    for name, value in request.scope["headers"]
                ]
                response: Response = await guarded(Request({**request.scope, "headers": headers}, request.receive))
                if response.media_type != errors.MEDIA_TYPE:
                    return response
                page = render(request, "error", response.status_code, error=json.loads(bytes(response.body)))
                if page.status_code == 401:
                    page.headers["WWW-Authenticate"] = 'Basic realm="tilepick: give a token as the password"'
                return page

            return handle

    return APIRouter(route_class=Page, include_in_schema=False)


def _as_bearer(authorization: bytes) -> bytes:
    scheme, _, credentials = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            user, _, password = b64decode(credentials).partition(b":")
            return b"Bearer " + (password or user)
    return authorization
