"""Chats and completions, of which only the answers are learnt."""

import json

import numpy as np
import pytest

from nybble.train.data import load, open_tokenizer, prepare, show
from nybble.train.data.chat import examples
from nybble.train.data.chat.template import CHATML, ChatTemplate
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
        if (segments > 0).any()
    ]


def test_only_completions_are_targets_and_examples_stay_whole(config_of):
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in (("ab", "c"), ("d", "ef"), ("gh", "i"))]
    rows = [tuple(map(bytes, row)) for row in rows_of(config_of(*records, seq_len=9))]
    assert rows == [(b"abc\xffdef", b"c\xffef\xff"), (b"ghi", b"i\xff")]


def test_a_long_example_loses_its_end_or_is_dropped(config_of):
    pairs = [("abc", "0123456789"), ("d", "e"), ("long prompt", "f"), ("g", "h")]
    config = config_of(*({"prompt": a, "completion": b} for a, b in pairs), seq_len=4, max_lost_answers=0.5)
    assert [tuple(map(bytes, row)) for row in rows_of(config)] == [
        (b"abc0", b"01"),
        (b"de", b"e\xff"),
        (b"gh", b"h\xff"),
    ]
    train, _ = load(config, seed=0).summary(steps=3)
    assert "4 examples and 33 tokens in 3 sequences" in train
    assert "1 are cut and 1 dropped, which loses 2 of 4 answers; 3 steps take 4.00 epochs" in train


def test_losing_many_answers_is_refused_with_a_length_that_would_do(config_of, caplog):
    records = [{"prompt": "q" * length, "completion": "a"} for length in [1] * 96 + [200, 300, 400, 600]]
    config = config_of(*records, seq_len=128)
    with pytest.raises(UserError, match=r"4 of 100 answers.*data\.seq_len=256 would do, and 640 would lose none"):
        load(config, seed=0)
    prepare(config)
    assert "a run would be refused" in caplog.text
    assert "loses 3 of 100" in load(config.model_copy(update={"seq_len": 256}), seed=0).summary(1)[0]


