"""Decides what to deploy, says so in plain words, and gives the commands that deploy it.

`starsd eval`, `bench` and `plan` all decide by this module. A *contender* is one way to draft. The
*rivals* are the contenders that vLLM has without us, and the others are our *set-ups*. A `Case`
holds every contender's speed for one fleet at one load, and chooses among them by *throughput*:
output tokens a second for each GPU. That counts the service's GPUs, and the time for prefill.

`verdict_on` puts a case into words, and `lines_to_run` gives the commands for what it advises. Both
write for somebody who knows vLLM and has not read our manual.
"""

from __future__ import annotations

import json
import math
import shlex
import textwrap
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from starsd_vllm.client.options import unshared_name
from starsd_vllm.engine import versions
from starsd_vllm.engine.draft_length import within_graphs
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.routing import PREFIX
from starsd_vllm.evaluate.speed import Speed
from starsd_vllm.models.options import OWN_GPU_SHARE

Json = dict[str, Any]

# These are the contenders' names in the JSON files. People read their `LABELS`.
PLAIN = "plain"
SUFFIX = "suffix"
HEAD = "head"
DRAFT_MODEL = "draft_model"
RIVALS = PLAIN, SUFFIX, HEAD, DRAFT_MODEL
MEMORY = "memory"
MODEL = "model"
MIX = "model+memory"
SERVED = MODEL, MIX  # the set-ups in which the service runs a draft model
# In each of these pairs, the first set-up has no shared answers and the second has them.
WITH_HEAD = "history beside the head", "memory beside the head"
WITH_DRAFT_MODEL = "history beside draft_model", "memory beside draft_model"
WITHOUT_SERVICE = WITH_HEAD[0], WITH_DRAFT_MODEL[0]
_WITH_SCOPE = MEMORY, MIX, WITH_HEAD[1], WITH_DRAFT_MODEL[1]
# A case's `setup` has this value if none of our set-ups is advised.
NOTHING = "nothing"

LABELS = {
    PLAIN: "plain decoding",
    SUFFIX: "vLLM's suffix decoding",
    HEAD: "your head",
    DRAFT_MODEL: "a local draft model",
    MEMORY: "shared answers",
    WITH_HEAD[0]: "your head with n-gram drafts",
    WITH_HEAD[1]: "your head with shared answers",
    WITH_DRAFT_MODEL[0]: "a local draft model with n-gram drafts",
    WITH_DRAFT_MODEL[1]: "a local draft model with shared answers",
    MODEL: "a shared draft model",
    MIX: "a shared draft model with shared answers",
}
# Each sentence explains a term, and comes with the contenders whose labels have that term.
_DEFINITIONS = {
    "A shared draft model runs in a starsd service, and drafts for all engines.": SERVED,
    "A local draft model runs inside each engine, by vLLM's draft_model method.": (
        DRAFT_MODEL,
        *WITH_DRAFT_MODEL,
    ),
    "With shared answers, each engine drafts from the answers that all engines have written, "
    "which a starsd service passes on.": _WITH_SCOPE,
    "The n-gram drafts come from starsd's vLLM plugin, which copies from the request's own "
    "text.": WITHOUT_SERVICE,
}
THROUGHPUT = "Throughput is output tokens a second for each GPU, with the time for prefill counted."

# A set-up must have this many times the best rival's throughput. A smaller gain is within the error
# of the costs.
MIN_GAIN = 1.05
# A scope lets users learn of each other's answers, and a service is one more thing to run. So of
# the set-ups that pay, the first in this order is advised, unless a later one is MIN_LEAD times as
# fast.
SIMPLEST_FIRST = *WITH_HEAD, WITH_DRAFT_MODEL[0], MEMORY, WITH_DRAFT_MODEL[1], MODEL, MIX
MIN_LEAD = 1.02

# The printed commands name a service on the engines' own machine, and fit in this many columns.
ENDPOINT = "tcp://127.0.0.1:7400"
LINE_WIDTH = 80


def has_shared_model(contenders: Container[str]) -> bool:
    """Whether any of these contenders has a draft model in the service."""
    return any(name in contenders for name in SERVED)


