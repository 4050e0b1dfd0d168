"""Give an order to every replica of a running service."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starsd_vllm.cli.flags import add_flags, from_flags
from starsd_vllm.cli.output import progress_bars
from starsd_vllm.client.options import ClientOptions, scope_name
from starsd_vllm.errors import StarSDError
from starsd_vllm.options import boolean, from_environment, number, option

if TYPE_CHECKING:
    from starsd_vllm.client.connection import Network


@dataclass(frozen=True)
class ControlOptions:
    scope: str | None = option(
        None, scope_name, "For `forget`: the scope, an engine's or a request's own."
    )
    wait: bool = option(
        True,
        boolean,
        "For `forget`: wait about a minute, until engines that are cut off have erased it too.",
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

    options, forgets = ControlOptions(**from_flags(ControlOptions, args)), args.order == "forget"
    if forgets and not options.scope:
        raise StarSDError("name the scope to forget, with --scope.")
    if options.scope and not forgets:
        raise StarSDError(f"{args.order} holds for all of a tenant's engines. Leave out --scope.")
    given = from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)
    network = open_network(args.endpoint, given.get("key_file"))
    if options.scope:
        _forget(network, options.scope, options)
    else:
        _pause(network, args.order, options.timeout_s)


def _pause(network: Network, verb: str, timeout_s: float) -> None:
    from starsd_vllm.client.control import Orders
    from starsd_vllm.protocol.messages import VERSION, Pause, Paused

    order = Pause(VERSION, verb == "pause")
    replies = Orders(network, Paused, time.monotonic).tell_all(order, timeout_s)
    for label, reply in replies.items():
        if isinstance(reply, Paused):
            engines = f"{reply.num_engines} engine{'s' * (reply.num_engines != 1)}"
            print(f"{label} has {verb}d, and knew {engines}.")
    problems = {label: reply for label, reply in replies.items() if isinstance(reply, str)}
    _check(problems, f"it may not have {verb}d")


def _forget(network: Network, scope: str, options: ControlOptions) -> None:
    from starsd_vllm.client.forgetting import WAIT_S, Forgetting
    from starsd_vllm.protocol.scopes import digest

    failure = "the scope may not be erased"
    forgetting = Forgetting(network, digest(scope), time.time_ns(), time.monotonic)
    outcome = forgetting.begin(options.timeout_s)
    for label, reply in outcome.erased.items():
        found = (
            f"has erased {reply.num_tokens} tokens" if reply.knows_scope else "knows no such scope"
        )
        if reply.num_keyless_tokens:
            found += f", {reply.num_keyless_tokens} of them from before it had --keys"
        print(f"{label} {found}.", flush=True)
    _check(outcome.problems, failure)
    if not any(reply.knows_scope for reply in outcome.erased.values()):
        print(
            "starsd: warning: no replica knows a scope of that name. Its text may be under another "
            "spelling, under another tenant's --key-file, or at another service.",
            file=sys.stderr,
        )
    if not options.wait:
        print(f"An engine that is cut off may use its copy for another {WAIT_S:.0f} s.")
        return
    print(f"Waiting {WAIT_S:.0f} s, until engines that are cut off have erased it too.", flush=True)
    with progress_bars() as new_bar:
        outcome = forgetting.wait(options.timeout_s, new_bar("Waiting out the lease"))
    _check(outcome.problems, failure)
    print("The lease is over. None of this tenant's text remains under that name.")


def _check(problems: Mapping[str, str], failure: str) -> None:
    if problems:
        lines = (f"{label}: {problem}" for label, problem in problems.items())
        raise StarSDError("\n".join([f"{failure} everywhere.", *lines]))
