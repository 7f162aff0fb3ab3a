import json

import pytest

from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.remote_run_folder import RemoteRunFolder
from nybble.train.storage import Remote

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
    assert REMOTE.files() == ["attempt-1/config.yaml", "attempt-1/metrics.jsonl", "config.yaml", "run.json"]
    assert [start["step"] for start in json.loads(bucket["b/run/run.json"])["starts"]] == [0, 5]
    REMOTE.download(tmp_path, ["config.yaml"])
    assert load_config(tmp_path / "config.yaml").run.dir == REMOTE


def test_a_run_gives_way_to_a_later_one(bucket):
    with pytest.raises(UserError, match="another run has started in gs://b/run"), RemoteRunFolder(REMOTE) as earlier:
        earlier.record_start(CONFIG, 0, {})
        with RemoteRunFolder(REMOTE) as later:
            later.record_start(CONFIG, 0, {})
            later.metrics.write_text("later")
        earlier.metrics.write_text("earlier")
    assert bucket["b/run/metrics.jsonl"] == b"later"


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
