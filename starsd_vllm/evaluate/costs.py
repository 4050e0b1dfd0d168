"""Builds the models of a fleet's engines and replicas, from a GPU's name or from stated times.

With a GPU's name, `hardware` derives times and memory from each model's config.json. A time that
the operator states overrides the derived one. With neither, the defaults in `options.py` apply.
Nothing here is timed, so a verdict does not depend on the machine that computes it.
"""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field, replace

from starsd_vllm.cost import Cost
from starsd_vllm.engine.draft_length import OwnHead, text_config
from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.evaluate.engine_model import EngineModel, Workload
from starsd_vllm.evaluate.hardware.gpus import GPUS
from starsd_vllm.evaluate.hardware.passes import cost_on, kv_capacity_bytes
from starsd_vllm.evaluate.hardware.shapes import Shape
from starsd_vllm.evaluate.options import (
    BATCH_SIZES,
    DEFAULT_GPU,
    GIVEN,
    PASS_MS,
    ROW_MS,
    STEP_MS,
    TOKEN_MS,
)
from starsd_vllm.evaluate.simulator.device import ReplicaSpec
from starsd_vllm.hub import HubOptions, model_file
from starsd_vllm.models.batch import slot_len
from starsd_vllm.models.window import default_len


@dataclass(frozen=True)
class Costs:
    """What is known of the hardware and the models."""

    gpu: str | None = None  # a key of `GPUS`
    num_gpus: int = 1  # of each engine
    target: Shape | None = None
    draft: Shape | None = None

    # These times are None unless they are stated.
    step_ms: float | None = None  # the fixed time of the target's step
    token_ms: float | None = None  # what each token adds to that step
    prompt_token_ms: float | None = None  # the target's time to prefill one token
    pass_ms: float | None = None  # the fixed time of the draft model's pass
    row_ms: float | None = None  # what each token adds to that pass

    local_refusal: str = ""  # why vLLM would refuse to run this draft model in the engine
    # These two describe the target, as in `EngineModel`.
    is_hybrid: bool = False
    head: OwnHead = field(default_factory=lambda: OwnHead("mtp"))

    def loads(self, batch_sizes: tuple[int, ...] | None, workload: Workload) -> list[EngineModel]:
        """An engine for each of these batch sizes, or else for each of the default ones."""
        if batch_sizes:
            return [self.engine(size, workload) for size in dict.fromkeys(batch_sizes)]
        return [self.engine(size, workload, name) for name, size in BATCH_SIZES.items()]

    def engine(self, batch_size: int, workload: Workload, name: str = GIVEN) -> EngineModel:
        """An engine that runs the target alone. Raises StarSDError if no request fits in it."""
        engine = EngineModel(
            cost=Cost(STEP_MS / 1000, TOKEN_MS / 1000),
            batch_size=batch_size,
            name=name,
            workload=workload,
            num_gpus=self.num_gpus,
            is_hybrid=self.is_hybrid,
            head=self.head,
        )
        if not (self.gpu and self.target):
            step_ms = self.step_ms or STEP_MS
            # Unless its time is stated, a token takes the same part of a step as by default.
            token_ms = _stated_or(self.token_ms, TOKEN_MS * step_ms / STEP_MS)
            return self._with_stated(engine, step_ms, token_ms, prompt_token_ms=token_ms)

        cost = cost_on(self.target, GPUS[self.gpu], self.num_gpus)
        engine = replace(
            engine, cost=cost, max_requests=lambda k: max(self._num_that_fit(workload, k), 1)
        )
        if not self._num_that_fit(workload, k=0):
            raise StarSDError(
                f"the target's {self.target.weight_bytes / 1e9:,.0f} GB of weights and a request "
                f"of {workload.context:,.0f} tokens do not fit in {self.num_gpus} {self.gpu}. "
                "Give your engines' --tensor-parallel-size."
            )
        prompt_token_ms = 1000 * float(cost.prompt_s(1, workload.prompt_context))
        if self.step_ms is None and self.token_ms is None:
            return replace(
                engine, prompt_token_ms=_stated_or(self.prompt_token_ms, prompt_token_ms)
            )
        step_ms, token_ms = engine.at(0).as_stated()
        return self._with_stated(
            engine,
            step_ms=_stated_or(self.step_ms, step_ms),
            token_ms=_stated_or(self.token_ms, token_ms),
            prompt_token_ms=_stated_or(self.token_ms, prompt_token_ms),
        )

    def why_not_local(self, workload: Workload) -> str:
        """Why vLLM's `draft_model` cannot run in the engines, or "" if it can."""
        has_shapes = self.gpu and self.target and self.draft
        if has_shapes and not self._num_that_fit(workload, k=1, draft=self.draft):
            return "it leaves no room for a request"
        return self.local_refusal

    def with_draft_model(self, engine: EngineModel) -> EngineModel:
        """The same engine under vLLM's `draft_model`.

        The draft model runs on the target's GPUs, and reads every prompt and each whole history.
        The memory for its weights and its KV cache is taken from the target's KV cache.
        """
        workload = engine.workload
        cost = self._draft_cost(self.num_gpus)
        prompt_token_ms = 1000 * float(cost.prompt_s(1, workload.prompt_context))
        engine = replace(
            engine,
            drafter=cost,
            prompt_token_ms=engine.prompt_token_ms + prompt_token_ms,
            head=OwnHead("draft_model"),
        )
        if not (self.gpu and self.target and self.draft):
            return engine
        return replace(
            engine, max_requests=lambda k: max(self._num_that_fit(workload, k, self.draft), 1)
        )

    def busy_token_ms(self) -> float | None:
        """What a token adds to a step that is limited by compute, if the GPU's name tells."""
        if not (self.gpu and self.target):
            return None
        return 1000 * float(cost_on(self.target, GPUS[self.gpu], self.num_gpus).prompt_s(1))

    def window(self) -> int:
        """The length of the service's default window, for this draft model on this GPU."""
        return default_len(self._draft_cost(1), "cuda")

    def replica(self, window: int) -> ReplicaSpec:
        """A replica on a GPU of its own, whose windows have this many tokens."""
        if not self.draft:
            return ReplicaSpec(self._draft_cost(1), window)
        gpu = self.gpu or DEFAULT_GPU
        capacity = kv_capacity_bytes(GPUS[gpu], 1, self.draft.weight_bytes)
        slot_bytes = self.draft.request_bytes(slot_len(window), tensor_parallel_size=1)
        num_slots = int(capacity / slot_bytes)
        if num_slots < 1:
            raise StarSDError(f"the draft model does not fit in one {gpu}. Take a smaller one.")
        return ReplicaSpec(self._draft_cost(1), window, num_slots)

    def and_draft_model(self, name: str, target: str | None, options: HubOptions) -> Costs:
        """Add the draft model of this name, and note whether vLLM could run it in an engine.

        If the model's times are stated, its shape only sizes its memory, and may be unknown.
        """
        draft_options = options.for_another_model()
        draft = None
        try:
            draft = read_shape(name, draft_options, "--pass-ms and --row-ms")
        except StarSDError:
            if self.pass_ms is None and self.row_ms is None:
                raise
        vocab_sizes = {text_config(name, draft_options).get("vocab_size")}
        if target:
            vocab_sizes.add(text_config(target, options).get("vocab_size"))
        refusal = ""
        if len(vocab_sizes - {None}) > 1:
            refusal = "vLLM wants it to have the target's vocab_size"
        elif draft:
            try:
                # This raises if the draft model cannot be split over the engine's GPUs.
                cost_on(draft, GPUS[self.gpu or DEFAULT_GPU], self.num_gpus)
            except StarSDError as error:
                refusal = str(error).rstrip(".")
        return replace(self, draft=draft, local_refusal=refusal)

    def _with_stated(
        self, engine: EngineModel, step_ms: float, token_ms: float, prompt_token_ms: float
    ) -> EngineModel:
        """The engine with these times, except that a stated `prompt_token_ms` comes first."""
        return replace(
            engine,
            cost=Cost(step_ms / 1000, token_ms / 1000),
            prompt_token_ms=_stated_or(self.prompt_token_ms, prompt_token_ms),
        )

    def _draft_cost(self, num_gpus: int) -> Cost:
        if self.draft and self.pass_ms is None and self.row_ms is None:
            return cost_on(self.draft, GPUS[self.gpu or DEFAULT_GPU], num_gpus)
        # The service divides by these times, so neither may be zero.
        return Cost(
            fixed_s=max(_stated_or(self.pass_ms, PASS_MS), 1e-3) / 1000,
            token_s=max(_stated_or(self.row_ms, ROW_MS), 1e-6) / 1000,
        )

    def _num_that_fit(self, workload: Workload, k: int, draft: Shape | None = None) -> int:
        """How many requests fit in an engine's KV cache. Their shared prefix is stored once."""
        assert self.gpu
        assert self.target
        models = [self.target, draft] if draft else [self.target]

        def request_bytes(context: float) -> float:
            return sum(model.request_bytes(context, self.num_gpus, k) for model in models)

        weight_bytes = sum(model.weight_bytes for model in models)
        capacity = kv_capacity_bytes(GPUS[self.gpu], self.num_gpus, weight_bytes)
        own_bytes = request_bytes(max(workload.context - workload.shared_context, 1))
        shared_bytes = max(request_bytes(workload.context) - own_bytes, 0)
        return max(int((capacity - shared_bytes) / own_bytes), 0)


def read_shape(model: str, options: HubOptions, instead: str) -> Shape:
    """Read a model's shape from its config.json.

    If that fails, the error tells the operator to give `instead`: the flags that state its costs.
    """
    try:
        config = options.config(model)
        # NVIDIA's checkpoints name their quantization in a file of their own, which vLLM reads too.
        with contextlib.suppress(FileNotFoundError):
            path = model_file(options.locate(model), "hf_quant_config.json", **options.hub())
            config.setdefault("quantization_config", json.loads(path.read_bytes())["quantization"])
        return Shape.of(config)
    except Exception as error:  # The hub raises many kinds of exception.
        cause = first_line(error).rstrip(".")
        raise StarSDError(f"cannot model the costs of {model}: {cause}. Give {instead}.") from None


def _stated_or(stated: float | None, default: float) -> float:
    return default if stated is None else stated
