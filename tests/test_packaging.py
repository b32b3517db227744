"""The root is the package, so setuptools finds nothing by itself: what is not listed is missing from the wheel."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
FOLDERS = [init.parent for init in ROOT.glob("*/__init__.py") if init.parent.name not in ("tests", "benchmarks")]
FILES = {
    path
    for folder in FOLDERS
    for path in folder.rglob("*")
    if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(ROOT).parts)
}


def folder_of(package):
    return ROOT.joinpath(*package.split(".")[1:])


def test_every_file_of_the_package_is_in_the_wheel():
    patterns = [(package, "*.py") for package in SETUPTOOLS["packages"]]
    patterns += [(package, pattern) for package, globs in SETUPTOOLS["package-data"].items() for pattern in globs]
    shipped = {path for package, pattern in patterns for path in folder_of(package).glob(pattern)}
    assert len(FILES) > 50
    assert sorted(str(path.relative_to(ROOT)) for path in FILES - shipped) == []


def test_every_listed_package_exists():
    assert [package for package in SETUPTOOLS["packages"] if not folder_of(package).is_dir()] == []
