"""The service's records as a table, or as JSON."""

import json
from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel

from .terminal import print_table


def show(records: Sequence[BaseModel], fields: Sequence[str], as_json: bool, when_empty: str) -> None:
    if as_json:
        print(json.dumps([record.model_dump(mode="json") for record in records], indent=2))
    elif records:
        print_values(fields, [[getattr(record, field) for field in fields] for record in records])
    else:
        print(when_empty)


def print_values(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    # An id is typed into other commands, so it has no separators.
    spellings = [str if header == "id" else _cell for header in headers]
    print_table(headers, [[spell(value) for spell, value in zip(spellings, row, strict=True)] for row in rows])


def _cell(value: object) -> str:
    match value:
        case None | False:
            return ""
        case True:
            return "yes"
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return str(value)
