"""The manual's code blocks, and packages that look installed."""

import os
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

_PARTS = re.compile(r"^```(\w*)\n(.*?)^```|^#+ ([^\n]+)|\n\n((?: {4}[^\n]+\n)+)", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    heading: str
    language: str
    text: str


def blocks(page, heading=None):
    """In order. An indented block counts as shell."""
    found, under = [], ""
    for language, fenced, title, indented in _PARTS.findall((ROOT / page).read_text()):
        under = title or under
        if not title and heading in (None, under):
            found.append(Block(under, language or "sh", fenced or indented))
    return found


def headings(page):
    return [title for _, _, title, _ in _PARTS.findall((ROOT / page).read_text()) if title]


def installed(folder, pyproject, source):
    """An environment whose Python finds the modules in `source`, and the entry points of that pyproject.toml text."""
    (record := folder / "example-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: example\nVersion: 0\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, points in tomllib.loads(pyproject)["project"]["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {value}" for name, value in points.items()), sep="\n", file=file)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), str(source), os.environ.get("PYTHONPATH")]))}
