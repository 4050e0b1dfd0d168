"""Turns logged text into the target's tokens, as vLLM would."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.evaluate.formats import Chat, Completion, Json
from starsd_vllm.evaluate.records import UnusableError
from starsd_vllm.hub import HubOptions
from starsd_vllm.protocol.tokenizer import load_tokenizer, load_vocabulary, uses_mistrals
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import Vocabulary

# Each turn's prompt repeats the last one's, so texts are encoded in pieces, and those are kept.
NUM_KEPT_PIECES, MAX_KEPT_CHARS = 1024, 1 << 16
_FIX = "Give --chat-template the file that you give to vLLM."


class Renderer:
    """Tokens come out packed."""

    def __init__(
        self, target: str, template_file: str | None, options: HubOptions | None = None
    ) -> None:
        self._target, self._template, self._options = target, None, options or HubOptions()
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
        tokenizer = load_tokenizer(self._target, replace(self._options, tokenizer_mode="hf"))
        tokenizer.chat_template = self._template or tokenizer.chat_template
        return tokenizer

    def vocabulary(self) -> Vocabulary:
        """As an engine's, since the memory of a scope is kept by its fingerprint."""
        if "tokenizer" in vars(self) and not uses_mistrals(self._target, self._options):
            return Vocabulary.of(self.tokenizer)
        return load_vocabulary(self._target, self._options)

    def completion(self, given: Completion) -> tuple[bytes, bytes]:
        prompt, output = given.prompt, given.output
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(_valid(prompt), verbose=False)
        return pack(prompt), self._encode(output) if isinstance(output, str) else pack(output)

    def turns(self, chat: Chat, places: list[int]) -> Iterator[tuple[bytes, bytes]]:
        """The prompt and the output of each answer at these places."""
        if not self.tokenizer.chat_template:
            raise StarSDError(f"--target {self._target} has no chat template. {_FIX}")
        for at in places:
            *before, answer = chat.messages[: at + 1]
            if not (
                answer["content"].strip() or answer.get("tool_calls") or answer.get("reasoning")
            ):
                continue
            if chat.is_prefilled and at == len(chat.messages) - 1:
                prompt = self._render(chat, before, continue_final_message=True)
                joined = {**answer, "content": before.pop()["content"] + answer["content"]}
            else:
                prompt, joined = self._render(chat, before, add_generation_prompt=True), answer
            output = _added(prompt, self._render(chat, [*before, joined]), answer)
            if not all(call["function"]["name"] in output for call in answer.get("tool_calls", ())):
                raise StarSDError(f"the chat template leaves the answers' tool calls out. {_FIX}")
            yield self._encode(prompt), self._encode(output)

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

    def _encode(self, text: str) -> bytes:
        cuts = [0, *(match.start() for match in self._special.finditer(text)), len(text)]
        pieces = map(text.__getitem__, map(slice, cuts, cuts[1:]))
        return b"".join(
            (self._encode_piece if len(piece) > MAX_KEPT_CHARS else self._encode_kept)(piece)
            for piece in pieces
        )

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        """No token spans the start of one of these."""
        added = self.tokenizer.added_tokens_decoder.values()
        marks = [t.content for t in added if t.special and not (t.lstrip or t.single_word)]
        return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "$")

    def _encode_piece(self, text: str) -> bytes:
        return pack(self.tokenizer.encode(_valid(text), add_special_tokens=False, verbose=False))


def _added(prompt: str, whole: str, answer: Json) -> str:
    """What the target wrote after the prompt.

    A template may show the same turns in another way once the answer is there, such as without
    their reasoning. The answer then starts where its own text last occurs.
    """
    if whole.startswith(prompt):
        return whole[len(prompt) :].rstrip()
    num_same = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071 (these are no paths)
    if len(prompt) - num_same > 64 and (content := answer["content"].strip()):
        num_same = max(num_same, whole.rfind(content))
    return whole[num_same:].strip()


def _valid(text: str) -> str:
    """JSON can hold half of a surrogate pair, and a tokenizer cannot."""
    return text.encode(errors="replace").decode()
