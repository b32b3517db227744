"""Options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

Url = Annotated[
    str | None, typer.Option("--url", envvar="TILEPICK_URL", help="A running service. Without one, --db is opened.")
]
Token = Annotated[str | None, typer.Option("--token", envvar="TILEPICK_TOKEN", help="The service's token.")]
Db = Annotated[
    str | None,
    typer.Option("--db", envvar="TILEPICK_DB", help="A SQLAlchemy URL. Default: SQLite in the user's data folder."),
]
DeviceName = Annotated[
    str | None, typer.Option("--device", help="ARCH-UNITS[-MODEL], such as gfx942-304-mi300x, or cpu.")
]
DevicesHere = Annotated[
    str | None, typer.Option("--device", help="gpu, cpu or a device's name. Default: every visible GPU, else the cpu.")
]
Bundles = Annotated[
    list[Path] | None,
    typer.Option("--bundle", envvar="TILEPICK_BUNDLE", exists=True, file_okay=False, help="Precompiled instances."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Command = Callable[..., None]


def option_group(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Give a command the options that `build` declares, and pass it their result as the parameter `name`."""
    grouped = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @wraps(command)
        def expanded(**values: Any) -> None:
            built = build(**{option: values.pop(option) for option in grouped})
            command(**values, **{name: built})

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for parameter in (grouped.values() if own.name == name else [own])
        ]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return expanded

    return decorate
