"""The service's state as JSON and as Prometheus metrics. The HTTP thread only reads it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from starsd_vllm.logs import plain
from starsd_vllm.protocol.counters import Counters, descriptions
from starsd_vllm.protocol.messages import VERSION
from starsd_vllm.protocol.scopes import digest
from starsd_vllm.service import clock
from starsd_vllm.service.core import Core
from starsd_vllm.service.registry import Engine
from starsd_vllm.service.served_model import ServedModel

GAUGES = {
    "num_engines": "Engines that the service knows.",
    "num_sessions": "Open sessions.",
    "max_sessions": "The sessions that the KV cache has room for.",
    "num_paused_tenants": "Tenants for which it is paused. A pause for all counts as one too.",
    "load": "The part of the service's time that all prompts, and full drafts, would take.",
    "kv_cache_usage_perc": "The part of the fullest model's KV cache that sessions hold, 0 to 1.",
    "memory_tokens": "Tokens of answers that the memory holds, in all scopes.",
}
COUNTERS = {
    "passes": "Forward passes.",
    "shared_passes": "Passes that held rows of more than one engine.",
    "pass_seconds": "Time spent in passes.",
    "failed_passes": "Passes that raised an exception.",
    "prefill_tokens": "Tokens of windows that were read, for a new session or after a slide.",
    "reused_tokens": "Tokens of prompts that were found in the KV cache.",
    "draft_tokens": "Tokens predicted, look-ahead included.",
    "seeded_draft_tokens": "Those of them for requests whose seed the service was told.",
    "awaited_drafts": "Drafts that an engine waited for.",
    "queue_seconds": "Time from asking for an awaited draft to the pass that began it.",
    "declined_drafts": "Drafts that could not have been ready in time.",
    "sessions_without_room": "Times that a session was turned away, as the KV cache was full.",
    "evictions": "Times that a session gave up its part of the KV cache to another.",
    "expired_sessions": "Sessions dropped after silence.",
    "refusals": "Handshakes and messages refused.",
    "received_bytes": "Bytes received from engines.",
    "failed_saves": "Times that `--state-dir` could not be written.",
    "learned_tokens": "Tokens of answers that adapters were trained on.",
    "adapter_swaps": "Times that a scope got a new adapter, or went back to the plain model.",
}
HISTOGRAMS = {
    "wait_seconds": "The waits of the steps that waited for drafts.",
    "log_lag_seconds": "Time from an answer's tokens reaching it to an engine's asking for them.",
}
MODEL_GAUGES = {
    "engines": "Engines that the model drafts for.",
    "translated_engines": "Those of them that have another tokenizer.",
    "sessions": "Open sessions.",
    "max_sessions": "The sessions that its KV cache has room for.",
    "load": "The part of the device's time that its prompts, and full drafts, would take.",
}
MODEL_COUNTERS = {
    "pass_seconds": "Time spent in its passes.",
    "draft_tokens": "Tokens predicted, look-ahead included.",
}
ENGINE_GAUGES = {
    "scope_tokens": "Tokens of answers that the engine's scope holds.",
    "sessions": "Open sessions.",
    "silent_seconds": "Time since the engine's last message.",
}
ENGINE_COUNTERS = descriptions(Counters)
# Each joins the counters whose names have a prefix. The rest of a name is the value of a label.
SPLIT_ENGINE_COUNTERS = {
    "source_tokens": ("accepted_", "source", "Accepted tokens, by their draft's `source`."),
    "outcomes": ("outcome_", "outcome", "Drafts by `outcome`: the service's was used, or why not."),
}
# /status repeats these figures of the first model at its top. With no model, they are these.
_NO_MODEL = {"device": "cpu", "path": "memory", "max_model_len": 0}


def snapshot(core: Core) -> dict[str, Any]:
    """Engines of one name are added up."""
    now = clock.now()
    known = core.registry.real_engines()
    models = {name: _model(name, each, known) for name, each in core.device.models.items()}
    first = next(iter(models.values()), _NO_MODEL)
    engines: dict[str, dict[str, float]] = {}
    for engine in filter(lambda engine: engine.label, known):  # which it gets just after greeting
        silence = max(0, now - engine.heard_at)
        counters = asdict(core.engine_totals.by_label.get(engine.label, Counters()))
        values = engines.setdefault(engine.label, {**counters, "sessions": 0})
        values["sessions"] += len(engine.slots)
        scope_log = core.memory.scope_logs.get(engine.scope)
        values["scope_tokens"] = scope_log.log.num_tokens if scope_log else 0
        values["silent_seconds"] = min(values.get("silent_seconds", silence), silence)
    newest = {engine.label: engine for engine in known if engine.label in engines}
    paused = core.pausing.paused()
    return {
        **{name: first[name] for name in _NO_MODEL},
        "protocol": VERSION,
        "model": core.registry.all_models,
        "models": models,
        "boot_id": core.registry.boot_id.hex(),
        "kv_cache_tokens": sum(each["kv_cache_tokens"] for each in models.values()),
        "num_engines": len(known),
        "load": core.device.load(now),
        "num_sessions": core.device.num_sessions,
        "max_sessions": sum(each["max_sessions"] for each in models.values()),
        "paused": paused,
        "num_paused_tenants": len(paused),
        "kv_cache_usage_perc": core.device.kv_cache_usage(),
        "memory_tokens": core.memory.num_tokens,
        "adapters": _adapters(core, known),
        "totals": core.all_totals(),
        "engines": engines,
        "engine_steps": {label: engine.step for label, engine in newest.items()},
        "engine_models": {label: engine.model for label, engine in newest.items()},
        "translated_engines": sorted(label for label, each in newest.items() if each.translator),
        "refused": [
            {"whom": whom, "cause": cause, "seconds_ago": max(0, now - refused_at)}
            for whom, (cause, refused_at) in core.registry.refused.copy().items()
        ],
        "scoped_engines": sorted({engine.label for engine in known if engine.scope}),
    }


def _model(name: str, model: ServedModel, engines: list[Engine]) -> dict[str, Any]:
    source = model.source
    report = source.report()
    own = [engine for engine in engines if engine.model == name]
    return {
        **source.details,
        "max_model_len": source.max_len,
        "kv_cache_tokens": report.kv_cache_tokens,
        "kv_cache_usage_perc": report.kv_cache_usage_perc,
        "engines": len(own),
        "translated_engines": sum(engine.translator is not None for engine in own),
        "sessions": len(model.sessions),
        "max_sessions": source.num_slots,
        "load": model.fairness.load(clock.now()),
        "pass_seconds": model.pass_seconds,
        "draft_tokens": report.totals["draft_tokens"],
    }


def _adapters(core: Core, engines: list[Engine]) -> list[dict[str, Any]]:
    """Only an engine's scope comes by name. Others are shown by the start of their digests."""
    names = {(e.tenant, digest(e.scope_name)): plain(e.scope_name) for e in engines}
    found = []
    statuses = [
        (name, standing)
        for name, model in core.device.models.items()
        if model.source.learning
        for standing in model.source.learning.statuses()
    ]
    for model_name, standing in statuses:
        key = standing.key
        (plain_right, served_right) = standing.shares_right or (None, None)
        parts = [names.get((key.tenant, key.name), key.name.hex()[:8])]
        parts += [f"LoRA {key.adapter.hex()[:8]}"] * bool(key.adapter)
        parts += [key.narrowed.hex()[:8]] * bool(key.narrowed)
        found.append(
            {
                "scope": "/".join(parts),
                "model": model_name,
                "serving": standing.is_serving,
                "learned_tokens": standing.num_learned,
                "swaps": standing.num_swaps,
                "plain_right": plain_right,
                "served_right": served_right,
            }
        )
    return sorted(found, key=lambda each: str(each["scope"]))


