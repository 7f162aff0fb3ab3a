"""Chats and completions, of which only the answers are learnt."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from nybble.train.data import load, prepare
from nybble.train.data.chat import ChatTemplate, TemplateFault
from nybble.train.data.tokenizer import load_tokenizer
from nybble.train.errors import UserError

CHAT = [
    {"role": role, "content": content}
    for role, content in zip(["system", *["user", "assistant"] * 2], ["S", "Q1", "A1", "Q2", "A2"], strict=True)
]


@pytest.fixture
def config_of(tmp_path, make_config):
    def config_of(*records, **keys):
        (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        return make_config(**{"train": path, "valid": path, "seq_len": 200} | keys)

    return config_of


def rows_of(config):
    """The inputs and the targets of each row that has any, without padding."""
    return [
        (inputs[segments > 0].tolist(), targets[targets >= 0].tolist())
        for batch in load(config, seed=0).valid_batches()
        for inputs, targets, segments, _ in zip(*batch, strict=True)
        if segments.any()
    ]


def test_only_completions_are_targets_and_examples_stay_whole(config_of):
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in (("ab", "c"), ("d", "ef"), ("gh", "i"))]
    rows = [tuple(map(bytes, row)) for row in rows_of(config_of(*records, seq_len=9))]
    assert rows == [(b"abc\xffdef", b"c\xffef\xff"), (b"ghi", b"i\xff")]


def test_an_example_longer_than_a_row_loses_no_target(config_of, caplog):
    rows = rows_of(
        config_of({"prompt": "abc", "completion": "0123456789"}, {"prompt": "d", "completion": "e"}, seq_len=4)
    )
    assert b"".join(bytes(targets) for _, targets in rows) == b"0123456789\xffe\xff"
    assert "1 of 2 examples are longer" in caplog.text


def test_a_token_that_spans_prompt_and_completion_is_an_answer(config_of, write_tokenizer):
    config = config_of({"prompt": "one tw", "completion": "o three"}, tokenizer=write_tokenizer())
    assert rows_of(config) == [([1, 2, 3], [2, 3, 4])]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [*CHAT, CHAT[1]]}, b"A1<|im_end|>A2<|im_end|>\xff"),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, b"A2<|im_end|>\xff"),
    ],
)
def test_a_chats_answers(config_of, record, expected):
    ((inputs, targets),) = rows_of(config_of(record, chat_template="chatml"))
    assert bytes(inputs).startswith(b"<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ1")
    assert bytes(targets) == expected


def test_parquet_holds_chats_too(config_of, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"messages": [CHAT], "id": [1]}), path := tmp_path / "a.parquet")
    assert rows_of(config_of(train=path, valid=path)) == rows_of(config_of({"messages": CHAT}))


def test_a_changed_template_is_noticed(config_of, tmp_path):
    config = config_of({"messages": CHAT[1:3]}, chat_template=(path := tmp_path / "chat.jinja"))
    for closing in ".!":
        path.write_text("{% for m in messages %}{{ m.content }}" + closing + "{% endfor %}")
        assert bytes(rows_of(config)[0][1]) == f"A1{closing}".encode() + b"\xff"


def test_a_template_that_marks_only_the_last_answer():
    source = (
        "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}<think/>{% endif %}"
        "{% generation %}{{ m.content }}{% endgeneration %}<end> {% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    text, spans = ChatTemplate(source, {}).lay_out(CHAT, 0, None)
    assert [text[slice(*span)] for span in spans] == ["A1<end>", "<think/>A2<end>"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% for %}", "failed"),
        ("{{ messages | length }}", "rewrites what comes before message 3"),
    ],
)
def test_templates_that_cannot_serve(source, message):
    with pytest.raises(TemplateFault, match=message):
        ChatTemplate(source, {}).lay_out(CHAT, 0, None)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": CHAT[:2]}, "line 2: no answer to learn"),
        ({"messages": [{"from": "human", "value": "Hi"}]}, "line 2: 'messages' must be a list of objects"),
        ({"messages": [CHAT[1], {"role": "assistant"}]}, "line 2, message 2: 'content' must be a string"),
        ({"prompt": "a", "completion": 3}, "line 2: 'completion' must be a string"),
        ({"text": "plain"}, "both plain text and examples"),
    ],
)
def test_a_bad_example_is_named(config_of, record, message):
    with pytest.raises(UserError, match=message):
        prepare(config_of({"messages": CHAT}, record))


def test_examples_need_their_documents_masked(config_of):
    with pytest.raises(UserError, match="mask_documents"):
        load(config_of({"messages": CHAT}, mask_documents=False), seed=0)


def test_examples_mix_with_text(config_of, write_corpus, tmp_path):
    sources = [{"path": tmp_path / "a.jsonl"}, {"path": write_corpus("b.jsonl", ["x" * 40])}]
    batch = next(load(config_of({"prompt": "a", "completion": "b"}, train=sources, seq_len=8), seed=0).train_batches())
    assert np.sum(batch.targets >= 0, 1).tolist() == [2, 8, 2, 8]


@pytest.mark.slow
def test_a_published_template(config_of):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ((_, targets),) = rows_of(config_of({"messages": CHAT[1:]}, tokenizer=name))
    (expected,) = load_tokenizer(name).encode_batch(["A1<|im_end|>A2<|im_end|>"])
    assert targets == expected.tolist()
