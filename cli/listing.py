"""The service's records as a table, or as JSON."""

import json
from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel
from rich.table import Column, Table

from .answers import printable
from .terminal import plain_console


def show(records: Sequence[BaseModel], fields: Sequence[str], as_json: bool, when_empty: str) -> None:
    if as_json:
        print(json.dumps([record.model_dump(mode="json") for record in records], indent=2))
    elif records:
        print_table(fields, [[getattr(record, field) for field in fields] for record in records])
    else:
        print(when_empty)


def print_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    plain_console().print(table)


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
    return printable(str(value))
