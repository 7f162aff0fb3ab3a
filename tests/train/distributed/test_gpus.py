import contextlib

import jax
import pytest

from nybble.train.distributed import gpus
from nybble.train.errors import UserError


def test_the_driver_is_asked_unless_the_environment_says(tmp_path, monkeypatch):
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.visible_count() == 0

    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: H100'; echo '  MIG 1g.10gb Device 0'; echo 'GPU 1: H100'\n")
    tool.chmod(0o755)
    assert gpus.visible_count() == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert gpus.visible_count() == 1


@pytest.mark.parametrize(
    ("has_plugin", "visible", "platforms", "is_refused"),
    [(True, "0", None, True), (False, "0", None, False), (True, "", None, False), (True, "0", "cpu", False)],
    ids=["broken plugin", "installed for the CPU", "GPUs hidden", "CPU asked for"],
)
def test_a_gpu_that_jax_fails_to_start_is_an_error(tmp_path, monkeypatch, has_plugin, visible, platforms, is_refused):
    if jax.default_backend() != "cpu":
        pytest.skip("needs a machine on which JAX finds no GPU")
    if has_plugin:
        (tmp_path / "jax_plugins/xla_cuda13").mkdir(parents=True)
        (tmp_path / "jax_plugins/xla_cuda13/__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
    elif gpus._has_cuda_plugin():
        pytest.skip("needs an environment without the CUDA plugin")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    with pytest.raises(UserError, match="CUDA plugin failed to start") if is_refused else contextlib.nullcontext():
        gpus.refuse_cpu_fallback()
