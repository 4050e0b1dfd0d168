"""Fits the constants of `evaluate.hardware`, and measures its errors on held-out data.

Nothing runs on a GPU. The data is a checkout of ai-dynamo/aiconfigurator (NVIDIA; Apache-2.0),
which has the measured times of vLLM's kernels on each GPU, and of whole runs. A GPU's rates are
fitted to half of its kernels' shapes, and the overhead of a layer to the runs of one model on
H100s.

The errors are those of the committed constants, not of the newly fitted ones. With no checkout,
this program only prints the step times that the committed constants give for some published models.
"""

import csv
import json
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pyarrow import parquet

from benchmarks.support.common import arguments, save, show
from benchmarks.support.published_configs import CONFIGS
from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.hardware import passes
from starsd_vllm.evaluate.hardware.gpus import GPUS, Gpu
from starsd_vllm.evaluate.hardware.shapes import (
    BF16,
    FP8,
    MXFP4,
    Attention,
    Experts,
    Matrix,
    Recurrence,
    Shape,
    UnknownShape,
)

PACKAGE = "aic-core/src/aiconfigurator_core"
VERSIONS = {"h100": "0.24.0", "a100": "0.14.0", "h200": "0.24.0", "b200": "0.24.0"}
# Block-scaled FP8 products are left out: none takes under 58 us, so those times are of launches.
PRODUCT_BYTES = {"bfloat16": BF16, "fp8": FP8}
EXPERT_BYTES = PRODUCT_BYTES | {"fp8_block": FP8, "w4a16_mxfp4": MXFP4}
# FP8 experts with one scale for a tensor use a slower kernel than the usual, block-scaled ones.
EXPERT_KINDS = {
    "bfloat16": "experts",
    "fp8_block": "experts",
    "fp8": "per-tensor FP8 experts",
    "w4a16_mxfp4": "MXFP4 experts",
}
MAX_TOKENS = 8192
MAX_ROWS = 256

# The constants that each kind of kernel decides, in the order that they are fitted.
FITTED = {
    "products": ["product_s", "bytes_per_s", "flops"],
    "FP8 products": ["fp8_product_s", "fp8_flops"],
    "prompt attention": ["attention_flops"],
    "attention": ["attention_s", "kv_head_s", "kv_bytes_per_s"],
    "attention with FP8 KV": ["fp8_kv_bytes_per_s"],
    "experts": ["experts_s", "expert_bytes_per_s", "expert_flops"],
    "MXFP4 experts": ["mxfp4_bytes_per_s"],
    "all-reduces": ["all_reduce_s", "all_reduce_bytes_per_s"],
}
FITTED_RUNS = "meta-llama/Llama-3.1-70B, fp8, h100"
# The errors on these runs are also given for each number of GPUs.
RUNS_BY_NUM_GPUS = "Qwen/Qwen3-32B, bf16, h100"

# The config of each model that was run, and whether its checkpoint keeps the KV cache in FP8.
# The runs don't record the cache's precision. NVIDIA's FP8 Llamas come with scales for it.
RUN_CONFIGS = {
    "meta-llama/Llama-3.1-70B": ("meta-llama--Meta-Llama-3.1-70B", True),
    "nvidia/Llama-3.1-8B-Instruct-FP8": ("meta-llama--Meta-Llama-3.1-8B", True),
}


@dataclass
class Timings:
    """The measured times of one shape of kernel, at several loads."""

    cost: Callable[[Gpu], Cost]
    is_held_out: bool
    num_tokens: np.ndarray
    num_rows: np.ndarray
    context: np.ndarray
    seconds: np.ndarray

    def ratios(self, gpu):
        """Return the predicted time over the measured time, for each load."""
        return self.cost(gpu).pass_s(self.num_tokens, self.num_rows, self.context) / self.seconds


def read_config(checkout, name):
    return json.loads((checkout / PACKAGE / "model_configs" / f"{name}_config.json").read_text())


