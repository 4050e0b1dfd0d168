"""Pause or resume a running service, or list, load or erase its shared answers.

The order goes to every replica of the endpoint, and the exit status is 1 if any does not confirm.
A scope is a name under which engines share their answers. If the service has keys, give a tenant's
--key-file, and the order holds for that tenant only.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import re
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, client_options_of, from_flags, require_temporary_folder
from starsd_vllm.cli.output import Page, counted, new_console, progress_bars
from starsd_vllm.client.options import ClientOptions, scope_option
from starsd_vllm.errors import StarSDError
from starsd_vllm.hub import HubOptions
from starsd_vllm.logs import plain
from starsd_vllm.options import boolean, number, option, several, text
from starsd_vllm.protocol.messages import FOLDER_ID_BYTES
from starsd_vllm.protocol.scopes import digest, salt_digest

if TYPE_CHECKING:
    from starsd_vllm.client.connection import Network
    from starsd_vllm.protocol.messages import ScopeList


ORDERS = {
    "pause": "makes the engines draft alone",
    "resume": "ends a pause",
    "scopes": "lists the tenant's scopes",
    "load": "adds the answers in logs to a scope",
    "forget": "erases the answers of a scope or of a cache salt",
}
_PAUSE_ORDERS = "pause", "resume"

_EXAMPLES = """\
For example:

  starsd control tcp://127.0.0.1:7400 pause
  starsd control tcp://127.0.0.1:7400 scopes
  starsd control tcp://127.0.0.1:7400 load requests.jsonl \\
    --scope support --target TARGET
  starsd control tcp://a:7400,tcp://b:7400 forget --scope customer-17
