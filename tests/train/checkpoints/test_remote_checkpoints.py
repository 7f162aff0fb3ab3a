"""Checkpoints in a bucket, through the real s3fs and TensorStore."""

import contextlib
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from nybble.train.checkpoints import Checkpoints
from nybble.train.errors import UserError
from nybble.train.storage.files import files_below
from nybble.train.storage.remote import Remote

WEIGHTS = np.arange(32, dtype=np.float32).reshape(8, 4)
FILES = {"tokenizer/tokenizer.json": b"{}"}
DENIED = 403, "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@pytest.fixture
def folder(s3):
    return s3.root / "run/checkpoints"


def opened(folder, keep=None):
    return contextlib.closing(Checkpoints(folder, keep))


def sharding(devices, *spec, memory_kind=None):
    mesh = jax.make_mesh((devices,), ("x",), devices=jax.devices("cpu")[:devices])
    return NamedSharding(mesh, jax.P(*spec), memory_kind=memory_kind)


def abstract(memory_kind=None):
    return {"w": jax.ShapeDtypeStruct((8, 4), jnp.float32, sharding=sharding(2, None, "x", memory_kind=memory_kind))}


def save(folder, *steps, keep=None):
    with opened(folder, keep) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"w": jax.device_put(WEIGHTS + step, sharding(4, "x"))}, {"answer": 42}, FILES)
        checkpoints.finish()


def recovered_step(folder):
    """Checks the newest sound checkpoint's values."""
    with opened(folder) as checkpoints:
        step, state = checkpoints.recover(lambda step: (step, checkpoints.restore(step, abstract())))
        assert (checkpoints.description(step), checkpoints.files(step)) == ({"answer": 42}, FILES)
    np.testing.assert_array_equal(state["w"], WEIGHTS + step)
    return step


@pytest.mark.parametrize("remote", [False, True], ids=["disk", "bucket"])
def test_state_in_host_memory_returns_there_on_another_mesh(folder, tmp_path, remote):
    with opened(folder if remote else tmp_path) as checkpoints:
        state = {"w": jax.device_put(WEIGHTS, sharding(4, "x", memory_kind="pinned_host"))}
        checkpoints.save(7, state, {})
        state["w"].delete()
        checkpoints.finish()
        restored = checkpoints.restore(7, abstract("pinned_host"))["w"]
    np.testing.assert_array_equal(restored, WEIGHTS)
    assert restored.sharding == abstract("pinned_host")["w"].sharding


def test_every_type_and_placement_returns_though_the_state_is_donated_during_the_upload(s3, folder, monkeypatch):
    monkeypatch.setattr("nybble.train.checkpoints.arrays._CHUNK_BYTES", 32)
    values = {dtype: WEIGHTS.astype(dtype) for dtype in ("float32", "bfloat16", "float8_e4m3fn", "int8", "bool")}
    values |= {"zeros": 0 * WEIGHTS, "scalar": np.int32(7)}
    state = jax.device_put(values, {name: sharding(4, *["x"] * (name in ("bfloat16", "bool"))) for name in values})
    like = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding(2)), state)
    donated = threading.Event()
    with opened(folder) as checkpoints:
        s3.intercept = lambda _: donated.wait(30) and None
        checkpoints.save(1, state, {})
        jax.block_until_ready(
            jax.jit(lambda state: jax.tree.map(jnp.ones_like, state), donate_argnums=0, keep_unused=True)(state)
        )
        donated.set()
        checkpoints.finish()
        restored = checkpoints.restore(1, like)
    for name, value in values.items():
        np.testing.assert_array_equal(np.asarray(restored[name]), value, strict=True)
    assert (folder / "1/state/float32").files() == [".zarray", "0.0", "1.0", "2.0", "3.0"]
    uploads = [path for method, path in s3.requests if method == "PUT" and "/state/" in path]
    assert len(uploads) == len(set(uploads))