@dataclass(frozen=True)
class Case:
    """One fleet at one load, with each contender at its best settings."""

    num_engines: int
    routing: str | None  # None in `starsd plan`, which models no router
    load: EngineModel
    speeds: Mapping[str, Speed]
    no_local: str = ""  # why the draft model cannot run inside each engine, if it cannot
    is_from_log: bool = True  # If not, a gain counts although it has no confidence interval.

    @property
    def rival(self) -> str:
        """The fastest contender that needs nothing of ours."""
        return max((name for name in RIVALS if name in self.speeds), key=self.over_plain)

    @cached_property
    def ours(self) -> str:
        """The set-up to advise, or if none pays, the fastest set-up."""
        setups = [name for name in SIMPLEST_FIRST if name in self.speeds]
        paying = [name for name in setups if self._pays(name)]
        fastest = max(paying or setups, key=self.over_plain)
        good_enough = self.over_plain(fastest) / MIN_LEAD
        return next((name for name in paying if self.over_plain(name) >= good_enough), fastest)

    @cached_property
    def advised(self) -> str:
        """The contender to run, which may be a rival."""
        if self._pays(self.ours):
            return self.ours
        return self.rival if self.over_plain(self.rival) >= MIN_GAIN else PLAIN

    @property
    def setup(self) -> str:
        """The set-up to deploy, or NOTHING if a rival is advised."""
        return NOTHING if self.advised in RIVALS else self.advised

    @property
    def is_in_doubt(self) -> bool:
        """Whether our gain would be large enough, but the log cannot tell it from a loss."""
        return self.setup == NOTHING and self.gain(self.ours) >= MIN_GAIN

    def gain(self, name: str) -> float:
        """A contender's throughput, as a multiple of the rival's."""
        return speed.ratio(self.speeds[name].gpu_ms, self.speeds[self.rival].gpu_ms)

    def interval(self, name: str) -> tuple[float, float] | None:
        """The 95% confidence interval of `gain`, or None if there are too few conversations."""
        return speed.interval(self.speeds[name], self.speeds[self.rival])

    def over_plain(self, name: str) -> float:
        """A contender's throughput, as a multiple of plain decoding's."""
        return speed.ratio(self.speeds[name].gpu_ms, self.speeds[PLAIN].gpu_ms)

    def request_rate(self, name: str) -> float:
        """The tokens a second of one running request, which others' prefill holds up too."""
        contender = self.speeds[name]
        request_ms = contender.engine_ms.sum() * contender.engine.batch_size
        # Plain decoding takes one step for each token.
        num_tokens = float(self.speeds[PLAIN].num_steps.sum())
        return float(1000 * num_tokens / request_ms) if request_ms else 0.0

    def _pays(self, name: str) -> bool:
        """Whether a set-up gains at least MIN_GAIN, and its interval rules out a loss."""
        if self.gain(name) < MIN_GAIN:
            return False
        interval = self.interval(name)
        if interval is None:
            return not self.is_from_log
        return interval[0] >= 1


class Verdict(NamedTuple):
    """A verdict in parts, which the terminal and the HTML page each lay out in their own way."""

    advice: str  # the headline: whether to deploy, and what
    reasons: tuple[str, ...]  # paragraphs on the gain, which also explain the advice's terms
    conditions: str  # the fleet and the load that it holds for
    warnings: tuple[str, ...] = ()  # faults of the log, which are to be read before the advice
    remarks: tuple[str, ...] = ()  # what limits the gain, and what else to try

    @property
    def text(self) -> str:
        """The whole verdict as the JSON files have it, with an empty line between paragraphs."""
        paragraphs = *self.warnings, self.advice, *self.reasons, *self.remarks, self.conditions
        return "\n\n".join(paragraphs)


def verdict_on(case: Case) -> Verdict:
    """Puts a case into words. Its reasons explain the terms of `case.ours` and `case.rival`."""
    if case.setup == NOTHING:
        advice = _advice_against(case)
        reasons = _reasons_against(case)
    else:
        advice = f"Deploy {LABELS[case.ours]}: {_compared(case.gain(case.ours), case.rival)}."
        reasons = _reasons_for(case)
    remarks = []
    if case.no_local:
        remarks.append(f"The draft model cannot run inside each engine, because {case.no_local}.")
    return Verdict(advice, reasons, _conditions(case), remarks=tuple(remarks))


