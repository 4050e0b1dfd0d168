"""Show whether a service is helping its engines, by how much, and if not, why not."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, from_flags
from starsd_vllm.cli.output import console_beside
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import ENOUGH_TOKENS
from starsd_vllm.logs import plain
from starsd_vllm.options import boolean, number, option
from starsd_vllm.protocol.counters import Counters, Gain, live_gain
from starsd_vllm.protocol.messages import VERSION

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

Status = dict[str, Any]

ORIGINS = "model", "memory", "engine", "head"
OUTCOMES = "used", "weaker", "late", "busy", "no_room", "unreachable", "paused"
OUTCOME_TITLES = {"no_room": "no\nroom", "unreachable": "cut\noff"}
CAUSES = {
    "late": "guesses come too late",
    "busy": "the service is too busy",
    "no_room": "its KV cache is full",
    "unreachable": "it was cut off",
    "paused": "the service is paused",
}
LEGEND = '"with us" and "alone" are tokens per step. The gain also counts the waits.'
MIN_GAIN = 1.03  # as for the alert
MIN_STEPS = 200  # of requests. Fewer say little.
# A working engine reports every second, so one that is silent for this long is idle or gone.
SILENT_S = 10
# While other engines work, a refusal is shown for this long. A refused engine tries every second.
REFUSAL_S = 60
MAX_NAMED = 4  # engines, in a sentence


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
    from rich.live import Live

    options = TopOptions(**from_flags(TopOptions, args))
    console = console_beside(None)
    last = {url: _fetch(url) for url in args.urls}
    if options.once:
        console.print(_view(last, {}))
        return
    with Live(_view(last, {}), console=console, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(options.interval_s)
            before = last
            last = {}
            for url in args.urls:
                try:
                    last[url] = _fetch(url)
                except StarSDError as error:  # a replica may be restarting
                    last[url] = {"state": str(error)}
            live.update(_view(last, before))


def _fetch(url: str) -> Status:
    import http.client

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


def _view(replicas: dict[str, Status], before: dict[str, Status]) -> RenderableType:
    """The rates are those since `before`. An engine's figures are added up over its replicas."""
    from rich.console import Group

    engines = _engines(replicas, before)
    gains = _table(
        "engine", "gain", "with\nus", "alone", "wait\nms", "reqs", "scope's\ntokens", "step"
    )
    gains.add_column("why not", no_wrap=True)
    titles = (OUTCOME_TITLES.get(each, each) for each in OUTCOMES)
    shares = _table("engine", *(f"from\n{each}" for each in ORIGINS), *titles, "kept")
    for name, (new, step, has_scope) in engines.items():
        rates = ["-"] * 3
        gain = _gain(new)
        if gain:
            rates = [f"{gain.ratio - 1:+.0%}", f"{gain.with_us:.2f}", f"{gain.without:.2f}"]
        wait = f"{1000 * new['wait_seconds'] / new['steps']:.1f}" if new["steps"] else "-"
        held = f"{new['scope_tokens']:,}" if has_scope else "-"
        why = "" if gain and gain.ratio >= MIN_GAIN else _why_not(new, has_scope)
        gains.add_row(name, *rates, wait, str(new["sessions"]), held, step, why)
        origins = _shares([new[f"accepted_{each}"] for each in ORIGINS])
        outcomes = _shares([new[f"outcome_{each}"] for each in OUTCOMES])
        shares.add_row(name, *origins, *outcomes, str(new["kept_requests"]))
    adapters = [each for status in replicas.values() for each in status.get("adapters", ())]
    total = sum((new for new, _, _ in engines.values()), Counter[str]())
    parts: list[RenderableType] = [*_opening(replicas, total)]
    if total["outcome_no_room"]:
        parts += [_no_room_line(total)]
    if num_followed := total["predicted_tokens"] + total["mispredicted_tokens"]:
        share = total["predicted_tokens"] / num_followed
        parts += [f"Predictions foresaw {share:.0%} of their answers. They need no service."]
    parts += _translation_lines(replicas)
    parts += ["", gains, LEGEND, "", shares] if engines else []
    parts += ["", _adapters_view(adapters)] if adapters else []
    return Group(*parts, "", *itertools.starmap(_replica_line, replicas.items()))


def _engines(
    replicas: dict[str, Status], before: dict[str, Status]
) -> dict[str, tuple[Counter[str], str, bool]]:
    """By name: its figures, its kind of step, and whether it has a scope."""
    engines: dict[str, tuple[Counter[str], str, bool]] = {}
    for url, status in replicas.items():
        for name, now in status.get("engines", {}).items():
            then = before.get(url, {}).get("engines", {}).get(name)
            if not then or then["drafts"] > now["drafts"]:  # its counters have started again
                then = dict.fromkeys(now, 0)
            known = Counter[str](), plain(status["engine_steps"][name])
            new = engines.setdefault(plain(name), (*known, name in status["scoped_engines"]))[0]
            most = max(new["scope_tokens"], now["scope_tokens"])
            new.update({key: now[key] - then[key] * (key != "sessions") for key in now})
            new["scope_tokens"] = most
    return dict(sorted(engines.items()))


