"""A request with its answers, whichever format it was logged in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.client.access import depends_on_seed, opts_out

Json = dict[str, Any]
Text = str | list[int]  # or its token ids
SEEDED, OPTED_OUT, HAS_MEDIA = "have a seed", "opt out", "have images or other media"


class UnusableError(Exception):
    """One record cannot be used. The reason never quotes its text, but `detail` may."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


class NoTrafficError(UnusableError):
    """No engine saw this record, so the replay lacks nothing without it."""


@dataclass(kw_only=True)
class Exchange:
    model: str = ""
    time: float | None = None
    options: Json = field(default_factory=dict)  # for `DraftClient.open`
    # Why it stays in its engine, if it does. These words follow "requests that".
    kept_because: str = ""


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


def sharing(request: Json, *, has_media: bool = False) -> tuple[Json, str]:
    """The arguments of `DraftClient.open`, and why it stays in its engine, if it does."""
    extra = request.get("vllm_xargs")
    extra = extra if isinstance(extra, dict) else {}
    seed, temperature = request.get("seed"), request.get("temperature")
    # The API takes a seed of -1 for none. Without a temperature, nearly every model samples.
    causes = {
        SEEDED: depends_on_seed(None if seed == -1 else seed, temperature not in (0, "0")),
        OPTED_OUT: opts_out(extra),
        HAS_MEDIA: has_media,
    }
    if cause := next(filter(causes.get, causes), ""):
        return {"remote": False}, cause
    options: Json = {}
    scope, salt = extra.get("starsd_scope"), request.get("cache_salt")
    if scope not in (None, ""):
        options["scope"] = str(scope)
    if salt not in (None, ""):
        options["cache_salt"] = str(salt)
    if (
        scope == ""
        or request.get("store") in (False, "false")
        or request.get("repetition_detection")
    ):
        options["store"] = False
    return options, ""
