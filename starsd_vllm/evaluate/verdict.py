"""Says what to run, from each contender's speed. `eval`, `bench` and `plan` all go by this.

The measure is tokens a second for each GPU, the service's included, over an engine's whole time.

The lines that `starsd eval` prints for the set-up that it advises.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from starsd_vllm.client.options import unshared_name
from starsd_vllm.engine import versions
from starsd_vllm.engine.draft_length import within_graphs
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.routing import PREFIX
from starsd_vllm.evaluate.speed import Speed
from starsd_vllm.models.options import OWN_GPU_SHARE

PLAIN, SUFFIX, HEAD, DRAFT_MODEL = RIVALS = "plain", "suffix", "head", "draft_model"
MEMORY = "memory"
NOTHING = "nothing"
MODEL, MIX = SERVED = "model", "model+memory"
# Each of these pairs is without a scope, and with one.
WITH_HEAD = "history beside the head", "memory beside the head"
WITH_DRAFT_MODEL = "history beside draft_model", "memory beside draft_model"
WITHOUT_SERVICE = WITH_HEAD[0], WITH_DRAFT_MODEL[0]

# A smaller gain is within the error of the costs.
MIN_GAIN = 1.05
# A scope lets users learn of each other's answers, and a service is one more thing to run. So of
# the set-ups that pass, the first here is advised, unless a later one is this much faster.
SIMPLEST_FIRST = *WITH_HEAD, WITH_DRAFT_MODEL[0], MEMORY, WITH_DRAFT_MODEL[1], MODEL, MIX
MIN_LEAD = 1.02

NAMES = {
    PLAIN: "plain decoding",
    SUFFIX: "vLLM's suffix",
    HEAD: "your head",
    DRAFT_MODEL: "the draft model in each engine",
    MEMORY: "memory alone",
    WITH_HEAD[0]: "the drafter beside your head",
    WITH_HEAD[1]: "memory beside your head",
    WITH_DRAFT_MODEL[0]: "the drafter beside a draft model in each engine",
    WITH_DRAFT_MODEL[1]: "memory beside a draft model in each engine",
    MODEL: "the shared draft model with no scope",
    MIX: "the shared draft model with memory",
}


@dataclass(frozen=True)
class Case:
    """A fleet at a load, with each contender at its best."""

    num_engines: int
    routing: str | None
    load: EngineModel
    speeds: Mapping[str, Speed]
    no_local: str = ""  # why the draft model cannot run in each engine
    is_from_log: bool = True

    @property
    def rival(self) -> str:
        """The strongest that needs nothing of ours."""
        return max((name for name in RIVALS if name in self.speeds), key=self.over_plain)

    @cached_property
    def ours(self) -> str:
        """The set-up of ours to advise, or else the one that comes closest."""
        names = [name for name in SIMPLEST_FIRST if name in self.speeds]
        passing = list(filter(self._passes, names))
        fastest = max(passing or names, key=self.over_plain)
        least = self.over_plain(fastest) / MIN_LEAD
        return next((name for name in passing if self.over_plain(name) >= least), fastest)

    @cached_property
    def advised(self) -> str:
        if self._passes(self.ours):
            return self.ours
        return self.rival if self.over_plain(self.rival) >= MIN_GAIN else PLAIN

    @property
    def setup(self) -> str:
        return NOTHING if self.advised in RIVALS else self.advised

    def interval(self, name: str) -> tuple[float, float] | None:
        return speed.interval(self.speeds[name], self.speeds[self.rival])

    def gain(self, name: str) -> float:
        return speed.ratio(self.speeds[name].gpu_ms, self.speeds[self.rival].gpu_ms)

    def over_plain(self, name: str) -> float:
        return speed.ratio(self.speeds[name].gpu_ms, self.speeds[PLAIN].gpu_ms)

    def request_rate(self, name: str) -> float:
        """The tokens a second of one running request, which other requests' prompts hold up too."""
        found = self.speeds[name]
        request_ms = found.engine_ms.sum() * found.engine.batch_size
        return float(1000 * self._num_tokens / request_ms) if request_ms else 0.0

    @property
    def _num_tokens(self) -> float:
        return float(self.speeds[PLAIN].num_steps.sum())

    def _passes(self, name: str) -> bool:
        if self.gain(name) < MIN_GAIN:
            return False
        bounds = self.interval(name)
        return bounds[0] >= 1 if bounds else not self.is_from_log


def gpus_saved(gain: float) -> float:
    """How many of a hundred GPUs this gain would free."""
    return 100 * (1 - 1 / gain)


