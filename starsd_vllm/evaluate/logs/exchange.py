"""Defines an *exchange*: a request with its answers, whichever format it was logged in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.evaluate.conversation import Provenance

Json = dict[str, Any]
Text = str | list[int]  # a text, or its token ids

# From this temperature on, the verdict warns that a replay's greedy drafts understate a model.
HIGH_TEMPERATURE = 0.5


class UnusableError(Exception):
    """One record cannot be used, and is skipped.

    `reason` goes into the results and the report, so it must never quote the record's text.
    `detail` may, since it is shown only on the terminal.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason = reason
        self.detail = detail


class NoTrafficError(UnusableError):
    """A record is skipped, but the replay lacks nothing without it, as when no engine saw it."""


@dataclass(kw_only=True)
class Exchange:
    """What every kind of logged request has, besides its text."""

    model: str = ""
    time: float | None = None  # in seconds. It serves only to put the records in order.
    options: Json = field(default_factory=dict)  # the keyword arguments of `DraftClient.open`
    # Why the request stays in its engine, if it does. In the verdict, this follows "requests that".
    local_because: str = ""
    provenance: Provenance = field(default_factory=Provenance)
    temperature: object = None  # as it was logged

    @property
    def is_hot(self) -> bool:
        """Whether the request may have had a high temperature, as most models do by default."""
        temperature = self.temperature
        return not (isinstance(temperature, int | float) and temperature < HIGH_TEMPERATURE)


@dataclass
class Chat(Exchange):
    """A request with messages, which are in the form that vLLM gives to a chat template."""

    messages: list[Json]
    # The response's choices. A *transcript* has none, since its answers are among its messages.
    choices: list[Json]
    template_options: Json = field(default_factory=dict)
    is_prefilled: bool = False  # whether the choices continue the last message


@dataclass
class Completion(Exchange):
    """A request whose prompt needs no chat template."""

    prompt: Text
    choices: list[Text]


@dataclass
class LoggedByVllm(Completion):
    """A request from vLLM's own log, which shows neither `cache_salt` nor `store`."""

    # vLLM logs prompts only at DEBUG. If this is False, `prompt` is only a placeholder.
    has_prompt: bool = True