def cost_of_parts(parts, gpu, num_gpus, is_prompt):
    return passes.total([passes.part_cost(part, gpu, num_gpus, is_prompt) for part in parts])


class Kernels:
    """One GPU's measured kernels, by kind and shape."""

    def __init__(self, checkout, gpu_name):
        self._checkout = checkout
        self._gpu_name = gpu_name
        self._loads = defaultdict(list)
        self._read_products()
        self._read_attention()
        self._read_experts()
        self._read_latent_attention()
        self._read_delta_rule()
        self.by_kind = defaultdict(list)
        for (kind, parts, num_gpus), loads in self._loads.items():
            cost = partial(cost_of_parts, parts, num_gpus=num_gpus, is_prompt="prompt" in kind)
            is_held_out = kind not in FITTED or zlib.crc32(repr(parts).encode()) % 2 == 1
            self.by_kind[kind].append(Timings(cost, is_held_out, *np.array(loads).T))
        self._read_all_reduces()

    def _rows(self, folder, name):
        data = self._checkout / PACKAGE / "systems/data" / f"{self._gpu_name}_sxm"
        path = data / folder / "vllm" / VERSIONS[self._gpu_name] / f"{name}_perf.parquet"
        return parquet.read_table(path).to_pylist() if path.exists() else []

    def _add(self, kind, parts, row, *, num_tokens, num_rows=0, context=0, num_gpus=1):
        if num_tokens <= MAX_TOKENS and num_rows <= MAX_ROWS:
            load = (num_tokens, num_rows, context, row["latency"] / 1e3)
            self._loads[kind, tuple(parts), num_gpus].append(load)

    def _read_products(self):
        for row in self._rows("gemm", "gemm"):
            value_bytes = PRODUCT_BYTES.get(row["gemm_dtype"])
            # The table is dense in large batches, which would outweigh the sizes of decoding.
            is_sampled = row["m"] <= 256 or row["m"].bit_count() == 1
            if value_bytes and is_sampled and min(row["n"], row["k"]) >= 1024:
                kind = "FP8 products" if value_bytes == FP8 else "products"
                self._add(kind, [Matrix(row["k"], row["n"], value_bytes)], row, num_tokens=row["m"])

    def _read_attention(self):
        for row in self._rows("attention", "generation_attention"):
            if row["step"] >= 255 and row["head_dim"] <= 256:
                attention = attention_of(row)
                kind = "sliding attention" if attention.window else "attention"
                if row["kv_cache_dtype"] == "fp8":
                    kind += " with FP8 KV"
                size = row["batch_size"]
                self._add(
                    kind, [attention], row, num_tokens=size, num_rows=size, context=row["step"]
                )
        for row in self._rows("attention", "context_attention"):
            is_plain = row["kv_cache_dtype"] == "bfloat16" and not row.get("window_size")
            if is_plain and row["isl"] >= 2048 and row["head_dim"] <= 256 and row["num_heads"] >= 8:
                self._add(
                    "prompt attention",
                    [attention_of(row)],
                    row,
                    num_tokens=row["batch_size"] * row["isl"],
                    num_rows=row["batch_size"],
                    context=row["isl"] / 2,
                )

    def _read_experts(self):
        for row in self._rows("moe", "moe"):
            value_bytes = EXPERT_BYTES.get(row["moe_dtype"])
            is_split_by_tensor = row["moe_ep_size"] == 1 and row["moe_tp_size"] <= 8
            # These widths are Nemotron's, whose experts have two matrices and not three.
            is_gated = row["inter_size"] not in (1856, 2688, 5120)
            is_skewed = row["distribution"] == "power_law_1.01"
            if value_bytes and is_split_by_tensor and is_gated and is_skewed:
                experts = Experts(
                    num_experts=row["num_experts"],
                    num_active=row["topk"],
                    hidden_size=row["hidden_size"],
                    width=row["inter_size"] // row["moe_tp_size"],
                    value_bytes=value_bytes,
                )
                kind = EXPERT_KINDS[row["moe_dtype"]]
                self._add(kind, [experts], row, num_tokens=row["num_tokens"])

    def _read_latent_attention(self):
        """Read the times of a DeepSeek-V3 layer's attention, which include its projections."""
        config = read_config(self._checkout, "deepseek-ai--DeepSeek-V3")
        one_layer = config | {"num_hidden_layers": 1, "quantization_config": None}
        without_mlp = Shape.of(one_layer).parts[:-2]
        for row in self._rows("mla", "mla_generation_module"):
            is_bf16 = row["kv_cache_dtype"] == row["gemm_type"] == "bfloat16"
            if is_bf16 and row["num_heads"] >= 16 and row["step"] >= 255:
                self._add(
                    "MLA",
                    without_mlp,
                    row,
                    num_tokens=row["batch_size"],
                    num_rows=row["batch_size"],
                    context=row["step"],
                    num_gpus=config["num_attention_heads"] // row["num_heads"],
                )

    def _read_delta_rule(self):
        """The convolution and the rule were timed apart, so their times are added."""
        latencies = defaultdict(dict)
        for row in self._rows("linear_attention", "gdn"):
            load = (row["phase"], row["batch_size"], row["num_tokens"])
            heads = (row["num_k_heads"], row["num_v_heads"])
            latencies[load, heads]["conv1d" in row["kernel_source"]] = row["latency"]
        for ((phase, num_rows, num_tokens), (key_heads, value_heads)), both in latencies.items():
            is_prompt = phase == "context"
            if len(both) < 2 or (is_prompt and num_tokens < 2048 * num_rows):
                continue
            state_values = value_heads * 128 * 128
            past_inputs = 3 * 128 * (2 * key_heads + value_heads)
            self._add(
                "prompt delta rule" if is_prompt else "delta rule",
                [Recurrence(key_heads, 4 * state_values + BF16 * past_inputs)],
                {"latency": sum(both.values())},
                num_tokens=num_tokens,
                num_rows=num_rows,
            )

    def _read_all_reduces(self):
        for row in self._rows("comm", "custom_allreduce"):
            size = row["message_size"]
            if row["backend"] == "vllm_graph" and 1 << 12 <= size <= 1 << 26:
                load = np.array([[1], [0], [0], [row["latency"] / 1e3]])
                cost = partial(passes.all_reduce_cost, size)
                is_held_out = size.bit_length() % 2 == 0
                self.by_kind["all-reduces"].append(Timings(cost, is_held_out, *load))