def text_of(case: Case) -> str:
    """Its first sentence is the advice."""
    size = case.load.batch_size
    where = f"At {size} request{'s' * (size > 1)} an engine, {fleet_of(case)}"
    if case.setup != NOTHING:
        sentences = [
            f"Deploy {NAMES[case.ours]}.",
            f"{where}, expect {_compared(case)}.",
            _savings(case),
        ]
    elif case.gain(case.ours) >= MIN_GAIN:
        sentences = [
            "Do not deploy yet, because this log cannot tell.",
            f"{where}, {NAMES[case.ours]} makes {_compared(case)}.",
            "That range includes a loss, so try a longer log."
            if case.interval(case.ours)
            else "It has too few conversations to give a range, so try a longer one.",
            _use_the_rival(case),
        ]
    else:
        sentences = [
            "Do not deploy." if case.advised != PLAIN else "",
            _use_the_rival(case),
            f"{where}, {NAMES[case.ours]} makes {_compared(case)}.",
            f"We advise it from {MIN_GAIN:.2f}.",
        ]
    return " ".join(filter(None, [*sentences, _for_each_request(case), *_limits(case)]))


def fleet_of(case: Case) -> str:
    if case.num_engines == 1:
        return "on one engine"
    if case.routing is None:
        return f"on {case.num_engines} engines"
    router = "prefix-aware" if case.routing == PREFIX else case.routing
    return f"on {case.num_engines} engines behind a {router} router"


def briefly(case: Case) -> str:
    """One sentence on a case beside the main one."""
    outcome = "which does not pay" if case.setup == NOTHING else "which pays"
    if case.setup == NOTHING and case.gain(case.ours) >= MIN_GAIN:
        outcome = "which this log cannot tell from a loss"
    fleet = fleet_of(case).removeprefix(f"on {case.num_engines} engines ")
    return (
        f"{fleet.capitalize()}, {NAMES[case.ours]} makes {case.gain(case.ours):.2f} times as much "
        f"as {NAMES[case.rival]}, {outcome}."
    )


def _compared(case: Case) -> str:
    bounds = case.interval(case.ours)
    ratios = " ({:.2f} to {:.2f})".format(*bounds) if bounds else ""
    estimated = ", by an estimate" if case.ours in WITH_HEAD else ""
    return (
        f"{case.gain(case.ours):.2f} times{ratios} as many tokens a second for each GPU as "
        f"{NAMES[case.rival]}{estimated}"
    )


def _savings(case: Case) -> str:
    bounds = case.interval(case.ours)
    savings = " ({:.0f} to {:.0f})".format(*map(gpus_saved, bounds)) if bounds else ""
    count = case.speeds[case.ours].num_replicas
    if count:
        replicas = "one replica" if count == 1 else f"{count} replicas"
        needs = f"after the GPU{'s' * (count > 1)} of the service's {replicas}"
    elif case.ours in WITHOUT_SERVICE:
        needs = "and it needs no service"
    else:
        needs = "and the service needs no GPU"
    return f"That saves {gpus_saved(case.gain(case.ours)):.0f} GPUs in a hundred{savings}, {needs}."


def _use_the_rival(case: Case) -> str:
    if case.advised == PLAIN:
        is_alone = case.gain(case.ours) < MIN_GAIN
        return f"Do not {'deploy, and do not ' * is_alone}speculate at this load."
    advice = {HEAD: "Keep", DRAFT_MODEL: "Draft locally, with"}.get(case.rival, "Use")
    return (
        f"{advice} {NAMES[case.rival]}, which makes {case.over_plain(case.rival):.2f} times as "
        "much as plain decoding."
    )


def _for_each_request(case: Case) -> str:
    if case.advised == PLAIN:
        return ""
    baseline = PLAIN if case.setup == NOTHING else case.rival
    return (
        f"Each request then gets {case.request_rate(case.advised):,.0f} tokens a second, against "
        f"{case.request_rate(baseline):,.0f} with {NAMES[baseline]}."
    )


def _limits(case: Case) -> Iterator[str]:
    num_running = case.speeds[case.advised].engine.batch_size
    if num_running < case.load.batch_size:
        yield f"An engine's KV cache holds only {num_running} such requests, so the rest wait."
    if case.no_local:
        yield f"The draft model cannot run in each engine, because {case.no_local}."


Json = dict[str, Any]

