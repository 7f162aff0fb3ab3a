"""Runs in an interpreter that has transformers and trl, and answers with what a server would send.

`python template_peer.py REQUEST ANSWER` reads tokenizers' folders and chats from one JSON file and writes another.
"""

import importlib.util
import json
import sys
from pathlib import Path


def prompts(tokenizer, chat, **options):
    """The ids of each answer's prompt, or None where transformers cannot render it."""
    found = []
    for index, message in enumerate(chat["messages"]):
        if message["role"] == "assistant":
            variables = {"tools": chat.get("tools"), **chat.get("chat_template_kwargs", {}), **options}
            try:
                ids = tokenizer.apply_chat_template(chat["messages"][:index], add_generation_prompt=True, **variables)
                found.append(ids["input_ids"])
            except Exception:
                found.append(None)
    return found


def main(request_path, answer_path):
    import datetime

    from transformers import AutoTokenizer

    request = json.loads(Path(request_path).read_text())
    today = datetime.datetime.fromisoformat(request["today"])

    class Clock(datetime.datetime):
        now = staticmethod(lambda: today)

    importlib.import_module("transformers.utils.chat_template_utils").datetime = Clock
    answer = {"templates": {}, "exports": {}}
    for folder in request["exports"]:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        chat = prompts(tokenizer, request["chats"]["plain"])[-1]
        answer["exports"][folder] = [tokenizer(request["text"]).input_ids, chat, tokenizer.eos_token_id]
    tokenizer = AutoTokenizer.from_pretrained(request["tokenizer"])
    for path in sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja")):
        source = path.read_text(encoding="utf-8")
        found = {name: prompts(tokenizer, chat, chat_template=source) for name, chat in request["chats"].items()}
        answer["templates"][path.stem] = {"source": source, "prompts": found}
    Path(answer_path).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
