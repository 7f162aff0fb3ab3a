import subprocess

import pytest
import transformers_peer
from exports import SMALL, configure, write


@pytest.fixture(scope="session")
def peer(request):
    if (python := request.config.getoption("--transformers-python")) is None:
        pytest.skip("needs transformers: pass --transformers-python=INTERPRETER")

    def call(*arguments):
        result = subprocess.run([python, transformers_peer.__file__, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    return call


@pytest.fixture
def pretrained(tmp_path):
    """A small Qwen2 that we wrote ourselves."""
    return write(tmp_path / "pretrained", configure(*SMALL, "model.qkv_bias=true"))