def test_keeps_the_newest_and_writes_nothing_to_the_disk(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save(folder, 8, 9, 10, keep=2)
    assert folder.names() == ["10", "9"]
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_can_be_copied_from_a_bucket_to_a_disk_and_the_other_way(folder, tmp_path):
    save(folder, 7)
    folder.download(tmp_path, folder.files())
    assert recovered_step(tmp_path) == 7
    save(tmp_path, 8)
    for name in files_below(tmp_path / "8"):
        (folder / "8" / name).write_bytes((tmp_path / "8" / name).read_bytes())
    assert recovered_step(folder) == 8


def test_a_failed_upload_is_reported_and_the_checkpoint_before_stays_the_newest(s3, folder):
    save(folder, 1)
    s3.intercept = lambda request: request.path.endswith("w/2.0") and DENIED
    with pytest.raises(UserError, match=f"cannot save a checkpoint in {folder}: PERMISSION_DENIED"):
        save(folder, 2, keep=1)
    s3.intercept = None
    assert (folder.names(), Checkpoints(folder, None, read_only=True).steps()) == (["1", "2"], [1])
    assert recovered_step(folder) == 1
    assert folder.names() == ["1"]


@pytest.mark.parametrize("lost", ["state/w/3.0", "state/w/.zarray", "record/metadata"])
def test_a_checkpoint_that_lacks_an_object_is_set_aside(folder, caplog, lost):
    save(folder, 1, 2)
    (folder / "2").delete([lost])
    files = (folder / "2").files()
    assert recovered_step(folder) == 1
    assert f"{folder}/2 is damaged" in caplog.text
    assert (folder.names(), (folder / "set-aside/2").files()) == (["1", "set-aside"], files)


@pytest.mark.parametrize(
    "answer", [DENIED, (400, "<Error><Code>ExpiredToken</Code></Error>")], ids=["denied", "expired"]
)
@pytest.mark.parametrize("name", ["2/state/w/1.0", "2/record/metadata", "2/status"])
def test_a_failure_to_reach_a_checkpoint_is_not_taken_for_damage(s3, folder, name, answer):
    save(folder, 1, 2)
    s3.intercept = lambda request: request.path.endswith(name) and answer
    with pytest.raises(UserError, match=r"cannot read|object storage failed"):
        recovered_step(folder)
    s3.intercept = None
    assert recovered_step(folder) == 2


def test_a_refused_delete_is_reported_and_the_run_goes_on(s3, folder, caplog):
    s3.intercept = lambda request: request.method == "DELETE" and DENIED
    save(folder, 1, 2, keep=1)
    assert f"Cannot delete an old checkpoint in {folder}" in caplog.text and "PERMISSION_DENIED" in caplog.text
    assert (recovered_step(folder), folder.names()) == (2, ["1", "2"])
    s3.intercept = None
    assert (recovered_step(folder), folder.names()) == (2, ["2"])


def test_empty_folders_that_outlast_a_deletion_are_not_checkpoints(folder, caplog):
    """S3 lists an object whose key ends in a slash as an empty folder, as a hierarchical bucket lists its own."""
    save(folder, 1, 2, keep=1)
    for name in ("1", "1/state", "1/state/w", "1/receipts", "2", "3", "3/record"):
        folder.kvstore()[f"{name}/"] = b""
    assert (folder.names(), recovered_step(folder)) == (["1", "2", "3"], 2)
    save(folder, 3, keep=1)
    assert (recovered_step(folder), (folder / "2").files(), caplog.text) == (3, [], "")


@pytest.mark.parametrize("name", ["run[12]", "run*", "ru?1", "my run é+%41#"])
def test_a_folders_name_is_never_read_as_a_pattern(s3, name):
    neighbour, folder = s3.root / "run1", s3.root / name
    save(neighbour, 1)
    save(folder, 1, 2, 3, keep=2)
    (folder / "3").delete(["state/w/0.0"])
    assert (recovered_step(folder), folder.names(), recovered_step(neighbour)) == (2, ["2", "set-aside"], 1)


def test_a_folder_from_elsewhere_is_never_deleted(folder):
    (folder / "5/theirs").write_bytes(b"")
    save(folder, 6, 7, keep=1)
    assert folder.names() == ["5", "7"]


@pytest.mark.parametrize(
    ("receipts", "is_whole"),
    [
        (["0-of-2.started", "0-of-2.done", "1-of-2.started", "1-of-2.done"], True),
        (["0-of-2.started", "0-of-2.done", "1-of-2.started"], False),
        (["1-of-2.started", "1-of-2.done"], False),
    ],
)
def test_an_upload_in_format_1_needs_the_receipt_of_every_process(bucket, receipts, is_whole):
    bucket |= {f"b/5/{name}": b"" for name in ("record/metadata", *(f"receipts/{name}" for name in receipts))}
    assert Checkpoints(Remote("gs", "b"), None, read_only=True).steps() == [5] * is_whole


@pytest.mark.parametrize(
    ("url", "endpoint", "expected"),
    [
        ("gs://b/a/run", None, {"driver": "gcs"}),
        ("s3://b", "https://s3.amazonaws.com", {"driver": "s3"}),
        ("s3://b/run", "https://s3.eu-west-1.amazonaws.com", {"driver": "s3"}),
        (
            "s3://b/run",
            "https://store.example/",
            {"driver": "s3", "endpoint": "https://store.example", "aws_region": "eu-west-1"},
        ),
    ],
)
def test_tensorstore_is_sent_to_the_server_that_fsspec_uses(url, endpoint, expected, monkeypatch):
    """Only the specification is made. Nothing opens it."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    client = mock.Mock(meta=mock.Mock(endpoint_url=endpoint, region_name="eu-west-1"))
    with mock.patch("buckets.Bucket.s3", client, create=True):
        assert Remote.parse(url).bucket_spec() == expected | {"bucket": "b"}
