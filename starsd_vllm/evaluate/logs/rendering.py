"""Turns logged text into the target's tokens, as vLLM would."""

from __future__ import annotations

import bisect
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.evaluate.logs.exchange import (
    Chat,
    Completion,
    Exchange,
    Json,
    Text,
    UnusableError,
)
from starsd_vllm.hub import HubOptions
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import (
    Vocabulary,
    load_tokenizer,
    load_vocabulary,
    uses_mistrals,
)

# Each turn's prompt repeats the last one's, so texts are encoded in pieces, and those are kept.
# A longer piece is cut, since a tokenizer takes 200 bytes for each character.
NUM_KEPT_PIECES = 4096
MAX_PIECE_CHARS = 1 << 16
# Of a long chat's messages, the template is shown the first few, and at least this many last ones.
WINDOW = 16
_OPENS = "<think>"
_CLOSES = "</think>"
_FIX = "Give --chat-template the file that you give to vLLM."


class Renderer:
    """Applies the target's chat template and tokenizer. Tokens come out packed."""

    def __init__(
        self, target: str, template_file: str | None, options: HubOptions | None = None
    ) -> None:
        self._target = target
        self._template = None
        self._options = options or HubOptions()
        self._encode_kept = functools.lru_cache(NUM_KEPT_PIECES)(self._encode_piece)
        if template_file:
            try:
                self._template = Path(template_file).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", "it is not UTF-8")
                raise StarSDError(
                    f"cannot read --chat-template {template_file}: {cause}."
                ) from None

    @functools.cached_property
    def tokenizer(self) -> Any:
        """Logs of token ids never need it."""
        if not all(map(importlib.util.find_spec, ("jinja2", "transformers"))):
            raise StarSDError('logs of text need more: pip install "starsd-vllm[bench]"')
        # Mistral's own tokenizer has the same tokens, and no template to render a chat with.
        options = replace(self._options, tokenizer_mode="hf")
        tokenizer = load_tokenizer(self._target, options, spares_torch=True)
        tokenizer.chat_template = self._template or tokenizer.chat_template
        return tokenizer

    def vocabulary(self) -> Vocabulary:
        """The vocabulary that an engine would have, since scopes are kept by its fingerprint."""
        if "tokenizer" in vars(self) and not uses_mistrals(self._target, self._options):
            return Vocabulary.of(self.tokenizer)
        return load_vocabulary(self._target, self._options)

    def turns(self, exchange: Exchange, num_repeated: int) -> Iterator[tuple[bytes, list[bytes]]]:
        """Each prompt with its outputs. A transcript's first answers may be repeats."""
        if isinstance(exchange, Completion):
            is_text = isinstance(exchange.prompt, str)
            prompt = (self._encode_piece("", special=True) if is_text else b"") + self._tokens(
                exchange.prompt
            )
            yield prompt, list(map(self._tokens, exchange.choices))
            return
        assert isinstance(exchange, Chat)
        if not self.tokenizer.chat_template:
            raise StarSDError(f"--target {self._target} has no chat template. {_FIX}")
        if exchange.choices:
            prompt_text, outputs = self._texts(exchange, exchange.messages, exchange.choices)
            yield self._encode(prompt_text), list(map(self._encode, outputs))
        else:
            yield from self._transcript(exchange, num_repeated)

    def _transcript(self, chat: Chat, num_repeated: int) -> Iterator[tuple[bytes, list[bytes]]]:
        """Rendering every message for every answer would take quadratic time.

        So older turns leave the template's view, and their tokens are put back where they were.
        """
        messages = chat.messages
        places = [at for at, each in enumerate(messages) if at and each["role"] == "assistant"]
        head = messages[: places[0]]
        start = places[0]
        cut = 0
        settled = b""
        for at in places[num_repeated:]:
            prompt, outputs = self._texts(chat, head + messages[start:at], [messages[at]])
            tokens = self._encode(prompt[:cut]) + settled + self._encode(prompt[cut:])
            yield tokens, list(map(self._encode, outputs))
            if at - start > 2 * WINDOW and at != places[-1]:
                later = places[bisect.bisect(places, at - WINDOW) - 1]
                shorter = self._render(chat, head + messages[later:at], add_generation_prompt=True)
                size = len(prompt) - len(shorter)
                for place in [cut] if cut else self._places_to_cut(prompt, shorter):
                    if prompt[:place] + prompt[place + size :] == shorter:
                        start = later
                        cut = place
                        settled += self._encode(prompt[cut : cut + size])
                        break

    def _places_to_cut(self, longer: str, shorter: str) -> list[int]:
        """Where they part, or better at the special token before that."""
        end = _num_common(longer, shorter)
        starts = [match.start() for match in self._special.finditer(longer, 1, end)]
        return [*starts[-1:], end]

    def _texts(self, chat: Chat, before: list[Json], answers: list[Json]) -> tuple[str, list[str]]:
        if chat.is_prefilled:
            prompt = self._render(chat, before, continue_final_message=True)
            begun = before[-1]["content"]
            before = before[:-1]
        else:
            prompt = self._render(chat, before, add_generation_prompt=True)
            begun = ""

        def added(answer: Json) -> str:
            joined = {**answer, "content": begun + answer["content"]}
            return _added(prompt, self._render(chat, [*before, joined]), answer)

        def output(answer: Json) -> str:
            thought, rest = _apart(answer)
            if not (thought or rest["content"].strip() or "tool_calls" in rest):
                return ""
            text = added(answer)
            # Many templates show a past answer without the reasoning that the target wrote.
            if thought and thought.removeprefix(_OPENS).removesuffix(_CLOSES).strip() not in text:
                is_open = prompt.rstrip().endswith(_OPENS)
                opening = thought.removeprefix(_OPENS).lstrip("\n")
                text = (opening if is_open else f"{_OPENS}\n{opening}") + added(rest)
            elif prompt.rstrip().endswith(_OPENS):
                text = text.removeprefix(f"{_OPENS}\n")
            if not all(call["function"]["name"] in text for call in answer.get("tool_calls", ())):
                raise StarSDError(f"the chat template leaves the answers' tool calls out. {_FIX}")
            return text

        return prompt, list(map(output, answers))

    def _render(self, chat: Chat, messages: list[Json], **how: bool) -> str:
        from jinja2 import TemplateSyntaxError

        options = {**chat.template_options, **how, "tokenize": False, "chat_template": None}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except TemplateSyntaxError as error:
            raise StarSDError(
                f"the chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # templates raise what they like
            raise UnusableError("the chat template rejects it", first_line(error)) from None

    def _tokens(self, text: Text) -> bytes:
        return self._encode(text) if isinstance(text, str) else pack(text)

    def _encode(self, text: str) -> bytes:
        cuts = [0, *(match.start() for match in self._special.finditer(text)), len(text)]
        return b"".join(
            self._encode_kept(text[at : min(at + MAX_PIECE_CHARS, end)])
            for start, end in itertools.pairwise(cuts)
            for at in range(start, end, MAX_PIECE_CHARS)
        )

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        """No token spans the start of one of these."""
        added = self.tokenizer.added_tokens_decoder.values()
        marks = [t.content for t in added if t.special and not (t.lstrip or t.single_word)]
        return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "$")

    def _encode_piece(self, text: str, *, special: bool = False) -> bytes:
        return pack(self.tokenizer.encode(_valid(text), add_special_tokens=special, verbose=False))


