"""A request with its answers, whichever format it was logged in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.evaluate.conversation import Provenance

Json = dict[str, Any]
Text = str | list[int]  # or its token ids

HIGH_TEMPERATURE = 0.5


class UnusableError(Exception):
    """One record cannot be used. The reason never quotes its text, but `detail` may."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason = reason
        self.detail = detail


class NoTrafficError(UnusableError):
    """The replay lacks nothing without this record, as when no engine saw it."""


@dataclass(kw_only=True)
class Exchange:
    model: str = ""
    time: float | None = None
    options: Json = field(default_factory=dict)  # for `DraftClient.open`
    # Why it stays in its engine, if it does. These words follow "requests that".
    kept_because: str = ""
    provenance: Provenance = field(default_factory=Provenance)
    temperature: object = None  # as it was logged

    @property
    def is_hot(self) -> bool:
        """Whether it may have sampled at a high temperature. Most models do, by default."""
        temperature = self.temperature
        return not (isinstance(temperature, int | float) and temperature < HIGH_TEMPERATURE)


@dataclass
class Chat(Exchange):
    """Its messages are as vLLM gives them to a chat template."""

    messages: list[Json]
    # A response's choices. A transcript has none, since its answers are among its messages.
    choices: list[Json]
    template_options: Json = field(default_factory=dict)
    is_prefilled: bool = False  # the choices go on from the last message


@dataclass
class Completion(Exchange):
    prompt: Text
    choices: list[Text]


@dataclass
class LoggedByVllm(Completion):
    """vLLM's own log shows neither `cache_salt` nor `store`, and prompts only at DEBUG."""

    has_prompt: bool = True
