"""Test a service as an engine would, and print the flags for `vllm serve`."""

from __future__ import annotations

import argparse
import logging
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.control import scope_lists
from starsd_vllm.cli.flags import add_flags, from_flags
from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.options import ClientOptions, unshared_name
from starsd_vllm.engine import versions
from starsd_vllm.engine.draft_length import (
    OwnHead,
    adaptive_k_alone,
    advice_beside,
    find_head,
    is_hybrid,
)
from starsd_vllm.errors import StarSDError
from starsd_vllm.hub import HubOptions
from starsd_vllm.logs import plain
from starsd_vllm.options import choice, from_environment, number, option, text
from starsd_vllm.protocol.scopes import MEMORY_ONLY, digest, unnamed

if TYPE_CHECKING:
    from starsd_vllm.protocol.messages import ScopeList, Target, Welcome

ADAPTIVE_NEEDS = "On an H100 or later, with full CUDA graphs and no LoRA or pipeline parallelism"


def _head_method(value: Any) -> str:
    """vLLM's recipes call `mtp` by their family's name, such as `qwen3_next_mtp`."""
    name = "mtp" if str(value).lower().endswith("_mtp") else value
    return str(choice(*versions.HEAD_METHODS)(name))


@dataclass(frozen=True)
class CheckOptions(HubOptions):
    target: str | None = option(None, text, "The target model, as you give it to vLLM. Required.")
    num_speculative_tokens: int = option(
        4, number(1, 32, whole=True), "For the printed flags. Beside a head, the head's own tokens."
    )
    head_method: str | None = option(
        None,
        _head_method,
        "The method of a head that your engines run, such as `eagle3`.",
        shown_default="the target's own head",
    )
    head_model: str | None = option(None, text, "That head's checkpoint, if it has its own.")
    timeout_s: float = option(5, number(0.1, 600), "How long each replica has to answer.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "endpoint",
        nargs="?",
        metavar="ENDPOINT",
        help="As you would give it to an engine. Without it, the flags are for no service.",
    )
    add_flags(parser, CheckOptions)
    add_flags(parser, ClientOptions, ("key_file", "scope", "draft_model"))


def run(args: argparse.Namespace) -> None:
    options = CheckOptions(**from_flags(CheckOptions, args))
    if not options.target:
        raise StarSDError("name the target model with --target, so that its tokenizer is checked.")
    if options.head_model and not options.head_method:
        raise StarSDError("name the method of --head-model, with --head-method.")
    endpoints = [] if args.endpoint is None else parse_endpoints(args.endpoint)
    given = from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)
    key_file = given.get("key_file")
    scope = given.get("scope")
    head = find_head(options.target, options)
    if options.head_method not in (None, head and head.method):
        head = OwnHead(str(options.head_method), verifier=head and head.verifier)
    target = (head and head.verifier) or options.target
    # The flags describe the checkpoint that was named, and not the target that a head there names.
    hub = options if target == options.target else options.for_another_model()
    has_states = is_hybrid(target, hub)
    welcomes = list["Welcome"]()
    aux_layers = None
    if endpoints:
        welcomes, aux_layers = _greet(args.endpoint, ClientOptions(**given), target, hub, options)
    if not scope and any(welcome.model == MEMORY_ONLY for welcome in welcomes):
        scope = unshared_name()
        print(
            f"\nMemory needs a scope, so the lines below name a new one: {scope}. Give the same "
            "name only to engines whose users may see each other's answers, with --scope."
        )
    endpoint = ",".join(map(str, endpoints))
    variables = {"STARSD_KEY_FILE": key_file and os.path.abspath(os.path.expanduser(key_file))}
    more = {"speculator_options": {"aux_layers": aux_layers}} if aux_layers else {}
    k = options.num_speculative_tokens
    wants_states = any(w.wants_states for w in welcomes)
    variables["STARSD_SCOPE"] = scope
    variables["STARSD_DRAFT_MODEL"] = given.get("draft_model")
    for title, version in _versions():
        has_speculators = version >= versions.FIRST_WITH_SPECULATORS
        if wants_states and not has_speculators:
            continue
        if head and has_speculators and not wants_states:
            engine = [options.target, *options.vllm_flags()]
            fixed, adapting = _beside(head, options, endpoint, has_states=has_states)
            print(
                f"\n{title}, beside its {head.method} head:\n{_command(variables, engine, fixed)}"
            )
            if adapting:
                print(_instead(adapting))
            title = "Without that head"
        env, config = versions.selection(version, endpoint, k, **more)
        print(f"\n{title}:\n{_command(env | variables, [target, *hub.vllm_flags()], config)}")
        if has_speculators:
            adaptive = more | {"enable_adaptive_verification": True}
            longer = adaptive_k_alone(k, is_hybrid=has_states)
            _, config = versions.selection(version, endpoint, longer, **adaptive)
            print(_instead(config))
    if scope and min(version for _, version in _versions()) < versions.FIRST_WITH_REQUEST_FIELDS:
        print(
            "\nBefore vLLM 0.35 no request can opt out of a scope. To accept that, also set "
            "STARSD_SCOPE_ALL_REQUESTS=true."
        )
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "starsd" not in allowed.split(","):
        raise StarSDError("VLLM_PLUGINS is set, and would keep our plugin out. Add starsd to it.")


