"""The same conversations give the same tokens, whatever their file and their layout."""

import csv
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from nybble.train.data import load, prepare
from nybble.train.errors import UserError

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
FUNCTIONS = [
    {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}},
    {"name": "wait", "parameters": {"properties": {"hours": {"type": "number"}}}},
]
# These differ in their keys and in their types of number, which a table must make alike.
CALLS = [
    {"name": "tide", "arguments": {"port": 'Ó, "ban"', "hours": 3}},
    {"name": "wait", "arguments": {"hours": 2.5}},
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(call, function):
    calling = say("assistant", "", tool_calls=[{"type": "function", "function": call}])
    messages = [say("system", "S"), say("user", "Q\n1"), calling, say("tool", "R"), say("assistant", "A")]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


def as_openai(call, function):
    parts = [{"type": "text", "text": text} for text in ("Q\n", "1")]
    calling = say("assistant", None, function_call=call | {"arguments": json.dumps(call["arguments"])}, weight=1)
    messages = [say("system", "S"), say("user", parts), calling, say("function", "R"), say("assistant", "A")]
    return {"messages": messages, "functions": [function]}


def as_sharegpt(call, function):
    turns = {"human": "Q\n1", "function_call": json.dumps(call), "observation": "R", "gpt": "A"}
    conversation = [{"from": role, "value": text} for role, text in turns.items()]
    return {"conversations": conversation, "system": "S", "tools": json.dumps([function])}


RECORDS = list(map(chat, CALLS, FUNCTIONS))


def write_lines(records, path):
    path.write_text("\n".join(map(json.dumps, records)))


def write_csv(records, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in each.items()} for each in records)


def write_saved(records, path):
    import datasets

    datasets.Dataset.from_list(records).save_to_disk(path, num_shards=2)


WRITERS = {
    "a.json": lambda records, path: path.write_text(json.dumps(records, indent=1)),
    "a.csv": write_csv,
    "a.parquet": lambda records, path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path),
    "a.arrow": lambda records, path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), path),
    "saved": write_saved,
}


@pytest.fixture
def tokens_of(tmp_path, make_config):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)

    def tokens_of(records, name="a.jsonl", write=write_lines):
        write(records, tmp_path / name)
        (source,) = prepare(make_config(train=tmp_path / name, chat_template=template, seq_len=512))
        return bytes(source.entry.tokens), bytes(source.entry.answers)

    return tokens_of


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "records",
    [
        RECORDS,
        [{"prompt": "[1]", "completion": " 007"}] * 2,
        [{"prompt": [say("user", "Q")], "completion": [say("assistant", "A")]}] * 2,
    ],
)
def test_files(tokens_of, name, records):
    assert tokens_of(records, name, WRITERS[name]) == tokens_of(records)


@pytest.mark.parametrize("layout", [as_openai, as_sharegpt])
def test_layouts_with_tools(tokens_of, layout):
    assert tokens_of(list(map(layout, CALLS, FUNCTIONS))) == (expected := tokens_of(RECORDS))
    assert b'[assistant]{"name": "wait", "arguments": {"hours": 2.5}}<end>[tool]R<end>' in expected[0]


def test_alpaca(tokens_of):
    records = [
        {"instruction": "Add", "input": "1, 2", "output": "3", "system": "S", "history": [["Hi", "Hello"]]},
        {"instruction": "Count", "input": "", "output": "1", "system": "", "history": []},
    ]
    greeting = [say("system", "S"), say("user", "Hi"), say("assistant", "Hello")]
    chats = [
        [*greeting, say("user", "Add\n\n1, 2"), say("assistant", "3")],
        [say("user", "Count"), say("assistant", "1")],
    ]
    assert (
        tokens_of(records)
        == tokens_of(records, "a.csv", write_csv)
        == tokens_of([{"messages": each} for each in chats])
    )


def test_a_saved_data_set_gives_each_key_its_split(tmp_path, make_config):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train", "validation")}
    datasets.DatasetDict(splits).save_to_disk(folder := tmp_path / "saved")
    found = [*prepare(make_config(train=folder, valid=folder)), *prepare(make_config(train=folder / "test"))]
    assert [bytes(source.entry.tokens) for source in found] == [b"train\xff", b"validation\xff", b"test\xff"]


def test_a_hub_data_set_by_name(tmp_path, write_corpus, make_config, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write_corpus("set/train.jsonl", ["ab"]), write_corpus("set/test.jsonl", ["cd"])
    name = f"hf:{tmp_path / 'set'}"
    for reused in (False, True):
        found = prepare(make_config(train=name, valid=name))
        assert [(bytes(each.entry.tokens), each.reused) for each in found] == [(b"ab\xff", reused), (b"cd\xff", reused)]
    assert bytes(prepare(make_config(train=f"{name}:default@test"))[0].entry.tokens) == b"cd\xff"
    with pytest.raises(UserError, match="has no split dev, but train, test"):
        load(make_config(train=f"{name}@dev"), seed=0)
