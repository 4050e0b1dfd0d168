"""The service's state, as JSON for /status and as Prometheus metrics for /metrics.

`snapshot` gathers the state, and `Collector` turns that into metrics. Both run on an HTTP thread
while the loop goes on, so they only read.

Each table below maps a metric's name to its description, which `make docs` copies into the manual.
The counters of the whole service and of its engines are declared where they are counted: see
`totals.py` and `protocol/counters.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import asdict
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from starsd_vllm.learning.interface import AdapterStatus
from starsd_vllm.logs import plain
from starsd_vllm.protocol.counters import Counters, descriptions
from starsd_vllm.protocol.messages import VERSION
from starsd_vllm.protocol.scopes import digest
from starsd_vllm.service import clock
from starsd_vllm.service.core import Core
from starsd_vllm.service.registry import Engine
from starsd_vllm.service.served_model import ServedModel
from starsd_vllm.service.totals import COUNTERS, Histogram


class SplitCounter(NamedTuple):
    """One metric for all of an engine's counters that have a prefix and no description."""

    prefix: str
    label: str  # the label whose value is the rest of a counter's name
    description: str


GAUGES = {
    "num_engines": "Engines that the service knows.",
    "num_sessions": "Open sessions. A session is one request that the service drafts for.",
    "max_sessions": "The most sessions that the KV caches can hold.",
    "num_paused_tenants": "Tenants that are paused. A pause for all tenants counts as one too.",
    "load": (
        "The fraction of the service's time that it would take to read all prompts and to make "
        "every draft at full length."
    ),
    "kv_cache_usage_perc": (
        "The fraction of the fullest model's KV cache that sessions hold, from 0 to 1."
    ),
    "memory_tokens": "Tokens of shared answers that the service holds, in all scopes.",
}
HISTOGRAMS = {
    "wait_seconds": "How long engines' steps waited for drafts, if they waited.",
    "log_lag_seconds": (
        "Time from an answer's tokens reaching the service until an engine asks for them."
    ),
}
MODEL_GAUGES = {
    "engines": "Engines that the model drafts for.",
    "translated_engines": "Engines that the model drafts for although they have another tokenizer.",
    "sessions": "The model's open sessions.",
    "max_sessions": "The most sessions that the model's KV cache can hold.",
    "load": (
        "The fraction of the device's time that the model would take to read all its prompts and "
        "to make every draft at full length."
    ),
}
MODEL_COUNTERS = {
    "pass_seconds": "Time spent in the model's passes.",
    "draft_tokens": "Tokens that the model has drafted, including look-ahead.",
}
ENGINE_GAUGES = {
    "scope_tokens": "Tokens of shared answers in the engine's scope.",
    "sessions": "The engine's open sessions.",
    "silent_seconds": "Time since the engine's last message.",
}
ENGINE_COUNTERS = descriptions(Counters)
SPLIT_ENGINE_COUNTERS = {
    "source_tokens": SplitCounter(
        prefix="accepted_",
        label="source",
        description=(
            "Accepted tokens, by the `source` of their draft: the service's `model`, the scope's "
            "shared answers (`memory`), the request's own history or prediction (`engine`), or "
            "the engine's own `head`."
        ),
    ),
    "outcomes": SplitCounter(
        prefix="outcome_",
        label="outcome",
        description=(
            "Drafts, by `outcome`. It is `used` if the draft came from the service's model or from "
            "shared answers. Otherwise it says why not: the service's guess was `weaker` or "
            "`late`, or the service was `busy`, had `no_room`, or was `unreachable` or `paused`."
        ),
    ),
}
# /status repeats these fields of the first model at its top. Without a model, they are as here.
_NO_MODEL = {"device": "cpu", "path": "memory", "max_model_len": 0}


def snapshot(core: Core) -> dict[str, Any]:
    """The service's state, as /status shows it."""
    now = clock.now()
    known = core.registry.real_engines()
    models = {name: _model(name, each, known) for name, each in core.device.models.items()}
    first = next(iter(models.values()), _NO_MODEL)
    engines = _engines(core, known, now)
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