def _greet(
    endpoint: str,
    engine: ClientOptions,
    target: str,
    hub: HubOptions,
    options: CheckOptions,
) -> tuple[list[Welcome], list[int] | None]:
    """Report on each replica. Return their welcomes, and the layers that a head there wants."""
    from starsd_vllm.client.connection import open_network
    from starsd_vllm.client.link import Greeting, greet_all, hello_of
    from starsd_vllm.protocol.messages import CHECK
    from starsd_vllm.protocol.vocabulary import load_vocabulary

    key_file = engine.key_file
    scope = engine.scope
    network = open_network(endpoint, key_file)
    vocabulary = load_vocabulary(target, replace(hub, tokenizer=options.tokenizer))
    hello = hello_of(replace(engine, name="starsd-check"), vocabulary)
    hello.step = CHECK
    logging.getLogger("starsd_vllm.client").setLevel(logging.ERROR)  # the report says it all

    def greet(aux_layers: list[int]) -> list[Greeting]:
        hello.target = _target(target, aux_layers, hub)
        return greet_all(network, hello, options.timeout_s)

    greetings = greet([])
    if aux_layers := next((each.wanted_layers for each in greetings if each.wanted_layers), None):
        greetings = greet(aux_layers)
    for label, welcome, problem, round_trip_s, _ in greetings:
        if welcome and not problem:
            is_paused = welcome.pauses.is_paused
            print(
                f"{label} serves {plain(welcome.model)}, {'with' if key_file else 'without'} "
                f"encryption. {_fit(welcome)} A round trip takes {1000 * round_trip_s:.2f} "
                f"ms.{' It is draining.' * welcome.draining}{' It is paused.' * is_paused}"
            )
    if problems := [greeting.problem for greeting in greetings if greeting.problem]:
        raise StarSDError("\n".join(problems))
    if scope:
        for label, found in scope_lists(network, None, options.timeout_s).items():
            print(f"{label}: {_holdings(found, scope, hello.fingerprint.digest)}")
    return [greeting.welcome for greeting in greetings if greeting.welcome], aux_layers


def _holdings(found: ScopeList, scope: str, tokenizer: bytes) -> str:
    """An empty scope may be a mistake in its name, its tenant or its tokenizer."""
    names = plain(scope), unnamed(digest(scope))
    own = [each for each in found.scopes if each.name in names and each.tokenizer == tokenizer]
    held = f"the scope {scope!r} holds {sum(each.num_tokens for each in own):,} tokens."
    others = [
        f"{plain(each.name)!r}{' under another tokenizer' * (each.tokenizer != tokenizer)} "
        f"({each.num_tokens:,})"
        for each in found.scopes
        if each not in own
    ]
    return f"{held} This tenant has {', '.join(others[:8]) or 'no other'}{' too' * bool(others)}."


def _beside(
    head: OwnHead, options: CheckOptions, endpoint: str, *, has_states: bool
) -> tuple[str, str | None]:
    """The speculative config for any engine, and that for adaptive verification, if it suits."""
    count = head.usable_k(options.num_speculative_tokens)
    given = {"head_tokens": count, "endpoint": endpoint}
    model: dict[str, object] = {"model": options.head_model} if options.head_model else {}
    installed = versions.installed_version() or versions.NEWEST_TESTED
    advice = advice_beside(head, count, installed, is_hybrid=has_states)
    by_size = dict(model)
    if advice.k > count:
        by_size["num_speculative_tokens_per_batch_size"] = advice.schedule
    fixed = versions.selection_beside(head.method, advice.k, given, **by_size)
    if advice.adaptive_k is None:
        return fixed, None
    adaptive = model | {"enable_adaptive_verification": True}
    return fixed, versions.selection_beside(head.method, advice.adaptive_k, given, **adaptive)


def _instead(config: str) -> str:
    return f"{ADAPTIVE_NEEDS}, use this instead:\n--speculative-config {shlex.quote(config)}"


def _command(variables: Mapping[str, str | None], target: list[str], config: str) -> str:
    words = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value]
    return " ".join(
        [*words, shlex.join(["vllm", "serve", *target, "--speculative-config", config])]
    )


def _fit(welcome: Welcome) -> str:
    if welcome.model == MEMORY_ONLY:
        return "It takes any tokenizer."
    if welcome.translates:
        return "It has another tokenizer than the target, so its drafts are translated."
    return f"It {plain(welcome.warning)}" if welcome.warning else "The tokenizer matches."


def _target(name: str, aux_layers: list[int], hub: HubOptions) -> Target | None:
    """What an engine here would say of its hidden states."""
    from starsd_vllm.protocol.target import describe

    if (versions.installed_version() or versions.NEWEST_TESTED) < versions.FIRST_WITH_SPECULATORS:
        return None
    try:
        config = hub.config(name)
    except (OSError, ValueError):  # only a head needs it, and says that the sizes differ
        config = {}
    return describe(name, config, "bfloat16", aux_layers, **hub.hub())


def _versions() -> list[tuple[str, tuple[int, int]]]:
    installed = versions.installed_version()
    if installed is None:
        return [
            ("vLLM is not installed here. For 0.34 and later", versions.FIRST_WITH_SPECULATORS),
            ("For 0.22 to 0.33", versions.FIRST_WITH_PROPOSERS),
        ]
    name = "vLLM {}.{}".format(*installed)
    if installed < versions.PATCHABLE:
        raise StarSDError(f"{name} has no hook for a plugin. Upgrade it to 0.22 or later.")
    patch = ", once it has our patch for custom_class" * (installed == versions.PATCHABLE)
    return [(f"For {name}{patch}", installed)]
