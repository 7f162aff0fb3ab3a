import json
import subprocess

import pytest
import transformers_peer
from exports import SMALL, configure, write


@pytest.fixture(scope="session")
def peer(request):
    if (python := request.config.getoption("--transformers-python")) is None:
        pytest.skip("needs transformers: pass --transformers-python=INTERPRETER")

    def call(*arguments):
        print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
        assert (error := json.loads(process.stdout.readline())) is None, error

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, transformers_peer.__file__], **pipes) as process:
        yield call
        process.kill()


@pytest.fixture
def pretrained(tmp_path):
    """A small Qwen2 that we wrote ourselves."""
    return write(tmp_path / "pretrained", configure(*SMALL, "model.qkv_bias=true"))
