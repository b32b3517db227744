import pytest

from rigs.dashboard import fill, visiting
from rigs.service import SETTINGS, backend, new_database, service, url  # noqa: F401
from tilepick.api.service import Service


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """A visitor to the dashboard of a filled database."""
    filled = Service.open(f"sqlite:///{tmp_path_factory.mktemp('dashboard')}/tuning.db", settings=SETTINGS)
    fill(filled)
    with visiting(filled) as web:
        yield web
