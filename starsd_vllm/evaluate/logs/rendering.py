"""Turns logged text into the target's tokens, as vLLM would.

A chat's prompt is what the chat template makes of its messages. The text that the target wrote is
not in the log, since vLLM has parsed it into content, reasoning and tool calls. So the chat is
rendered a second time with the answer, and what that adds to the prompt stands for the output.
"""

from __future__ import annotations

import bisect
import functools
import importlib.util
import itertools
import re
from collections.abc import Callable, Iterator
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

# Each turn's prompt repeats the previous one's. So a text is split at its special tokens, and the
# tokens of this many pieces are cached.
NUM_CACHED_PIECES = 4096
# A longer piece is split further, since a tokenizer takes 200 bytes of memory for each character.
MAX_PIECE_CHARS = 1 << 16
# Of a long transcript, the template sees the messages before the first answer, and at least this
# many of the latest.
WINDOW = 16
# If a chat with its answer differs from the prompt within no more than this many of the prompt's
# last characters, the answer is taken to start at that difference.
_MAX_CHANGED_CHARS = 64
_THINK = "<think>"
_END_THINK = "</think>"
_FIX = "Give --chat-template the file that you give to vLLM."


class Renderer:
    """Applies the target's chat template and tokenizer. Tokens come out packed."""

    def __init__(
        self, target: str, template_file: str | None, options: HubOptions | None = None
    ) -> None:
        self._target = target
        self._template = None
        self._options = options or HubOptions()
        self._encode_cached = functools.lru_cache(NUM_CACHED_PIECES)(self._encode_piece)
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
        """The target's tokenizer. It is loaded on first use, as logs of token ids never need it."""
        if not all(map(importlib.util.find_spec, ("jinja2", "transformers"))):
            raise StarSDError('logs of text need more: pip install "starsd-vllm[bench]"')
        # Mistral's own tokenizer has the same tokens, and no template to render a chat with.
        options = replace(self._options, tokenizer_mode="hf")
        tokenizer = load_tokenizer(self._target, options, spares_torch=True)
        tokenizer.chat_template = self._template or tokenizer.chat_template
        return tokenizer

    def vocabulary(self) -> Vocabulary:
        """The vocabulary just as an engine would have it, since its fingerprint names a scope."""
        is_loaded = "tokenizer" in vars(self)
        if is_loaded and not uses_mistrals(self._target, self._options):
            return Vocabulary.of(self.tokenizer)
        return load_vocabulary(self._target, self._options)

    def turns(self, exchange: Exchange, num_repeated: int) -> Iterator[tuple[bytes, list[bytes]]]:
        """Yield each prompt with its outputs, except for a transcript's first `num_repeated`."""
        if isinstance(exchange, Completion):
            start = b""
            if isinstance(exchange.prompt, str):  # vLLM adds special tokens, such as a BOS.
                start = self._encode_piece("", special=True)
            yield start + self._tokens(exchange.prompt), list(map(self._tokens, exchange.choices))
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
        """Yield a turn for each answer among a transcript's messages.

        Rendering every message for every answer would take quadratic time. So older messages are
        dropped from what the template sees, and their tokens are spliced back in where their text
        was. Messages are dropped only if that changes nothing else in the rendered prompt.
        """
        messages = chat.messages
        answers = [i for i, each in enumerate(messages) if i > 0 and each["role"] == "assistant"]
        head = messages[: answers[0]]
        start = answers[0]  # the first message after the head that has not been dropped
        splice_at = 0  # the character of a prompt before which the dropped messages belong
        dropped_tokens = b""
        for index in answers[num_repeated:]:
            prompt, outputs = self._texts(chat, head + messages[start:index], [messages[index]])
            before = self._encode(prompt[:splice_at])
            after = self._encode(prompt[splice_at:])
            yield before + dropped_tokens + after, list(map(self._encode, outputs))
            if index - start <= 2 * WINDOW or index == answers[-1]:
                continue

            new_start = answers[bisect.bisect(answers, index - WINDOW) - 1]
            remaining = head + messages[new_start:index]
            shorter = self._render(chat, remaining, add_generation_prompt=True)
            size = len(prompt) - len(shorter)
            candidates = [splice_at] if splice_at else self._splice_points(prompt, shorter)
            for at in candidates:
                if prompt[:at] + prompt[at + size :] == shorter:
                    start = new_start
                    splice_at = at
                    dropped_tokens += self._encode(prompt[at : at + size])
                    break

    def _splice_points(self, longer: str, shorter: str) -> list[int]:
        """The characters at which `longer` may have its extra text, the better one first.

        One is where the two texts first differ. The special token before that is better, since no
        token spans its start.
        """
        end = _common_prefix_len(longer, shorter)
        starts = [match.start() for match in self._special.finditer(longer, 1, end)]
        return [*starts[-1:], end]

    def _texts(self, chat: Chat, before: list[Json], answers: list[Json]) -> tuple[str, list[str]]:
        """The prompt for the messages `before`, and what the target wrote for each answer."""
        if chat.is_prefilled:
            prompt = self._render(chat, before, continue_final_message=True)
            answer_start = before[-1]["content"]
            before = before[:-1]
        else:
            prompt = self._render(chat, before, add_generation_prompt=True)
            answer_start = ""

        def text_added_by(answer: Json) -> str:
            whole_answer = {**answer, "content": answer_start + answer["content"]}
            return _text_after(prompt, self._render(chat, [*before, whole_answer]), answer)

        return prompt, [_output_of(answer, prompt, text_added_by) for answer in answers]

    def _render(self, chat: Chat, messages: list[Json], **how: bool) -> str:
        from jinja2 import TemplateSyntaxError

        options = {**chat.template_options, **how, "tokenize": False, "chat_template": None}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except TemplateSyntaxError as error:
            raise StarSDError(
                f"the chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # A template can raise anything.
            raise UnusableError("the chat template rejects it", first_line(error)) from None

    def _tokens(self, text: Text) -> bytes:
        return self._encode(text) if isinstance(text, str) else pack(text)

    def _encode(self, text: str) -> bytes:
        """Tokenize a text in pieces that go through the cache."""
        cuts = [0, *(match.start() for match in self._special.finditer(text)), len(text)]
        return b"".join(
            self._encode_cached(text[at : min(at + MAX_PIECE_CHARS, end)])
            for start, end in itertools.pairwise(cuts)
            for at in range(start, end, MAX_PIECE_CHARS)
        )

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        """Matches the special tokens before which a text can be split with no change of tokens."""
        added = self.tokenizer.added_tokens_decoder.values()
        marks = [t.content for t in added if t.special and not (t.lstrip or t.single_word)]
        longest_first = sorted(marks, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "$")

    def _encode_piece(self, text: str, *, special: bool = False) -> bytes:
        return pack(self.tokenizer.encode(_valid(text), add_special_tokens=special, verbose=False))


def _output_of(answer: Json, prompt: str, text_added_by: Callable[[Json], str]) -> str:
    """What the target wrote for an answer, with its reasoning. An empty answer gives "".

    `text_added_by` renders the chat with an answer, and gives the text that follows the prompt.
    """
    thought, rest = _split_reasoning(answer)
    if not (thought or rest["content"].strip() or "tool_calls" in rest):
        return ""
    text = text_added_by(answer)
    prompt_opens_thought = prompt.rstrip().endswith(_THINK)
    # Many templates show a past answer without the reasoning that the target wrote.
    if thought and thought.removeprefix(_THINK).removesuffix(_END_THINK).strip() not in text:
        reasoning = thought.removeprefix(_THINK).lstrip("\n")
        if not prompt_opens_thought:
            reasoning = f"{_THINK}\n{reasoning}"
        text = reasoning + text_added_by(rest)
    elif prompt_opens_thought:
        text = text.removeprefix(f"{_THINK}\n")
    if not all(call["function"]["name"] in text for call in answer.get("tool_calls", ())):
        raise StarSDError(f"the chat template leaves the answers' tool calls out. {_FIX}")
    return text


def _split_reasoning(answer: Json) -> tuple[str, Json]:
    """An answer's reasoning, up to and with the tag that ends it, and the answer without that.

    The reasoning may be in a field of its own, or at the start of the content.
    """
    rest = {key: value for key, value in answer.items() if not key.startswith("reasoning")}
    if thought := answer.get("reasoning"):
        return thought.removesuffix("\n") + f"\n{_END_THINK}", rest
    thought, tag, content = answer["content"].partition(_END_THINK)
    if not tag:
        return "", rest
    return thought.lstrip() + tag, {**rest, "content": content}


def _common_prefix_len(one: str, other: str) -> int:
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(ends, False, key=lambda end: not other.startswith(one[:end]))


def _text_after(prompt: str, whole: str, answer: Json) -> str:
    """The part of `whole`, which is the chat with its answer, that follows the prompt.

    A template may show the same turns in another way once the answer is there, such as without
    their reasoning. The answer then starts where its own text last occurs.
    """
    for start in (prompt, prompt.rstrip().removesuffix(_THINK)):
        if whole.startswith(start):
            return whole[len(start) :].rstrip()
    answer_at = _common_prefix_len(prompt, whole)
    content = answer["content"].strip()
    if len(prompt) - answer_at > _MAX_CHANGED_CHARS and content:
        answer_at = max(answer_at, whole.rfind(content))
    return whole[answer_at:].strip()


def _valid(text: str) -> str:
    """Replace lone surrogates, which JSON can hold but a tokenizer cannot take."""
    return text.encode(errors="replace").decode()
