"""Show a live table of a service's engines and adapters."""

from __future__ import annotations

import argparse
import json
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, from_flags
from starsd_vllm.errors import StarSDError
from starsd_vllm.options import boolean, number, option
from starsd_vllm.protocol.text import plain

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

Status = dict[str, Any]

SOURCES = "model", "memory", "engine", "head"
OUTCOMES = "used", "weaker", "late", "busy", "unreachable", "paused"


@dataclass(frozen=True)
class TopOptions:
    once: bool = option(False, boolean, "Print the totals once, and exit.")
    interval_s: float = option(2, number(0.1, 3600), "The time that each live table covers.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls",
        nargs="*",
        metavar="URL",
        default=["http://127.0.0.1:7401"],
        help="The --http-port of each replica. (default: http://127.0.0.1:7401)",
    )
    add_flags(parser, TopOptions)


def run(args: argparse.Namespace) -> None:
    from rich.console import Console, Group
    from rich.live import Live

    options = TopOptions(**from_flags(TopOptions, args))
    console = Console(highlight=False, markup=False, emoji=False)
    last = {url: _fetch(url) for url in args.urls}
    totals = Group(*(_view(url, status, {}) for url, status in last.items()))
    if options.once:
        console.print(totals)
        return
    with Live(totals, console=console, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(options.interval_s)
            views = []
            for url, before in last.items():
                try:
                    last[url] = _fetch(url)
                    views.append(_view(url, last[url], before))
                except StarSDError as error:  # a replica may be restarting
                    views.append(str(error))
            live.update(Group(*views))


def _fetch(url: str) -> Status:
    import http.client

    from starsd_vllm.protocol.messages import VERSION
    from starsd_vllm.web import open_url

    hint = "Give the service's --http-port, such as http://127.0.0.1:7401."
    address = url.strip().rstrip("/").removesuffix("/status")
    address = address if "://" in address else f"http://{address}"
    if not address.startswith(("http://", "https://")):
        raise StarSDError(f"{url} is not an HTTP address. {hint}")
    try:
        with open_url(f"{address}/status", 5) as response:
            status = json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StarSDError(
            f"cannot read {address}/status ({plain(str(error), 120)}). {hint}"
        ) from None
    if not (isinstance(status, dict) and "state" in status):
        raise StarSDError(f"{address} is not a draft service. {hint}")
    if "engines" in status and status.get("protocol") != VERSION:
        raise StarSDError(f"{address} runs another release. Use that one's `starsd top`.")
    return status


def _view(url: str, status: Status, before: Status) -> RenderableType:
    """The rates are those since `before`."""
    from rich.console import Group

    if "engines" not in status:
        return plain(f"{url}: {status['state']}")
    state = status["state"] + " (paused)" * bool(status["num_paused_tenants"])
    heading = plain(
        f"{url}: {state}, {status['model']}, load {status['load']:.0%}, "
        f"KV cache {status['kv_cache_usage_perc']:.0%}, {status['num_sessions']} sessions, "
        f"{status['memory_tokens']} tokens in memory"
    )
    # Titles of two lines leave room for a pod's name in 80 columns.
    titles = ("requests", "tokens/step", "wait\nms", "hits", "misses", "silent\ns", "step")
    table = _table("engine", *titles)
    news = {}
    for name, now in sorted(status["engines"].items()):
        then = before.get("engines", {}).get(name)
        if then and then["drafts"] <= now["drafts"]:  # else its counters have started again
            new = {key: now[key] - then[key] for key in now}
        else:
            new = now
        news[plain(name)], rates = new, ["-"] * 4
        if (drafts := new["drafts"]) and new["steps"]:
            rates = [
                f"{1 + new['accepted_tokens'] / drafts:.2f}",
                f"{1000 * new['wait_seconds'] / new['steps']:.1f}",
                f"{new['hits'] / drafts:.0%}",
                f"{new['misses'] / drafts:.0%}",
            ]
        step = plain(status["engine_steps"][name])
        silence = f"{now['silent_seconds']:.0f}"
        table.add_row(plain(name), str(now["sessions"]), *rates, silence, step)
    adapters = ["", _adapters_view(found)] if (found := status["adapters"]) else []
    return Group(heading, table, *(_gain_views(news) if news else ()), *adapters)


def _gain_views(engines: dict[str, Status]) -> list[RenderableType]:
    gains = _table("tokens/step of", "with us", "without", "gain", *(f"from\n{s}" for s in SOURCES))
    outcomes = _table("drafts of", *OUTCOMES, "kept\nrequests")
    for name, new in engines.items():
        rates = ["-"] * 3
        if new["compared_drafts"] and new["alone_drafts"]:
            ours = 1 + new["compared_accepted_tokens"] / new["compared_drafts"]
            alone = 1 + new["alone_accepted_tokens"] / new["alone_drafts"]
            rates = [f"{ours:.2f}", f"{alone:.2f}", f"{ours / alone - 1:+.0%}"]
        gains.add_row(name, *rates, *_shares([new[f"accepted_{each}"] for each in SOURCES]))
        shares = _shares([new[f"outcome_{each}"] for each in OUTCOMES])
        outcomes.add_row(name, *shares, str(new["kept_requests"]))
    return ["", gains, "", outcomes]


def _shares(counts: list[int]) -> list[str]:
    return [f"{count / sum(counts):.0%}" if any(counts) else "-" for count in counts]


def _adapters_view(adapters: list[Status]) -> RenderableType:
    """The shares are of the tokens lately drafted, before they were mixed with memory."""
    table = _table(
        "scope", "serves", "tokens\nlearned", "swaps", "plain\nright", "now\nright", "gain"
    )
    for adapter in adapters:
        before, now, shares = adapter["plain_right"], adapter["served_right"], ["-"] * 3
        if before is not None:
            shares = [f"{before:.0%}", f"{now:.0%}", f"{now / before - 1:+.0%}" if before else "-"]
        counts = (str(adapter[name]) for name in ("learned_tokens", "swaps"))
        serves = "adapter" if adapter["serving"] else "-"
        table.add_row(plain(adapter["scope"]), serves, *counts, *shares)
    return table


def _table(first: str, *others: str) -> Table:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(first, overflow="fold")
    for title in others:
        table.add_column(title, justify="right", no_wrap=True)
    return table
