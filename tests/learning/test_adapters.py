"""Adapted passes on every path, against the whole output layer of `transformers`."""

import numpy as np
import pytest
import torch

from starsd_vllm.learning.trainer import identity_of
from tests.models.test_models import fused, generic, in_c
from tests.models.test_triton import runner_for
from tests.support.adapters import adapted_error
from tests.support.tiny_models import tiny_model

PATHS = {
    "fused": ("qwen3", fused, 1e-3),
    "transformers": ("gpt2", generic, 1e-3),
    "fused int8": ("llama", lambda model: fused(model, quantized=True), 0.5),
    "transformers int8": ("gemma3_text", lambda model: generic(model, quantized=True), 0.5),
    "native": ("llama", in_c, 0.3),
    "padded as for graphs": ("qwen3", lambda model: runner_for(model, (8, 36)), 1e-3),
}


@pytest.mark.usefixtures("nan_where_unwritten")
@pytest.mark.parametrize("in_torch", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize(
    "path", [*list(PATHS)[:-1], pytest.param("padded as for graphs", marks=pytest.mark.slow)]
)
def test_rows_of_different_adapters_share_a_pass(path, in_torch):
    if "graphs" in path and torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter. tests/models/test_cuda.py has real graphs.")
    family, make_runner, tolerance = PATHS[path]
    model = tiny_model(family, vocab_size=600).bfloat16().float()
    assert adapted_error(model, make_runner(model), in_torch) < tolerance


def test_a_models_identity_outlasts_rounding_and_not_training():
    identity = identity_of(model := tiny_model("llama"))
    assert {identity_of(tiny_model("llama").to(to)) for to in (torch.half, torch.bfloat16)} == {
        identity
    }
    with torch.no_grad():
        weight = model.model.layers[1].self_attn.q_proj.weight
        weight += (
            0.01
            * weight.std()
            * torch.from_numpy(np.random.default_rng(0).normal(size=weight.shape))
        )
    assert identity_of(model) != identity