def _apart(answer: Json) -> tuple[str, Json]:
    """Its reasoning, up to the mark that ends it, and the answer without that."""
    rest = {key: value for key, value in answer.items() if not key.startswith("reasoning")}
    if thought := answer.get("reasoning"):
        return thought.removesuffix("\n") + f"\n{_CLOSES}", rest
    thought, mark, content = answer["content"].partition(_CLOSES)
    return (thought.lstrip() + mark, {**rest, "content": content}) if mark else ("", rest)


def _num_common(one: str, other: str) -> int:
    """The length of their common start."""
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(ends, False, key=lambda end: not other.startswith(one[:end]))


def _added(prompt: str, whole: str, answer: Json) -> str:
    """What the target wrote after the prompt.

    A template may show the same turns in another way once the answer is there, such as without
    their reasoning. The answer then starts where its own text last occurs.
    """
    for start in (prompt, prompt.rstrip().removesuffix(_OPENS)):
        if whole.startswith(start):
            return whole[len(start) :].rstrip()
    num_same = _num_common(prompt, whole)
    if len(prompt) - num_same > 64 and (content := answer["content"].strip()):
        num_same = max(num_same, whole.rfind(content))
    return whole[num_same:].strip()


def _valid(text: str) -> str:
    """JSON can hold half of a surrogate pair, and a tokenizer cannot."""
    return text.encode(errors="replace").decode()