def _engines(core: Core, engines: list[Engine], now: float) -> dict[str, dict[str, float]]:
    """The engines' counters and gauges, by label. Engines that share a label are added up."""
    by_label: dict[str, dict[str, float]] = {}
    for engine in engines:
        if not engine.label:  # The loop is welcoming it just now.
            continue
        silent_s = max(0, now - engine.heard_at)
        counters = asdict(core.engine_totals.by_label.get(engine.label, Counters()))
        values = by_label.setdefault(engine.label, {**counters, "sessions": 0})
        values["sessions"] += len(engine.slots)
        scope_log = core.memory.scope_logs.get(engine.scope)
        values["scope_tokens"] = scope_log.log.num_tokens if scope_log else 0
        values["silent_seconds"] = min(values.get("silent_seconds", silent_s), silent_s)
    return by_label


def _model(name: str, model: ServedModel, engines: list[Engine]) -> dict[str, Any]:
    """One model's part of /status. `engines` are all of the service's."""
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
    """The status of every model's adapters, sorted by scope."""
    scope_names = {
        (engine.tenant, digest(engine.scope_name)): plain(engine.scope_name) for engine in engines
    }
    adapters = []
    for model_name, model in core.device.models.items():
        if not model.source.learning:
            continue
        for status in model.source.learning.statuses():
            plain_right, served_right = status.accuracies or (None, None)
            adapters.append(
                {
                    "scope": _scope_path(status, scope_names),
                    "model": model_name,
                    "serving": status.is_serving,
                    "learned_tokens": status.num_learned,
                    "swaps": status.num_swaps,
                    "plain_right": plain_right,
                    "served_right": served_right,
                }
            )
    return sorted(adapters, key=lambda each: str(each["scope"]))


def _scope_path(status: AdapterStatus, scope_names: dict[tuple[str, bytes], str]) -> str:
    """An adapter's scope, as its engines' scope, its LoRA adapter and its requests' own scope.

    The service knows the names of its current engines' scopes, which are by tenant and digest. Any
    other part is shown as the start of its digest.
    """
    key = status.key
    parts = [scope_names.get((key.tenant, key.name), key.name.hex()[:8])]
    if key.adapter:
        parts.append(f"LoRA {key.adapter.hex()[:8]}")
    if key.narrowed:
        parts.append(key.narrowed.hex()[:8])
    return "/".join(parts)


class Collector:
    """Gives `prometheus_client` the service's metrics at each scrape."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        state = snapshot(self._core)
        for name, description in GAUGES.items():
            yield GaugeMetricFamily(f"starsd:{name}", description, state[name])
        for name, description in COUNTERS.items():
            yield CounterMetricFamily(f"starsd:{name}", description, state["totals"][name])
        yield _histogram("wait_seconds", self._core.waits)
        yield _histogram("log_lag_seconds", self._core.log_lags)
        yield from _labelled("model", state["models"], MODEL_GAUGES, MODEL_COUNTERS)
        yield from _labelled("engine", state["engines"], ENGINE_GAUGES, ENGINE_COUNTERS)
        for name, split in SPLIT_ENGINE_COUNTERS.items():
            yield _split_counter(name, split, state["engines"])


def _histogram(name: str, histogram: Histogram) -> Metric:
    bounds = map(floatToGoString, histogram.BOUNDS_S)
    cumulative_counts = itertools.accumulate(histogram.counts)
    buckets = list(zip(bounds, cumulative_counts, strict=True))
    return HistogramMetricFamily(f"starsd:{name}", HISTOGRAMS[name], buckets, histogram.sum_s)


def _labelled(
    label: str, values: dict[str, Any], gauges: dict[str, str], counters: dict[str, str]
) -> Iterator[Metric]:
    """The metrics that have this label. `values` are by the label's value, and then by name."""
    for family_class, table in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
        for name, description in table.items():
            family = family_class(f"starsd:{label}_{name}", description, labels=[label])
            for label_value, by_name in values.items():
                family.add_metric([label_value], by_name[name])
            yield family


def _split_counter(name: str, split: SplitCounter, engines: dict[str, Any]) -> Metric:
    family = CounterMetricFamily(
        f"starsd:engine_{name}", split.description, labels=["engine", split.label]
    )
    for engine, by_name in engines.items():
        for counter, value in by_name.items():
            if counter.startswith(split.prefix) and counter not in ENGINE_COUNTERS:
                family.add_metric([engine, counter.removeprefix(split.prefix)], value)
    return family