def test_no_merge_reaches_from_an_answer_into_its_prompt(config_of, write_tokenizer):
    """This tokenizer puts a space before a text, as SentencePiece does, which the answer must not get."""
    pieces = ["<unk>", "▁", "a", "b", "<|endoftext|>", "\n", "ab"]
    model = {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": [["a", "b"]]}
    path = write_tokenizer(model=model, pre_tokenizer=None, normalizer={"type": "Prepend", "prepend": "▁"})
    assert rows_of(config_of({"prompt": "a", "completion": "bab"}, tokenizer=path)) == [([1, 2, 3, 6], [3, 6, 4])]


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


def test_a_changed_template_is_noticed(config_of, tmp_path):
    config = config_of({"messages": CHAT[1:3]}, chat_template=(path := tmp_path / "chat.jinja"))
    for closing in ".!":
        path.write_text("{% for m in messages %}{{ m.content }}" + closing + "{% endfor %}")
        assert bytes(rows_of(config)[0][1]) == f"A1{closing}".encode() + b"\xff"


def loop(body, prompt="[assistant]"):
    """A template that writes `body` for each message `m`."""
    each = "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"
    return each + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def exchanges(*answers):
    answers = [{"content": answer} if isinstance(answer, str) else answer for answer in answers]
    pairs = (({"role": "user", "content": f"Q{n}"}, {"role": "assistant"} | each) for n, each in enumerate(answers))
    return [message for pair in pairs for message in pair]


@pytest.fixture
def shown(config_of, tmp_path):
    def shown(template, record, **keys):
        (path := tmp_path / "chat.jinja").write_text(template)
        record = {"messages": record} if isinstance(record, list) else record
        found = show(config_of(record, chat_template=path, **{"seq_len": 4096} | keys), 99)
        return [example.partition("\n")[2].replace("<|endoftext|>", "$") for example in found]

    return shown


PLAIN = loop("{{ m.content }}<end> ")
STRIPS = "{{ m.content.split('</think>')[-1] }}<end>"
THINKS = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
CALLS = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name + ARGUMENTS }}{% endfor %}<end>"
CALL = {"content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"é":1}'}}]}
LAYOUTS = {
    "history is rewritten": (
        loop(THINKS + "{{ m.content }}<end>"),
        exchanges({"content": "A", "thinking": "R"}, "<think>S</think>B"),
        [
            "[user]Q0<end>[assistant]⟦<think>R</think>A<end>$⟧",
            "[user]Q0<end>[assistant]A<end>[user]Q1<end>[assistant]⟦<think>S</think>B<end>$⟧",
        ],
    ),
    "reasoning is prefilled and stripped": (
        loop(STRIPS, "[assistant]<think>"),
        exchanges("<think>R</think>A"),
        ["[user]Q0<end>[assistant]<think>⟦R</think>A<end>$⟧"],
    ),
    "prefilled reasoning is closed": (
        loop(STRIPS, "[assistant]<think>"),
        exchanges("<b>"),
        ["[user]Q0<end>[assistant]<think>⟦\n</think>\n\n<b><end>$⟧"],
    ),
    "the system message moves": (
        "{% for m in messages[1:] %}{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}{{ ':' if m.role == 'user' else eos_token }}{% endfor %}",
        CHAT,
        ["S Q1:⟦A1$⟧", "Q1:A1$S Q2:⟦A2$⟧"],
    ),
    "only the last answer has an end token": (
        loop("{{ m.content }}<end> ", "[assistant]{% else %}{{ eos_token }}"),
        exchanges("A", "B"),
        ["[user]Q0<end> [assistant]⟦A<end>⟧ [user]Q1<end> [assistant]⟦B<end> $⟧"],
    ),
    "the next header is always written": (
        loop("{{ m.content }}<end>", "") + "[assistant]",
        exchanges("A"),
        ["[user]Q0<end>[assistant]⟦A<end>$⟧"],
    ),
    "content in parts": (
        loop("{% generation %}{{ m.content[0].text }}{% endgeneration %}<end>"),
        exchanges("A"),
        ["[user]Q0<end>[assistant]⟦A<end>$⟧"],
    ),
    "arguments as an object": (
        loop(CALLS.replace("ARGUMENTS", "c.function.arguments | tojson")),
        exchanges(CALL),
        ['[user]Q0<end>[assistant]⟦f{"é": 1}<end>$⟧'],
    ),
    "arguments as text": (
        loop(CALLS.replace("ARGUMENTS", "c.function.arguments")),
        exchanges(CALL),
        ['[user]Q0<end>[assistant]⟦f{"é": 1}<end>$⟧'],
    ),
    "a greeting, a weight of 0 and a role in capitals": (
        PLAIN,
        [CHAT[2], *exchanges({"content": "A", "weight": 0}, {"role": "Assistant", "content": "B"})],
        ["[assistant]A1<end> [user]Q0<end> [assistant]A<end> [user]Q1<end> [assistant]⟦B<end>$⟧"],
    ),
    "variables": (
        "{{ strftime_now('%Y') }} {{ mood }} {{ documents | tojson(separators=(',', ':')) }}" + PLAIN,
        {"messages": exchanges("A"), "documents": [{"text": "D"}], "chat_template_kwargs": {"mood": "calm"}},
        ['2024 calm [{"text":"D"}][user]Q0<end> [assistant]⟦A<end>$⟧'],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_answer_follows_the_prompt_that_a_server_would_send(shown, name):
    template, record, expected = LAYOUTS[name]
    assert shown(template, record) == expected


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", CHAT, "unsafe"),
        ("{{ raise_exception('no system role') }}", CHAT, "no system role"),
        ("{% for %}", CHAT, "failed"),
        (loop("{{ m.content if m.role != 'system' }}"), CHAT, "leaves out a message of the role 'system'"),
        (loop("{{ m.content if m.role != 'assistant' }}"), CHAT, "leaves out this answer's content"),
        (PLAIN, exchanges({"content": "A", "reasoning": "Why"}), "leaves out this answer's reasoning"),
        (PLAIN, exchanges({"tool_calls": [{"name": "tide"}]}), "leaves out this answer's tool call 'tide'"),
        (PLAIN, exchanges(CALL | {"weight": 0}, "B"), "leaves out a tool call before this answer"),
        (PLAIN, {"messages": CHAT, "tools": [{"name": "f"}]}, "leaves out the record's tools"),
        (
            loop(CALLS.replace("ARGUMENTS", "''")),
            exchanges({"tool_calls": [{"name": "f", "arguments": {"port": 1}}]}),
            "arguments",
        ),
        (loop(THINKS + STRIPS, "[assistant]<think></think>"), exchanges({"content": "A", "thinking": "R"}), "no room"),
    ],
)
def test_a_record_that_the_template_would_damage_is_refused(shown, template, record, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 1: message \d: .*{message}"):
        shown(template, record)


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        loop("{{ m.content }}<end>{{ '!' if loop.last and m.content in ('A7', 'Q9') }}"),
        loop("{{ loop.index }}{{ m.content }}<end>"),
        LAYOUTS["history is rewritten"][0],
    ],
)
def test_a_long_chat_is_laid_out_as_a_short_one_would_be(shown, monkeypatch, template):
    chat = [CHAT[0], *exchanges(*({"content": f"A{n}", "weight": int(n % 5 != 3)} for n in range(20)))]
    windowed = shown(template, chat)
    monkeypatch.setattr(examples, "_WINDOW_ANSWERS", 99)
    assert shown(template + "{# Another entry in the cache. #}", chat) == windowed


