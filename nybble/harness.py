"""A model for EleutherAI's lm-evaluation-harness. It needs the `harness` extra.

`python -m nybble.harness` is the harness's own command line, with `--model nybble` added to its choices.
"""

import hashlib
import json
import random
import sys
from typing import Any

import jax

try:
    import lm_eval.models  # noqa: F401  # The harness lists its own models only while none is registered.
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("nybble.harness needs lm-evaluation-harness: pip install 'nybble[harness]'") from error
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from nybble.layers.transformer.generation import generate
from nybble.layers.transformer.scoring import score
from nybble.train.data.chat.messages import read_messages
from nybble.train.distributed import gpus
from nybble.train.errors import UserError
from nybble.train.hugging_face.files import CONFIG, read_config
from nybble.train.hugging_face.settings import with_defaults
from nybble.train.run import trained
from nybble.train.run.run_storage import names_a_run
from nybble.train.sampling import restored_model
from nybble.train.step.backends import describe_backends
from nybble.train.step.compile_cache import use_compile_cache

_AUTO_BATCH_SIZE = 8
_NEW_TOKENS = 256
"""The most that a task generates unless it says, as with the harness's other models."""


@register_model("nybble")
class NybbleLM(TemplateLM):
    """A run or a Hugging Face model, under any recipe, on one device.

    Args:
        pretrained: `RUN`, `RUN:STEP`, or a Hugging Face model's name or folder.
        batch_size: How many sequences are scored at a time. Text is generated for one prompt at a time.
        max_length: The most tokens that the model reads. By default, the longest context that it was trained on.
        max_batch_size: Limits the batch size `auto`, which is otherwise 8.
        device: The harness passes this to every model. It has no effect, since JAX chooses the device.
        overrides: Config keys, as in `**{"precision.recipe": "nvfp4"}`.
    """

    def __init__(
        self,
        pretrained: str,
        batch_size: int | str = "auto",
        max_length: int | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **overrides: object,
    ) -> None:
        super().__init__()
        gpus.refuse_cpu_fallback()
        name = str(pretrained)
        settings = [f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in overrides.items()]
        run = trained.open_run(name, settings) if names_a_run(name) else None
        config, tokenizer, weights = run.model if run else trained.open_model(name, settings)
        source = json.loads(run.source_files.get(CONFIG, "null")) if run else read_config(name)
        trained_length = max(config.data.seq_len if run else 0, _context_length(source) if source else 0)
        self._stop_tokens = run.stop_tokens if run else tokenizer.stop_tokens
        use_compile_cache(config.run.compile_cache)
        self._config, self._tokenizer, self._model = config, tokenizer, restored_model(config, tokenizer, weights)
        self._backends = describe_backends(self._model, config.precision.backend)
        self.max_length = int(max_length or trained_length)
        is_auto = str(batch_size).startswith("auto")
        self.batch_size = min(_AUTO_BATCH_SIZE, max_batch_size or _AUTO_BATCH_SIZE) if is_auto else int(batch_size)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_token

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows: any token that the tokenizer has for a start, or else the end token."""
        start = self._tokenizer.encode_prompt(self._tokenizer.special_tokens.get("bos_token", ""))
        return start[0] if len(start) == 1 else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of requests, which hold the chat template's text."""
        return hashlib.sha256(
            repr((self._tokenizer.files, self._config.data.chat_template_kwargs)).encode()
        ).hexdigest()

    def get_model_info(self) -> dict[str, object]:
        """The harness adds this to its results."""
        return {"recipe": self._config.precision.recipe, "backends": self._backends}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode_batch([string])[0].tolist()
        return self._tokenizer.encode_prompt(string)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UserError("choose another chat template with data.chat_template among the model's arguments")
        return self._tokenizer.template().source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without the generation prompt, the last message is left open, for the model to continue."""
        messages = read_messages(list(chat_history), "messages")
        text = self._tokenizer.template().render(messages, to_answer=add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        last = last if last in text else last.strip()  # Some templates trim each message.
        return text[: text.rindex(last) + len(last)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[tuple[list[int], list[int]]]:
            each = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return list(map(make_disjoint_window, each))

        of_texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([(None, *pair) for each in of_texts for pair in each], disable_tqdm))
        return [sum(next(scores)[0] for _ in each) for each in of_texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts = []
        for request in tqdm(requests, desc="Generating", disable=disable_tqdm):
            texts.append(self._continue(*request.args))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str] | None, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        scores, found = score(self._model, [each[1:] for each in requests], self.batch_size, self.max_length), {}
        for index, result in tqdm(scores, desc="Scoring", total=len(requests), disable=disable_tqdm):
            found[index] = result.log_probability, result.is_greedy
            if texts := requests[index][0]:
                self.cache_hook.add_partial("loglikelihood", texts, found[index])
        return [found[index] for index in range(len(requests))]

    def _continue(self, context: str, given: dict[str, Any]) -> str:
        how, vocab_size = (
            dict(normalize_gen_kwargs(given, _NEW_TOKENS)),
            min(self._tokenizer.vocab_size, self._model.vocab_size),
        )
        until, count, samples = how.pop("until"), how.pop("max_gen_toks"), how.pop("do_sample")
        temperature, top_k = how.pop("temperature", float(samples)), how.pop("top_k", None)
        # Neither of these changes which token is the likeliest.
        ignored = () if samples else ("top_p", "min_p")
        if unknown := [key for key, value in how.items() if key not in ignored and value != 1]:
            raise UserError(f"nybble generates with temperature and top_k alone, and this task sets {unknown[0]}")
        if count >= self.max_length:
            raise UserError(f"this task generates {count} tokens, which needs a max_length above {self.max_length}")
        prompt = (self.tok_encode(context) or [self.prefix_token_id])[count - self.max_length :]
        key, new, text = jax.random.key(random.getrandbits(31)), [], ""  # The harness seeds `random`.
        top_k = (top_k or vocab_size) if samples else 1
        for token in generate(self._model, prompt, count, key, temperature, top_k, vocab_size, many_prompts=True):
            if token in self._stop_tokens:
                break
            new.append(token)
            text, verbatim = (self._tokenizer.decode(new, special=each) for each in (False, True))
            if any(stop and stop in verbatim for stop in until):
                break
        return postprocess_generated_text(text, until, None)


def _context_length(config: dict[str, Any]) -> int:
    return with_defaults(config)["max_position_embeddings"]


if __name__ == "__main__":
    try:
        cli_evaluate()
    except UserError as error:
        sys.exit(f"error: {error}")
