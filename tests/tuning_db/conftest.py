from rigs.service import backend, new_database, service, url  # noqa: F401
