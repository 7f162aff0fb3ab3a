"""An export's tokens, and the folder that it goes to."""

import os
from pathlib import Path

import pytest
from exports import SMALL, configure, edit, read, write

from nybble.train.commands.export import export
from nybble.train.errors import UserError
from nybble.train.hugging_face.destination import drafting

GENERATION = "generation_config.json"


def fine_tuned(source, *settings, **options):
    out = write(source.with_name("out"), configure(f"model.init_from={source}", *settings), **options)
    return read(out), read(out, GENERATION)


def test_a_model_from_scratch_names_its_tokens(pretrained):
    assert read(pretrained, GENERATION) == {"eos_token_id": 255, "pad_token_id": 255}
    assert (read(pretrained)["bos_token_id"], read(pretrained)["eos_token_id"]) == (None, 255)


def test_both_files_are_kept_but_for_the_type_of_the_weights(pretrained):
    edit(pretrained, without=["dtype"], torch_dtype="float16", bos_token_id=252, eos_token_id=253, pad_token_id=0)
    edit(pretrained, GENERATION, eos_token_id=[253, 254, 255], temperature=0.55, our_own=1)
    expected = read(pretrained) | {"torch_dtype": "bfloat16"}, read(pretrained, GENERATION)
    assert fine_tuned(pretrained, dtype="bfloat16") == expected


def test_a_new_end_token_joins_the_stop_tokens(pretrained):
    (pretrained / GENERATION).unlink()
    edit(pretrained, eos_token_id=[254, 255], temperature=0.5)
    config, generation = fine_tuned(pretrained, "data.end_token=3")
    assert config["eos_token_id"] == generation["eos_token_id"] == [3, 254, 255]
    assert generation["temperature"] == 0.5


def test_under_another_tokenizer_ids_follow_their_tokens(pretrained):
    """The source has two tokens the other way round, and one that the bytes lack."""
    tokenizer = read(pretrained, "tokenizer.json")
    vocabulary = {"<gone>" if token == "c" else token: id for token, id in tokenizer["model"]["vocab"].items()}
    edit(pretrained, "tokenizer.json", model=tokenizer["model"] | {"vocab": vocabulary | {"a": 98, "b": 97}})
    edit(pretrained, bos_token_id=99, pad_token_id=97)
    edit(pretrained, GENERATION, eos_token_id=[255, 98, 99])
    config, generation = fine_tuned(pretrained)
    assert (config["bos_token_id"], config["pad_token_id"], generation["eos_token_id"]) == (None, 98, [255, 97])


def test_the_tokenizers_limit_follows_a_longer_context(pretrained):
    edit(pretrained, "tokenizer_config.json", model_max_length=read(pretrained)["max_position_embeddings"])
    config, _ = fine_tuned(pretrained, f"data.tokenizer={pretrained}", "data.seq_len=4096")
    limit = read(pretrained.with_name("out"), "tokenizer_config.json")["model_max_length"]
    assert config["max_position_embeddings"] == limit == 4096


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_files_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with drafting(out := tmp_path / "new/out") as draft:
            draft.rmdir()
            write(draft, configure(*SMALL))
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in out.iterdir()} == {mode}
    assert out.stat().st_mode & 0o777 == 0o777 & ~umask


@pytest.mark.parametrize("name", [".", "../link", "../dangling", "../mount"])
def test_an_existing_place_is_kept_and_gets_all_or_nothing(tmp_path, monkeypatch, name):
    for folder in "empty", "mount/lost+found":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "dangling").symlink_to("absent")
    monkeypatch.chdir(tmp_path / "empty")
    before = {path: path.lstat().st_ino for path in tmp_path.rglob("*")}
    with pytest.raises(UserError, match="No space"), drafting(Path(name)) as draft:
        (draft / "config.json").touch()
        raise OSError(28, "No space left on device")
    assert set(tmp_path.rglob("*")) == set(before)
    with drafting(Path(name)) as draft:
        (draft / "config.json").touch()
    assert {each.name for each in Path(name).iterdir()} - {"lost+found"} == {"config.json"}
    assert all(path.lstat().st_ino == inode for path, inode in before.items())


@pytest.mark.parametrize(("name", "message"), [(".", "not an empty folder"), ("file/out", "cannot write")])
def test_a_bad_place_is_refused_before_the_run_is_read(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message):
        export(tmp_path / "no run", tmp_path / name, "float32")
