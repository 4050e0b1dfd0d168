"""Test a service as an engine would, and print the flags for `vllm serve`.

Run it where the engine runs. It greets each replica, checks the key and the tokenizer, and names
the fix for whatever is wrong. The flags are for the vLLM that is installed here, and for the
target's own head if it has one.
"""

from __future__ import annotations

import argparse
import logging
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.control import scope_lists
from starsd_vllm.cli.flags import add_flags, client_options_of, from_flags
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
from starsd_vllm.options import choice, number, option, text
from starsd_vllm.protocol.scopes import MEMORY_ONLY, digest, unnamed

if TYPE_CHECKING:
    from starsd_vllm.protocol.messages import ScopeList, Target, Welcome

ADAPTIVE_NEEDS = "On an H100 or later, with full CUDA graphs and no LoRA or pipeline parallelism"
# The most of a tenant's other scopes that are named.
MAX_NAMED = 8

_EXAMPLES = """\
For example:

  starsd check tcp://127.0.0.1:7400 --target TARGET
  starsd check --target TARGET --head-method eagle3 --head-model HEAD \\
    --num-speculative-tokens 3
"""


def _head_method(value: Any) -> str:
    """Parses a head's method. vLLM's recipes have family names for `mtp`, like `qwen3_next_mtp`."""
    name = "mtp" if str(value).lower().endswith("_mtp") else value
    return str(choice(*versions.HEAD_METHODS)(name))