def _gain(counts: Counter[str]) -> Gain | None:
    return live_gain(Counters(*(counts[name] for name in Counters.__struct_fields__)))


def _opening(replicas: dict[str, Status], total: Counter[str]) -> list[str]:
    """A refused engine has no figures, and a stopped one's are old. So both are said first."""
    silences = [
        engine["silent_seconds"]
        for status in replicas.values()
        for engine in status.get("engines", {}).values()
    ]
    silent_s = min(silences, default=math.inf)
    refused = [each for status in replicas.values() for each in status.get("refused", ())]
    refused.sort(key=lambda each: each["seconds_ago"])
    by_cause: dict[str, list[Status]] = {}
    for each in refused:
        if each["seconds_ago"] < max(REFUSAL_S, silent_s):
            by_cause.setdefault(each["cause"], []).append(each)
    lines = [_refusal_line(cause, peers) for cause, peers in by_cause.items()]
    if not silences:
        return lines or ["No engine has come."]
    if silent_s >= SILENT_S:
        return [*lines, f"No engine has reported for {silent_s:.0f} s, so any figures are old."]
    if lines:
        lines += ["", "For the engines that it has admitted:"]
    return [*lines, _headline(total)]


def _refusal_line(cause: str, peers: list[Status]) -> str:
    """The peers come newest first. Several replicas may have refused the same one."""
    newest = peers[0]
    num_others = len({each["whom"] for each in peers}) - 1
    others = f" and {num_others} more" if num_others else ""
    return plain(f"It refused {newest['whom']}{others}, {newest['seconds_ago']:.0f} s ago: {cause}")


def _headline(total: Counter[str]) -> str:
    if not (gain := _gain(total)):
        return "No gain is known: no request was compared."
    verdict = "It helps" if gain.ratio >= MIN_GAIN else "It is not helping"
    count = total["compared_drafts"]
    doubt = f" Only {count} steps show that." * (count < MIN_STEPS)
    return f"{verdict}: {gain.ratio - 1:+.0%} tokens a second, over the same engines alone.{doubt}"


def _no_room_line(total: Counter[str]) -> str:
    share = total["outcome_no_room"] / sum(total[f"outcome_{each}"] for each in OUTCOMES)
    return (
        f"There are more requests than the KV cache holds, so {share:.1%} of the drafts were made "
        "without the model. Give the service more memory or a shorter --max-model-len, or add a "
        "replica."
    )


def _translation_lines(replicas: dict[str, Status]) -> list[str]:
    by_model: dict[str, set[str]] = {}
    for status in replicas.values():
        for name in status.get("translated_engines", ()):
            by_model.setdefault(status["engine_models"][name], set()).add(name)
    lines = []
    for model, names in sorted(by_model.items()):
        others = f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
        whom = ", ".join(sorted(names)[:MAX_NAMED]) + others
        lines.append(plain(f"Drafts for {whom} are translated from {model}'s tokens."))
    return lines


def _why_not(new: Counter[str], has_scope: bool) -> str:
    outcome = max(OUTCOMES, key=lambda each: new[f"outcome_{each}"])
    if not new[f"outcome_{outcome}"]:
        return "its requests stay in it" if new["kept_requests"] else "it is idle"
    if outcome in CAUSES:
        return CAUSES[outcome]
    if (gain := _gain(new)) and gain.with_us >= MIN_GAIN * gain.without:
        return "waits use the gain up"
    if new["unaided_drafts"] > new["aided_drafts"]:
        return "most requests go without"
    if not new["accepted_model"] and new["scope_tokens"] < ENOUGH_TOKENS:
        return "its scope holds little" if has_scope else "it names no scope"
    return "it drafts as well alone"


def _replica_line(url: str, status: Status) -> str:
    if "engines" not in status:
        return plain(f"{url}: {status['state']}")
    whom = f" for {', '.join(status['paused'])}" * any(status["paused"])
    line = plain(
        f"{url}: {status['state']}{f' (paused{whom})' * bool(status['paused'])}, "
        f"{status['model']}, load {status['load']:.0%}, "
        f"KV cache {status['kv_cache_usage_perc']:.0%}, {status['num_sessions']} sessions, "
        f"{status['memory_tokens']:,} tokens in memory"
    )
    if len(status["models"]) < 2:
        return line
    return "\n".join([line, *itertools.starmap(_model_line, status["models"].items())])


def _model_line(name: str, model: Status) -> str:
    return "  " + plain(
        f"{name}: {model['engines']} engines, load {model['load']:.0%}, "
        f"KV cache {model['kv_cache_usage_perc']:.0%}, {model['sessions']} sessions"
    )


def _shares(counts: list[int]) -> list[str]:
    return [f"{count / sum(counts):.0%}" if any(counts) else "-" for count in counts]


def _adapters_view(adapters: list[Status]) -> RenderableType:
    """The shares are of the tokens lately drafted, before they were mixed with memory."""
    table = _table(
        "scope", "serves", "tokens\nlearned", "swaps", "plain\nright", "now\nright", "gain"
    )
    for adapter in adapters:
        before = adapter["plain_right"]
        now = adapter["served_right"]
        shares = ["-"] * 3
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
