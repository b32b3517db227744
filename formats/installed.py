"""The files that an installed engine or library ships."""

import importlib.util
from pathlib import Path


def package_folder(package: str, folder: str) -> Path | None:
    """Found without importing the package, which may need a GPU."""
    found = importlib.util.find_spec(package)
    folders = [Path(root, folder) for root in (found and found.submodule_search_locations) or ()]
    return next(filter(Path.is_dir, folders), None)
