import contextlib
from unittest import mock

import buckets
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from nybble.train.checkpoints import Checkpoints
from nybble.train.errors import UserError
from nybble.train.remote_checkpoints import RemoteCheckpoints, _needed_chunks
from nybble.train.storage import Remote

REMOTE = Remote.parse("s3://b/run")
WEIGHTS = np.arange(32, dtype=np.float32).reshape(8, 4)


def opened(keep=None):
    return contextlib.closing(RemoteCheckpoints(REMOTE, keep))


def sharding(devices, *spec, memory_kind=None):
    mesh = jax.make_mesh((devices,), ("x",), devices=jax.devices("cpu")[:devices])
    return NamedSharding(mesh, jax.P(*spec), memory_kind=memory_kind)


def abstract(memory_kind=None):
    return {"w": jax.ShapeDtypeStruct((8, 4), jnp.float32, sharding=sharding(2, None, "x", memory_kind=memory_kind))}


def save(*steps, keep=None):
    with opened(keep) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"w": jax.device_put(WEIGHTS + step, sharding(4, "x"))}, {"answer": 42})
        checkpoints.finish()


@pytest.mark.parametrize("remote", [False, True], ids=["disk", "bucket"])
def test_state_in_host_memory_returns_there_on_another_mesh(tmp_path, remote):
    def open_checkpoints():
        return opened() if remote else contextlib.closing(Checkpoints(tmp_path, None))

    with open_checkpoints() as checkpoints:
        state = {"w": jax.device_put(WEIGHTS, sharding(4, "x", memory_kind="pinned_host"))}
        checkpoints.save(7, state, {"answer": 42})
        state["w"].delete()
    with open_checkpoints() as checkpoints:
        assert (checkpoints.steps()[-1], checkpoints.description(7)) == (7, {"answer": 42})
        restored = checkpoints.restore(7, abstract("pinned_host"))["w"]
    np.testing.assert_array_equal(restored, WEIGHTS)
    assert restored.sharding == abstract("pinned_host")["w"].sharding


def test_a_process_downloads_only_the_chunks_of_its_own_shards(tmp_path):
    save(1)
    (REMOTE / "1").download(tmp_path, ["state/w/.zarray"])
    # Rows 3 and 4 lie in two of the four chunks of two rows.
    leaf = mock.Mock(shape=(8, 4))
    leaf.sharding.addressable_devices_indices_map.return_value = {"device": (slice(3, 5), slice(None))}
    assert list(_needed_chunks(tmp_path, {"w": leaf})) == ["state/w/1.0", "state/w/2.0"]


def test_keeps_the_newest_and_leaves_nothing_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    save(8, 9, 10, keep=2)
    assert REMOTE.names() == ["10", "9"]
    assert not list(tmp_path.iterdir())


def test_a_copy_on_a_disk_is_an_ordinary_checkpoint(tmp_path):
    save(7)
    REMOTE.download(tmp_path, REMOTE.files())
    with contextlib.closing(Checkpoints(tmp_path, None)) as checkpoints:
        np.testing.assert_array_equal(checkpoints.restore(7, abstract())["w"], WEIGHTS + 7)


def test_a_failed_upload_is_reported_and_the_checkpoint_before_stays_the_newest(monkeypatch):
    save(1)
    pipe_file = buckets.Bucket.pipe_file

    def failing(self, path, value):
        if path.endswith("w/2.0"):
            raise ConnectionResetError
        pipe_file(self, path, value)

    monkeypatch.setattr(buckets.Bucket, "pipe_file", failing)
    with pytest.raises(UserError, match="s3://b/run/2: object storage failed"):
        save(2, keep=1)
    assert REMOTE.names() == ["1", "2"]
    with opened() as checkpoints:
        assert checkpoints.steps()[-1] == 1
        np.testing.assert_array_equal(checkpoints.restore(1, abstract())["w"], WEIGHTS + 1)
    assert REMOTE.names() == ["1"]


@pytest.mark.parametrize("finished", [0, 1])
def test_a_checkpoint_needs_every_process(bucket, finished):
    save(1, 2)
    with opened() as checkpoints:
        bucket[f"b/run/2/receipts/{finished}-of-2.done"] = bucket.pop("b/run/2/receipts/0-of-1.done")
        assert checkpoints.steps()[-1] == 1


@pytest.mark.parametrize("lost", ["3.0", ".zarray"])
def test_a_lost_file_is_not_read_as_zeros(bucket, caplog, lost):
    save(1, 2)
    del bucket[f"b/run/2/state/w/{lost}"]
    files = (REMOTE / "2").files()
    with opened() as checkpoints:
        state = checkpoints.recover(lambda step: checkpoints.restore(step, abstract()))
    np.testing.assert_array_equal(state["w"], WEIGHTS + 1)
    assert "s3://b/run/2 is damaged" in caplog.text
    assert (REMOTE.names(), (REMOTE / "set-aside/2").files()) == (["1", "set-aside"], files)


def test_a_folder_from_elsewhere_is_left_alone(bucket):
    bucket["b/run/5/state/manifest.ocdbt"] = b""
    with pytest.raises(UserError, match="s3://b/run/5 was not uploaded by nybble"):
        opened()
    assert REMOTE.names() == ["5"]
