from tests.plugin.conftest import private_cache  # noqa: F401
