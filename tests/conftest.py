import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def away_from_the_users_data(tmp_path_factory):
    """No test may reach the service, database or spools of whoever runs it. Only the compile cache is shared."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("TILEPICK_") and not name.startswith(("TILEPICK_CACHE", "TILEPICK_REQUIRE_")):
                patch.delenv(name)
        for name in ("XDG_DATA_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        yield
