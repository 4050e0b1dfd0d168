"""Give an order to every replica of a running service."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, from_flags, require_temporary_folder
from starsd_vllm.cli.output import console_beside, progress_bars, table_of
from starsd_vllm.client.options import ClientOptions, scope_option
from starsd_vllm.errors import StarSDError
from starsd_vllm.hub import HubOptions
from starsd_vllm.logs import plain
from starsd_vllm.options import boolean, from_environment, number, option, several, text
from starsd_vllm.protocol.messages import FOLDER_ID_BYTES
from starsd_vllm.protocol.scopes import digest, salt_digest

if TYPE_CHECKING:
    from starsd_vllm.client.connection import Network
    from starsd_vllm.protocol.messages import ScopeList


ORDERS = {
    "pause": "engines draft alone",
    "resume": "end that",
    "scopes": "list a tenant's scopes",
    "load": "add the answers of logs to a scope",
    "forget": "erase the answers of a scope or of a cache salt",
}
_FOR_LOAD = "For `load`: as for `starsd eval`."


def _folder(value: Any) -> bytes:
    if not re.fullmatch(f"[0-9a-fA-F]{{{2 * FOLDER_ID_BYTES}}}", str(value)):
        raise ValueError("a folder's id, as `forget` prints it")
    return bytes.fromhex(value)


@dataclass(frozen=True)
class ControlOptions(HubOptions):
    scope: str | None = scope_option(
        "For `forget` and `scopes`, a request's own scope will do too."
    )
    cache_salt: str | None = option(
        None,
        text,
        "For `forget`, in place of `--scope`: the user with this salt, in all scopes. "
        "`-` reads it from standard input.",
        is_exact=True,
    )
    wait: bool = option(
        True,
        boolean,
        "For `forget`: wait about a minute, until engines that are cut off have erased it too. "
        "`--no-wait` needs a `--state-dir` at every replica.",
    )
    gone: tuple[bytes, ...] | None = option(
        None,
        several(_folder),
        "For `forget`: the ids of replicas' state folders that you have deleted for good.",
    )
    all_tenants: bool = option(
        False, boolean, "For `pause` and `resume`. The key file must be the service's own."
    )
    target: str | None = option(None, text, _FOR_LOAD)
    chat_template: str | None = option(None, text, _FOR_LOAD)
    served_model_name: str | None = option(None, text, _FOR_LOAD)
    scope_all_requests: bool = option(False, boolean, _FOR_LOAD)
    max_turns: int | None = option(None, number(1, 10**12, whole=True), _FOR_LOAD)
    timeout_s: float = option(10, number(0.1, 600), "How long the replicas have to answer.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("endpoint", metavar="ENDPOINT", help="As you would give it to an engine.")
    meanings = " ".join(f"{order}: {meaning}." for order, meaning in ORDERS.items())
    parser.add_argument("order", choices=ORDERS, help=meanings)
    parser.add_argument("logs", nargs="*", default=[], metavar="LOG", help=_FOR_LOAD)
    add_flags(parser, ControlOptions)
    add_flags(parser, ClientOptions, ("key_file",))


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.client.connection import open_network
    from starsd_vllm.security.keys import read_engine_key, read_operator_key

    options = ControlOptions(**from_flags(ControlOptions, args))
    order = args.order
    is_switch = order in ("pause", "resume")
    if order == "load" and not options.scope:
        raise StarSDError("name the scope to load, with --scope.")
    if order == "forget" and bool(options.scope) == bool(options.cache_salt):
        raise StarSDError("name what to forget, with either --scope or --cache-salt.")
    if order != "forget" and (options.cache_salt or options.gone):
        raise StarSDError(f"--cache-salt and --gone are for forget, and not for {order}.")
    if options.scope and is_switch:
        raise StarSDError(f"{order} holds for all of a tenant's engines. Leave out --scope.")
    if options.all_tenants and not is_switch:
        raise StarSDError(f"{order} is for one tenant. Leave out --all-tenants.")
    if bool(args.logs) != (order == "load") or (args.logs and not options.target):
        raise StarSDError("load takes one or more logs and --target, and no other order takes any.")
    given = from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)
    key_file = given.get("key_file")
    if options.all_tenants and key_file and key_file.endswith(".key"):
        raise StarSDError(
            "--all-tenants takes the service's own key: --key-file DIR/service.secret"
        )
    read_key = read_operator_key if options.all_tenants else read_engine_key
    network = open_network(args.endpoint, key_file, read_key)
    if is_switch:
        _pause(network, order, options)
    elif order == "scopes":
        _show_scopes(scope_lists(network, options.scope, options.timeout_s))
    elif order == "load":
        _load(network, args.logs, options)
    else:
        _forget(network, options)


def _pause(network: Network, verb: str, options: ControlOptions) -> None:
    from starsd_vllm.client.control import Orders
    from starsd_vllm.protocol.messages import VERSION, Pause, Paused

    order = Pause(VERSION, verb == "pause", time.time_ns(), options.all_tenants)
    problems = {}
    replies = Orders(network, Paused, time.monotonic).tell_all(order, options.timeout_s)
    for label, reply in replies.items():
        if isinstance(reply, str):
            problems[label] = reply
        elif reply.pauses.is_paused != order.paused:
            problems[label] = "it is paused for all tenants, until `resume --all-tenants`."
        elif reply.problem:
            problems[label] = f"it has {verb}d, but {plain(reply.problem)}"
        else:
            engines = f"{reply.num_engines} engine{'s' * (reply.num_engines != 1)}"
            print(f"{label} has {verb}d, and knew {engines}.")
    _check(problems.items(), f"it may not have {verb}d")


def scope_lists(network: Network, scope: str | None, timeout_s: float) -> dict[str, ScopeList]:
    """Each replica's list of scopes, by its label."""
    from starsd_vllm.client.control import Orders
    from starsd_vllm.protocol.messages import VERSION, ListScopes, ScopeList

    order = ListScopes(VERSION, digest(scope) if scope else b"")
    replies = Orders(network, ScopeList, time.monotonic).tell_all(order, timeout_s)
    problems = [(label, reply) for label, reply in replies.items() if isinstance(reply, str)]
    _check(problems, "the scopes cannot be listed")
    return {label: reply for label, reply in replies.items() if isinstance(reply, ScopeList)}