def on_another_fleet(case: Case, main: Case) -> str:
    """One sentence on a case that differs from the main one in its router, or has one engine."""
    where = "On one engine" if case.num_engines == 1 else f"Behind a {_router(case)}"
    gain = f"starsd's gain is {percent(case.gain(case.ours))}"
    if case.ours != main.ours:
        gain += f" with {LABELS[case.ours]}"
    if case.rival != main.rival:
        gain += f" over {LABELS[case.rival]}"
    if case.is_in_doubt:
        return f"{where}, {gain}, which this log cannot tell from a loss."
    if case.setup == NOTHING:
        return f"{where}, {gain}, which does not pay."
    return f"{where}, {gain}."


def definitions(contenders: Iterable[str]) -> list[str]:
    """The sentences that explain the terms in these contenders' labels."""
    names = set(contenders)
    return [sentence for sentence, users in _DEFINITIONS.items() if names.intersection(users)]


def percent(ratio: float) -> str:
    """Shows a ratio of 1.25 as "+25%". A ratio just short of MIN_GAIN is not rounded up to it."""
    change = 100 * (ratio - 1)
    if ratio < MIN_GAIN and round(change) >= round(100 * (MIN_GAIN - 1)):
        return f"{math.floor(10 * change) / 10:+.1f}%"
    return f"{round(change):+,}%"


def gpus_saved(gain: float) -> float:
    """How many of a hundred GPUs this gain would free."""
    return 100 * (1 - 1 / gain)


def routing_label(routing: str) -> str:
    return "prefix-aware" if routing == PREFIX else routing


def _reasons_for(case: Case) -> tuple[str, ...]:
    num_saved = gpus_saved(case.gain(case.ours))
    what = [*definitions([case.ours]), _needs(case)]
    gain = [
        THROUGHPUT,
        f"The fastest set-up without starsd was {LABELS[case.rival]}.",
        *(each for each in definitions([case.rival]) if each not in what),
        f"The gain frees {num_saved:.0f} of every 100 GPUs.",
        _for_each_request(case, baseline=case.rival),
        *_certainty(case),
    ]
    return " ".join(what), " ".join(gain)


def _needs(case: Case) -> str:
    """What our set-up needs besides the engines."""
    num_replicas = case.speeds[case.ours].num_replicas
    if num_replicas == 1:
        return "The service needs one GPU, which the figures include."
    if num_replicas:
        return (
            f"The service needs {num_replicas} replicas with a GPU each, which the figures include."
        )
    if case.ours in WITHOUT_SERVICE:
        return "This needs no service."
    return "The service needs no GPU."


def _advice_against(case: Case) -> str:
    if case.advised == PLAIN:
        instead = "do not speculate at this load"
    elif case.advised == HEAD:
        instead = f"keep {LABELS[HEAD]}"
    else:
        instead = f"use {LABELS[case.advised]}"
    if case.is_in_doubt:
        return f"Do not deploy starsd yet, because this log cannot tell. For now, {instead}."
    if case.advised == PLAIN:
        return f"Do not deploy starsd, and {instead}."
    return f"Do not deploy starsd: {instead}."


def _reasons_against(case: Case) -> tuple[str, ...]:
    rival = []
    if case.rival != PLAIN:
        comparison = _compared(case.over_plain(case.rival), PLAIN)
        rival.append(f"With {LABELS[case.rival]}, you get {comparison}.")
        rival += definitions([case.rival])
    rival.append(THROUGHPUT)
    if case.advised != PLAIN:
        rival.append(_for_each_request(case, baseline=PLAIN))

    comparison = _compared(case.gain(case.ours), case.rival)
    ours = [f"starsd's best set-up is {LABELS[case.ours]}, which would give {comparison}."]
    ours += [each for each in definitions([case.ours]) if each not in rival]
    ours += _certainty(case)
    if not case.is_in_doubt:
        ours.append(
            f"A set-up is advised only if it gains {MIN_GAIN - 1:.0%}, since a smaller gain is "
            "within the error of the assumed costs."
        )
    elif case.interval(case.ours):
        ours.append("That interval includes a loss, so try a longer log.")
    else:
        ours.append("The log has too few conversations to trust that gain, so try a longer one.")

    if case.rival == PLAIN:  # There is no rival to speak of, so only the definition is left.
        return (" ".join([ours[0], THROUGHPUT, *ours[1:]]),)
    return " ".join(rival), " ".join(ours)


def _compared(ratio: float, baseline: str) -> str:
    """A phrase such as "25% more throughput than plain decoding"."""
    change = percent(ratio)
    if change == percent(1):
        return f"the same throughput as {LABELS[baseline]}"
    direction = "more" if ratio > 1 else "less"
    return f"{change.lstrip('+-')} {direction} throughput than {LABELS[baseline]}"


