import os
import signal

import pytest

# A shell's background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PRESHAPE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PRESHAPE_CACHE_DIR", str(tmp_path / "cache"))