"""


def _folder_id(value: Any) -> bytes:
    if not re.fullmatch(f"[0-9a-fA-F]{{{2 * FOLDER_ID_BYTES}}}", str(value)):
        raise ValueError("a folder's id, as `forget` prints it")
    return bytes.fromhex(value)


@dataclass(frozen=True)
class ControlOptions(HubOptions):
    """The options of `starsd control`."""

    scope: str | None = scope_option(
        "The scope to load or to forget, or the only one to list. To forget or list, you may also "
        "give a scope that requests name for themselves."
    )
    cache_salt: str | None = option(
        None,
        text,
        "In place of `--scope`, `forget` the answers of the requests with this `cache_salt`, in "
        "all scopes. With `-`, the salt is read from standard input, where other users of the "
        "machine cannot see it.",
        is_exact=True,
    )
    wait: bool = option(
        True,
        boolean,
        "After `forget`, wait about a minute, until engines that are cut off have erased their "
        "copies too. `--no-wait` needs a `--state-dir` at every replica.",
    )
    gone: tuple[bytes, ...] | None = option(
        None,
        several(_folder_id),
        "The ids of replicas' state folders that you have deleted for good. The `forget` order "
        "prints the id of each folder whose replica it cannot reach.",
    )
    all_tenants: bool = option(
        False,
        boolean,
        "Make `pause` or `resume` hold for all tenants. `--key-file` must then be the service's "
        "own key.",
    )
    target: str | None = option(
        None, text, "The model that wrote the answers to `load`. Its weights are not loaded."
    )
    chat_template: str | None = option(
        None,
        text,
        "A Jinja file with the chat template of the logs to load, if you give `vllm serve` one.",
        shown_default="the target's own template",
    )
    served_model_name: str | None = option(
        None,
        text,
        "Load only the records whose `model` has this name, and take their answers as the "
        "target's. Put commas between several names.",
    )
    scope_all_requests: bool = option(
        False,
        boolean,
        "Load answers even if their logger leaves out `cache_salt` and `vllm_xargs`. "
        "Give this only if no request had those fields.",
    )
    max_turns: int | None = option(
        None,
        number(1, 10**12, whole=True),
        "Stop loading after the record that brings the count of answers to this number.",
        shown_default="read them all",
    )
    timeout_s: float = option(10, number(0.1, 600), "How long to wait for the replicas to reply.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ENDPOINT ORDER [LOG ...] [options]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "endpoint",
        metavar="ENDPOINT",
        help="The address of every replica, as you would give it to an engine.",
    )
    meanings = " ".join(f'"{order}" {meaning}.' for order, meaning in ORDERS.items())
    parser.add_argument("order", choices=ORDERS, metavar="ORDER", help=meanings)
    parser.add_argument(
        "logs",
        nargs="*",
        default=[],
        metavar="LOG",
        help="A log to load, in any format that starsd eval reads, but for vLLM's own log.",
    )
    add_flags(parser, ControlOptions)
    add_flags(parser, ClientOptions, ("key_file",))


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.client.connection import open_network
    from starsd_vllm.security.keys import read_engine_key, read_operator_key

    options = ControlOptions(**from_flags(ControlOptions, args))
    order = args.order
    _check_usage(order, args.logs, options)
    key_file = client_options_of(args).get("key_file")
    if options.all_tenants and key_file and key_file.endswith(".key"):
        raise StarSDError(
            "--all-tenants takes the service's own key: --key-file DIR/service.secret"
        )
    read_key = read_operator_key if options.all_tenants else read_engine_key
    network = open_network(args.endpoint, key_file, read_key)
    if order in _PAUSE_ORDERS:
        _pause_or_resume(network, order, options)
    elif order == "scopes":
        _show_scopes(scope_lists(network, options.scope, options.timeout_s))
    elif order == "load":
        _load(network, args.logs, options)
    else:
        _forget(network, options)


def _check_usage(order: str, logs: list[str], options: ControlOptions) -> None:
    """Refuses an order that lacks an option, or has one that it would not honour."""
    if order == "load" and not options.scope:
        raise StarSDError("name the scope to load, with --scope.")
    if order == "forget" and bool(options.scope) == bool(options.cache_salt):
        raise StarSDError("name what to forget, with either --scope or --cache-salt.")
    if order != "forget" and (options.cache_salt or options.gone):
        raise StarSDError(f"--cache-salt and --gone are for forget, and not for {order}.")
    if options.scope and order in _PAUSE_ORDERS:
        raise StarSDError(f"{order} holds for all of a tenant's engines. Leave out --scope.")
    if options.all_tenants and order not in _PAUSE_ORDERS:
        raise StarSDError(f"{order} is for one tenant. Leave out --all-tenants.")
    has_right_logs = (logs and options.target) if order == "load" else not logs
    if not has_right_logs:
        raise StarSDError("load takes one or more logs and --target, and no other order takes any.")


def _pause_or_resume(network: Network, verb: str, options: ControlOptions) -> None:
    from starsd_vllm.client.control import Orders
    from starsd_vllm.protocol.messages import VERSION, Pause, Paused

    order = Pause(VERSION, verb == "pause", time.time_ns(), options.all_tenants)
    problems = {}
    # A replica that has not replied has a string in place of a reply, which says why.
    replies = Orders(network, Paused, time.monotonic).tell_all(order, options.timeout_s)
    for label, reply in replies.items():
        if isinstance(reply, str):
            problems[label] = reply
        elif reply.pauses.is_paused != order.paused:
            problems[label] = "it is paused for all tenants, until `resume --all-tenants`."
        elif reply.problem:
            problems[label] = f"it has {verb}d, but {plain(reply.problem)}"
        else:
            print(f"{label} has {verb}d, and knew {counted(reply.num_engines, 'engine')}.")
    _fail_on(problems.items(), f"it may not have {verb}d")


def scope_lists(network: Network, scope: str | None, timeout_s: float) -> dict[str, ScopeList]:
    """Each replica's list of the tenant's scopes, or of only this one, by the replica's label."""
    from starsd_vllm.client.control import Orders
    from starsd_vllm.protocol.messages import VERSION, ListScopes, ScopeList

    order = ListScopes(VERSION, digest(scope) if scope else b"")
    replies = Orders(network, ScopeList, time.monotonic).tell_all(order, timeout_s)
    problems = [(label, reply) for label, reply in replies.items() if isinstance(reply, str)]
    _fail_on(problems, "the scopes cannot be listed")
    return {label: reply for label, reply in replies.items() if isinstance(reply, ScopeList)}