@dataclass(frozen=True)
class CheckOptions(HubOptions):
    """The options of `starsd check`."""

    target: str | None = option(
        None, text, "The target model, as you give it to `vllm serve`. It is required."
    )
    num_speculative_tokens: int = option(
        4,
        number(1, 32, whole=True),
        "The draft length in the printed flags. If your engines run a head, give the number of "
        "tokens that the head itself drafts.",
    )
    head_method: str | None = option(
        None,
        _head_method,
        "vLLM's method for a head that your engines run, such as `eagle3`.",
        shown_default="that of the target's own head, if it has one",
    )
    head_model: str | None = option(
        None, text, "The checkpoint of that head, if the head is not part of the target."
    )
    timeout_s: float = option(5, number(0.1, 600), "How long to wait for the replicas to reply.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [ENDPOINT] --target MODEL [options]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "endpoint",
        nargs="?",
        metavar="ENDPOINT",
        help="The service's address, as you would give it to an engine. Without it, the printed "
        "flags are for an engine that uses no service.",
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
    client_options = ClientOptions(**client_options_of(args))
    head = _head_of(options.target, options)
    # A checkpoint that holds only a head names its real target. Flags such as --revision describe
    # the checkpoint that the user has named, and not that target.
    target = head.verifier if head and head.verifier else options.target
    hub = options if target == options.target else options.for_another_model()
    is_hybrid_target = is_hybrid(target, hub)

    welcomes: list[Welcome] = []
    aux_layers = None
    if endpoints:
        welcomes, aux_layers = _greet(args.endpoint, client_options, target, hub, options)
    scope = client_options.scope
    if not scope and any(welcome.model == MEMORY_ONLY for welcome in welcomes):
        scope = unshared_name()
        print(
            f"\nShared answers need a scope, so the lines below name a new one: {scope}. Give the "
            "same name only to engines whose users may see each other's answers, with --scope."
        )
    key_file = client_options.key_file
    commands = _Commands(
        options=options,
        endpoint=",".join(map(str, endpoints)),
        variables={
            "STARSD_KEY_FILE": os.path.abspath(os.path.expanduser(key_file)) if key_file else None,
            "STARSD_SCOPE": scope,
            "STARSD_DRAFT_MODEL": client_options.draft_model,
        },
        is_hybrid=is_hybrid_target,
    )
    # A service that wants hidden states runs a head itself, in place of the engine's.
    wants_states = any(welcome.wants_states for welcome in welcomes)
    titled_versions = _versions()
    for title, version in titled_versions:
        has_speculators = version >= versions.FIRST_WITH_SPECULATORS
        if wants_states and not has_speculators:
            continue
        if head and has_speculators and not wants_states:
            commands.print_beside(head, title)
            title = "Without that head"
        commands.print_alone([target, *hub.vllm_flags()], version, aux_layers, title)

    oldest_version = min(version for _, version in titled_versions)
    if scope and oldest_version < versions.FIRST_WITH_REQUEST_FIELDS:
        print(
            "\nBefore vLLM 0.35 no request can opt out of a scope. To accept that, also set "
            "STARSD_SCOPE_ALL_REQUESTS=true."
        )
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "starsd" not in allowed.split(","):
        raise StarSDError("VLLM_PLUGINS is set, and would keep our plugin out. Add starsd to it.")


def _head_of(target: str, options: CheckOptions) -> OwnHead | None:
    """The head that the engines run: that of --head-method, or else the target's own."""
    own = find_head(target, options)
    if options.head_method is None or (own and own.method == options.head_method):
        return own
    return OwnHead(options.head_method, verifier=own.verifier if own else None)


def _greet(
    endpoint: str,
    client_options: ClientOptions,
    target: str,
    hub: HubOptions,
    options: CheckOptions,
) -> tuple[list[Welcome], list[int] | None]:
    """Reports on each replica. Returns their welcomes, and the layers that a head there reads."""
    from starsd_vllm.client.connection import open_network
    from starsd_vllm.client.link import Greeting, greet_all, hello_of
    from starsd_vllm.protocol.messages import CHECK
    from starsd_vllm.protocol.vocabulary import load_vocabulary

    network = open_network(endpoint, client_options.key_file)
    vocabulary = load_vocabulary(target, replace(hub, tokenizer=options.tokenizer))
    hello = hello_of(replace(client_options, name="starsd-check"), vocabulary)
    hello.step = CHECK
    # The client would log what is printed here anyway.
    logging.getLogger("starsd_vllm.client").setLevel(logging.ERROR)

    def greet(aux_layers: list[int]) -> list[Greeting]:
        hello.target = _describe_target(target, aux_layers, hub)
        return greet_all(network, hello, options.timeout_s)

    greetings = greet([])
    # A replica with a head says which of the target's layers it reads, so offer it those.
    aux_layers = next((each.wanted_layers for each in greetings if each.wanted_layers), None)
    if aux_layers:
        greetings = greet(aux_layers)
    for greeting in greetings:
        if greeting.welcome and not greeting.problem:
            report = _on_replica(greeting.welcome, greeting.round_trip_s, client_options)
            print(f"{greeting.label} {report}")
    problems = [greeting.problem for greeting in greetings if greeting.problem]
    if problems:
        raise StarSDError("\n".join(problems))
    if client_options.scope:
        for label, listing in scope_lists(network, None, options.timeout_s).items():
            print(f"{label}: {_on_scope(listing, client_options.scope, hello.fingerprint.digest)}")
    return [greeting.welcome for greeting in greetings if greeting.welcome], aux_layers


def _describe_target(name: str, aux_layers: list[int], hub: HubOptions) -> Target | None:
    """What an engine on this machine would tell the service about its target's hidden states."""
    from starsd_vllm.protocol.target import describe

    if _vllm_version() < versions.FIRST_WITH_SPECULATORS:
        return None
    try:
        config = hub.config(name)
    except (OSError, ValueError):
        # Only a service with a head needs the config, and it will say that the sizes differ.
        config = {}
    return describe(name, config, "bfloat16", aux_layers, **hub.hub())


def _on_replica(welcome: Welcome, round_trip_s: float, client_options: ClientOptions) -> str:
    """What to say of a replica that has admitted us, after its label."""
    encryption = "with" if client_options.key_file else "without"
    sentences = [
        f"serves {plain(welcome.model)}, {encryption} encryption.",
        _on_tokenizer(welcome),
        f"A round trip takes {1000 * round_trip_s:.2f} ms.",
    ]
    if welcome.draining:
        sentences.append("It is draining.")
    if welcome.pauses.is_paused:
        sentences.append("It is paused.")
    return " ".join(sentences)


def _on_tokenizer(welcome: Welcome) -> str:
    if welcome.model == MEMORY_ONLY:
        return "It takes any tokenizer."
    if welcome.translates:
        return "It has another tokenizer than the target, so its drafts are translated."
    return f"It {plain(welcome.warning)}" if welcome.warning else "The tokenizer matches."


def _on_scope(listing: ScopeList, scope: str, tokenizer: bytes) -> str:
    """Says what the engine's scope holds, and names the tenant's other scopes.

    An empty scope may be due to a mistake in its name, its tenant or its tokenizer.
    """
    names = plain(scope), unnamed(digest(scope))
    num_tokens = 0
    others = []
    for each in listing.scopes:
        if each.tokenizer != tokenizer:
            others.append(f"{plain(each.name)!r} under another tokenizer ({each.num_tokens:,})")
        elif each.name not in names:
            others.append(f"{plain(each.name)!r} ({each.num_tokens:,})")
        else:
            num_tokens += each.num_tokens
    held = f"the scope {scope!r} holds {num_tokens:,} tokens."
    if not others:
        return f"{held} This tenant has no other."
    return f"{held} This tenant has {', '.join(others[:MAX_NAMED])} too."


@dataclass(frozen=True)
class _Commands:
    """Prints `vllm serve` commands, each with any variant of it for adaptive verification."""

    options: CheckOptions
    endpoint: str  # which is empty for no service
    variables: Mapping[str, str | None]  # Those without a value are left out.
    is_hybrid: bool

    def print_beside(self, head: OwnHead, title: str) -> None:
        """Prints the command for an engine that keeps its head."""
        options = self.options
        head_tokens = head.usable_k(options.num_speculative_tokens)
        advice = advice_beside(head, head_tokens, _vllm_version(), is_hybrid=self.is_hybrid)

        def config(k: int, **more: object) -> str:
            ours = {"head_tokens": head_tokens, "endpoint": self.endpoint}
            if options.head_model:
                more = {"model": options.head_model, **more}
            return versions.selection_beside(head.method, k, ours, **more)

        if advice.k > head_tokens:
            fixed = config(advice.k, num_speculative_tokens_per_batch_size=advice.schedule)
        else:
            fixed = config(advice.k)
        target = [str(options.target), *options.vllm_flags()]
        print(f"\n{title}, beside its {head.method} head:")
        _print_command(self.variables, target, fixed)
        if advice.adaptive_k is not None:
            _print_adaptive(config(advice.adaptive_k, enable_adaptive_verification=True))

    def print_alone(
        self, target: list[str], version: tuple[int, int], aux_layers: list[int] | None, title: str
    ) -> None:
        """Prints the command for an engine with no head. `target` is the model with its flags."""
        k = self.options.num_speculative_tokens
        more = {"speculator_options": {"aux_layers": aux_layers}} if aux_layers else {}
        variables, config = versions.selection(version, self.endpoint, k, **more)
        print(f"\n{title}:")
        _print_command({**variables, **self.variables}, target, config)
        if version >= versions.FIRST_WITH_SPECULATORS:
            adaptive_k = adaptive_k_alone(k, is_hybrid=self.is_hybrid)
            _, config = versions.selection(
                version, self.endpoint, adaptive_k, **more, enable_adaptive_verification=True
            )
            _print_adaptive(config)


def _print_command(variables: Mapping[str, str | None], target: list[str], config: str) -> None:
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value]
    print(*settings, shlex.join(["vllm", "serve", *target, "--speculative-config", config]))


def _print_adaptive(config: str) -> None:
    print(f"{ADAPTIVE_NEEDS}, use this instead:\n--speculative-config {shlex.quote(config)}")


def _vllm_version() -> tuple[int, int]:
    """The version of the vLLM that is installed here, or else the newest that we have tested."""
    return versions.installed_version() or versions.NEWEST_TESTED


def _versions() -> list[tuple[str, tuple[int, int]]]:
    """The versions of vLLM to print commands for, each after its title."""
    installed = versions.installed_version()
    if installed is None:
        return [
            ("vLLM is not installed here. For 0.34 and later", versions.FIRST_WITH_SPECULATORS),
            ("For 0.22 to 0.33", versions.FIRST_WITH_PROPOSERS),
        ]
    name = "vLLM {}.{}".format(*installed)
    if installed < versions.PATCHABLE:
        raise StarSDError(f"{name} has no hook for a plugin. Upgrade it to 0.22 or later.")
    if installed == versions.PATCHABLE:
        return [(f"For {name}, once it has our patch for custom_class", installed)]
    return [(f"For {name}", installed)]