def test_a_long_chat_takes_linear_work_or_meets_a_limit(shown, monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    shown(CHATML, exchanges(*["A"] * 300), seq_len=1 << 15)
    assert sum(rendered) < 60 * 300
    rendered.clear()
    monkeypatch.setattr(examples, "MAX_REPEATED_MESSAGES", 30_000)
    with pytest.raises(UserError, match=r"limit for a chat of this size is 10 times, so split it"):
        shown(LAYOUTS["history is rewritten"][0], exchanges(*["A"] * 1500))
    assert sum(rendered) < 1000


def test_chats_without_a_template_take_chatml_and_the_tokenizer_keeps_it(config_of):
    assert load(config_of({"messages": CHAT}), seed=0).tokenizer.files == {"chat_template.jinja": CHATML.encode()}
    assert load(config_of({"prompt": "a", "completion": "b"}), seed=0).tokenizer.files == {}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": CHAT[:2]}, "line 2: no answer to learn"),
        ({"messages": exchanges({"role": "asistant", "content": "A"}, "B")}, "a slip for 'assistant'"),
        ({"messages": ["Hi"]}, "line 2: 'messages' must be a list of objects"),
        ({"messages": exchanges({"content": "A", "weight": 0.5})}, "line 2: message 2: 'weight' must be 0 or 1"),
        ({"messages": exchanges({"content": [{"type": "image_url"}]})}, "a part of type 'image_url'"),
        ({"messages": exchanges({"function_call": {"name": "f", "arguments": "{"}})}, "'arguments' .* not valid JSON"),
        ({"messages": exchanges("\ud83d")}, "half of a Unicode character"),
        ({"messages": [CHAT[1], {"role": "assistant"}]}, "line 2: message 2: 'content' must be a string"),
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
    (expected,) = open_tokenizer(config_of(tokenizer=name)).encode_batch(["A1<|im_end|>A2<|im_end|>"])
    assert targets == expected.tolist()