def _for_each_request(case: Case, baseline: str) -> str:
    return (
        f"Each request gets {case.request_rate(case.advised):,.0f} tokens a second instead of "
        f"{case.request_rate(baseline):,.0f}."
    )


def _certainty(case: Case) -> list[str]:
    """Sentences on how far our gain can be trusted."""
    sentences = []
    if case.ours in WITH_HEAD:
        sentences.append("The gain is an estimate from your head's acceptance rates.")
    interval = case.interval(case.ours)
    if interval:
        low, high = map(percent, interval)
        sentences.append(f"The gain's 95% confidence interval is {low} to {high}.")
    return sentences


def _conditions(case: Case) -> str:
    batch_size = case.load.batch_size
    requests = "one request" if batch_size == 1 else f"{batch_size} requests"
    if case.num_engines == 1:
        fleet = "one engine, with"
    elif case.routing is None:
        fleet = f"{case.num_engines} engines, each with"
    else:
        fleet = f"{case.num_engines} engines behind a {_router(case)}, each with"
    conditions = f"The verdict is for {fleet} {requests} in flight."
    num_running = case.speeds[case.advised].engine.batch_size
    if num_running < batch_size:
        conditions += f" An engine's KV cache holds only {num_running} of them, so the rest wait."
    return conditions


def _router(case: Case) -> str:
    return f"{routing_label(str(case.routing))} router"


def lines_to_run(options: EvalOptions, results: Json) -> list[str]:
    """The shell commands for what `results` advises, with comments between them.

    A command or a comment is one item of the list, even if it takes several lines.
    """
    advised = results["advised"]
    settings = results["best"][advised]
    if advised == PLAIN:
        return []
    if advised == HEAD:
        return [_comment(f'Give your head "num_speculative_tokens": {settings["k"]}.')]

    scope = None
    if advised in _WITH_SCOPE:
        scope = options.scope or unshared_name()
    lines = _service_lines(options, advised, settings)
    if advised in RIVALS:
        lines.append(_comment("Start each engine like this."))
    else:
        lines.append(_comment("Start each engine like this, with starsd-vllm installed beside it."))
    lines.append(_engine_command(options, advised, settings, scope))
    lines += map(_comment, _notes(results, has_scope=bool(scope)))
    if advised == DRAFT_MODEL:
        lines += _with_our_drafter(options, results)
    return lines


def _service_lines(options: EvalOptions, advised: str, settings: Json) -> list[str]:
    state = []
    if options.state_dir and advised in _WITH_SCOPE:
        state = ["--state-dir", options.state_dir]
    if advised not in SERVED:
        if advised not in _WITH_SCOPE:
            return []
        return [
            _comment("Start the service. With --memory-only, it shares answers and runs no model."),
            _command(["starsd", "serve", "--memory-only", *state]),
        ]

    where = "Start the service on a GPU of its own."
    if settings["replicas"] > 1:
        where = (
            f"Start {settings['replicas']} replicas of the service, each on a GPU of its own, and "
            "give the engines all of their endpoints, with commas between."
        )
    words = ["starsd", "serve", str(options.draft), *options.for_another_model().vllm_flags()]
    words += ["--gpu-memory-utilization", str(OWN_GPU_SHARE), *state]
    return [_comment(where), _command(words)]


def _notes(results: Json, *, has_scope: bool) -> list[str]:
    """What to know about the engines' command."""
    advised = results["advised"]
    notes = []
    if advised in WITH_HEAD:
        notes.append(
            'In place of "mtp", write your head\'s own method, and keep its other settings. This '
            "draft length is a fixed one. `starsd check` prints the length for vLLM's adaptive "
            "verification."
        )
    if has_scope:
        notes.append(
            'Engines with the same "scope" share their answers. Their users can learn of each '
            "other's answers by timing, unless each sends a cache_salt."
        )
    if results["best"][advised]["adaptive"]:
        notes.append(
            "If vLLM refuses enable_adaptive_verification, run starsd eval again with "
            "--no-adaptive-verification."
        )
    if advised not in RIVALS:
        notes.append(
            f"Once they run, the engines should log a gain of about {_live_gain(results):+.0%}. "
            "That figure counts only their decoding, so it differs from the verdict's."
        )
    return notes