def attention_of(row):
    value_bytes = FP8 if row["kv_cache_dtype"] == "fp8" else BF16
    return Attention(
        num_heads=row["num_heads"],
        num_kv_heads=row["num_key_value_heads"],
        head_values=2 * row["head_dim"],
        value_bytes=value_bytes,
        pair_flops=4 * row["head_dim"],
        prompt_pair_flops=4 * row["head_dim"],
        window=row.get("window_size") or 0,
    )


@dataclass
class Overhead:
    """The one constant that is fitted to whole runs, in the form that `fitted` takes."""

    layer_s: float = passes.LAYER_S


@dataclass
class Runs:
    """Whole runs of one engine, each with a steady number of requests of one length."""

    shape: Shape
    gpu: Gpu
    num_gpus: int
    loads: list  # Each is (requests, prompt tokens, answer tokens, seconds per answer token).

    def ratios(self, overhead):
        """Return the predicted time per answer token over the measured time, for each run."""
        cost = passes.cost_on(self.shape, self.gpu, self.num_gpus)
        change_s = self.shape.num_layers * (overhead.layer_s - passes.LAYER_S)
        cost = replace(cost, fixed_s=cost.fixed_s + change_s)
        num_requests, prompt, answer, seconds = np.array(self.loads).T
        step_s = cost.pass_s(num_requests, num_requests, prompt + answer / 2)
        # While a request is answered, each of the others is replaced once.
        prompts_s = (num_requests - 1) * cost.prompt_s(prompt, prompt / 2)
        return (step_s + prompts_s / answer) / seconds