class Collector:
    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        state = snapshot(self._core)
        for name, help in GAUGES.items():
            yield GaugeMetricFamily(f"starsd:{name}", help, state[name])
        for name, help in COUNTERS.items():
            yield CounterMetricFamily(f"starsd:{name}", help, state["totals"][name])
        histograms = self._core.waits, self._core.log_lags
        for (name, help), each in zip(HISTOGRAMS.items(), histograms, strict=True):
            bounds = map(floatToGoString, each.BOUNDS_S)
            counts = itertools.accumulate(each.counts)
            buckets = list(zip(bounds, counts, strict=True))
            yield HistogramMetricFamily(f"starsd:{name}", help, buckets, each.sum_s)
        yield from _labelled("model", state["models"], MODEL_GAUGES, MODEL_COUNTERS)
        yield from _labelled("engine", state["engines"], ENGINE_GAUGES, ENGINE_COUNTERS)
        for name, (prefix, label, help) in SPLIT_ENGINE_COUNTERS.items():
            split = CounterMetricFamily(f"starsd:engine_{name}", help, labels=["engine", label])
            for engine, values in state["engines"].items():
                for key, value in values.items():
                    if key.startswith(prefix) and key not in ENGINE_COUNTERS:
                        split.add_metric([engine, key.removeprefix(prefix)], value)
            yield split


def _labelled(
    label: str, values: dict[str, Any], gauges: dict[str, str], counters: dict[str, str]
) -> Iterator[Metric]:
    """`values` are by the label's value, and then by the metric's name."""
    for kind, helps in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
        for name, help in helps.items():
            family = kind(f"starsd:{label}_{name}", help, labels=[label])
            for value, own in values.items():
                family.add_metric([value], own[name])
            yield family
