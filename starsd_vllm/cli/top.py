"""Show whether a running service is helping its engines, and if not, why not.

Each engine follows a sample of its requests, and works out how many steps they would have taken
without the service. That gives its gain. The figures are refreshed until you press Ctrl-C.
"""

from __future__ import annotations

import argparse
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from starsd_vllm.cli.flags import add_flags, from_flags
from starsd_vllm.cli.output import Page, counted, new_console
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import ENOUGH_TOKENS
from starsd_vllm.logs import plain
from starsd_vllm.options import boolean, number, option
from starsd_vllm.protocol.counters import Counters, Gain, live_gain
from starsd_vllm.protocol.messages import VERSION

if TYPE_CHECKING:
    from rich.console import Console

# A replica's /status. One that is still loading, or that cannot be reached, has only a "state".
# Names in it come from engines, so they go through `plain` before they are shown.
Status = dict[str, Any]
Replicas = Mapping[str, Status]  # by URL

DEFAULT_URL = "http://127.0.0.1:7401"
# A smaller gain counts as none. The Prometheus alert has the same limit.
MIN_GAIN = 1.03
# A gain that was measured on fewer of the requests' steps than this comes with a warning.
MIN_STEPS = 200
# A working engine reports every second, so one that is silent for this long is idle or gone.
SILENT_S = 10
# While other engines work, a refusal is shown for this long. A refused engine tries every second.
REFUSAL_S = 60
# The most engines that one sentence names.
MAX_NAMED = 4


class _Share(NamedTuple):
    """A column that shows one counter's share of a group of counters."""

    title: str
    meaning: str  # for the legend, where the title does not say it all


# The accepted tokens, by where their draft came from.
ORIGINS = {
    "accepted_model": _Share("from\nmodel", ""),
    "accepted_memory": _Share("from\nshared\nanswers", ""),
    "accepted_engine": _Share("from\nown\ntext", "the request's own text or prediction"),
    "accepted_head": _Share("from\nhead", ""),
}
# The drafts, by whether they came from the service, and if not, why not.
OUTCOMES = {
    "outcome_used": _Share("used", "the draft came from the model or from shared answers"),
    "outcome_weaker": _Share("weaker", "the engine had a likelier draft of its own"),
    "outcome_late": _Share("late", "the service's draft did not come in time"),
    "outcome_busy": _Share("busy", "the service declined to draft"),
    "outcome_no_room": _Share("no\nroom", "the service's KV cache was full"),
    "outcome_unreachable": _Share("cut\noff", "no replica was up"),
    "outcome_paused": _Share("paused", "the service was paused"),
}
# Why an engine gains nothing, if most of its drafts have one of these outcomes.
CAUSES = {
    "outcome_late": "drafts come too late. Use a nearer or faster service.",
    "outcome_busy": "the service is too busy. Add a replica.",
    "outcome_no_room": "the service's KV cache is full.",
    "outcome_unreachable": "no replica could be reached.",
    "outcome_paused": "the service was paused.",  # The counts outlast a pause.
}

_EXAMPLES = """\
For example:

  starsd top
  starsd top http://draft-0:7401 http://draft-1:7401 --once
"""


@dataclass(frozen=True)
class TopOptions:
    """The options of `starsd top`."""

    once: bool = option(False, boolean, "Print the totals so far, and then exit.")
    interval_s: float = option(
        2,
        number(0.1, 3600),
        "How often the figures are refreshed. Each refresh covers only the time since the last.",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [URL ...] [options]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "urls",
        nargs="*",
        metavar="URL",
        default=[DEFAULT_URL],
        help=f"The address of each replica, with its --http-port. Default: {DEFAULT_URL}.",
    )
    add_flags(parser, TopOptions)