def _with_our_drafter(options: EvalOptions, results: Json) -> list[str]:
    """The alternative to vLLM's `draft_model` that only adds our drafter to it."""
    beside = WITH_DRAFT_MODEL[0]
    speeds = results["tokens_per_second_per_gpu"]
    change = percent(speeds[beside] / speeds[DRAFT_MODEL])
    return [
        _comment(
            "Or add starsd's n-gram drafts, which need no service. At a fixed draft length, they "
            f"change the throughput by {change}."
        ),
        _engine_command(options, beside, results["best"][beside], scope=None),
    ]


def _engine_command(options: EvalOptions, name: str, settings: Json, scope: str | None) -> str:
    words = ["vllm", "serve", str(options.target), *options.vllm_flags()]
    if options.tensor_parallel_size > 1:
        words += ["--tensor-parallel-size", str(options.tensor_parallel_size)]
    if options.chat_template:
        words += ["--chat-template", options.chat_template]
    config = json.loads(_speculative_config(options, name, settings, scope))
    return _command([*words, "--speculative-config", _one_key_a_line(config)])


def _speculative_config(options: EvalOptions, name: str, settings: Json, scope: str | None) -> str:
    """The JSON that makes vLLM run a contender at its `settings`."""
    k = settings["k"]
    more: Json
    if settings["adaptive"]:
        more = {"enable_adaptive_verification": True}
    else:
        more = within_graphs(k, settings.get("head_tokens"))
    if name in (DRAFT_MODEL, *WITH_DRAFT_MODEL):
        more = {"model": options.draft, **more}

    if name in (SUFFIX, DRAFT_MODEL):
        return json.dumps({"method": name, "num_speculative_tokens": k, **more})
    if "head_tokens" in settings:
        method = "mtp" if name in WITH_HEAD else DRAFT_MODEL
        ours = {"head_tokens": settings["head_tokens"]}
        if scope:
            ours |= {"endpoint": ENDPOINT, "scope": scope}
        return versions.selection_beside(method, k, ours, **more)
    if scope:
        more["speculator_options"] = {"scope": scope}
    _, config = versions.selection(versions.NEWEST_TESTED, ENDPOINT, k, **more)
    return config


def _live_gain(results: Json) -> float:
    """The gain that the engines will log, which is over their own decoding with no service.

    An engine with no service, head or draft model drafts about as well as `suffix` does.
    """
    setup = results["setup"]
    if setup == MEMORY:  # An engine compares whole drafts of one length.
        best_k = results["best"][setup]["k"]
        nearest_k = max(k for k in map(int, results["by_k"]) if k <= best_k)
        rates = results["by_k"][str(nearest_k)]
        return float(rates[MEMORY] / rates[SUFFIX] - 1)
    if setup in WITH_HEAD:
        alone = HEAD
    elif setup in WITH_DRAFT_MODEL:
        alone = DRAFT_MODEL
    else:
        alone = SUFFIX
    speeds = results["tokens_per_second"]
    return float(speeds[setup] / speeds[alone] - 1)


def _one_key_a_line(config: Json, indent: str = "  ") -> str:
    """Lays out a JSON object. An inner object that is too long for one line is laid out alike."""
    entries = []
    for key, value in config.items():
        start = f"{indent}{json.dumps(key)}: "
        entry = start + json.dumps(value)
        # The last entry is followed by a brace and a quote.
        if isinstance(value, dict) and len(entry) + 2 > LINE_WIDTH:
            entry = start + _one_key_a_line(value, indent + "  ")
        entries.append(entry)
    return "{\n" + ",\n".join(entries) + "}"


def _comment(text: str) -> str:
    return textwrap.fill(
        text, LINE_WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )


def _command(words: list[str]) -> str:
    """Quotes a command for a shell, and continues it on a new line before a flag that won't fit."""
    phrases: list[str] = []  # the program with its arguments, and then each flag with its value
    for word in words:
        if phrases and not word.startswith("--"):
            phrases[-1] += f" {shlex.quote(word)}"
        else:
            phrases.append(shlex.quote(word))
    lines = phrases[:1]
    for phrase in phrases[1:]:
        first_line = phrase.partition("\n")[0]
        if len(f"{lines[-1]} {first_line} \\") <= LINE_WIDTH:
            lines[-1] += f" {phrase}"
        else:
            lines.append(f"  {phrase}")
    return " \\\n".join(lines)
