"""An engine's options. Their help texts are also the manual's table in docs/reference.md."""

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
    """Declare an option that names a scope.

    The name counts exactly as it is written, spaces included, as it does in a request. Otherwise
    `forget` could miss it.
    """
    return option(None, _scope_name, help, shown_default=shown_default, is_exact=True)


def unshared_name() -> str:
    """A random scope name for printed commands. With a fixed one, teams would share by accident."""
    return f"scope-{secrets.token_hex(6)}"


@dataclass(frozen=True)
class ClientOptions:
    timeout_ms: float | Literal["auto"] = option(
        "auto",
        number(0, 3_600_000, auto=True),
        "The longest time that a step waits for the service's drafts. With `auto`, a step waits "
        "only while that pays. After repeated misses, the engine stops waiting until the service "
        "answers again.",
    )
    ngram: bool = option(
        True,
        boolean,
        "Also draft from n-gram matches in the request's own history. If this is false and there "
        "is no `scope`, all drafts come from the draft model alone.",
    )
    draft_model: str | None = option(
        None,
        text,
        "Which of the service's models drafts for this engine. The last part of the model's name "
        "is enough.",
        shown_default="the first that has its tokenizer, or else the first, with translation",
    )
    scope: str | None = scope_option(
        "The name of a group of engines that share their answers, and draft from them. The users "
        "of one scope can learn of each other's answers. Without a scope, no answer is stored "
        "to draft from, although the service's KV cache holds a request until it needs the space.",
    )
    memory_tokens: int = option(
        4 << 20,
        amount(1, 64 << 20),
        "How many tokens of its scope's shared answers the engine holds. Each token takes 24 bytes "
        "in the index.",
        shown_default="4M",
    )
    head_tokens: int | None = option(
        None,
        number(1, 1024, whole=True),
        "How many tokens of each draft the engine's own head makes. The n-gram drafter continues "
        "from there.",
        shown_default="`num_speculative_tokens`",
    )
    scope_all_requests: bool = option(
        False,
        boolean,
        "Store a request's answer in the scope even if starsd cannot see its `cache_salt` or "
        "`store`. Those fields can be hidden before vLLM 0.35, under its Rust frontend, and on "
        "routes that starsd does not know.",
    )
    overlap: bool | Literal["auto"] = option(
        "auto",
        boolean_or_auto,
        "Use the mailbox, so that drafting never blocks vLLM's worker. `auto` uses it on a GPU "
        "where its start-up check passes. `true` stops the engine at start-up if the mailbox "
        "cannot be used. `false` uses the blocking step, unless the engine has a head.",
    )
    required: bool = option(
        False,
        boolean,
        "Stop the engine at start-up if the service refuses it, or is unreachable for 10 s.",
    )
    min_confidence: float | Literal["auto"] = option(
        "auto",
        number(0, 1, auto=True),
        "End a draft where the chance that all of it is accepted falls below this. `0` always "
        "drafts k tokens. `auto` cuts no draft. It only treats an unlikely draft as complete, so "
        "that a step does not wait for the draft model to add tokens that would seldom be used.",
    )
    key_file: str | None = option(
        None,
        text,
        "A tenant's key file from `starsd keygen`. With it, the connection is encrypted and "
        "authenticated.",
    )
    name: str | None = option(
        None, text, "The engine's label in the service's metrics.", shown_default="host and pid"
    )
    weight: float = option(
        1, number(0.01, 100), "The engine's share of a busy service, relative to other engines."
    )
    share_prefixes: bool = option(
        False,
        boolean,
        "Let the service reuse any cached prefix, in set-ups where vLLM does not report its own "
        "prefix cache hit. This gives up the isolation of `cache_salt` in the service.",
    )
    aux_layers: tuple[int, ...] | None = option(
        None,
        several(number(0, 4096, whole=True)),
        "The target's layers whose hidden states an EAGLE-3 head in the service reads. "
        "`starsd check` prints them.",
    )
