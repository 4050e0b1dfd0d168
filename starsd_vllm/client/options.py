"""The options of an engine."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any, Literal

from starsd_vllm.options import amount, boolean, boolean_or_auto, number, option, several, text
from starsd_vllm.protocol.scopes import MAX_NAME_LEN


def _scope_name(value: Any) -> str:
    name = text(value)
    if len(name) > MAX_NAME_LEN:
        raise ValueError(f"a name of at most {MAX_NAME_LEN} characters")
    return name


def scope_option(help: str, *, shown_default: str | None = None) -> Any:
    """A name counts exactly as it is written, here as in a request, or `forget` could miss it."""
    return option(None, _scope_name, help, shown_default=shown_default, is_exact=True)


def unshared_name() -> str:
    """A scope's name for printed commands. With a fixed one, teams would share by accident."""
    return f"scope-{secrets.token_hex(6)}"


@dataclass(frozen=True)
class ClientOptions:
    timeout_ms: float | Literal["auto"] = option(
        "auto",
        number(0, 3_600_000, auto=True),
        "The longest wait in a step. `auto` waits only while that pays. After repeated misses, "
        "the client stops waiting until the service answers again.",
    )
    ngram: bool = option(
        True,
        boolean,
        "Draft from the request's own history too. With false and no `scope`, all drafts are "
        "the draft model's own.",
    )
    draft_model: str | None = option(
        None,
        text,
        "Which of the service's models drafts for it. The last part of the name will do.",
        shown_default="the first that has its tokenizer, or else the first, with translation",
    )
    scope: str | None = scope_option(
        "Names a group of users who may learn of each other's answers. Engines of one scope share "
        "a memory of their answers. Without it, nothing outlives a request.",
    )
    memory_tokens: int = option(
        4 << 20,
        amount(1, 64 << 20),
        "How much of its scope's answers an engine holds. A token takes 24 bytes in the index.",
        shown_default="4M",
    )
    head_tokens: int | None = option(
        None,
        number(1, 1024, whole=True),
        "How many tokens the engine's own head drafts. The drafter goes on from there.",
        shown_default="`num_speculative_tokens`",
    )
    scope_all_requests: bool = option(
        False,
        boolean,
        "Keep answers even where a request's `cache_salt` or `store` is hidden from us: before "
        "vLLM 0.35, under its Rust frontend, or on a route that we do not know.",
    )
    overlap: bool | Literal["auto"] = option(
        "auto",
        boolean_or_auto,
        "Use the mailbox, so that a step never blocks. `auto` uses it on a GPU where its start-up "
        "check passes. `true` uses it or stops at start-up. `false` always blocks.",
    )
    required: bool = option(
        False, boolean, "Stop at start-up if the service is unreachable for 10 s, or refuses."
    )
    min_confidence: float | Literal["auto"] = option(
        "auto",
        number(0, 1, auto=True),
        "End a draft where the chance of acceptance falls below this. `0` always drafts k "
        "tokens. `auto` stops waiting where one more pass would cost more than it gains.",
    )
    key_file: str | None = option(
        None, text, "A tenant's file from `starsd keygen`, to encrypt and authenticate."
    )
    name: str | None = option(
        None, text, "The engine's label in the service's metrics.", shown_default="host and pid"
    )
    weight: float = option(1, number(0.01, 100), "The engine's share of a busy service.")
    share_prefixes: bool = option(
        False,
        boolean,
        "Let the service reuse any cached prefix where vLLM does not report its own cache hit. "
        "This gives up `cache_salt` isolation in the service.",
    )
    aux_layers: tuple[int, ...] | None = option(
        None,
        several(number(0, 4096, whole=True)),
        "For an EAGLE-3 head: the target's layers that it reads. `starsd check` prints them.",
    )