def run(args: argparse.Namespace) -> None:
    from rich.live import Live

    options = TopOptions(**from_flags(TopOptions, args))
    console = new_console()
    replicas = {url: _fetch(url) for url in args.urls}
    page = _page(console, replicas, before={})
    if options.once:
        page.print()
        return
    with Live(page.text, console=console, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(options.interval_s)
            before = replicas
            replicas = {}
            for url in args.urls:
                try:
                    replicas[url] = _fetch(url)
                except StarSDError as error:  # The replica may only be restarting.
                    replicas[url] = {"state": str(error)}
            live.update(_page(console, replicas, before).text)


def _fetch(url: str) -> Status:
    import http.client

    from starsd_vllm.web import open_url

    hint = f"Give the service's --http-port, such as {DEFAULT_URL}."
    address = url.strip().rstrip("/").removesuffix("/status")
    if "://" not in address:
        address = f"http://{address}"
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


@dataclass
class _Engine:
    """One engine's figures, added up over its replicas."""

    step: str  # "mailbox" or "blocking"
    has_scope: bool
    counts: Counter[str] = field(default_factory=Counter)  # the rise in each of its `Counters`
    num_sessions: int = 0
    scope_tokens: int = 0  # the most that any replica holds


def _engines(replicas: Replicas, before: Replicas) -> dict[str, _Engine]:
    """Each engine by its name, with its counts since the statuses `before`."""
    engines: dict[str, _Engine] = {}
    for url, status in replicas.items():
        for name, now in status.get("engines", {}).items():
            then = before.get(url, {}).get("engines", {}).get(name)
            if not then or then["drafts"] > now["drafts"]:  # It is new, or has started again.
                then = dict.fromkeys(now, 0)
            engine = engines.setdefault(
                plain(name),
                _Engine(
                    step=plain(status["engine_steps"][name]),
                    has_scope=name in status["scoped_engines"],
                ),
            )
            engine.counts.update({key: now[key] - then[key] for key in Counters.__struct_fields__})
            engine.num_sessions += now["sessions"]
            engine.scope_tokens = max(engine.scope_tokens, now["scope_tokens"])
    return dict(sorted(engines.items()))


def _total(engines: Mapping[str, _Engine]) -> Counter[str]:
    return sum((engine.counts for engine in engines.values()), Counter[str]())


def _gain(counts: Counter[str]) -> Gain | None:
    return live_gain(Counters(*(counts[name] for name in Counters.__struct_fields__)))


def _page(console: Console, replicas: Replicas, before: Replicas) -> Page:
    """The whole screen. What matters most comes first, since a short terminal cuts off the end."""
    engines = _engines(replicas, before)
    total = _total(engines)
    page = Page(console, max_prose_width=None)
    page.paragraphs(*_opening(replicas, total), *_fleet_notes(replicas, total))
    if engines:
        _add_gains(page, engines)
    _add_replicas(page, replicas)
    # The columns go by all that has ever been counted, so that they do not come and go.
    _add_shares(page, engines, ever=_total(_engines(replicas, before={})))
    for url, status in replicas.items():
        if status.get("adapters"):
            _add_adapters(page, url, status)
    return page


def _opening(replicas: Replicas, total: Counter[str]) -> list[str]:
    """The gain, after any refusals, since a refused engine has no figures to show that it fails."""
    silences = [
        engine["silent_seconds"]
        for status in replicas.values()
        for engine in status.get("engines", {}).values()
    ]
    silent_s = min(silences, default=math.inf)
    refusals = _refusals(replicas, max_age_s=max(REFUSAL_S, silent_s))
    if not silences:
        return refusals or ["No engine has connected."]
    if silent_s >= SILENT_S:
        return [*refusals, f"No engine has reported for {silent_s:.0f} s, so any figures are old."]
    if refusals:
        return [*refusals, "For the engines that it has admitted:", _headline(total)]
    return [_headline(total)]


def _refusals(replicas: Replicas, max_age_s: float) -> list[str]:
    """A sentence for each cause of a recent refusal, which names the peer last refused for it."""
    refusals = [each for status in replicas.values() for each in status.get("refused", ())]
    by_cause = defaultdict[str, list[Status]](list)
    for refusal in sorted(refusals, key=lambda each: each["seconds_ago"]):
        if refusal["seconds_ago"] < max_age_s:
            by_cause[refusal["cause"]].append(refusal)
    sentences = []
    for cause, alike in by_cause.items():
        newest = alike[0]
        whom = newest["whom"]
        # Several replicas may have refused the same peer.
        num_others = len({refusal["whom"] for refusal in alike}) - 1
        if num_others:
            whom += f" and {num_others} more"
        sentences.append(
            plain(f"The service refused {whom}, {newest['seconds_ago']:.0f} s ago: {cause}")
        )
    return sentences


def _headline(total: Counter[str]) -> str:
    gain = _gain(total)
    if not gain:
        return "No gain is known, since no request has been compared."
    outcome = "helps" if gain.ratio >= MIN_GAIN else "is not helping"
    change = f"{gain.ratio - 1:+.0%} tokens a second"
    headline = f"The service {outcome}: {change}, over the same engines alone."
    if total["compared_drafts"] < MIN_STEPS:
        headline += f" That is from only {counted(total['compared_drafts'], 'step')}."
    return headline


def _fleet_notes(replicas: Replicas, total: Counter[str]) -> list[str]:
    """Sentences on replicas that are down or paused, a full KV cache, and predictions."""
    notes = []
    for url, status in replicas.items():
        if "engines" not in status:
            notes.append(plain(f"{url}: {status['state']}"))
        elif any(status["paused"]):
            notes.append(plain(f"{url} is paused for {', '.join(status['paused'])}."))
        elif status["paused"]:  # A service without keys has one tenant, whose name is empty.
            notes.append(plain(f"{url} is paused."))
    if total["outcome_no_room"]:
        share = total["outcome_no_room"] / sum(total[name] for name in OUTCOMES)
        notes.append(
            f"There are more requests than the KV cache holds, so {share:.1%} of the drafts were "
            "made without the model. Give the service more memory or a shorter --max-model-len, "
            "or add a replica."
        )
    num_followed = total["predicted_tokens"] + total["mispredicted_tokens"]
    if num_followed:
        share = total["predicted_tokens"] / num_followed
        notes.append(f"Predictions foresaw {share:.0%} of their answers. They need no service.")
    return notes


def _add_gains(page: Page, engines: Mapping[str, _Engine]) -> None:
    """Adds each engine's gain, and the reasons for the engines that have none."""
    rows = [["engine", "gain", "with\nus", "alone", "wait\nms", "reqs", "shared\ntokens", "step"]]
    by_cause = defaultdict[str, list[str]](list)
    for name, engine in engines.items():
        counts = engine.counts
        gain = _gain(counts)
        rates = ["-", "-", "-"]
        if gain:
            rates = [f"{gain.ratio - 1:+.0%}", f"{gain.with_us:.2f}", f"{gain.without:.2f}"]
        wait = f"{1000 * counts['wait_seconds'] / counts['steps']:.1f}" if counts["steps"] else "-"
        shared = _short(engine.scope_tokens) if engine.has_scope else "-"
        rows.append([name, *rates, wait, str(engine.num_sessions), shared, engine.step])
        if not gain or gain.ratio < MIN_GAIN:
            by_cause[_why_no_gain(engine)].append(name)
    page.table(rows)
    page.paragraphs(
        '"with us" and "alone" are tokens per step, with the service and without it. The gain also '
        "counts each step's wait for drafts. The shared tokens are the answers in the engine's "
        'scope. Its step should be "mailbox" on a GPU.'
    )
    page.items([f"No gain for {_named(names)}: {cause}" for cause, names in by_cause.items()])


def _why_no_gain(engine: _Engine) -> str:
    """The likeliest cause, in words that also suit several engines."""
    counts = engine.counts
    commonest = max(OUTCOMES, key=lambda name: counts[name])
    if not counts[commonest]:
        if counts["kept_requests"]:
            return "all requests stay in the engine."
        return "no requests are running."
    if commonest in CAUSES:
        return CAUSES[commonest]
    gain = _gain(counts)
    if gain and gain.with_us >= MIN_GAIN * gain.without:
        return "the waits for drafts use up the gain."
    if counts["unaided_drafts"] > counts["aided_drafts"]:
        return "most requests stay in the engine, or have a prediction."
    if not counts["accepted_model"] and engine.scope_tokens < ENOUGH_TOKENS:
        if engine.has_scope:
            return f"the scope holds little, under {ENOUGH_TOKENS:,} tokens of shared answers."
        return "no scope is named, so no answers are shared."
    return "drafting alone does as well."


def _add_replicas(page: Page, replicas: Replicas) -> None:
    """Adds a row for each replica that is up, and beneath it one for each of its draft models."""

    def load_of(part: Status) -> list[str]:
        return [f"{part['load']:.0%}", f"{part['kv_cache_usage_perc']:.0%}"]

    rows = [
        ["replica, draft model", "engines", "reqs", "load", "KV\ncache", "shared\ntokens", "state"]
    ]
    for url, status in replicas.items():
        if "engines" not in status:
            continue
        counts = [str(status["num_engines"]), str(status["num_sessions"])]
        shared = _short(status["memory_tokens"])
        rows.append([plain(url), *counts, *load_of(status), shared, plain(status["state"])])
        for name, model in status["models"].items():
            figures = [str(model["engines"]), str(model["sessions"]), *load_of(model)]
            if len(status["models"]) == 1:  # Its figures would repeat the replica's.
                figures = [""] * len(figures)
            rows.append([f"  {plain(name)}", *figures, "", ""])
    if len(rows) > 1:
        page.table(rows)
    page.items(_translations(replicas))


def _translations(replicas: Replicas) -> list[str]:
    by_model = defaultdict[str, set[str]](set)
    for status in replicas.values():
        for name in status.get("translated_engines", ()):
            by_model[status["engine_models"][name]].add(name)
    return [
        plain(f"Drafts for {_named(names)} are translated from {model}'s tokens.")
        for model, names in sorted(by_model.items())
    ]


def _add_shares(page: Page, engines: Mapping[str, _Engine], ever: Counter[str]) -> None:
    """Adds where accepted tokens came from, and what became of drafts, in one table if it fits.

    A counter that is 0 in `ever` gets no column.
    """
    origins = {name: share for name, share in ORIGINS.items() if ever[name]}
    outcomes = {name: share for name, share in OUTCOMES.items() if ever[name]}
    names = [["engine"], *([name] for name in engines)]
    left = _share_columns(origins, engines.values())
    right = _share_columns(outcomes, engines.values())
    meanings = [share for share in (*origins.values(), *outcomes.values()) if share.meaning]
    if ever["kept_requests"]:
        local = _Share("local\nreqs", "requests that stay in the engine")
        meanings.append(local)
        right[0].append(local.title)
        for row, engine in zip(right[1:], engines.values(), strict=True):
            row.append(str(engine.counts["kept_requests"]))
    if not (left[0] or right[0]):
        return

    page.paragraphs("Where the accepted tokens came from, and what became of the service's drafts:")
    if page.has_room_for(_side_by_side(names, left, right)):
        page.table(_side_by_side(names, left, right))
    else:
        for columns in (left, right):
            if columns[0]:
                page.table(_side_by_side(names, columns))
    page.items([f"{' '.join(share.title.split())}: {share.meaning}" for share in meanings])


def _share_columns(shares: Mapping[str, _Share], engines: Iterable[_Engine]) -> list[list[str]]:
    """A row of titles, and for each engine a row that divides 100% among these counters."""
    rows = [[share.title for share in shares.values()]]
    for engine in engines:
        counts = [engine.counts[name] for name in shares]
        rows.append([f"{count / sum(counts):.0%}" if any(counts) else "-" for count in counts])
    return rows


def _side_by_side(*tables: list[list[str]]) -> list[list[str]]:
    return [[cell for part in parts for cell in part] for parts in zip(*tables, strict=True)]


def _add_adapters(page: Page, url: str, status: Status) -> None:
    """Adds what one replica has learned. Its shares are from before shared answers are mixed in."""
    rows = [["scope", "serves", "tokens\nlearned", "swaps", "right\nwithout", "right\nnow", "gain"]]
    for adapter in status["adapters"]:
        scope = adapter["scope"]
        if len(status["models"]) > 1:
            scope += f" ({adapter['model']})"
        without = adapter["plain_right"]
        now = adapter["served_right"]
        shares = ["-", "-", "-"]
        if without is not None:
            gain = f"{now / without - 1:+.0%}" if without else "-"
            shares = [f"{without:.0%}", f"{now:.0%}", gain]
        serves = "adapter" if adapter["serving"] else "-"
        counts = [str(adapter["learned_tokens"]), str(adapter["swaps"])]
        rows.append([plain(scope), serves, *counts, *shares])
    page.paragraphs(
        f"The adapters that {plain(url)} has learned, and how often the draft model has lately "
        "been right, without an adapter and as it serves now:"
    )
    page.table(rows)


def _named(names: Collection[str]) -> str:
    named = ", ".join(sorted(names)[:MAX_NAMED])
    if len(names) > MAX_NAMED:
        return f"{named} and {len(names) - MAX_NAMED} more"
    return named


def _short(count: int) -> str:
    """A count in at most six characters, such as "9,500", "950k" or "9.5M"."""
    if count < 100_000:
        return f"{count:,}"
    if count < 999_500:
        return f"{count / 1e3:.0f}k"
    return f"{count / 1e6:.1f}M"