ENDPOINT = "tcp://127.0.0.1:7400"
_WITH_SCOPE = MEMORY, MIX, WITH_HEAD[1], WITH_DRAFT_MODEL[1]


def lines_to_run(options: EvalOptions, results: Json) -> list[str]:
    setup = results["advised"]
    best = results["best"][setup]
    if setup == PLAIN:
        return []
    if setup == HEAD:
        return [f'# Give your head "num_speculative_tokens": {best["k"]}.']

    scope = (options.scope or unshared_name()) if setup in _WITH_SCOPE else None
    lines = _service_lines(options, setup, best)
    if setup in WITH_HEAD:
        lines += [
            '# Keep your head\'s settings, and put "starsd+" before its own method.',
            "# That k is for a fixed length. `starsd check` prints one for adaptive verification.",
        ]
    lines.append(_engine_line(options, setup, best, scope))
    if best["adaptive"]:
        lines.append(
            "# If vLLM refuses adaptive verification, ask again with --no-adaptive-verification."
        )
    if setup == DRAFT_MODEL:
        beside = WITH_DRAFT_MODEL[0]
        speeds = results["tokens_per_second_per_gpu"]
        lines += [
            "# Or with our drafter beside it, which needs no service. At a fixed k, expect "
            f"{speeds[beside] / speeds[setup]:.2f} times as much.",
            _engine_line(options, beside, results["best"][beside], scope=None),
        ]
    elif setup != SUFFIX:
        lines.append(f"# The engines' live gain should then be about {_live_gain(results):+.0%}.")
    if scope:
        lines.append("# Users of one scope can learn of each other's answers by timing.")
    return lines


def _service_lines(options: EvalOptions, setup: str, best: Json) -> list[str]:
    state = ["--state-dir", options.state_dir] if options.state_dir and setup != MODEL else []
    if setup not in SERVED:
        serve = ["starsd", "serve", "--memory-only", *state]
        return [shlex.join(serve)] if setup in _WITH_SCOPE else []
    serve = ["starsd", "serve", str(options.draft), *options.for_another_model().vllm_flags()]
    serve += ["--gpu-memory-utilization", str(OWN_GPU_SHARE), *state]
    where = "# Give the service a GPU of its own."
    if best["replicas"] > 1:
        where = (
            f"# Run {best['replicas']} replicas, each on a GPU of its own, and give the engines "
            "all of their endpoints."
        )
    return [where, shlex.join(serve)]


def _engine_line(options: EvalOptions, setup: str, best: Json, scope: str | None) -> str:
    words = ["vllm", "serve", str(options.target), *options.vllm_flags()]
    if options.tensor_parallel_size > 1:
        words += ["--tensor-parallel-size", str(options.tensor_parallel_size)]
    if options.chat_template:
        words += ["--chat-template", options.chat_template]
    return shlex.join([*words, "--speculative-config", _config(options, setup, best, scope)])


def _config(options: EvalOptions, setup: str, best: Json, scope: str | None) -> str:
    k = best["k"]
    more: Json = {"enable_adaptive_verification": True}
    if not best["adaptive"]:
        more = within_graphs(k, best.get("head_tokens"))
    if setup in (DRAFT_MODEL, *WITH_DRAFT_MODEL):
        more = {"model": options.draft, **more}
    if setup in (SUFFIX, DRAFT_MODEL):
        return json.dumps({"method": setup, "num_speculative_tokens": k, **more})
    if "head_tokens" in best:
        method = "mtp" if setup in WITH_HEAD else DRAFT_MODEL
        ours = {"head_tokens": best["head_tokens"], "endpoint": scope and ENDPOINT, "scope": scope}
        return versions.selection_beside(method, k, ours, **more)
    if scope:
        more["speculator_options"] = {"scope": scope}
    _, config = versions.selection(versions.NEWEST_TESTED, ENDPOINT, k, **more)
    return config


def _live_gain(results: Json) -> float:
    """It compares decoding with that of an engine alone, which is about like `suffix`."""
    setup = results["setup"]
    if setup == MEMORY:  # It compares whole drafts of one length.
        best_k = results["best"][setup]["k"]
        rates = results["by_k"][str(max(k for k in map(int, results["by_k"]) if k <= best_k))]
        return float(rates[MEMORY] / rates[SUFFIX] - 1)
    alone = HEAD if setup in WITH_HEAD else DRAFT_MODEL if setup in WITH_DRAFT_MODEL else SUFFIX
    speeds = results["tokens_per_second"]
    return float(speeds[setup] / speeds[alone] - 1)
