import pytest

from examples.cpp.export_gpt2 import export, small_gpt2
from tests.pp.trainer import planned


@pytest.fixture(scope="session")
def small_archive(tmp_path_factory):
    """The options that give the trainer a small GPT-2 in four stages."""
    archive = tmp_path_factory.mktemp("gpt2") / "gpt2.pt2"
    export(small_gpt2(), archive)
    return planned(archive, "--split", "transformer.h.1,transformer.h.2,transformer.h.3")