def shape_of_run(checkout, row):
    model = row["model_path"]
    name, has_fp8_cache = RUN_CONFIGS.get(model, (model.replace("/", "--"), False))
    config = read_config(checkout, name)
    if row["precision"] == "fp8":
        config["quantization_config"] = {"quant_method": "fp8", "kv_cache_scheme": has_fp8_cache}
    elif row["precision"] not in ("", "bf16") and config["model_type"] != "gpt_oss":
        raise UnknownShape(row["precision"])
    return Shape.of(config)


def read_runs(checkout):
    """Return the runs that we can model, by label.

    The data has no vLLM runs of a model with MLA or of a hybrid model, so SGLang's stand in.
    """
    with open(checkout / PACKAGE / "systems/silicon_sample.csv") as file:
        rows = list(csv.DictReader(file))
    by_engine = defaultdict(list)
    for row in rows:
        is_stand_in = row["backend"] == "sglang" and row["model_path"].startswith(
            ("deepseek-ai/", "Qwen/Qwen3.5")
        )
        if row["mode"] != "agg" or not (row["backend"] == "vllm" or is_stand_in):
            continue
        other_splits = [row[name] for name in ("pp_size", "attention_dp_size", "moe_ep_size")]
        if all(float(size or 1) <= 1 for size in other_splits):
            names = ("backend", "model_path", "precision", "system", "tp_size")
            by_engine[tuple(row[name] for name in names)].append(row)

    by_label = defaultdict(list)
    for (backend, model, precision, system, tp_size), engine_rows in sorted(by_engine.items()):
        gpu = GPUS.get(system.removesuffix("_sxm"))
        num_gpus = int(float(tp_size))
        if gpu is None or num_gpus > passes.GPUS_IN_A_MACHINE:
            continue
        try:
            shape = shape_of_run(checkout, engine_rows[0])
        except UnknownShape:
            continue
        capacity_bytes = passes.kv_capacity_bytes(gpu, num_gpus, shape.weight_bytes)
        loads = []
        for row in engine_rows:
            num_requests = float(row["batch_size"])
            prompt = float(row["isl"])
            answer = float(row["osl"])
            # If the requests didn't all fit, some of them waited, and the batch is unknown.
            if num_requests * shape.request_bytes(prompt + answer, num_gpus) <= capacity_bytes:
                loads.append((num_requests, prompt, answer, float(row["silicon_tpot_ms"]) / 1e3))
        if loads:
            # Some runs are listed twice.
            loads = sorted({(*load[:3], round(load[3], 6)) for load in loads})
            label = f"{model}, {precision or 'bf16'}, {gpu.name}"
            if backend != "vllm":
                label += f", under {backend}"
            by_label[label].append(Runs(shape, gpu, num_gpus, loads))
    return by_label


def ratios_of(measurements, constants):
    return np.concatenate([each.ratios(constants) for each in measurements])


def fitted(constants, names, measurements):
    """Return a copy of `constants` whose fields `names` are fitted to the measurements.

    The method is Gauss-Newton on the logarithms of the constants and of the times, with Huber's
    weights.
    """

    def scaled(start, log_factors):
        factors = zip(names, np.exp(log_factors).tolist(), strict=True)
        return replace(start, **{name: getattr(start, name) * factor for name, factor in factors})

    nudge = 1e-3
    for _ in range(15):
        residuals = np.log(ratios_of(measurements, constants))
        nudged = [scaled(constants, row) for row in nudge * np.eye(len(names))]
        slopes = np.array([np.log(ratios_of(measurements, each)) - residuals for each in nudged])
        weights = np.maximum(np.abs(residuals), 0.05) ** -0.5
        step = np.linalg.lstsq((slopes * weights / nudge).T, -residuals * weights, rcond=None)[0]
        constants = scaled(constants, step.clip(-0.5, 0.5))
    return constants


