import json

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from nybble.train.data import DataConfig, cache, encoding, load, open_tokenizer, prepare, tokenizer_files
from nybble.train.data.reading import readers
from nybble.train.errors import UserError

SPECIAL = ["</s>", "<s>", "<eot>"]
END, START, END_OF_TURN = 4, 5, 6
TEMPLATE = "{% for m in messages %}{{ m.content }} <eot> {% endfor %}"


def opened(name, end_token=None, **keys):
    return open_tokenizer(DataConfig(train="builtin:random", tokenizer=name, end_token=end_token, **keys))


def adding(*tokens):
    """A post-processor that writes these tokens, with None for the text."""
    parts = [{"SpecialToken" if each else "Sequence": {"id": each or "A", "type_id": 0}} for each in tokens]
    known = {each: {"id": each, "ids": [END + number], "tokens": [each]} for number, each in enumerate(SPECIAL)}
    pair = [*parts, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": parts, "pair": pair, "special_tokens": known}


@pytest.fixture
def with_start(write_tokenizer):
    def with_start(*tokens, **settings):
        path = write_tokenizer(SPECIAL, post_processor=adding(*tokens or ("<s>", None)))
        path.with_name("tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"} | settings))
        return path

    return with_start


def encode(tokenizer, *texts):
    return [ids.tolist() for ids in tokenizer.encode_batch(list(texts))]


def test_bytes():
    tokenizer = opened("bytes")
    assert (tokenizer.vocab_size, tokenizer.end_token) == (256, 255)
    assert encode(tokenizer, "aÿ") == [[97, 0xC3, 0xBF]]
    assert opened("bytes", "\n").end_token == 10


def test_file_and_folder_are_one_tokenizer(write_tokenizer):
    path = write_tokenizer()
    tokenizer = opened(str(path))
    assert (tokenizer.vocab_size, tokenizer.end_token) == (5, 4)
    assert encode(tokenizer, "three one", "two <|endoftext|>") == [[3, 1], [2, 4]]
    assert opened(str(path.parent)).identity == tokenizer.identity


def test_saved_truncation_and_padding_are_ignored(write_tokenizer):
    path = write_tokenizer(
        truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"},
    )
    assert encode(opened(str(path)), "one two three", "one") == [[1, 2, 3], [1]]


@pytest.mark.parametrize("declared", ["</s>", {"content": "</s>"}])
def test_end_token_is_given_then_declared_and_never_guessed(write_tokenizer, declared):
    path = write_tokenizer(special=["<|endoftext|>", "</s>"])
    with pytest.raises(UserError, match=r"data\.end_token must be set.*<\|endoftext\|> or </s>"):
        opened(str(path))
    path.with_name("tokenizer_config.json").write_text(json.dumps({"eos_token": declared}))
    assert [opened(str(path), given).end_token for given in (None, "<|endoftext|>", 0)] == [5, 4, 0]


@pytest.mark.parametrize("end_token", ["<nope>", 5, -1])
def test_unknown_end_token(write_tokenizer, end_token):
    with pytest.raises(UserError, match="not among the tokenizer's 5 tokens"):
        opened(str(write_tokenizer()), end_token)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), ("{", "not valid JSON"), ("[]", "not a JSON object"), ("{}", "not a Hugging Face")],
)
def test_bad_file(tmp_path, content, message):
    path = tmp_path / "tokenizer.json"
    if content:
        path.write_text(content)
    with pytest.raises(UserError, match=message):
        opened(str(path))


def test_hub_name(write_tokenizer, monkeypatch):
    files = {("owner/model", "tokenizer.json"): str(write_tokenizer())}

    def download(*address):
        if address not in files:
            raise EntryNotFoundError("404")
        return files[address]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert opened("owner/model").vocab_size == 5
    with pytest.raises(UserError, match=r"'byte' is not `bytes`, a file or a folder.*404"):
        opened("byte")


@pytest.mark.parametrize(
    ("tokens", "settings", "expected"),
    [
        (["<s>", None], {}, START),
        (["<s>", None, "</s>"], {}, START),
        (["</s>", None], {}, END),
        ([None, "</s>"], {}, None),
        ([None], {}, None),
        ([None], {"add_bos_token": True}, START),
    ],
)
def test_the_start_token_is_the_one_that_the_tokenizer_adds(with_start, tokens, settings, expected):
    path = with_start(*tokens, **settings)
    assert (opened(path).start_token, opened(path, start_token=False).start_token) == (expected, None)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "<s> "])
def test_prompts_and_chats_have_the_start_token_once(with_start, opening):
    tokenizer = opened(with_start(chat_template=opening + TEMPLATE))
    assert tokenizer.encode_prompt("one") == tokenizer.encode_prompt("<s> one") == [START, 1]
    assert tokenizer.encode_chat([{"role": "user", "content": "two"}]) == [START, 2, END_OF_TURN]
    assert tokenizer.template().render([]).count("<s>") == 1
    assert tokenizer.stop_tokens == (END, END_OF_TURN)


@pytest.mark.parametrize(("spelling", "start"), [("<s>", START), ("</s>", END)])
@pytest.mark.parametrize("piece", [12, 1000])
def test_every_document_has_the_start_token_once(
    with_start, make_config, tmp_path, monkeypatch, spelling, start, piece
):
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", piece)
    monkeypatch.setattr(encoding, "_GROUP_CHARACTERS", 1)
    (path := tmp_path / "a.txt").write_text(f"{spelling} one two </s> three </s> </s> {spelling} one </s>")
    config = make_config(train=path, valid=path, tokenizer=with_start(spelling, None), seq_len=16)
    expected = [start, 1, 2, END, start, 3, END, start, 1, END]
    assert cache.open_entry(prepare(config)[0].folder).tokens.tolist() == expected
    (batch,) = load(config, seed=0).valid_batches()
    assert batch.targets[0, :9].tolist() == [1, 2, END, -1, 3, END, -1, 1, END]
    assert batch.positions[0, :9].tolist() == [0, 1, 2, 3, 0, 1, 2, 0, 1]


def test_its_files_are_all_that_a_tokenizer_needs(with_start, make_config):
    path = with_start(chat_template="overruled")
    path.with_name("chat_template.jinja").write_text(TEMPLATE)
    path.with_name("additional_chat_templates").mkdir()
    (path.with_name("additional_chat_templates") / "tool_use.jinja").write_text("<s>tools")
    files = tokenizer_files(make_config(train="a", tokenizer=path))
    tokenizer = open_tokenizer(make_config(train="a", tokenizer="./gone", chat_template="gone.jinja"), files)
    assert tokenizer.encode_chat([{"role": "user", "content": "two"}]) == [START, 2, END_OF_TURN]
    assert tokenizer.template(tools=True).source == "<s>tools"


@pytest.mark.parametrize("start_token", [True, False])
def test_a_saved_tokenizer_adds_what_training_did_and_keeps_its_settings(with_start, tmp_path, start_token):
    path = with_start("<s>", None, "</s>", chat_template=TEMPLATE, model_max_length=77)
    trained = opened(path, start_token=start_token)
    trained.save(tmp_path)
    saved, chat = opened(tmp_path), [{"role": "user", "content": "two"}]
    assert saved._added_around() == ([START] * start_token, [])
    assert saved.encode_chat(chat) == trained.encode_chat(chat)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["model_max_length"] == 77
