"""Prompts and exported tokenizers, compared with transformers over the chat templates that trl publishes."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from nybble.train.data import DataConfig, open_tokenizer
from nybble.train.data.chat.examples import chat_examples
from nybble.train.data.chat.template import TODAY, TemplateFault
from nybble.train.data.reading.records import interpret
from nybble.train.data.tokenizer import _byte_specification

pytestmark = pytest.mark.slow

TEXT = "High water\n\nat noon"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": SCHEMA}}]
CALLS = [{"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}]
RESULT = {"role": "tool", "content": "12:04", "tool_call_id": "abcdefghi", "name": "tide"}


def chat(*answers, **fields):
    return [
        message
        for number, answer in enumerate(answers)
        for message in (
            {"role": "user", "content": f"Ask {number}"},
            {"role": "assistant", "content": answer, **fields},
        )
    ]


CHATS = {
    "plain": {"messages": chat("Say0", "Say1")},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, *chat("Say0", "Say1")]},
    "reasoning": {
        "messages": chat("Say0", "Say1", reasoning_content="Why"),
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "inline": {"messages": chat("<think>\nWhy\n</think>\n\nSay0", "<think>\nWhy\n</think>\n\nSay1")},
    "tools": {"messages": [*chat("", tool_calls=CALLS), RESULT, chat("Say1")[1]], "tools": TOOLS},
}
LEARNT = {"plain": ["Say0"], "system": ["Say0"], "reasoning": ["Why", "Say0"], "inline": ["Why"], "tools": ["Oban"]}


def tokenizer_files(**settings):
    """Bytes, with special tokens and with merges that reach from a prompt's end into an answer."""
    specification = _byte_specification()
    merges = [["Ċ", "Ċ"], ["Ċ", "<"], [">", "Ċ"], ["Ġ", "S"], ["Ċ", "S"], [">", "S"]]
    vocabulary = specification["model"]["vocab"]
    for token in [*map("".join, merges), "<s>", "</s>"]:
        vocabulary[token] = len(vocabulary)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    specification["added_tokens"] = [{"id": vocabulary[each], "content": each, **flags} for each in ("<s>", "</s>")]
    specification["model"]["merges"] = merges
    settings |= {"bos_token": "<s>", "eos_token": "</s>"}
    return {
        "tokenizer.json": json.dumps(specification).encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


def opened(files, **keys):
    return open_tokenizer(DataConfig(train="builtin:random", **keys), files)


@pytest.fixture(scope="module")
def exports():
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ mood }}"
    adding = tokenizer_files(add_bos_token=True, chat_template=template)
    return {
        "start": opened(adding, chat_template_kwargs={"mood": "calm"}),
        "none": opened(adding, start_token=False),
        "other_end": opened(adding, end_token="!"),
        "bytes": opened({"chat_template.jinja": template.encode()}),
    }


@pytest.fixture(scope="module")
def theirs(request, tmp_path_factory, exports):
    if (python := request.config.getoption("--transformers-python")) is None:
        pytest.skip("needs transformers and trl: pass --transformers-python=INTERPRETER")
    folder = tmp_path_factory.mktemp("peer")
    for name, tokenizer in (exports | {"plain": opened(tokenizer_files())}).items():
        (folder / name).mkdir()
        tokenizer.save(folder / name)
    question = {"tokenizer": "plain", "exports": list(exports), "chats": CHATS, "text": TEXT, "today": str(TODAY)}
    (folder / "request.json").write_text(json.dumps(question))
    command = [python, Path(__file__).with_name("template_peer.py"), "request.json", "answer.json"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "answer.json").read_text())


def test_an_exported_tokenizer_encodes_as_training_did(theirs, exports):
    history = CHATS["plain"]["messages"][:-1]
    for name, tokenizer in exports.items():
        ours = [tokenizer.encode_prompt(TEXT), tokenizer.encode_chat(history), tokenizer.end_token]
        assert theirs["exports"][name] == ours, name


def test_every_answer_is_learnt_after_the_prompt_that_transformers_renders(theirs):
    trained, compared, wrong = dict.fromkeys(CHATS, 0), dict.fromkeys(CHATS, 0), []
    for template, found in theirs["templates"].items():
        tokenizer = opened(tokenizer_files(chat_template=found["source"]))
        for name, record in CHATS.items():
            try:
                examples = list(chat_examples(interpret(record, "text", name), tokenizer))
            except TemplateFault:
                continue
            trained[name] += 1
            starts = [(ids, np.flatnonzero(np.diff(learnt.astype(int)) > 0) + 1) for ids, learnt in examples]
            ours = [ids[:start].tolist() for ids, each in starts for start in each]
            text = "".join(tokenizer.decode(ids[learnt].tolist()) for ids, learnt in examples)
            assert all(part in text for part in [*LEARNT[name], "Say1"]) and "Ask" not in text, (template, name)
            # A template may want its messages in another form, and then fails there or loses a part of them.
            expected, needed = found["prompts"][name], "Oban" if name == "tools" else "Ask 0"
            if None not in expected and needed in tokenizer.decode(expected[-1]):
                compared[name] += 1
                wrong += [(template, name)] * (ours != expected)
    assert not wrong
    assert trained["plain"] == len(theirs["templates"]) > 200
    assert min(compared.values()) > 100