def _show_scopes(lists: dict[str, ScopeList]) -> None:
    def age(seconds: float) -> str:
        units = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
        unit, size = next((each for each in units if seconds >= 2 * each[1]), units[-1])
        return f"{seconds / size:.0f}{unit}"

    console = console_beside(None)
    for label, found in lists.items():
        rows = [["scope", "tokenizer", "tokens", "newest", "oldest", "engines", "requests' scopes"]]
        for each in found.scopes:
            ages = [age(s) if each.num_tokens else "-" for s in (each.newest_s, each.oldest_s)]
            counts = map(str, (each.num_engines, each.num_inner))
            names = plain(each.name), each.tokenizer.hex()[:8]
            rows.append([*names, f"{each.num_tokens:,}", *ages, *counts])
        count = len(found.scopes)
        console.print(f"{label} has {count} scope{'s' * (count != 1)} for this tenant.")
        if found.scopes:
            console.print(table_of(rows))


def _load(network: Network, paths: list[str], options: ControlOptions) -> None:
    """Nothing is sent until the logs have been read to their ends, and found to fit."""
    from starsd_vllm.client.control import NO_ROOM, Loader
    from starsd_vllm.client.link import hello_of
    from starsd_vllm.evaluate.logs.reader import read_logs
    from starsd_vllm.evaluate.logs.rendering import Renderer
    from starsd_vllm.evaluate.seeding import Seeding
    from starsd_vllm.protocol.messages import CHECK

    require_temporary_folder()
    logging.getLogger("starsd_vllm.client").setLevel(logging.ERROR)
    lists = scope_lists(network, options.scope, options.timeout_s)
    renderer = Renderer(str(options.target), options.chat_template, options)
    capacity = min(each.max_tokens for each in lists.values())
    hello = hello_of(ClientOptions(scope=options.scope), renderer.vocabulary())
    hello.name = "starsd-load"
    hello.step = CHECK
    with contextlib.ExitStack() as stack:
        new_bar = stack.enter_context(progress_bars())
        reading = read_logs(
            paths,
            renderer,
            model=options.served_model_name,
            max_turns=options.max_turns,
            progress=new_bar("Reading"),
        )
        logs = stack.enter_context(reading)
        seeding = Seeding(logs, options)
        loader = Loader(network, hello, options.timeout_s, time.monotonic)
        stack.callback(loader.close)
        chunks = seeding.chunks_to_load(loader.connect(), time.monotonic(), capacity)
        loader.send(chunks, new_bar("Loading"))
        unsaved = loader.save()
    num_kept = len({chunk.answer for chunk in chunks})
    num_tokens = sum(chunk.size for chunk in chunks)
    summary = f"Sent {num_tokens:,} tokens, of {num_kept:,} of {logs.main.num_turns:,} answers."
    print(*logs.notes(), summary, sep="\n")
    for label in unsaved:
        print(f"{label} has no --state-dir, so it holds them only while it or an engine runs.")
    lists = scope_lists(network, options.scope, options.timeout_s)
    _show_scopes(lists)
    problems = []
    for label, found in lists.items():
        held = [each for each in found.scopes if each.tokenizer == hello.fingerprint.digest]
        if sum(each.num_tokens for each in held) < num_tokens:
            problems.append((label, f"it {NO_ROOM}"))
    _check(problems, "the answers are not whole")