def _show_scopes(lists: dict[str, ScopeList]) -> None:
    page = Page(new_console())
    for label, listing in lists.items():
        rows = [["scope", "tokenizer", "tokens", "newest", "oldest", "engines", "requests' scopes"]]
        for scope in listing.scopes:
            row = [
                plain(scope.name),
                scope.tokenizer.hex()[:8],
                f"{scope.num_tokens:,}",
                _age(scope.newest_s) if scope.num_tokens else "-",
                _age(scope.oldest_s) if scope.num_tokens else "-",
                str(scope.num_engines),
                str(scope.num_inner),
            ]
            rows.append(row)
        page.paragraphs(f"{label} has {counted(len(listing.scopes), 'scope')} for this tenant.")
        if listing.scopes:
            page.table(rows)
    page.print()


def _age(seconds: float) -> str:
    """A time in the largest unit of which it has at least two, such as "36h" or "3d"."""
    for unit, unit_s in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.0f}{unit}"
    return f"{seconds:.0f}s"


def _load(network: Network, paths: list[str], options: ControlOptions) -> None:
    """Sends logs' answers to each replica, but only once all are read and are known to fit."""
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
    capacity = min(listing.max_tokens for listing in lists.values())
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
    num_answers = len({chunk.answer for chunk in chunks})
    num_tokens = sum(chunk.size for chunk in chunks)
    summary = f"Sent {num_tokens:,} tokens, of {num_answers:,} of {logs.main.num_turns:,} answers."
    print(*logs.notes(), summary, sep="\n")
    for label in unsaved:
        print(f"{label} has no --state-dir, so it holds them only while it or an engine runs.")

    # Other scopes may leave this one too small a share, so ask what each replica really holds.
    lists = scope_lists(network, options.scope, options.timeout_s)
    _show_scopes(lists)
    problems = []
    for label, listing in lists.items():
        held = [scope for scope in listing.scopes if scope.tokenizer == hello.fingerprint.digest]
        if sum(scope.num_tokens for scope in held) < num_tokens:
            problems.append((label, f"it {NO_ROOM}"))
    _fail_on(problems, "the answers are not whole")


def _forget(network: Network, options: ControlOptions) -> None:
    """Erases a scope or a salt at each replica, and then waits for engines that are cut off."""
    from starsd_vllm.client.control import WAIT_S, ForgetOrder

    kind = "scope" if options.scope else "salt"
    name = digest(options.scope) if options.scope else salt_digest(_read_salt(options))
    failure = f"the {kind}'s text may not be erased"
    forgetting = ForgetOrder(network, name, time.time_ns(), time.monotonic, options.gone or ())
    outcome = forgetting.begin(options.timeout_s)
    for label, reply in outcome.erased.items():
        if reply.knows_scope:
            said = f"has erased {reply.num_tokens} tokens"
        else:
            said = f"knows no such {kind}"
        if reply.num_keyless_tokens:
            said += f", {reply.num_keyless_tokens} of them from before it had --keys"
        print(f"{label} {said}.", flush=True)
    _fail_on(outcome.failures(waits=options.wait), failure)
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
    _fail_on(outcome.failures(waits=True), failure)
    print("The lease is over. None of this tenant's earlier text remains under that name.")


def _read_salt(options: ControlOptions) -> str:
    """The salt, which may come on standard input, since others could read a command line."""
    if options.cache_salt != "-":
        return str(options.cache_salt)
    try:
        lines = sys.stdin.buffer.read().decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise StarSDError("the salt on standard input is not UTF-8.") from None
    salts = [line for line in lines if line]
    if len(salts) != 1:
        raise StarSDError(f"standard input must have one salt, and has {len(salts)} lines.")
    return salts[0]


def _fail_on(problems: Collection[tuple[str, str]], failure: str) -> None:
    """Raises an error that lists any problems. Each is a replica's label, and what went wrong."""
    if problems:
        lines = (f"{label}: {problem}" for label, problem in problems)
        raise StarSDError("\n".join([f"{failure} everywhere.", *lines]))
