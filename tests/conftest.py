import os

import pytest


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PRESHAPE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PRESHAPE_CACHE_DIR", str(tmp_path / "cache"))