def _forget(network: Network, options: ControlOptions) -> None:
    from starsd_vllm.client.control import WAIT_S, ForgetOrder

    kind = "scope" if options.scope else "salt"
    name = digest(options.scope) if options.scope else salt_digest(_read_salt(options))
    failure = f"the {kind}'s text may not be erased"
    forgetting = ForgetOrder(network, name, time.time_ns(), time.monotonic, options.gone or ())
    outcome = forgetting.begin(options.timeout_s)
    for label, reply in outcome.erased.items():
        found = f"knows no such {kind}"
        if reply.knows_scope:
            found = f"has erased {reply.num_tokens} tokens"
        if reply.num_keyless_tokens:
            found += f", {reply.num_keyless_tokens} of them from before it had --keys"
        print(f"{label} {found}.", flush=True)
    _check(outcome.failures(waits=options.wait), failure)
    if not any(reply.knows_scope for reply in outcome.erased.values()):
        print(
            f"starsd: warning: no replica knows a {kind} of that name. Its text may be under "
            "another spelling, under another tenant's --key-file, or at another service.",
            file=sys.stderr,
        )
    if not options.wait:
        print(
            "The order is saved. An engine that is cut off erases its copy when it next reaches "
            f"one of these replicas, or after {WAIT_S:.0f} s without any replica."
        )
        return
    print(f"Waiting {WAIT_S:.0f} s, until engines that are cut off have erased it too.", flush=True)
    with progress_bars() as new_bar:
        outcome = forgetting.wait(options.timeout_s, new_bar("Waiting out the lease"))
    _check(outcome.failures(waits=True), failure)
    print("The lease is over. None of this tenant's earlier text remains under that name.")


def _read_salt(options: ControlOptions) -> str:
    """A salt is a secret, which other users could read in a command line."""
    if options.cache_salt != "-":
        return str(options.cache_salt)
    try:
        lines = sys.stdin.buffer.read().decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise StarSDError("the salt on standard input is not UTF-8.") from None
    salts = list(filter(None, lines))
    if len(salts) != 1:
        raise StarSDError(f"standard input must have one salt, and has {len(salts)} lines.")
    return salts[0]


def _check(problems: Collection[tuple[str, str]], failure: str) -> None:
    """Each problem comes after its replica's label."""
    if problems:
        lines = (f"{label}: {problem}" for label, problem in problems)
        raise StarSDError("\n".join([f"{failure} everywhere.", *lines]))
