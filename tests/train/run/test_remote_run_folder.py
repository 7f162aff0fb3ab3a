import json
import time

import jax.numpy as jnp
import pytest

from nybble.train.checkpoints import Checkpoints
from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.run.remote_run_folder import RemoteRunFolder
from nybble.train.storage import lease
from nybble.train.storage.remote import Remote

CONFIG = load_config("quickstart", ["run.dir=gs://b/run/"])
REMOTE = Remote("gs", "b/run")


def test_records_outlive_the_working_copy(bucket, tmp_path):
    with RemoteRunFolder(REMOTE) as folder:
        folder.record_start(CONFIG, 0, {})
        folder.metrics.write_text("first")
    assert not folder.path.exists()
    with RemoteRunFolder(REMOTE) as folder:
        assert folder.set_aside_attempt() == REMOTE / "attempt-1"
        folder.record_start(CONFIG, 5, {})
    assert REMOTE.files() == [".lock", "attempt-1/config.yaml", "attempt-1/metrics.jsonl", "config.yaml", "run.json"]
    assert [start["step"] for start in json.loads(bucket["b/run/run.json"])["starts"]] == [0, 5]
    REMOTE.download(tmp_path, ["config.yaml"])
    assert load_config(tmp_path / "config.yaml").run.dir == REMOTE


def test_a_second_start_is_refused_by_name_and_writes_nothing(s3, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 3.0)
    with RemoteRunFolder(s3.root) as live:
        live.record_start(CONFIG, 0, {})
        token = json.loads((s3.root / ".lock").read_bytes())["token"]
        s3.requests.clear()
        with (
            pytest.raises(UserError, match=rf"another run is using {s3.root} \(process \d+ on"),
            RemoteRunFolder(s3.root),
        ):
            pass
        writes = {request for request in s3.requests if request[0] not in ("GET", "HEAD")}
        assert writes == {("PUT", f"/{s3.root.path}/.lock")}
        assert json.loads((s3.root / ".lock").read_bytes())["token"] == token
    start = time.monotonic()
    with RemoteRunFolder(s3.root):
        assert time.monotonic() - start < lease.LAPSE_SECONDS


def test_of_two_starts_that_find_the_lock_free_only_one_takes_it(s3):
    first, second = lease.Lease(s3.root), lease.Lease(s3.root)
    generations = first._await_lapse(), second._await_lapse()
    assert (first._write(generations[0], 0), second._write(generations[1], 0)) == (True, False)


def test_a_run_that_was_suspended_gives_way_to_the_start_that_took_its_place(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.3)
    monkeypatch.setattr(lease.Lease, "_renew", lambda *_: None)
    with pytest.raises(UserError, match="another run has started in gs://b/run"), RemoteRunFolder(REMOTE) as earlier:
        earlier.record_start(CONFIG, 0, {})
        checkpoints = Checkpoints(REMOTE / "checkpoints", keep=1)
        with RemoteRunFolder(REMOTE) as later:
            later.metrics.write_text("later")
        before = dict(bucket)
        earlier.metrics.write_text("earlier")
        checkpoints.save(1, {"w": jnp.zeros(2)}, {})
        with pytest.raises(UserError, match="another run has started"):
            checkpoints.close()
    assert dict(bucket) == before and before["b/run/metrics.jsonl"] == b"later"


def test_the_empty_folders_of_a_deleted_run_do_not_stop_a_new_one(s3):
    for name in ("checkpoints/", "checkpoints/5/", "tensorboard/"):
        s3.root.kvstore()[name] = b""
    with RemoteRunFolder(s3.root) as folder:
        folder.record_start(CONFIG, 0, {})
    assert s3.root.files() == [".lock", "config.yaml", "run.json"]


def test_a_bucket_that_does_not_exist_is_reported(s3):
    with pytest.raises(UserError, match="check that the bucket exists"), RemoteRunFolder(Remote("s3", "absent/run")):
        pass


def test_a_foreign_folder_is_left_alone(bucket):
    bucket["b/run/checkpoints/theirs"] = b""
    with pytest.raises(UserError, match="gs://b/run is not a run's folder"), RemoteRunFolder(REMOTE):
        pass
    assert list(bucket) == ["b/run/checkpoints/theirs"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.dir=az://b/run", "only gs:// and s3:// URLs"),
        ("run.dir=null", "run.dir cannot be None: expected text"),
        ("data.cache_dir=gs://b/cache", "a folder on a disk"),
        ("run.compile_cache=s3://b/cache", "a folder on a disk"),
    ],
)
def test_a_url_is_never_taken_for_a_local_folder(override, message):
    with pytest.raises(UserError, match=message):
        load_config("quickstart", [override])