def errors(ratios):
    """Summarize the errors in percent. A positive bias means that we predict too much time."""
    residuals = 100 * (ratios - 1)
    return {
        "points": len(ratios),
        "median": round(float(np.median(np.abs(residuals))), 1),
        "90th percentile": round(float(np.percentile(np.abs(residuals), 90)), 1),
        "bias": round(float(np.median(residuals)), 1),
    }


def kernel_figures(checkout, gpu):
    """Return one GPU's refitted constants, and the committed ones' errors on held-out kernels."""
    by_kind = Kernels(checkout, gpu.name).by_kind
    refitted = gpu
    for kind, names in FITTED.items():
        timings = [each for each in by_kind.get(kind, []) if not each.is_held_out]
        if timings:
            refitted = fitted(refitted, names, timings)
    figures = {f"{gpu.name}, fitted": asdict(refitted)}
    for kind, timings in by_kind.items():
        held_out = [each for each in timings if each.is_held_out]
        if held_out:
            figures[f"{gpu.name}, {kind}"] = errors(ratios_of(held_out, gpu))
    return figures


def run_figures(checkout):
    """Return a layer's refitted overhead, and the committed constants' errors on whole runs."""
    by_label = read_runs(checkout)
    figures = {"overhead, fitted": asdict(fitted(Overhead(), ["layer_s"], by_label[FITTED_RUNS]))}
    held_out = defaultdict(list)
    for label, runs in by_label.items():
        figures[label] = errors(ratios_of(runs, Overhead()))
        if label != FITTED_RUNS and "under" not in label:
            has_experts = any(isinstance(part, Experts) for part in runs[0].shape.parts)
            held_out["MoE" if has_experts else "dense"] += runs
            held_out["all"] += runs
    for group, runs in held_out.items():
        figures[f"held-out runs of vLLM, {group}"] = errors(ratios_of(runs, Overhead()))
    by_num_gpus = defaultdict(list)
    for runs in by_label[RUNS_BY_NUM_GPUS]:
        by_num_gpus[runs.num_gpus].append(runs)
    for num_gpus, runs in sorted(by_num_gpus.items()):
        figures[f"{RUNS_BY_NUM_GPUS}, on {num_gpus} GPUs"] = errors(ratios_of(runs, Overhead()))
    return figures


def example_figures():
    """Return the milliseconds of some models' steps on H100s, without drafts and at k=4."""
    engines = [("llama-3.3-70b", 4), ("llama-3.2-1b", 4), ("qwen3-32b", 2), ("qwen3-0.6b", 2)]
    figures = {}
    for name, num_gpus in engines:
        cost = passes.cost_on(Shape.of(CONFIGS[name]), GPUS["h100"], num_gpus)
        figures[f"{name} on {num_gpus} H100s"] = {
            f"{size} requests of {context}": [
                1e3 * cost.pass_s(size * (k + 1), size, context) for k in (0, 4)
            ]
            for size, context in [(16, 1024), (16, 15000), (64, 4096)]
        }
    return figures


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "checkout", nargs="?", type=Path, help="a checkout of ai-dynamo/aiconfigurator"
    )
    args = parser.parse_args()
    results = example_figures()
    if args.checkout:
        if not (args.checkout / PACKAGE / "systems/silicon_sample.csv").exists():
            parser.error(f"{args.checkout} has no {PACKAGE}/systems/silicon_sample.csv")
        for gpu in GPUS.values():
            results |= kernel_figures(args.checkout, gpu)
        results |= run_figures(args.checkout)
    for label, figures in results.items():
        show(label, figures)
    save(args, "cost_model", results)


if __name__ == "__main__":
    main()
