from nybble.train import gpus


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
