"""Give an order to every replica of a running service."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass

from starsd_vllm.cli.flags import add_flags, from_flags
from starsd_vllm.client.options import ClientOptions, scope_name
from starsd_vllm.errors import StarSDError
from starsd_vllm.options import from_environment, number, option


@dataclass(frozen=True)
class ControlOptions:
    scope: str | None = option(
        None, scope_name, "For `forget`: the scope, an engine's or a request's own."
    )
    timeout_s: float = option(10, number(0.1, 600), "How long the replicas have to answer.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("endpoint", metavar="ENDPOINT", help="As you would give it to an engine.")
    parser.add_argument(
        "order",
        choices=["pause", "resume", "forget"],
        help="pause: engines draft alone. resume: end that. forget: erase a scope's answers.",
    )
    add_flags(parser, ControlOptions)
    add_flags(parser, ClientOptions, ("key_file",))


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.client.connection import open_network
    from starsd_vllm.client.control import tell_all
    from starsd_vllm.protocol.messages import Forget, Forgotten, Pause, Paused
    from starsd_vllm.protocol.scopes import digest

    options, forgets = ControlOptions(**from_flags(ControlOptions, args)), args.order == "forget"
    if forgets and not options.scope:
        raise StarSDError("name the scope to forget, with --scope.")
    if options.scope and not forgets:
        raise StarSDError(f"{args.order} holds for all of a tenant's engines. Leave out --scope.")
    given = from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)
    network = open_network(args.endpoint, given.get("key_file"))
    order = Forget(digest(options.scope)) if options.scope else Pause(args.order == "pause")
    replies = tell_all(network, order, options.timeout_s)
    for label, reply in replies.items():
        if isinstance(reply, Forgotten):
            print(f"{label} has erased {reply.num_tokens} tokens.")
        elif isinstance(reply, Paused):
            engines = f"{reply.num_engines} engine{'s' * (reply.num_engines != 1)}"
            print(f"{label} has {args.order}d, and knew {engines}.")
    if problems := [f"{at}: {reply}" for at, reply in replies.items() if isinstance(reply, str)]:
        failure = "the scope may not be erased" if forgets else f"it may not have {args.order}d"
        raise StarSDError("\n".join([f"{failure} everywhere.", *problems]))
